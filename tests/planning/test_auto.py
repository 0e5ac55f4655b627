import re

import pytest

from fusedcomm.planning.operation import KINDS
from fusedcomm.planning.plan import PlanError
from fusedcomm.planning.search import least_budget, search
from fusedcomm.planning.simulate import simulate
from tests.planning import rivals
from tests.planning.profiles import chain, changed, drawn


def chosen(profile, budget, overlap=False, **options):
    plan = search(profile, shard="auto", budget_bytes=budget, overlap_forward=overlap, **options)
    prediction = simulate(plan, profile, overlap_forward=overlap)
    assert budget is None or prediction.peak_bytes <= budget
    return plan, prediction.step_seconds


@pytest.mark.parametrize(("seed", "overlap"), [(0, False), (3, True)])
def test_it_is_within_two_percent_of_exhaustive_search(seed, overlap):
    profile = drawn(seed, 3, odd=seed % 2)
    plans = rivals.frontier(profile, overlap)
    for budget in rivals.budgets(plans, 0, (0.4, 1)):
        best = min(seconds for peak, seconds in plans if peak <= budget)
        assert chosen(profile, budget, overlap)[1] <= 1.02 * best


@pytest.mark.parametrize(("seed", "overlap"), [(1, False), (2, True)])
def test_it_is_never_behind_a_single_mode_that_fits(seed, overlap):
    profile = drawn(seed, 14, odd=seed % 2)
    plans = [search(profile, shard=shard, overlap_forward=overlap) for shard in KINDS]
    singles = [simulate(plan, profile, overlap_forward=overlap) for plan in plans]
    for budget in (singles[1].peak_bytes, singles[2].peak_bytes, None):
        fitting = [each for each in singles if budget is None or each.peak_bytes <= budget]
        assert chosen(profile, budget, overlap)[1] <= min(each.step_seconds for each in fitting)


@pytest.mark.parametrize(("count", "overlap"), [(2, True), (14, False)])
def test_a_budget_that_nothing_fits_names_the_least_that_does(count, overlap):
    profile = drawn(4, count)
    with pytest.raises(PlanError, match="no plan fits budget_bytes=1024") as refusal:
        search(profile, shard="auto", budget_bytes="1KiB", overlap_forward=overlap)
    least = int(re.search(r"ranks is (\d+)", str(refusal.value))[1])
    assert least == least_budget(profile, overlap_forward=overlap) <= least_budget(profile)
    chosen(profile, least, overlap)
    with pytest.raises(PlanError, match=f"is {least} "):
        chosen(profile, least - 1, overlap)


def test_it_keeps_to_what_is_allowed():
    allowed = {"a": ["local"], "b": ("none", "optimizer"), "c": "none"}
    least = least_budget(chain(), allowed)
    assert least > least_budget(chain())
    assert chosen(chain(), least, allowed=allowed)[0].placements == ("local", "optimizer", "none")


def test_a_given_memory_limit_is_the_highest_that_it_picks():
    sharded = dict.fromkeys("abc", "parameters")
    plan, _ = chosen(chain(), None, allowed=sharded, memory_limit_bytes=2000)
    assert plan.memory_limit_bytes <= 2000
    plan, _ = chosen(chain(), None, memory_limit_bytes=999)
    assert "parameters" not in plan.placements
    with pytest.raises(PlanError, match="below the largest layer"):
        chosen(chain(), None, allowed=sharded, memory_limit_bytes=999)


@pytest.mark.parametrize(
    "profile",
    [
        chain(0),
        chain(2, world=1),
        chain(2).at_speed(0),
        changed(chain(1), "a", trainable=False),
        changed(chain(1), "a", numel=0),
    ],
    ids=lambda _: "",
)
def test_degenerate_profiles_get_a_plan(profile):
    assert chosen(profile, None)[1] <= chosen(profile, least_budget(profile))[1] * 1.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "none", "budget_bytes": 1}, 'budget_bytes needs shard="auto"'),
        ({"shard": "none", "allowed": {}}, 'allowed needs shard="auto"'),
        ({"budget_bytes": -1}, "budget_bytes"),
        ({"allowed": ["a"]}, "allowed: expected a mapping"),
        ({"allowed": {"aa": ["none"]}}, "named 'aa'; did you mean 'a'"),
        ({"allowed": {"a": []}}, "one placement or more"),
        ({"allowed": {"a": ["nome"]}}, "did you mean 'none'"),
        ({"allowed": {"a": ["none", "local"]}}, "cannot be one of several"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(PlanError, match=message):
        search(chain(), **{"shard": "auto"} | options)
