"""Every other rank's error begins with the rank at fault, and says where that was."""

import gc
import os
import re
import socket
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.runtime.work import FlatWork
from fusedcomm.training.api import training_state
from fusedcomm.transport.backends.gloo_groups import _polite_threads
from tests.support import ranks
from tests.training.harness import MODES, Run, quick_plans

USES = [*MODES, "scheduler", "ragged", "all_reduce"]
STEPS = 6
TIMEOUT = 1.5


def prepare(rank, world, use, device="cpu", timeout=TIMEOUT):
    """Runs STEPS steps, and returns what runs another. The short timeout starts only then."""
    session, tensor = None, torch.ones(3, device=device)
    if use in MODES:
        run = Run(rank, world, MODES[use], device)
        with quick_plans(0):
            model, optimizer = run.build()
            batch = run.batch(0)
            run.batch = lambda *_: batch  # An upload would block the host behind a lost collective.
            run.train(model, optimizer, steps=range(STEPS))
        fc.synchronize(model)
        session, step = (
            training_state(model).session,
            lambda: run.train(model, optimizer, steps=[0]),
        )
    elif use == "scheduler":
        s = fc.Scheduler(timeout=60)
        session, step = s._session, lambda: s.all_reduce(tensor, name="loss").wait()
        for _ in range(STEPS + 1):  # Its steps end when the next begins.
            step()
    else:
        dist.all_reduce(torch.ones(1))
        group = dist.new_group(timeout=timedelta(seconds=2 * timeout))  # To connect too.
        call = fc.ragged.all_gather if use == "ragged" else fc.all_reduce
        (step := lambda: call(tensor, group=group))()
    if device != "cpu":
        torch.cuda.synchronize()
    dist.all_reduce(torch.ones(1))  # A barrier of ours would be the last operation.
    if session is not None:
        session.timeout = timeout
    return step


def error_of(step):
    with pytest.raises(fc.FusedCommError) as caught:
        for _ in range(10**4):
            step()
    return str(caught.value)


def check(said, use, culprit, fate):
    operation = {"scheduler": "'loss'", "ragged": "fc.ragged.all_gather"}.get(use, f"fc.{use}")
    where = f"step {STEPS}, " if use in [*MODES, "scheduler"] else ""
    where += "last operation: " + (
        r"the (all-reduce|reduce-scatter|gather|norms)" if use in MODES else operation
    )
    expected = rf"rank {culprit} {fate} \[host {re.escape(socket.gethostname())}, {where}"
    for rank, text in enumerate(said):
        assert rank == culprit or re.match(expected, text), (use, rank, text)


def _await_files(folder, others):
    while len(list(folder.iterdir())) < others:
        time.sleep(0.02)


def _stall(rank, world, folder, uses):
    said = []
    for number, use in enumerate(uses):
        (done := Path(folder, use)).mkdir(exist_ok=True)
        step = prepare(rank, world, use)
        said.append(_await_files(done, world - 1) if rank == number % world else error_of(step))
        (done / str(rank)).touch()
    return said


@pytest.mark.parametrize(
    ("world", "uses"), [(3, USES), (8, ["scheduler", "replicated", "parameters", "ragged"])]
)
def test_a_rank_that_sleeps(world, uses, tmp_path):
    for number, said in enumerate(zip(*ranks.run(world, _stall, tmp_path, uses))):
        check(said, uses[number], number % world, "has stalled")
        assert all(re.search(r"test_blame.py:\d+ in _await_files", s) for s in filter(None, said))


def _raise(step):
    ranks.exit_over(KeyError("no such batch"))


def _run_out_of_memory(step):
    error = torch.OutOfMemoryError("no room for 2 GiB")
    with mock.patch.object(FlatWork, "pack", side_effect=error), pytest.raises(fc.FusedCommError):
        step()
    time.sleep(100)


def _die_after_a_fork(step):
    if os.fork() == 0:  # As a DataLoader's worker, which holds gloo's sockets open.
        time.sleep(10)
        os._exit(0)
    ranks.die()


FAULTS = {
    "dies": (lambda _: ranks.die(), "has died"),
    "forks and dies": (_die_after_a_fork, "has died"),
    "freezes": (lambda _: ranks.freeze(), "is frozen or cannot be reached"),
    "raises": (_raise, "(raised|cancelled: it raised) KeyError: 'no such batch'"),
    "out of memory": (_run_out_of_memory, r"raised torch\.OutOfMemoryError: no room for 2 GiB"),
}


