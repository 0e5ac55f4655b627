"""After a rank is lost, a survivor saves all of a step or none of it, or says why it cannot."""

import itertools
import time
import warnings
from unittest import mock

import pytest
import torch

import fusedcomm as fc
from fusedcomm.runtime import slow_io
from fusedcomm.training.api import training_state
from tests.checkpoint import reference
from tests.checkpoint.jobs import await_file
from tests.support import ranks
from tests.training.harness import MODES, quick_plans

STEPS = 6  # Before the fault. By then the plan is followed.


class Counting(torch.optim.Optimizer):
    """It counts its steps in its group, as many do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=group["lr"] / group["steps"])


class Loop:
    def __init__(self, rank, mode, clips=False, optimizer=reference.adamw, device="cpu", **options):
        self.rank, self.clips, self.done, self.device = rank, clips, 0, device
        self.model, self.optimizer = reference.build(optimizer, device)
        options = options | (
            {"declare": {Counting: "per-parameter"}} if optimizer is Counting else {}
        )
        with quick_plans(4 if clips else 1):
            fc.parallelize(self.model, self.optimizer, **{"timeout": 60, **MODES[mode], **options})
            self.train(STEPS)
        self.parallel = training_state(self.model)
        fc.synchronize(self.model)
        fc.barrier()

    def backward(self):
        self.optimizer.zero_grad()
        reference.loss(self.model, self.done, self.rank, self.device).backward()

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            reference.update(self.model, self.optimizer, self.clips)
            self.done += 1

    def save(self, folder, **options):
        return fc.save_checkpoint(folder, self.model, self.optimizer, extra=self.done, **options)

    def await_failure(self):
        session = self.parallel.session
        with session.changed:
            assert session.changed.wait_for(lambda: session.failure, 60)


def _doom(loop, rank, culprit, point):
    """The culprit launches `point` transfers of the next step, and lets those arrive."""
    engine = loop.parallel.session.engine
    if rank == culprit:
        launch, count = engine.launch, itertools.count()

        def launch_or_die(transfer):
            if next(count) == point:
                time.sleep(0.15)
                ranks.die()
            launch(transfer)

        engine.launch = launch_or_die


def _die_at(rank, world, folder, culprit, point, *settings):
    loop = Loop(rank, *settings, undoable=True)
    _doom(loop, rank, culprit, point)
    undo = loop.parallel.deferred.undo
    put_back, ahead = undo.put_back, []
    undo.put_back = lambda torn: (ahead.append(len(undo._states)), put_back(torn))
    with pytest.raises(fc.FusedCommError, match=f"rank {culprit} has died"):
        loop.train(3)
    dropped = fc.dropped_steps(loop.model)
    loop.done -= dropped
    loop.save(folder)
    return loop.done, dropped, any(ahead), loop.parallel.deferred.grads.halved


@pytest.mark.parametrize(
    ("mode", "clips", "optimizer"),
    [
        ("replicated, overlap", False, reference.adamw),
        ("replicated, overlap", True, reference.adamw),
        ("replicated, overlap", False, Counting),
        ("replicated", True, reference.adamw),
    ],
)
def test_a_peer_dies_at_each_transfer_of_a_step(mode, clips, optimizer, tmp_path):
    expected, seen = reference.states(2, STEPS + 2, clips, optimizer), []
    stride = 1 if "overlap" in mode and optimizer is not Counting else 2
    for point in itertools.count(0, stride):
        folder, culprit = tmp_path / str(point), point % 2
        arguments = folder, culprit, point, mode, clips, optimizer
        seen.append(ranks.run(2, _die_at, *arguments, lost=[culprit])[1 - culprit])
        step, state = reference.loaded(folder, optimizer)
        assert step == seen[-1][0]
        reference.assert_state(state, expected[step])
        if step > STEPS:
            break
    _, dropped, stepped_ahead, halved = map(any, zip(*seen))
    assert dropped == stepped_ahead == ("overlap" in mode), seen
    assert halved == (clips and "overlap" in mode)


def _die_without_copies(rank, world, folder, point):
    loop = Loop(rank, "replicated, overlap")
    loop.save(folder)
    _doom(loop, rank, 1, point)
    with pytest.raises(fc.FusedCommError, match="rank 1 has died"):
        loop.train(3)
    loop.done -= fc.dropped_steps(loop.model)
    try:
        loop.save(folder)
    except fc.FusedCommError as error:
        assert "undoable=True" in str(error)
        with pytest.raises(fc.FusedCommError):
            fc.release(loop.model)
        return STEPS, True
    return loop.done, False


def test_by_default_half_a_step_is_refused_and_the_last_save_stays(tmp_path):
    expected, refusals = reference.states(2, STEPS + 2, False), []
    for point in itertools.count(0, 2):
        folder = tmp_path / str(point)
        (wanted, refused), _ = ranks.run(2, _die_without_copies, folder, point, lost=[1])
        step, state = reference.loaded(folder)
        assert step == wanted
        reference.assert_state(state, expected[step])
        refusals.append(refused)
        if refused or step > STEPS:
            break
    assert refusals[-1] and not refusals[0]


def test_several_survivors_leave_one_save(tmp_path):
    arguments = tmp_path, 0, 2, "replicated, overlap"
    steps = [found[0] for found in ranks.run(4, _die_at, *arguments, lost=[0])[1:]]
    step, state = reference.loaded(tmp_path)
    assert step in steps and len(list(tmp_path.iterdir())) == 2
    reference.assert_state(state, reference.states(4, step, False)[step])


def _lose_the_peer_after(action, rank, folder, mode="replicated, overlap", **options):
    """The peer takes no part in `action`."""
    loop = Loop(rank, mode, **options)
    if rank:
        await_file(folder / "go")
        ranks.die()
    action(loop)
    (folder / "go").touch()
    return loop


def _uncorrected(rank, world, folder):
    loop = _lose_the_peer_after(lambda loop: loop.train(1), rank, folder)
    loop.await_failure()
    for _ in ("before the program has had the error", "and after"):
        with pytest.raises(fc.FusedCommError, match=r"rank 1 has died.*its last step was dropped"):
            loop.save(folder / "saved")
    assert not (folder / "saved").exists()
    loop.done -= fc.dropped_steps(loop.model)
    assert loop.save(folder / "saved", wait=False).done()
    with pytest.raises(fc.FusedCommError, match="rank 1 has died"):
        loop.optimizer.step()  # It would take this rank's own gradients.
    assert fc.dropped_steps(loop.model) == 1


def test_a_count_that_may_be_one_too_high_is_never_saved(tmp_path):
    ranks.run(2, _uncorrected, tmp_path, lost=[1])
    expected = STEPS, reference.states(2, STEPS, False)[STEPS]
    reference.assert_state(reference.loaded(tmp_path / "saved"), expected)


def _step_raises(rank, world, folder):
    aliases = []  # So `step` has to wait for this weight.

    def backward(loop):
        aliases.append(loop.model.first.weight.data)
        loop.backward()

    loop = _lose_the_peer_after(backward, rank, folder)
    with pytest.raises(fc.FusedCommError), warnings.catch_warnings(action="ignore"):
        loop.optimizer.step()
    assert fc.dropped_steps(loop.model) == 0
    loop.save(folder / "saved")


def _unnoticed(rank, world, folder):
    loop = Loop(rank, "replicated")
    if rank:
        time.sleep(0.3)
        ranks.die()
    loop.save(folder / "saved")
    with pytest.raises(fc.FusedCommError, match="rank 1 has died"):
        loop.train(1)


@pytest.mark.parametrize("function", [_step_raises, _unnoticed])
def test_a_count_that_is_right_stays_so(function, tmp_path):
    ranks.run(2, function, tmp_path, lost=[1])
    expected = STEPS, reference.states(2, STEPS, False)[STEPS]
    reference.assert_state(reference.loaded(tmp_path / "saved"), expected)


def _refused(rank, world, folder, why):
    path, mode = folder / "saved", "optimizer" if why == "hold a part" else "replicated"
    loop = Loop(rank, mode)
    loop.save(path)
    loop.backward()
    if why == "cut short":
        broken = mock.patch.object(torch.Tensor, "addcdiv_", side_effect=MemoryError)
        with broken, pytest.raises(MemoryError):
            loop.optimizer.step()
    if rank:
        await_file(folder / "go")
        ranks.die()
    (folder / "go").touch()
    loop.await_failure()
    if why == "another job":
        (folder / "lost").touch()
        await_file(folder / "resumed")
    before = (path / "checkpoint.json").read_text()
    with pytest.raises(fc.FusedCommError, match=f"rank 1 has died.*cannot save alone: .*{why}"):
        loop.save(path)
    assert (path / "checkpoint.json").read_text() == before
    if why == "cut short":
        with pytest.raises(fc.FusedCommError, match=r"fc\.release: .* cut short on this rank"):
            fc.release(loop.model)


def _another_job(folder):
    await_file(folder / "lost")
    model, optimizer = fc.parallelize(*reference.build())
    fc.load_checkpoint(folder / "saved", model, optimizer)
    fc.save_checkpoint(folder / "saved", model, optimizer, extra=STEPS)
    (folder / "resumed").touch()


@pytest.mark.parametrize("why", ["hold a part", "cut short", "another job"])
def test_a_survivor_that_would_do_harm_is_refused(why, tmp_path):
    other = slow_io.start(lambda: why == "another job" and _another_job(tmp_path))
    ranks.run(2, _refused, tmp_path, why, lost=[1])
    other.result(60)
    expected = STEPS, reference.states(2, STEPS, False)[STEPS]
    reference.assert_state(reference.loaded(tmp_path / "saved"), expected)


def _parted(rank, world, folder):
    loop = Loop(rank, "replicated")
    with pytest.raises(fc.MismatchError):
        loop.backward() if rank else loop.train(1)
        loop.train(3)
    with pytest.raises(fc.MismatchError, match="may have come to different weights"):
        loop.save(folder)


def test_ranks_that_have_parted_do_not_save(tmp_path):
    ranks.run(2, _parted, tmp_path)
    assert not list(tmp_path.iterdir())
