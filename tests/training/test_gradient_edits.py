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
                p.data = p.data - group["lr"] * p.grad


def test_edited_weights_reach_an_optimizer_that_assigns_to_data():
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

    sharded = trained(shard="optimizer", declare={Assigning: "elementwise"})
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


def _as_ddp(rank, world):
    expected, _ = outcome(_scaled_and_logged, rank, world, None)
    owned = {"shard": "parameters", "declare": {optim.AdamW: "per-parameter"}}
    for options in (MODES[OVERLAP], MODES["optimizer"], owned):
        actual, said = outcome(_scaled_and_logged, rank, world, options)
        assert_same(actual, expected)
        assert not said


def test_norms_follow_integer_factors_and_a_fused_step_that_unscales():
    ranks.run(2, _as_ddp)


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

    backward(range(rank))
    fc.clip_grad_norm_(model, 0.1)
    backward(range(rank))
    clip(every, 0.1)
    with pytest.raises(fc.MismatchError, match=r"a rank had none.*fc\.clip_grad_norm_"):
        backward(range(rank))


def test_ranks_that_use_or_scale_local_gradients_differently_clip_alike_or_are_told():
    ranks.run(2, _local)