def _fault(rank, world, folder, port, use, fault, culprit):
    os.environ.update(ranks.launch_variables(rank, world, port))
    with _polite_threads():
        fc.init(backend="gloo", timeout=60)
        step = prepare(rank, world, use, timeout=TIMEOUT if fault == "freezes" else 60)
    if rank == culprit:
        FAULTS[fault][0](step)
    exits = fault in ("dies", "raises")
    time.sleep(0.3 * (rank == 1))  # One comes late, and finds that others have gone too.
    said = error_of(step)
    if exits and rank != 1:
        (folder / str(rank)).write_text(said)
        ranks.exit_over(fc.FusedCommError(said))
    if exits:  # It stays to see the others out, but hangs up as its exit would.
        dist.destroy_process_group()
        del step
        gc.collect()
        _await_files(folder, world - 2)
    return said


CASES = [
    (3, "replicated", "dies", 0),
    (3, "replicated, overlap", "raises", 2),
    (3, "replicated", "out of memory", 2),
    (3, "optimizer", "forks and dies", 2),
    (3, "parameters", "freezes", 0),
    (3, "scheduler", "raises", 0),
    (3, "ragged", "freezes", 2),
    (3, "all_reduce", "raises", 2),
    (8, "optimizer, overlap", "freezes", 5),
    (8, "scheduler", "freezes", 0),
    (8, "parameters", "dies", 6),
    (8, "ragged", "dies", 0),
    (8, "ragged", "raises", 3),
]
if os.environ.get("TEST_EVERY_FAULT"):
    CASES = [
        (world, use, fault, culprit)
        for world in (3, 8)
        for use in USES
        for fault in ("dies", "freezes", "raises")
        for culprit in (0, world - 1)
    ]


@pytest.mark.parametrize(("world", "use", "fault", "culprit"), CASES)
def test_a_rank_that_is_lost(world, use, fault, culprit, tmp_path):
    exits = fault in ("dies", "raises")
    lost = [rank for rank in range(world) if rank == culprit or (exits and rank != 1)]
    arguments = tmp_path, ranks.free_port(), use, fault, culprit
    said = ranks.run(world, _fault, *arguments, lost=lost, backend=None)
    for rank in set(lost) - {culprit}:
        said[rank] = (tmp_path / str(rank)).read_text()
    check(said, use, culprit, FAULTS[fault][1])


def _before_set_up(rank, world, port, fault, culprit):
    os.environ.update(ranks.launch_variables(rank, world, port))
    fc.init(backend="gloo", timeout=60)
    fc.barrier()
    if rank == culprit:
        FAULTS[fault][0](None)
    time.sleep(1 if rank == 0 else 0.2)  # By then, another has given up.
    return error_of(lambda: fc.Scheduler(timeout=TIMEOUT if fault == "freezes" else 100))


@pytest.mark.parametrize(("fault", "culprit"), [("raises", 2), ("dies", 0), ("freezes", 0)])
def test_a_rank_that_is_lost_before_set_up(fault, culprit):
    arguments = ranks.free_port(), fault, culprit
    said = ranks.run(3, _before_set_up, *arguments, lost=[culprit], backend=None, deadline=60)
    check(said, "barrier", culprit, FAULTS[fault][1])


def _one_after_another(rank, world, port, fault):
    os.environ.update(ranks.launch_variables(rank, world, port))
    fc.init(backend="gloo", timeout=60)
    fc.barrier()
    if rank == 3:
        FAULTS[fault][0](None)
    _await_loss(3)
    if rank == 2:  # As torchrun ends the ranks beside one that has failed.
        time.sleep(0.5)
        ranks.die()
    _await_loss(2)
    return error_of(fc.barrier)


def _await_loss(rank):
    with pytest.raises(RuntimeError):
        dist.recv(torch.empty(1), rank)


@pytest.mark.parametrize("fault", ["dies", "raises"])
def test_the_first_rank_to_be_lost_is_named_first(fault):
    said = ranks.run(4, _one_after_another, ranks.free_port(), fault, lost=[2, 3], backend=None)
    check(said[:2], "barrier", 3, FAULTS[fault][1])
    assert all("; rank 2 has died" in text for text in said[:2])


def _in_two_groups(rank, world, port):
    os.environ.update(ranks.launch_variables(rank, world, port))
    fc.init(backend="gloo", timeout=60)
    pair = dist.new_group([1, 3])
    if rank % 2:
        fc.barrier(group=pair)
    fc.barrier()
    if rank == 3:
        ranks.die()
    if rank == 1:  # It alone knew where rank 3 was, in the larger group too.
        ranks.exit_over(fc.FusedCommError(error_of(lambda: fc.barrier(group=pair))))
    _await_loss(1)
    return error_of(fc.barrier)


def test_a_rank_that_failed_over_another_group_is_not_blamed():
    said = ranks.run(4, _in_two_groups, ranks.free_port(), lost=[1, 3], backend=None)[::2]
    check(said, "barrier", 3, "has died")
    assert not any("rank 1 raised" in text for text in said)
