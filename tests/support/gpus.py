"""Runs a function on ranks with real GPUs, in each arrangement that the machine allows."""

import os

import pytest
import torch

from tests.support import ranks

ARRANGEMENTS = ["nccl", "gloo on one GPU", "nccl on one GPU"]


def full_except(chosen, cases):
    """The cases as parameters, of which CI runs just the chosen ones."""
    assert set(chosen) <= set(cases)
    return [pytest.param(case, marks=() if case in chosen else pytest.mark.full) for case in cases]


def on_gpus(arrangement, function, *args):
    """Call `function(rank, world, device, *args)` on each rank."""
    if arrangement == "nccl on one GPU" and torch.cuda.nccl.version() < (2, 30):
        pytest.skip("two ranks on one GPU need NCCL 2.30")
    shared = arrangement != "nccl"
    world = 2 if shared else min(torch.cuda.device_count(), 4)
    backend = "gloo" if "gloo" in arrangement else "cpu:gloo,cuda:nccl"
    return ranks.run(world, _rank, shared, function, args, backend=backend)


def _rank(rank, world, shared, function, args):
    if shared:  # NCCL reads it when the first collective connects.
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    device = torch.device("cuda", 0 if shared else rank)
    torch.cuda.set_device(device)
    return function(rank, world, device, *args)
