"""Predictions and plans for loops that clip or accumulate."""

from dataclasses import replace

import pytest

from fusedcomm.planning.builtin import builtin_profile
from fusedcomm.planning.plan import Plan, PlanError
from fusedcomm.planning.profile import Link, Profile
from fusedcomm.planning.search import search
from fusedcomm.planning.simulate import lower_bound, simulate, tune_ddp
from tests.planning.profiles import MODES, chain, drawn, written

SLOW = {"all_reduce": Link(0, 250)}  # A layer takes 4 s, and each half 2 s.


@pytest.mark.parametrize(
    ("changes", "unhalved", "seconds"),
    [
        # First halves end at 4, 6 and 8, and second halves at 10, 12 and 14. One layer is left.
        ({"links": SLOW}, 0, 15),
        # c takes until 6, the first halves until 10, and the second until 12 and 14.
        ({"links": SLOW}, 1, 16),
        # Only a's two halves hold up the pass.
        ({}, 0, 10),
        ({"passes": 3}, 0, 28),
    ],
)
def test_steps_that_can_be_worked_out_on_paper(changes, unhalved, seconds):
    plan = replace(written("x:c x:b x:a"), unhalved=unhalved)
    prediction = simulate(plan, chain(clips=True, **changes), overlap_forward=True)
    assert prediction.step_seconds == pytest.approx(seconds)


@pytest.mark.parametrize(("shard", "overlap"), MODES)
def test_no_plan_beats_the_bound(shard, overlap):
    for seed in range(60):
        profile = drawn(seed, 2 + seed % 15, odd=shard != "parameters")
        profile = replace(profile, clips=True, passes=1 + seed % 3)
        plan = replace(Plan.random(profile, seed, shard=shard), unhalved=seed % 4)
        step = simulate(plan, profile, overlap_forward=overlap).step_seconds
        assert lower_bound(profile, shard=shard, overlap_forward=overlap) <= step * (1 + 1e-9)


@pytest.mark.parametrize("model", ["resnet50", "gpt2", "encoder"])
@pytest.mark.parametrize("wire", [0.3, 0.7, 1.3, 4])
def test_a_clipping_loop_is_never_planned_slower_than_tuned_ddp(model, wire):
    sizes = builtin_profile(model, world=2, bytes_per_second=1, compute_seconds=1).parameters
    rate = sum(p.nbytes for p in sizes) / wire
    profile = builtin_profile(model, world=2, bytes_per_second=rate, compute_seconds=1)
    profile = replace(profile, clips=True)
    ours = simulate(search(profile, overlap_forward=True), profile, overlap_forward=True)
    assert ours.step_seconds <= tune_ddp(profile)[1].step_seconds * 1.002


def test_all_reduces_go_whole_where_first_halves_would_leave_the_link_idle():
    profile = builtin_profile("resnet50", world=2, bytes_per_second=1e8, compute_seconds=1)
    profile = replace(profile, clips=True)
    plan = search(profile, overlap_forward=True)
    ours, halved = (
        simulate(each, profile, overlap_forward=True).step_seconds
        for each in (plan, replace(plan, unhalved=0))
    )
    assert ours < 0.97 * halved
    assert Plan.from_json(plan.to_json()).unhalved == plan.unhalved > 0
    assert plan.fingerprint != replace(plan, unhalved=0).fingerprint


@pytest.mark.parametrize("changes", [{"clips": "yes"}, {"passes": 0}, {"passes": 1.5}])
def test_a_wrong_habit_is_named(changes):
    with pytest.raises(PlanError, match=next(iter(changes))):
        Profile.from_json(chain(clips=True).to_json() | changes)
