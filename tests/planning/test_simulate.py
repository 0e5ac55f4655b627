from dataclasses import replace
from itertools import pairwise

import pytest

from fusedcomm.planning.builtin import builtin_profile, network
from fusedcomm.planning.cost.baselines import ddp_buckets
from fusedcomm.planning.plan import Plan, PlanError
from fusedcomm.planning.profile import Link
from fusedcomm.planning.search import search
from fusedcomm.planning.simulate import lower_bound, simulate, simulate_ddp, tune_ddp
from tests.planning.literal import Literal
from tests.planning.profiles import MODES, chain, changed, drawn, limit_for, written

SLOW = dict.fromkeys(("all_reduce", "all_gather", "reduce_scatter"), Link(0, 250))


@pytest.mark.parametrize(
    ("text", "shard", "overlap", "limit", "changes", "seconds"),
    [
        ("x:c x:b x:a", "none", False, None, {}, 10),
        ("x:abc", "none", False, None, {}, 12),
        ("x:a x:b x:c", "none", True, None, {}, 10),
        ("x:c x:b x:a", "none", True, None, {"links": SLOW}, 17),
        ("x:c x:a x:b", "none", True, None, {"links": SLOW}, 16),
        ("x:c x:b x:a", "none", False, None, {"launch_seconds": 0.5}, 11.5),
        ("x:abc", "none", False, None, {"wire_itemsize": 2}, 10.5),
        ("g:abc s:abc", "optimizer", False, None, {"wire_itemsize": 2}, 13.5),
        ("g:a g:b g:c s:c s:b s:a", "optimizer", False, None, {"optimizer_seconds": 2}, 14),
        ("g:a g:b g:c s:c s:b s:a", "optimizer", True, None, {"optimizer_seconds": 2}, 12),
        ("g:a g:b g:c s:c s:b s:a", "parameters", False, None, {}, 11),
        ("g:a g:b g:c r:c r:b s:c r:a s:b s:a", "parameters", False, 1000, {}, 16),
    ],
)
def test_steps_that_can_be_worked_out_on_paper(text, shard, overlap, limit, changes, seconds):
    prediction = simulate(written(text, shard, limit), chain(**changes), overlap_forward=overlap)
    assert prediction.step_seconds == pytest.approx(seconds)


@pytest.mark.parametrize(("shard", "overlap"), MODES)
def test_it_agrees_with_a_literal_run_of_several_steps_and_never_beats_the_bound(shard, overlap):
    for seed in range(120):
        profile = drawn(seed, 2 + seed % 15, odd=shard != "parameters")
        limit = limit_for(profile, shard, seed % 5 / 8) if seed % 4 else None
        plan = Plan.random(profile, seed, shard=shard, memory_limit_bytes=limit)
        prediction = simulate(plan, profile, overlap_forward=overlap)
        literal = Literal(plan, profile, overlap)
        assert prediction.step_seconds == pytest.approx(literal.steady_step(), rel=1e-9)
        assert shard != "parameters" or prediction.peak_whole_bytes == literal.peak
        bound = lower_bound(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=limit)
        assert prediction.compute_seconds <= bound <= prediction.step_seconds * (1 + 1e-9)


@pytest.mark.parametrize(("shard", "overlap"), MODES)
def test_the_lanes_add_up(shard, overlap):
    profile = drawn(2, 20)
    plan = Plan.random(profile, shard=shard)
    prediction = simulate(plan, profile, overlap_forward=overlap)
    lane = prediction.compute_lane
    assert all(one.stop == other.start for one, other in pairwise(lane))
    assert lane[-1].stop == pytest.approx(prediction.step_seconds)
    lost = sum(span.stop - span.start for span in lane if span.what in ("wait", "launch"))
    assert lost == pytest.approx(prediction.exposed_seconds)
    assert [span.what for span in prediction.link_lane] == [op.kind for op in plan.operations]
    transfers = sorted(span[1:] for span in prediction.link_lane)
    assert all(one[1] <= other[0] for one, other in pairwise(transfers))


def test_the_bound_is_reached_where_it_can_be():
    assert lower_bound(chain()) == 10
    # Whole parameters take 16 s at best. It takes halves of c and b before a, and the rest after.
    slow = chain(links=SLOW)
    assert lower_bound(slow, overlap_forward=True) == 15
    plan = search(slow, overlap_forward=True)
    assert simulate(plan, slow, overlap_forward=True).step_seconds == pytest.approx(15, abs=0.1)


def test_scaling_a_link_gives_the_network_at_that_size():
    scaled = chain(links=network(2, 1e9, 1e-5)).at_world(48)
    for name, link in network(48, 1e9, 1e-5).items():
        assert vars(scaled.links[name]) == pytest.approx(vars(link))
    assert network(4, 1000, 1)["all_reduce"].seconds(1000) == pytest.approx(4 + 1.5)


def test_one_rank_sends_nothing():
    assert simulate(written("x:abc"), chain(), world=1).step_seconds == pytest.approx(9)


def test_a_link_that_was_not_measured_follows_from_another():
    assert chain(links={"all_reduce": Link(2, 10)}).link("all_gather") == Link(1, 20)
    assert chain(links={"all_gather": Link(1, 20)}).link("all_reduce") == Link(2, 10)


def test_only_wider_floats_shrink_on_the_wire():
    profile = changed(chain(wire_itemsize=2), "a", dtype="complex64", itemsize=8)
    profile = changed(profile, "b", dtype="float8_e5m2", itemsize=1)
    assert [profile.reduced_itemsize(p) for p in profile.parameters] == [8, 1, 2]
    assert simulate_ddp(profile) == simulate_ddp(replace(profile, wire_itemsize=None))


def test_a_plan_for_another_model_is_refused():
    with pytest.raises(PlanError, match="another model"):
        simulate(written("x:abc"), chain(4))


@pytest.mark.parametrize("cap", [None, 2, 25])
def test_ddp_buckets_are_those_of_torch(cap):
    import torch
    import torch.distributed as dist

    profile = builtin_profile("resnet50", world=2, bytes_per_second=1e9, compute_seconds=1)
    tensors = [torch.empty(p.numel, device="meta") for p in reversed(profile.parameters)]
    limits = [dist._DEFAULT_FIRST_BUCKET_BYTES, 25 << 20] if cap is None else [cap << 20]
    theirs, _ = dist._compute_bucket_assignment_by_size(tensors, limits)
    ours = ddp_buckets(profile.parameters, cap)
    assert [[len(tensors) - 1 - part[0] for part in parts] for _, parts in ours] == theirs


def test_small_buckets_win_on_a_slow_link_and_large_ones_at_high_latency():
    settings = {"world": 2, "bytes_per_second": 1.25e8, "compute_seconds": 0.4}
    assert tune_ddp(builtin_profile("encoder", **settings))[0] <= 4
    assert tune_ddp(builtin_profile("encoder", **settings, latency=0.2))[0] >= 100
