"""Each wait of Note [Crossing streams] is removed in turn, and the stand-in must notice."""

import contextlib
import os
from unittest import mock

import pytest
import standin
import torch

import fusedcomm as fc
from fusedcomm.transport import streams
from fusedcomm.transport.backends.nccl import NcclBackend
from tests.support.gpus import on_gpus
from tests.training.harness import Run, quick_plans


def _no_wait(*, on_default_stream):
    wait = streams.wait

    def forgetful(device, events):
        is_default = torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
        if is_default != on_default_stream:
            wait(device, events)

    return mock.patch.object(streams, "wait", forgetful)


def _no_wait_for_nccl():
    start, elsewhere = NcclBackend.start, torch.cuda.Stream()

    def unfinished(wire, collective):
        elsewhere.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(elsewhere):
            start(wire, collective)()
        return lambda: None

    return mock.patch.object(NcclBackend, "start", unfinished)


PLANTS = {
    "nothing": contextlib.nullcontext,
    "producer wait": lambda: _no_wait(on_default_stream=False),
    "consumer wait": lambda: _no_wait(on_default_stream=True),
    "wait for NCCL": _no_wait_for_nccl,
}


def _scheduler(rank, world, device, plant):
    with fc.Scheduler(timeout=20) as scheduler:
        tensor = torch.ones(3, 4, device=device).t()
        scheduler.all_reduce(tensor).wait()  # The first one may wait for the device to connect.
        with plant:
            torch.cuda._sleep(10**8)
            scheduler.all_reduce(tensor.add_(1)).wait()
            tensor.add_(1)
            torch.cuda.synchronize()


def _training(rank, world, device, plant):
    run = Run(rank, world, {"overlap_forward": True, "timeout": 20}, device)
    with quick_plans(1):
        model, optimizer = run.build()
        run.train(model, optimizer)
    with plant:
        run.train(model, optimizer)
        torch.cuda.synchronize()
    run.close()


def _faults(rank, world, device, program, plant):
    os.environ["STANDIN_LAG_MS"] = "50"
    # For good: after an error, the streams may still hold jobs that race.
    del os.environ["STANDIN_LOG"]
    with contextlib.nullcontext() if plant == "nothing" else contextlib.suppress(RuntimeError):
        program(rank, world, device, PLANTS[plant]())
    return standin.counters()["fault"]


CASES = [(program, plant) for program in (_scheduler, _training) for plant in PLANTS]
# A scheduler launches only what it has seen to be ready, and so can do without this one.
CASES.remove((_scheduler, "producer wait"))


@pytest.mark.parametrize(("program", "plant"), CASES)
def test_a_removed_wait_is_found(program, plant):
    assert any(on_gpus("nccl", _faults, program, plant)) == (plant != "nothing")
