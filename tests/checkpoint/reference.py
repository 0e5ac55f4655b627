"""A small training loop, and what plain torch in one process makes of it after each step."""

import copy
import functools

import torch
from torch import nn

import fusedcomm as fc
from tests.training.harness import Net


def adamw(parameters):
    # A large eps keeps Adam from magnifying the rounding in gradients that should be zero.
    return torch.optim.AdamW(parameters, 0.01, eps=1e-3)


def build(optimizer=adamw, device="cpu"):
    torch.manual_seed(0)
    model = Net().to(device)
    return model, optimizer(model.parameters())


def loss(model, step, rank, device="cpu"):
    batch = torch.randn(4, 6, generator=torch.Generator().manual_seed(1000 * step + rank))
    return model(batch.to(device)).square().mean()


def update(model, optimizer, clips):
    """The rate decays as under torch's schedulers: from whatever the optimizer has."""
    if clips:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.param_groups[0]["lr"] *= 0.95


@functools.cache
def states(world, steps, clips, optimizer=adamw):
    """Before the first step, and after each."""
    model, optimizer = build(optimizer)
    found = []
    for step in range(steps + 1):
        found.append(
            copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        )
        optimizer.zero_grad()
        (sum(loss(model, step, rank) for rank in range(world)) / world).backward()
        update(model, optimizer, clips)
    return found


def assert_state(actual, expected):
    """A step moves each weight by about a thousand times the tolerance."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def assert_whole(state, world, clips=False):
    """It is of one step, which is returned. A signal may have come before the rate's decay."""
    counts = {int(own["step"]) for own in state["optimizer"]["state"].values()}
    assert len(counts) <= 1, f"the optimizer has counted {counts} steps"
    expected = states(world, step := max(counts, default=0), clips)[step]
    assert_state(state["model"], expected["model"])
    assert_state(state["optimizer"]["state"], expected["optimizer"]["state"])
    return step


def loaded(folder, optimizer=adamw):
    """The `extra` and the state in a checkpoint, for a process without a group."""
    model, optimizer = fc.parallelize(*build(optimizer))
    extra = fc.load_checkpoint(folder, model, optimizer)
    state = fc.state_dict(model, optimizer)
    fc.release(model)
    return extra, state
