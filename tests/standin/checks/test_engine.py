"""The scheduler's engine on torch's NCCL backend."""

import os

import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.support.gpus import on_gpus
from tests.training.harness import MODES, Run, assert_same, outcome, quick_plans


def _blocking_wait(rank, world, device):
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    group = dist.new_group(backend="nccl")
    run = Run(rank, world, {**MODES["replicated, overlap"], "group": group}, device)
    with quick_plans():
        model, optimizer = run.build()
        run.train(model, optimizer, steps=range(6))
    loss = model(run.batch(6)).sum()
    torch.cuda._sleep(6 * 10**9)
    slept = torch.cuda.current_stream().record_event()
    loss.backward()
    assert not slept.query(), "the host waited for the collectives"
    fc.synchronize(model)

    def loop(run):
        run.train(*run.build(), steps=range(6))

    options = {**MODES["optimizer, overlap"], "group": group}
    actual, said = outcome(loop, rank, world, options, seed=0, device=device)
    assert_same(actual, outcome(loop, rank, world, None, device=device)[0])
    assert not said


def test_the_host_runs_ahead_though_waits_on_nccl_block():
    on_gpus("nccl", _blocking_wait)
