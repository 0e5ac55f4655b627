"""A save holds one whole step, wherever a signal or an exception finds the ranks."""

import contextlib
import itertools
import os
import random
import signal
import sys
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.checkpoint import steps
from tests.checkpoint import reference
from tests.checkpoint.jobs import Job, assert_holds
from tests.support import ranks
from tests.training.harness import MODES, quick_plans

TIMEOUT = 60


class Handler:
    """Saves on SIGUSR1, and lets the program go on."""

    def __init__(self, job, root):
        self.job, self.root, self.outcomes = job, root, []
        signal.signal(signal.SIGUSR1, self)

    def __call__(self, *_):
        began, outcome = time.monotonic(), "saved"
        try:
            self.job.save(self.root / str(len(self.outcomes)))
        except fc.FusedCommError as error:
            outcome = str(error)
        assert time.monotonic() - began < TIMEOUT / 2, outcome
        self.outcomes.append(outcome)


@contextlib.contextmanager
def at_call(wanted, action):
    """Run it once, at the first call for which `wanted(code)` holds."""

    def look(frame, event, _):
        if event == "call" and wanted(frame.f_code):
            sys.setprofile(None)
            action()

    sys.setprofile(look)
    try:
        yield
    finally:
        sys.setprofile(None)


def at_random_moments(rank, world, device, root, modes, count):
    """One rank is struck at a drawn call of a step, and the others wherever they are then."""
    pids, outcomes = [None] * world, {}
    dist.all_gather_object(pids, os.getpid())
    steps._PATIENCE_SECONDS = 0.2 if device == "cpu" else 1.0
    warnings.filterwarnings("error", "fusedcomm")  # Such as that a save has cost the overlap.

    def strike():
        for pid in sorted(pids, key=os.getpid().__eq__):
            os.kill(pid, signal.SIGUSR1)
        time.sleep(0)

    for mode in modes:
        job, calls = Job(rank, mode, 6, device, TIMEOUT), itertools.count()
        handler, pick = Handler(job, root / mode), random.Random(mode)
        with at_call(lambda _: next(calls) < 0, None):  # noqa: B023
            job.train(1)
        total = next(calls)
        for number in range(count):
            dist.barrier()
            left = itertools.count(int(total * (number + pick.random()) / count), -1)
            with at_call(lambda _: rank == number % world and not next(left), strike):  # noqa: B023
                job.train(1)
            if rank == number % world and len(handler.outcomes) == number:
                strike()
            while len(handler.outcomes) == number:
                time.sleep(0.005)
        assert reference.assert_whole(job.state(), world) == job.done
        outcomes[mode] = handler.outcomes
        fc.release(job.model)
    return outcomes


def assert_saved_or_refused(root, by_rank):
    """Returns how many were saved in each mode."""
    saved = dict.fromkeys(by_rank[0], 0)
    for mode in saved:
        for number, said in enumerate(zip(*(each[mode] for each in by_rank))):
            assert all(each.startswith(("saved", "nothing was saved")) for each in said), said
            folder = root / mode / str(number)
            assert folder.exists() == ("saved" in said), said
            if "saved" in said:
                step = reference.assert_whole(reference.loaded(folder)[1], len(by_rank))
                assert step - 7 - number in (0, 1)
                saved[mode] += 1
    return saved


def test_a_handler_saves_a_whole_step_or_refuses_and_training_goes_on(tmp_path):
    by_rank = ranks.run(2, at_random_moments, "cpu", tmp_path, list(MODES), 8)
    saved = assert_saved_or_refused(tmp_path, by_rank)
    assert all(saved.values()) and sum(saved.values()) < 8 * len(MODES), by_rank


def _both_sides(rank, world, root):
    for mode in ("replicated", "replicated, overlap", "parameters"):
        job = Job(rank, mode, 6)
        job.optimizer.zero_grad()
        reference.loss(job.model, 6, rank).backward()
        if rank == 0:
            job.optimizer.step()
        if mode != "parameters":
            job.save(root / mode)
            continue
        for call in (job.state, lambda: job.save(root / "shards")):  # noqa: B023
            with pytest.raises(fc.MismatchError, match=r"steps: .* is 7 on rank 0; 6 on rank 1"):
                call()
        if rank:
            job.optimizer.step()
        job.save(root / mode)

    model, optimizer = reference.build()  # Of this optimizer's steps nothing is known.
    with quick_plans():
        fc.parallelize(model, None)
    reference.loss(model, 0, rank).backward()
    if rank == 0:
        optimizer.step()
    fc.save_checkpoint(root / "unknown", model, optimizer)


def test_ranks_on_both_sides_of_a_step(tmp_path):
    ranks.run(2, _both_sides, tmp_path)
    found = {f.name: reference.assert_whole(reference.loaded(f)[1], 2) for f in tmp_path.iterdir()}
    assert found == {"replicated": 7, "replicated, overlap": 7, "parameters": 7, "unknown": 1}


