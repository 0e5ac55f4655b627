"""The search is told what the loop does, and the plan follows a loop or a link that changes."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.runtime import probe
from fusedcomm.training.autotune import replanning
from fusedcomm.training.grads.usage import GradUsage
from tests.support import ranks
from tests.training.clipping_loops import overlaps, sgd
from tests.training.harness import MODES, Run, assert_same, outcome, quick_plans
from tests.training.loops import OVERLAP


class Clock:
    """In place of `Moment`: a step takes `seconds`."""

    now, seconds = 0.0, 1.0

    def __init__(self, _):
        self.at = Clock.now = Clock.now + Clock.seconds

    def passed(self):
        return True

    def seconds_since(self, other):
        return self.at - other.at


def _steps_until_voted(periods):
    with mock.patch.object(replanning, "Moment", Clock):
        watcher = replanning.Voter(GradUsage(), torch.device("cpu"))
        for step, Clock.seconds in enumerate(periods):
            if watcher.votes(()) & replanning.NEW_PACE:
                return step
    return None


def test_only_a_lasting_change_of_pace_counts():
    assert _steps_until_voted([1.0] * 48 + [1.5] * 60) == 48 + 32
    assert _steps_until_voted([1.0] * 48 + [0.6] * 60) == 48 + 32
    assert _steps_until_voted([1.0] * 40 + [1.2] * 200) is None
    assert _steps_until_voted([1.0] * 48 + [9.0] * 20 + [1.0] * 100) is None
    assert _steps_until_voted([1.0, 1.0, 1.0, 60.0] * 50) is None  # An evaluation now and then.
    assert _steps_until_voted([0.001] * 40 + [0.002] * 500) is None  # For a second only.


def _slowing(rank, world, mode, given):
    """Only the last rank's clock shows it."""

    def loop(run):
        (model, optimizer), plans[:] = run.build(optimizer=lambda ps: torch.optim.SGD(ps, 0.01)), []
        for step in range(100):
            slow = step >= 24
            Clock.seconds = 3.0 if slow and rank == world - 1 else 1.0
            with mock.patch.object(probe, "measure", return_value=probe.Speed(1e-5, 1e4, 1e-5)):
                run.train(model, optimizer, steps=[step])
            if run.options and step in (23, 99):
                plans.append((fc.plan_of(model), fc.profile_of(model)))

    plans, options = [], dict(MODES[mode])
    expected, _ = outcome(loop, rank, world, None)
    if given:
        outcome(
            lambda run: (run.train(*run.build()), plans.append(fc.plan_of(run.model))),
            rank,
            world,
            options,
        )
        options["plan"] = plans[0]
    with mock.patch.object(replanning, "Moment", Clock):
        actual, said = outcome(loop, rank, world, options)
    assert_same(actual, expected)
    assert not said
    if given:
        assert [plan for plan, _ in plans] == [options["plan"]] * 2
    else:
        rates = [profile.link("reduce_scatter").bytes_per_second for _, profile in plans]
        assert rates[0] == pytest.approx(100 * rates[1])
    return plans[1][0].fingerprint


@pytest.mark.parametrize(
    ("mode", "given"),
    [(OVERLAP, False), ("optimizer", False), ("parameters", False), (OVERLAP, True)],
)
def test_the_link_is_measured_anew_when_the_pace_changes_unless_a_plan_was_given(mode, given):
    assert len(set(ranks.run(2, _slowing, mode, given))) == 1


def _accumulating(rank, world):
    for passes, clips in itertools.product((1, 3), (False, True)):
        run = Run(rank, world, MODES[OVERLAP])
        with quick_plans():
            model, optimizer = run.build(optimizer=sgd)
            for step in range(5):
                for left in reversed(range(passes)):
                    model.require_backward_grad_sync = not left
                    model(run.batch(step)).square().mean().backward()
                if clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        assert overlaps(run)
        assert (fc.profile_of(model).passes, fc.profile_of(model).clips) == (passes, clips)
        run.close()


def test_the_profile_says_whether_the_loop_clips_and_accumulates():
    ranks.run(2, _accumulating)


def _clipping_under_a_given_plan(rank, world):
    def loop(run):
        model, optimizer = run.build(optimizer=sgd)
        for step in range(30):
            model(run.batch(step)).square().mean().backward()
            if step >= 6:
                run.see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()
        assert overlaps(run)
        assert run.options is None or fc.plan_of(model) == plan

    first = Run(rank, world, MODES[OVERLAP])
    with quick_plans(4):
        first.train(*first.build())
    plan = fc.plan_of(first.model)
    first.close()
    actual, _ = outcome(loop, rank, world, {**MODES[OVERLAP], "plan": plan})
    assert_same(actual, outcome(loop, rank, world, None)[0])


def test_a_given_plan_stays_when_the_loop_begins_to_clip_and_the_overlap_comes_back():
    ranks.run(2, _clipping_under_a_given_plan)
