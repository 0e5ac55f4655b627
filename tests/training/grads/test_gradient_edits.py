"""Edits that the table of norms or a flat shard could miss."""

import numpy
import pytest
import torch
from torch import nn, optim

import fusedcomm as fc
from tests.support import ranks
from tests.training.clipping_loops import sgd
from tests.training.harness import MODES, Net, Run, assert_same, outcome, quick_plans
from tests.training.loops import OVERLAP


class Assigning(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                before = self.state[p].get("before", p.data)
                self.state[p]["before"] = p.data
                p.data = p.data - group["lr"] * p.grad + 0.5 * (p.data - before)


@pytest.mark.parametrize("declare", [{Assigning: "elementwise"}, None])
def test_an_optimizer_may_assign_to_data_and_keep_the_old_weights(declare):
    def trained(**options):
        torch.manual_seed(0)
        run, model = Run(0, 1, options), Net()
        optimizer = Assigning(model.parameters())
        if options:
            run.wrap(model, optimizer)
        start = {name: value.clone() for name, value in model.state_dict().items()}
        run.train(model, optimizer, steps=range(1))
        model.load_state_dict(start)
        run.train(model, optimizer, steps=range(1, 3))
        return model.state_dict()

    sharded = trained(shard="optimizer", declare=declare)
    torch.testing.assert_close(sharded, trained())


def _scaled_and_logged(run):
    model, optimizer = run.build(optimizer=lambda ps: optim.AdamW(ps, 0.01, fused=True))
    scaler = torch.amp.GradScaler("cpu", 64.0)
    for step in range(6):
        with run.model.gain.register_hook(torch.tensor(torch.inf if step == 1 else 1.0).mul):
            scaler.scale(model(run.batch(step)).square().mean()).backward()
        for p in model.parameters():
            p.grad /= torch.tensor(3)  # As by a count of tokens.
            p.grad.mul_(numpy.float32(2)).div_(numpy.int64(2))
        scaler.step(optimizer)
        scaler.update()
        if run.rank == 0:
            run.see(run.model.middle.weight.grad.norm())
        optimizer.zero_grad()


def _clamped_then_scaled(run):
    model, optimizer = run.build(optimizer=sgd)
    for step in range(6):
        model(run.batch(step)).square().mean().backward()
        run.model.gain.grad.clamp_(-0.01, 0.01).mul_(2)
        run.see(nn.utils.clip_grad_norm_(run.model.out.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad()


def _as_ddp(rank, world):
    assert_same(
        *(outcome(_clamped_then_scaled, rank, world, each)[0] for each in (MODES[OVERLAP], None))
    )
    expected, _ = outcome(_scaled_and_logged, rank, world, None)
    owned = {"shard": "parameters", "declare": {optim.AdamW: "per-parameter"}}
    for options in (MODES[OVERLAP], MODES["optimizer"], owned):
        actual, said = outcome(_scaled_and_logged, rank, world, options)
        assert_same(actual, expected)
        assert not said


def test_norms_follow_clamps_integer_factors_and_a_fused_step_that_unscales():
    ranks.run(2, _as_ddp)


def test_a_gradient_that_is_listed_twice_is_scaled_twice():
    def norms(**options):
        run, model = Run(0, 1, options), Net()
        model.load_state_dict(start)
        if options:
            run.wrap(model, sgd(model.parameters()))
        model(run.batch(0)).sum().backward()
        twice = [*model.parameters(), model.out.weight]
        return [nn.utils.clip_grad_norm_(twice, 0.1) for _ in range(2)]

    start = Net().state_dict()
    torch.testing.assert_close(norms(shard="optimizer"), norms())


@pytest.mark.parametrize("order", [1, 2, torch.inf])
def test_the_table_is_exact_for_a_large_gradient(order):
    """A rank that alone has read one would take a table that is far off for a stale one."""
    model = nn.Linear(1 << 21, 1)
    Run(0, 1, {"shard": "optimizer"}).wrap(model, sgd(model.parameters()))
    x = torch.randn(1 << 21, generator=torch.Generator().manual_seed(0)) ** 3
    model(x).backward()
    norms = [each.grad.norm(order).item() for each in model.parameters()]
    assert norms == pytest.approx([x.double().norm(order).item(), 1.0], rel=2e-5)


def _joined(run):
    model, optimizer = run.build(optimizer=sgd)
    with fc.join(model):
        run.train(model, optimizer, steps=range(5 + 2 * run.rank))


def _no_warning_in_join(rank, world):
    options = {"shard": {"first": "optimizer"}, "overlap_forward": True}
    assert not outcome(_joined, rank, world, options)[1]


def test_a_rank_that_has_run_out_of_batches_is_not_blamed_for_reading_gradients():
    ranks.run(2, _no_warning_in_join)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(6, 6)
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

    def forward(self, x, used):
        x = self.shared(x)
        return sum((self.experts[at](x) for at in used), x).square().mean()


def _local(rank, world):
    run = Run(rank, world, {"shard": {"experts": "local"}, "drift": "error"})
    with quick_plans():
        model, optimizer = run.build(Experts, sgd)
    every, clip = list(model.parameters()), nn.utils.clip_grad_norm_

    def divide(factor, parameters):
        for p in (each for each in parameters if each.grad is not None):
            p.grad.div_(factor)

    def backward(used):
        optimizer.zero_grad()
        model(run.batch(0), used).backward()

    for edit in (
        lambda: divide(4, every),
        lambda: divide(1 + rank, model.experts.parameters()),
        lambda: clip(model.experts.parameters(), 0.1),
        lambda: clip(every, 0.1, foreach=False),
        lambda: clip(every, 0.1),
    ):
        backward(range(1 + rank))
        edit()
        torch.testing.assert_close(clip(every, 1e9), fc.clip_grad_norm_(model, 1e9))

    backward(range(1 + rank))
    some = clip(every[:4], 1e9)  # Without the expert that one rank lacks.
    for p in every[4:]:
        p.grad = None
    torch.testing.assert_close(some, fc.clip_grad_norm_(model, 1e9))


def test_ranks_that_use_or_scale_local_gradients_differently_clip_alike():
    ranks.run(2, _local)
