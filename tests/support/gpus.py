"""Runs a function on ranks with real GPUs, in each arrangement that the machine allows."""

import os
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from fusedcomm.transport.backends.gloo_groups import _polite_threads
from tests.support import ranks

ARRANGEMENTS = ["nccl", "gloo on one GPU", "nccl on one GPU"]
CONNECTS_AT_ONCE = torch.__version__ >= "2.15"  # Since then, "nccl" means ProcessGroupNCCL2.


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
    return run_placed([0 if shared else rank for rank in range(world)], backend, function, *args)


def run_placed(gpus, backend, function, *args, bind=False, **options):
    """The same with a rank on each of those GPUs. With `bind`, it is their `device_id`."""
    with tempfile.TemporaryDirectory() as folder:
        setup = gpus, backend, f"{folder}/store", bind
        return ranks.run(len(gpus), _rank, setup, function, args, backend=None, **options)


def _rank(rank, world, setup, function, args):
    gpus, backend, path, bind = setup
    if len(set(gpus)) < world:
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    torch.cuda.set_device(device := torch.device("cuda", gpus[rank]))
    bind = bind or (gpus[rank] != rank and "nccl" in backend)  # Or torch 2.15 goes by the rank.
    with _polite_threads():
        dist.init_process_group(
            backend, store=dist.FileStore(path, world), rank=rank, world_size=world,
            timeout=timedelta(seconds=ranks.DEADLINE), device_id=device if bind else None,
        )  # fmt: skip
    return function(rank, world, device, *args)
