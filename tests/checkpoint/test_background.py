"""save_checkpoint(wait=False): training goes on, and an error is never lost."""

import contextlib
import errno
import threading
from unittest import mock

import pytest
import torch

import fusedcomm as fc
from fusedcomm.checkpoint import parts
from tests.checkpoint.jobs import Job, assert_holds, assert_tidy, refusal
from tests.support import ranks
from tests.training.harness import MODES


@contextlib.contextmanager
def held_disk():
    """No tensor is written before the block ends."""
    free, write = threading.Event(), parts.write
    with mock.patch.object(parts, "write", lambda *args: free.wait(60) and write(*args)):
        yield
        free.set()


def trains_meanwhile(rank, world, device, folder):
    for mode in MODES:
        job, counter = Job(rank, mode, 6, device), torch.zeros(1, device=device)
        with held_disk():
            handle = job.save(folder, extra=(extra := {"counter": [counter]}), wait=False)
            state = job.state()
            job.train(2)
            counter += 1
            extra.clear()
            later = job.state()
            assert isinstance(handle, fc.SaveHandle) and not handle.done()
            for timeout in (0, 0.01):
                with pytest.raises(fc.DeadlineError, match="is not done after"):
                    handle.wait(timeout)
        if rank == 0:  # It is no collective. A load waits by itself.
            handle.wait()
        assert job.load(folder) == {"counter": [0]}
        job.assert_has(state)
        job.done = 6
        job.train(2)
        job.assert_has(later)
        assert handle.wait(float("inf")) is None and handle.done()
        fc.release(job.model)


def test_training_goes_on_and_the_values_are_those_at_the_call(tmp_path):
    ranks.run(2, trains_meanwhile, "cpu", tmp_path)
    assert_tidy(tmp_path, 2)


def _fails(rank, world, folder, culprit):
    job = Job(rank)
    job.save(folder)

    def write(file, *rest, real=parts.write):
        if rank == culprit:
            raise OSError(errno.EIO, "Input/output error", str(file))
        return real(file, *rest)

    def failed_save():
        job.train(1)
        with mock.patch.object(parts, "write", write):
            handle = job.save(folder, wait=False)
            handle._join()
        return handle

    def check(said):
        assert f"on rank {culprit}: Input/output error" in said, said
        assert f"rank-{culprit}.safetensors" in said, said

    handle = failed_save()
    check(refusal(handle.wait)), check(refusal(handle.done))
    failed_save()  # That error has been seen, so this save starts.
    job.done = job.load(folder)
    assert job.done == 1
    check(refusal(job.save, folder))
    handle = failed_save()
    if rank == 0:  # One rank's look does not excuse the others, and they stay in step.
        check(refusal(handle.wait))
    check(refusal(job.save, folder / "elsewhere", wait=False))
    job.save(folder)


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_error_reaches_the_handle_or_the_next_save_on_every_rank(culprit, tmp_path):
    ranks.run(2, _fails, tmp_path, culprit)
    assert_holds(tmp_path, 2, [2])
    assert_tidy(tmp_path, 2)


def _in_a_row(rank, world, folder):
    job = Job(rank, "optimizer, overlap", steps=0)
    for _ in range(12):
        job.train(1)
        handle = job.save(folder, wait=False)
    handle.wait()


def test_saves_in_a_row_end_with_the_last(tmp_path):
    ranks.run(3, _in_a_row, tmp_path)
    assert_holds(tmp_path, 3, [12])
    assert_tidy(tmp_path, 3)


def test_the_exit_waits_for_the_save(tmp_path):
    start = """
        import time
        from fusedcomm.checkpoint import parts
        from tests.checkpoint.jobs import Job
        write = parts.write
        parts.write = lambda *args: (time.sleep(0.5 * rank), write(*args))[1]
    """
    endings = {"returns": "", "raises": "1 / 0"}
    sources = {
        name: f"{start}\n        Job(rank).save({str(tmp_path / name)!r}, wait=False); {ending}"
        for name, ending in endings.items()
    }
    for name, outcomes in ranks.run_scripts(2, sources).items():
        assert [status for status, _ in outcomes] == [int(name == "raises")] * 2, outcomes
        assert_holds(tmp_path / name, 2, [1])
