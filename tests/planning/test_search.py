from dataclasses import replace

import pytest

from fusedcomm.planning.builtin import builtin_profile
from fusedcomm.planning.profile import Link
from fusedcomm.planning.search import search
from fusedcomm.planning.simulate import lower_bound, simulate, tune_ddp
from tests.planning import rivals
from tests.planning.profiles import MODES, chain, changed, drawn, limit_for, links

ROUNDING = 1 + 1e-9
REFERENCE = builtin_profile(
    "encoder",
    world=2,
    bytes_per_second=119.5e6,
    compute_seconds=0.37,
    optimizer_seconds=0.03,
    latency=150e-6,
    launch_seconds=150e-6,
)


def searched(profile, shard="none", overlap=False, limit=None):
    plan = search(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=limit)
    return plan, simulate(plan, profile, overlap_forward=overlap)


@pytest.mark.parametrize(("shard", "overlap"), MODES)
def test_it_is_never_worse_than_the_usual_plans_or_random_ones(shard, overlap):
    for seed, count in enumerate((4, 13, 18, 30)):
        profile = drawn(seed, count, odd=seed % 2)
        limit = limit_for(profile, shard, seed / 4)
        plan, prediction = searched(profile, shard, overlap, limit)
        usual = rivals.usual(profile, shard, overlap, limit)
        lucky = rivals.best_random(profile, shard, overlap, limit, 100)
        assert prediction.step_seconds <= min(usual, lucky) * ROUNDING
        kinds = [kind for kind, _ in plan.operations]
        assert set(kinds[: kinds.count("gather")]) <= {"gather"}
        for _, parts in plan.operations:
            for index, start, stop in parts:
                assert start % 64 == 0
                assert stop % 64 == 0 or stop == plan.parameters[index].numel


@pytest.mark.parametrize(("shard", "overlap"), MODES)
def test_it_is_within_two_percent_of_exhaustive_search(shard, overlap):
    for seed in range(3):
        profile = drawn(seed, 3 if shard == "parameters" else 5, odd=seed % 2)
        limit = limit_for(profile, shard, seed / 3)
        best = rivals.exhaustive(profile, shard, overlap, limit)
        assert searched(profile, shard, overlap, limit)[1].step_seconds <= 1.02 * best


@pytest.mark.parametrize(("shard", "overlap"), MODES)
@pytest.mark.parametrize(
    "profile",
    [
        chain(0),
        chain(1),
        chain(world=1),
        chain().at_speed(0),
        chain(14, world=1).at_speed(0),
        changed(chain(1), "a", trainable=False),
        changed(chain(1), "a", numel=0),
        changed(chain(), "b", needed=50, ready=50),
        changed(chain(14), "a", numel=2**50),
        chain(14, links=links(1e6, 1e18)),
        chain(14, links=links(0, 1e18)),
    ],
    ids=lambda _: "",
)
def test_degenerate_profiles_get_a_plan(profile, shard, overlap):
    plan, prediction = searched(profile, shard, overlap)
    limit = plan.memory_limit_bytes
    bound = lower_bound(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=limit)
    assert bound <= prediction.step_seconds * ROUNDING + 1e-12


def test_overlap_hides_compute_behind_a_slow_link_also_when_the_profile_is_off():
    plan, prediction = searched(REFERENCE, overlap=True)
    wire = REFERENCE.links["all_reduce"].seconds(sum(p.nbytes for p in REFERENCE.parameters))
    assert prediction.step_seconds < 1.08 * wire
    assert len(plan.operations) <= 40
    for factor in (0.85, 1.15):
        other = REFERENCE.at_speed(0.37 * factor)
        step = simulate(plan, other, overlap_forward=True).step_seconds
        assert step < 1.1 * lower_bound(other, overlap_forward=True)
        assert step < tune_ddp(other)[1].step_seconds / 1.15


def test_high_latency_or_a_fast_link_gets_few_operations():
    for link in (Link(1.0, 1e8), Link(1e-4, 1e11)):
        plan, _ = searched(replace(REFERENCE, links={"all_reduce": link}), overlap=True)
        assert len(plan.operations) <= 3


def test_it_plans_for_another_world():
    plan = search(REFERENCE, world=64)
    assert plan == search(REFERENCE.at_world(64))
    assert plan != search(REFERENCE)


def test_the_default_limit_is_a_small_window_and_more_memory_saves_regathers():
    total = sum(p.nbytes for p in REFERENCE.parameters)
    results = [
        searched(REFERENCE, "parameters", limit=limit) for limit in (None, total // 2, total)
    ]
    assert results[0][0].memory_limit_bytes <= total / 8  # One of its eight blocks.
    regathered = [
        sum(plan.nbytes(operation) for operation in plan.operations if operation.kind == "regather")
        for plan, _ in results
    ]
    assert regathered[0] > 0.55 * total > regathered[1] > regathered[2] == 0
    steps = [prediction.step_seconds for _, prediction in results]
    assert steps[0] > steps[1] > steps[2]


def test_whole_gradients_do_not_pile_up_past_the_limit_to_save_operations():
    costly = replace(REFERENCE, links=links(1e-4, 1e11), launch_seconds=1e-3)
    plan, _ = searched(costly, "parameters")
    sent = [plan.nbytes(each) for each in plan.operations if each.kind == "reduce_scatter"]
    assert max(sent) <= plan.memory_limit_bytes / 2


def test_one_huge_embedding_does_not_triple_the_window():
    profile = builtin_profile("gpt2", world=8, bytes_per_second=1e9, compute_seconds=0.3)
    embedding, block = 50257 * 768 * 4, 12 * 768 * 768 * 4
    assert search(profile, shard="parameters").memory_limit_bytes < embedding + 2 * block


def test_the_window_grows_when_latency_would_starve_the_link():
    profile = drawn(0, 200, odd=False)
    same = [replace(p, numel=1024, layer=-1) for p in profile.parameters]
    slow = replace(profile, parameters=same, links=links(0.01, 1e9))
    assert 4 * 4096 < search(slow, shard="parameters").memory_limit_bytes <= 50 * 4096
