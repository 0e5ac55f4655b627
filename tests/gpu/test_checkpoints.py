"""Saves from device memory, while the device may be far behind the host."""

import pytest
import torch

import fusedcomm as fc
from tests.checkpoint.jobs import Job, assert_holds, await_file
from tests.checkpoint.test_background import trains_meanwhile
from tests.support import ranks
from tests.support.gpus import on_gpus

pytestmark = pytest.mark.gpu


def test_training_goes_on_and_the_values_are_those_at_the_call(tmp_path):
    on_gpus("nccl", trains_meanwhile, tmp_path)


def _on_a_side_stream(rank, world, device, folder):
    for mode in ("replicated, overlap", "optimizer, overlap", "parameters"):
        with torch.cuda.stream(torch.cuda.Stream()):
            job = Job(rank, mode, 6, device)
            handle = job.save(folder / mode, wait=False)
            job.train(2)
            handle.wait()
            job.done = job.load(folder / mode)  # With a step pending.
            job.train(1)
            job.save(folder / mode)
            fc.release(job.model)
    return world


def test_a_loop_on_a_side_stream(tmp_path):
    world = on_gpus("nccl", _on_a_side_stream, tmp_path)[0]
    for folder in tmp_path.iterdir():
        assert_holds(folder, world, [7])


def _survive(rank, world, folder):
    torch.cuda.set_device(rank)
    job = Job(rank, "replicated, overlap", 6, torch.device("cuda", rank))
    fc.synchronize(job.model)
    torch.cuda.synchronize()
    if rank:
        await_file(folder / "go")
        ranks.die()
    (folder / "go").touch()
    job.save(folder / "saved")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_survivor_with_nothing_in_flight_saves(tmp_path):
    ranks.run(2, _survive, tmp_path, lost=[1], backend="cpu:gloo,cuda:nccl")
    assert_holds(tmp_path / "saved", 2, [6])
