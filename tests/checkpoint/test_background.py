"""save_checkpoint(wait=False): training goes on, and an error is never lost."""

import contextlib
import errno
import os
import textwrap
import threading
from unittest import mock

import pytest
import torch

import fusedcomm as fc
from fusedcomm.checkpoint import background
from fusedcomm.checkpoint.storage import parts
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
    failed_save()
    job.done = job.load(folder)
    assert job.done == 1
    handle = failed_save()
    job.save(folder)
    check(refusal(handle.wait))


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_error_reaches_every_handle_and_does_not_cost_the_next_save(culprit, tmp_path):
    ranks.run(2, _fails, tmp_path, culprit)
    assert_holds(tmp_path, 2, [2])
    assert_tidy(tmp_path, 2)


def _outcomes(rank, world, root):
    job = Job(rank)
    for number in range(4):  # Each rank in turn moves the folder, as the only one that waits.
        handle = job.save(folder := root / f"{number}.tmp", wait=False)
        if rank == number % world:
            handle.wait()
            folder.rename(root / str(number))
        torch.distributed.barrier()
        handle.wait()
        assert not folder.exists()

    # Rank 1 can change nothing in the folder, and rank 0's disk is slow.
    denied = mock.Mock(side_effect=PermissionError(errno.EACCES, "Permission denied"))
    broken = mock.patch.multiple(os, unlink=denied, rmdir=denied, replace=denied)
    with broken if rank else held_disk():
        said = refusal(job.save(root / "0", wait=False).wait, 20)
    assert "on rank 1: Permission denied" in said, said

    with mock.patch.object(os, "open", denied if rank else os.open):  # Nor in the store.
        handle = job.save(root / "0", wait=False)
    assert "on rank 1: Permission denied" in refusal(handle.done)

    with mock.patch.object(background, "SILENCE_SECONDS", 0.5), held_disk():
        handle = job.save(root / "without a store", wait=False)
        handle._board._store = None
    handle.wait(20)


def test_the_outcome_reaches_all_ranks_whatever_becomes_of_the_folder_or_the_store(tmp_path):
    ranks.run(2, _outcomes, tmp_path)
    for name in (*"0123", "without a store"):
        assert_holds(tmp_path / name, 2, [1])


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


def test_the_exit_waits_for_the_save_and_fails_if_nobody_has_seen_its_error(tmp_path):
    start = """
        import atexit, time
        from fusedcomm.checkpoint.storage import parts
        from tests.checkpoint.jobs import Job
        atexit.register(print, "an earlier handler has run")
        write, job = parts.write, Job(rank)
        parts.write = lambda *args: (time.sleep(0.5 * rank), write(*args))[1]
        def failing():
            parts.write = None if rank else write
            handle = job.save(path, wait=False)
            handle._join()
            parts.write = write
            return handle
    """
    endings = {
        "returns": (0, "job.save(path, wait=False)"),
        "raises": (1, "job.save(path, wait=False); 1 / 0"),
        "unseen": (1, "failing(); job.save(path)"),
        "seen on one rank": (
            0,
            "handle = failing()\ntry: rank and handle.wait()\nexcept fc.InputError: pass\n"
            "job.save(path)",
        ),
    }
    sources = {
        name: f"path = {str(tmp_path / name)!r}\n{textwrap.dedent(start)}\n{ending}"
        for name, (_, ending) in endings.items()
    }
    for name, outcomes in ranks.run_scripts(2, sources).items():
        for status, said in outcomes:
            assert status == endings[name][0] and "an earlier handler has run" in said, outcomes
            assert ("exiting with status 1" in said) == (name == "unseen"), said
        assert_holds(tmp_path / name, 2, [1])