def _absent(rank, world, root):
    steps._PATIENCE_SECONDS, outcomes = 0.1, []
    for mode in ("replicated", "parameters"):
        job = Job(rank, mode, timeout=TIMEOUT)
        handler = Handler(job, root / mode)
        if rank:  # Rank 0 is in a call that no handler can interrupt.
            signal.raise_signal(signal.SIGUSR1)
        dist.barrier()
        job.train(1)
        outcomes += handler.outcomes
    job = Job(rank, "replicated", timeout=TIMEOUT)
    handler, steps._PATIENCE_SECONDS = Handler(job, root / "mixed"), 1.0
    signal.raise_signal(signal.SIGUSR1) if rank else job.save(root / "mixed" / "0")
    return outcomes + handler.outcomes


def test_a_rank_that_the_signal_misses_is_not_waited_for(tmp_path):
    alone, shards, mixed = ranks.run(2, _absent, tmp_path)[1]
    assert alone == mixed == "saved" and "rank 0 did not save too within" in shards
    assert_holds(tmp_path / "replicated" / "0", 2, [1]), assert_holds(tmp_path / "mixed/0", 2, [1])


@pytest.fixture
def usr1():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def test_a_signal_during_a_save_is_handled_after_it(usr1, tmp_path):
    job = Job(0)
    handler = Handler(job, tmp_path)
    with at_call(lambda code: code.co_name == "on_all", usr1):
        job.save(tmp_path / "routine")
    assert handler.outcomes == ["saved"] and signal.getsignal(signal.SIGUSR1) is handler
    assert_holds(tmp_path / "routine", 1, [1]), assert_holds(tmp_path / "0", 1, [1])


@pytest.mark.parametrize("mode", ["replicated, overlap", "parameters"])
def test_a_handler_saves_from_inside_a_closure(mode, usr1, tmp_path):
    """As Lightning's does when SLURM is about to end the job."""
    job = Job(0, mode, 6)
    handler = Handler(job, tmp_path)

    def closure():
        job.optimizer.zero_grad()
        usr1()
        with at_call(lambda code: code.co_name == "accumulated", usr1):
            reference.loss(job.model, 6, 0).backward()

    job.optimizer.step(closure)
    assert handler.outcomes == ["saved"] * 2
    assert reference.assert_whole(job.state(), 1) == 7
    assert_holds(tmp_path / "0", 1, [6]), assert_holds(tmp_path / "1", 1, [6])


def test_a_handler_that_has_replaced_itself_is_known_and_a_step_hook_is_none(usr1, tmp_path):
    job = Job(0, "replicated")

    def once(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        for call in (job.state, lambda: job.save(tmp_path / "torn")):
            with pytest.raises(fc.FusedCommError, match="its optimizer was changing"):
                call()

    signal.signal(signal.SIGUSR1, once)
    with mock.patch.object(torch.Tensor, "addcdiv_", lambda *_, **__: usr1()):
        job.train(1)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN
    job = Job(0, "replicated")
    job.optimizer.register_step_post_hook(lambda *_: job.save(tmp_path / "hooked"))
    job.train(1)
    assert reference.assert_whole(reference.loaded(tmp_path / "hooked")[1], 1) == 2


@pytest.mark.parametrize("mode", ["replicated", "optimizer"])
def test_a_step_that_an_exception_has_cut_short_is_not_saved_until_a_load(mode, tmp_path):
    job = Job(0, mode)
    job.save(tmp_path)
    broken = mock.patch.object(torch.Tensor, "addcdiv_", side_effect=KeyboardInterrupt)
    with broken, pytest.raises(KeyboardInterrupt):
        job.train(1)
    for call in (job.state, lambda: job.save(tmp_path)):
        with pytest.raises(fc.FusedCommError, match="cut an optimizer's step short"):
            call()
    job.done = job.load(tmp_path)
    job.train(1)
    job.save(tmp_path)
    assert_holds(tmp_path, 1, [2])


def _two_optimizers(rank, **options):
    model = reference.build()[0]
    halves = [list(model.parameters())[at::2] for at in (0, 1)]
    with quick_plans(1):
        optimizers = fc.parallelize(model, list(map(reference.adamw, halves)), **options)[1]
        for step in range(7):
            model.zero_grad()
            reference.loss(model, step, rank).backward()
            for optimizer in optimizers[: 1 if step == 6 else 2]:
                optimizer.step()
    return model, optimizers


def test_a_handler_between_two_optimizers_refuses(usr1, tmp_path):
    model, optimizers = _two_optimizers(0)
    signal.signal(signal.SIGUSR1, lambda *_: fc.save_checkpoint(tmp_path, model, optimizers))
    with pytest.raises(fc.FusedCommError, match="after one optimizer's step, and before another"):
        usr1()
    optimizers[1].step()
    usr1()
    assert (tmp_path / "checkpoint.json").exists()


def _lost_between(rank, world, folder):
    model, optimizers = _two_optimizers(rank)
    dist.barrier()
    if rank:
        ranks.die()
    with pytest.raises(fc.FusedCommError, match="rank 1 has died"):
        fc.state_dict(model), fc.save_safetensors(model, folder)
    with pytest.raises(fc.FusedCommError, match="rank 1 has died"):
        optimizers[1].step()
    calls = (fc.state_dict, fc.release, lambda model: fc.save_checkpoint(folder, model, optimizers))
    for call in calls:
        with pytest.raises(fc.FusedCommError, match=r"step (was cut )?short"):
            call(model)


def test_a_rank_that_is_lost_between_two_optimizers_leaves_no_half_step_as_good(tmp_path):
    ranks.run(2, _lost_between, tmp_path, lost=[1])
