"""Optimizers that look parameters up, communicate, wrap another, or move weights outside a step."""

import copy
import functools
import importlib.util
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import fusedcomm as fc
from tests.codecs.test_quantized_collectives import assert_same_on_all
from tests.support import ranks
from tests.training.harness import MODES, Run, assert_same, outcome, quick_plans

SHARDED = [MODES["optimizer, overlap"], MODES["parameters"]]


def _same_as_ddp(rank, world, loop, modes):
    expected, _ = outcome(loop, rank, world, None)
    for options in modes:
        assert_same(outcome(loop, rank, world, options)[0], expected)


class TakingTurns(optim.SGD):
    """Each rank steps some parameters, and every third step sends them to the others."""

    @torch.no_grad()
    def step(self):
        (group,), world = self.param_groups, dist.get_world_size()
        group["count"] = group.get("count", 0) + 1
        for at, p in enumerate(group["params"]):
            if at % world == dist.get_rank():
                p.sub_(p.grad, alpha=0.1)
            if group["count"] % 3 == 0:
                dist.broadcast(p.data, at % world)


class Wrapper(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, 0.1, 0.9)

    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)
    defaults = property(lambda self: self.inner.defaults)

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()


def _plain(make, run):
    run.train(*run.build(optimizer=make), steps=range(6))


def _inner_is_given(run):
    wrappers = []
    net, _ = run.build(optimizer=lambda ps: wrappers.append(Wrapper(ps)) or wrappers[0].inner)
    run.train(net, wrappers[0], steps=range(6))


def _communicating_and_wrapping(rank, world):
    declared = {"declare": {TakingTurns: "per-parameter"}, "overlap_forward": True, "drift": "off"}
    turns = functools.partial(_plain, TakingTurns)
    _same_as_ddp(rank, world, turns, [declared, {"shard": "auto", "drift": "off"}])
    for options in (*SHARDED, declared | {"shard": "optimizer"}):
        with pytest.raises(fc.InputError, match=r"TakingTurns cannot be .* collectives of its own"):
            turns(Run(rank, world, options))

    wrapped = functools.partial(_plain, Wrapper)
    _same_as_ddp(rank, world, wrapped, [MODES["replicated"], MODES["replicated, overlap"]])
    with pytest.raises(fc.InputError, match=r"Wrapper cannot be .* the optimizer that it wraps"):
        wrapped(Run(rank, world, MODES["optimizer"]))
    _same_as_ddp(rank, world, _inner_is_given, SHARDED)


def test_collectives_of_its_own_and_state_as_a_property():
    ranks.run(2, _communicating_and_wrapping)


def schedule_free(run):
    """It is parallelized before its first `train()`, which frameworks then repeat in each step."""
    from pytorch_optimizer import ScheduleFreeAdamW

    net, optimizer = run.build(optimizer=lambda ps: ScheduleFreeAdamW(ps, 0.02, eps=1e-3))
    optimizer.eval()
    for step in range(8):
        optimizer.train()
        run.train(net, optimizer, steps=[step])
        if step in (2, 6):
            optimizer.eval()
            with torch.no_grad():
                run.see(net(run.batch(99)))


def test_a_schedule_free_one_moves_sharded_weights_for_evaluation():
    pytest.importorskip("pytorch_optimizer")
    ranks.run(2, _same_as_ddp, schedule_free, SHARDED)


def _with_overrides(run):
    """One by module, as the Trainer gives them; one by position; and one that comes later."""
    import bitsandbytes as bnb

    manager = bnb.optim.GlobalOptimManager.get_instance()
    manager.initialize()
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    manager.register_module_override(model[0], "weight", {"optim_bits": 32})
    manager.override_config(model[1].weight, "lr", 0.0)
    manager.register_parameters(model.parameters())
    optimizer = bnb.optim.AdamW8bit(model.parameters(), 0.01, eps=1e-3)
    net = run.wrap(model, optimizer)
    manager.override_config(model[3].weight, "optim_bits", 32)
    run.train(net, optimizer, 4, 64, steps=range(6))
    with warnings.catch_warnings(action="ignore"):
        own = copy.deepcopy(optimizer.state_dict())
    whole = own if run.options is None else fc.state_dict(model, optimizer)["optimizer"]
    for state in (own, whole):
        optimizer.load_state_dict(state)
        run.train(net, optimizer, 4, 64, steps=[6])


def _bitsandbytes(rank, world):
    os.environ["HF_HUB_OFFLINE"] = "1"  # Its import would look for kernels there.
    import bitsandbytes as bnb

    declared = {"declare": {bnb.optim.AdamW8bit: "per-parameter"}, "overlap_forward": True}
    modes = [*SHARDED, declared, declared | {"shard": "optimizer"}]
    _same_as_ddp(rank, world, _with_overrides, modes)


def test_bitsandbytes_keeps_its_overrides():
    if importlib.util.find_spec("bitsandbytes") is None:
        pytest.skip("bitsandbytes is not installed")
    ranks.run(2, _bitsandbytes)


def _clipped_between_two_steps(rank, world):
    """Rank 0 alone has waited for the first optimizer's step by the second clip."""
    run = Run(rank, world, MODES["replicated, overlap"])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 301), nn.Linear(301, 301))
    first, second = (optim.SGD(layer.parameters(), 0.1) for layer in reversed(model))
    with quick_plans(0):
        run.wrap(model, [first, second])
        for step in range(12):
            model(run.batch(step)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            first.step()
            if rank == 0:
                fc.synchronize(model)
            run.see(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
            second.step()
            model.zero_grad()
    assert_same_on_all([torch.stack(run.seen), *fc.state_dict(model)["model"].values()])


def test_a_clip_between_two_optimizers_steps_has_the_same_bits_on_all_ranks():
    ranks.run(2, _clipped_between_two_steps)
