"""Prepared objects do not train on without averaging once training has ended."""

import pytest

import fusedcomm as fc
from tests.integrations.common import as_launched, assert_same
from tests.integrations.test_accelerate import adam, batch, make, mlp, whole
from tests.support.ranks import run
from tests.training.harness import quick_plans


def _two_epochs(mode):
    accelerator, model = make(mode), mlp(0)
    net, optimizer = accelerator.prepare(model, adam(model.parameters()))

    def step(number):
        optimizer.zero_grad()
        net(batch(number)).square().mean().backward()
        optimizer.step()

    step(0)
    accelerator.free_memory()
    if mode is not None:
        with pytest.raises(fc.FusedCommError, match=r"to accelerator\.prepare again"):
            step(1)
        net, optimizer = accelerator.prepare(net, optimizer)
    step(1)
    return whole(accelerator, net)


def _after_free_memory(rank, world):
    as_launched(rank, world)
    expected = _two_epochs(None)
    for shard in ("none", "parameters"):
        with quick_plans():
            assert_same(_two_epochs({"shard": shard}), expected, shard, 1e-6)


def test_a_step_after_free_memory_is_refused_until_the_next_prepare():
    run(2, _after_free_memory)
