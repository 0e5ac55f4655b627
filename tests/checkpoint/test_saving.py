"""A save replaces the last one only when it is whole, whatever happens to a disk or a rank."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import safetensors
import torch

import fusedcomm as fc
from fusedcomm.checkpoint import background
from fusedcomm.checkpoint.storage import parts
from tests.checkpoint.jobs import Job, assert_holds, assert_tidy, on_first, refusal
from tests.support import ranks


def _save_and_wait(job, folder, wait, **options):
    if handle := job.save(folder, wait=wait, **options):
        handle.wait()


def _apart(rank, world, mode, root):
    job, good = Job(rank, mode), root / "0" / "saved"
    job.save(good)
    job.train(1)
    on_first(shutil.copytree, root / "0", root / "1")  # So rank 1 sees a checkpoint there too.
    os.chdir(root / str(rank))
    paths = ["saved", f"{good}{'-other' * rank}", f"{good}{'-other' * (1 - rank)}"]
    if sys.platform == "linux":  # The same text on both ranks, as with a disk on each machine.
        paths.append("/proc/self/cwd/saved")
    for path, wait in itertools.product(paths, (True, False)):
        said = refusal(job.save, path, wait=wait)
        assert "on rank 1" in said and "same path, on a file system that they share" in said, said
    assert "rank 1" in refusal(job.load, f"{good}{'-other' * rank}")


@pytest.mark.parametrize("mode", ["replicated", "optimizer"])
def test_a_folder_that_is_not_shared_or_paths_that_differ(mode, tmp_path):
    ranks.run(2, _apart, mode, tmp_path)
    for folder in (tmp_path / "0" / "saved", tmp_path / "1" / "saved"):
        assert_holds(folder, 2, [1])
        assert_tidy(folder, 2)


def _one_way(rank, world, folder):
    """Rank 1 sees what rank 0 writes, but its own file goes elsewhere, as on an overlay."""
    job, write = Job(rank), parts.write
    job.save(folder / "saved")
    job.train(1)
    if rank:
        parts.write = lambda file, *rest: write(folder / file.name, *rest)
    for wait in (True, False):
        said = refusal(_save_and_wait, job, folder / "saved", wait)
        assert "rank-1.safetensors is missing" in said, said


def test_a_file_that_rank_0_cannot_see(tmp_path):
    ranks.run(2, _one_way, tmp_path)
    assert_holds(tmp_path / "saved", 2, [1])


@pytest.fixture
def small_disk(tmp_path):
    """256 KiB of tmpfs, in a mount namespace that ends with the process that holds it."""
    script = 'mount -t tmpfs -o size=256k none "$0" && echo mounted && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs the right to make a mount namespace")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def _leave_free(disk, pages):
    (disk / "filler").write_bytes(b"")
    found = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes((found.f_bavail - pages) * found.f_frsize))


def _ever_more_room(rank, world, disk, wait):
    """So the disk runs out at each file of the save in turn."""
    job, folder, errors = Job(rank), disk / "saved", []
    job.save(folder)
    saved = job.state()
    for pages in itertools.count():
        job.train(1)
        on_first(_leave_free, disk, pages)
        try:
            _save_and_wait(job, folder, wait)
            return errors, job.done
        except fc.InputError as error:
            errors.append(str(error))
        torch.distributed.barrier()
        assert [each.is_dir() for each in folder.iterdir()].count(True) == 1
        job.done = job.load(folder)
        job.assert_has(saved)


@pytest.mark.parametrize("wait", [True, False])
def test_a_full_disk(wait, small_disk):
    for errors, step in ranks.run(2, _ever_more_room, small_disk, wait):
        assert len(errors) >= 4 and step == 2
        for said in errors:
            assert "No space left on device" in said and str(small_disk) in said, said
    assert_holds(small_disk / "saved", 2, [2])
    assert_tidy(small_disk / "saved", 2)


def test_the_room_that_a_killed_save_took_is_used_again(small_disk):
    job, folder = Job(0), small_disk / "saved"
    job.save(folder)
    (killed := folder / f"save-{'0' * 32}").mkdir()
    (killed / "checkpoint.json").touch()
    _leave_free(killed, 0)
    job.save(folder)
    assert_tidy(folder, 1)


def _die_at_stage(stage):
    """Before the `stage`-th change to the disk, or in the middle of it if it is the tensors."""
    stages, serialize, thread = itertools.count(), safetensors.serialize_file, "fusedcomm-disk"

    def reach(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if changes and threading.current_thread().name == thread and next(stages) == stage:
            ranks.die()

    def half(specs, file, metadata):
        serialize(specs, file, metadata)
        if next(stages) == stage:
            os.truncate(file, file.stat().st_size // 2)
            ranks.die()

    sys.addaudithook(reach)
    safetensors.serialize_file = half


def _killed(rank, world, folder, wait, culprit, stage):
    """The survivor returns whether its save returned, and whether the culprit got through it."""
    background.SILENCE_SECONDS = background._STALE_SECONDS = 0.1
    job = Job(rank, steps=0)
    job.done = job.load(folder)
    job.train(1)
    if rank == culprit:
        _die_at_stage(stage)
        _save_and_wait(job, folder, wait)
        (folder.parent / "through").touch()
        return None
    with contextlib.suppress(fc.FusedCommError):
        _save_and_wait(job, folder, wait)
        return True
    return False


def _first_save(rank, world, folder):
    Job(rank).save(folder)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_is_killed_at_every_stage(culprit, wait, tmp_path):
    ranks.run(2, _first_save, tmp_path / "first")
    steps, left_over, job = [], 0, Job(0)
    for stage in itertools.count():
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(stage))
        returned = ranks.run(2, _killed, folder, wait, culprit, stage, lost=[culprit])[1 - culprit]
        steps.append(assert_holds(folder, 2, [2] if returned else [1, 2]))
        left_over += len(list(folder.iterdir())) > 2
        job.save(folder)
        assert_tidy(folder, 1)
        if (tmp_path / "through").exists():
            break
    assert steps == sorted(steps) and (steps[0], steps[-1]) == (1, 2)
    assert len(steps) > (4 if culprit else 15) and (culprit or left_over)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_what_a_power_cut_needs_is_synced_before_each_step_that_relies_on_it(tmp_path):
    job, events = Job(0), []
    job.save(tmp_path)
    old = next(tmp_path.glob("save-*"))

    def noting(module, name, subject):
        def call(*args, real=getattr(module, name), **kwargs):  # noqa: B008
            events.append((name, Path(subject(*args))))
            return real(*args, **kwargs)

        return mock.patch.object(module, name, call)

    with (
        noting(os, "fsync", lambda descriptor: os.readlink(f"/proc/self/fd/{descriptor}")),
        noting(os, "replace", lambda _, target: target),
        noting(shutil, "rmtree", lambda folder: folder),
    ):
        job.save(tmp_path)
    new = next(tmp_path.glob("save-*"))
    commit = events.index(("replace", tmp_path / "checkpoint.json"))
    files = {("fsync", file) for file in (*new.iterdir(), new / "checkpoint.json")}
    assert files <= set(events[: commit - 2])
    assert events[commit - 2 : commit] == [("fsync", new), ("fsync", tmp_path)]
    assert ("fsync", tmp_path) in events[commit : events.index(("rmtree", old))]


def test_a_mount_that_cannot_sync_a_folder(tmp_path):
    job = Job(0)

    def failing(kind, number):
        def fsync(descriptor):
            if kind(os.fstat(descriptor).st_mode):
                raise OSError(number, os.strerror(number))

        return mock.patch.object(os, "fsync", fsync)

    with failing(stat.S_ISDIR, errno.EINVAL):
        job.save(tmp_path), job.save(tmp_path, wait=False).wait()
    assert_tidy(tmp_path, 1)
    for kind, number in ((stat.S_ISDIR, errno.EIO), (stat.S_ISREG, errno.EINVAL)):
        with failing(kind, number):
            assert os.strerror(number) in refusal(job.save, tmp_path, extra="lost")
    assert job.load(tmp_path) == 1


def _slow_disk(rank, world, folder):
    job, write = Job(rank, timeout=2), parts.write
    background.SILENCE_SECONDS = 0
    if rank:
        parts.write = lambda *args: (time.sleep(3), write(*args))[1]
    other = Job(rank, timeout=2).save(folder / "behind", wait=False)
    job.save(folder / "blocking")
    other.wait()


def test_a_disk_may_be_slower_than_the_timeout(tmp_path):
    ranks.run(2, _slow_disk, tmp_path)
    for name in ("behind", "blocking"):
        assert_holds(tmp_path / name, 2, [1])


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    job = Job(0)
    (tmp_path / "save-mine").mkdir()
    (tmp_path / "checkpoint.json").write_text('{"epoch": 3}')
    assert "is not from fc.save_checkpoint" in refusal(job.save, tmp_path)
    (tmp_path / "checkpoint.json").rename(tmp_path / "notes.json")
    job.save(tmp_path), job.save(tmp_path)
    assert (tmp_path / "save-mine").exists() and (tmp_path / "notes.json").exists()
