"""A peer that dies or freezes in the middle of training gives an error, not a hang."""

import re

import pytest
import torch

import fusedcomm as fc
from tests.support import ranks
from tests.training.harness import MODES, Run, quick_plans


def _lose_a_peer(rank, world, mode, how):
    torch.cuda.set_device(rank)
    run = Run(rank, world, {**MODES[mode], "timeout": 10}, torch.device("cuda", rank))
    with quick_plans(0):
        model, optimizer = run.build()
        batch = run.batch(0)
        run.batch = lambda *_: batch  # An upload would block the host behind the lost collective.
        run.train(model, optimizer)
    torch.cuda.synchronize()
    fc.barrier()
    if rank:
        how()
    with pytest.raises(fc.FusedCommError) as caught:
        run.train(model, optimizer, steps=range(10**4))
    return str(caught.value)


@pytest.mark.parametrize("how", [ranks.die, pytest.param(ranks.freeze, marks=pytest.mark.full)])
@pytest.mark.parametrize("mode", ["replicated, overlap", "parameters"])
def test_the_error_names_the_peer(mode, how):
    said, _ = ranks.run(
        2, _lose_a_peer, mode, how, lost=[1], backend="cpu:gloo,cuda:nccl", deadline=120
    )
    assert re.search(r"ranks? \[?1\b", said), said
