"""Saves from device memory, while the device may be far behind the host."""

import functools

import pytest
import torch

import fusedcomm as fc
from tests.checkpoint.jobs import Job, assert_holds, await_file
from tests.checkpoint.test_background import trains_meanwhile
from tests.checkpoint.test_identity import with_subclass_state
from tests.checkpoint.test_whole_steps import assert_saved_or_refused, at_random_moments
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


def test_state_that_is_a_tensor_subclass(tmp_path):
    on_gpus("nccl", with_subclass_state, tmp_path)


def test_a_handler_saves_a_whole_step_or_refuses_and_training_goes_on(tmp_path):
    by_rank = on_gpus("nccl", at_random_moments, tmp_path, ["replicated, overlap", "parameters"], 3)
    assert any(assert_saved_or_refused(tmp_path, by_rank).values()), by_rank


def _survive(rank, world, folder):
    torch.cuda.set_device(rank)
    job = Job(rank, "replicated, overlap", 6, torch.device("cuda", rank))
    job.save(folder / "saved")
    job.train(1)
    fc.synchronize(job.model)
    torch.cuda.synchronize()
    if rank:
        await_file(folder / "go")
        ranks.die()
    (folder / "go").touch()
    export = functools.partial(fc.save_safetensors, job.model, folder / "weights")
    for call in (functools.partial(job.save, folder / "saved"), job.state, export):
        with pytest.raises(fc.FusedCommError, match="rank 1 has died"):
            call()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_state_is_handed_out_after_a_rank_is_lost(tmp_path):
    ranks.run(2, _survive, tmp_path, lost=[1], backend="cpu:gloo,cuda:nccl")
    assert_holds(tmp_path / "saved", 2, [6])
