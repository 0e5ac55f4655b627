"""How long planning takes, and how good its plans are in simulation."""

import statistics
import time
import timeit
from dataclasses import replace

import pytest

from fusedcomm.planning.builtin import MODELS, builtin_profile
from fusedcomm.planning.operation import KINDS
from fusedcomm.planning.plan import Plan
from fusedcomm.planning.search import least_budget, search
from fusedcomm.planning.simulate import lower_bound, simulate
from tests.planning import rivals
from tests.planning.profiles import MODES, drawn, limit_for

RESNET = builtin_profile("resnet152", world=64, bytes_per_second=1.25e9, compute_seconds=0.3)
modes = pytest.mark.parametrize(("shard", "overlap"), MODES)


def stacked(count):
    """ResNet-152s end to end, cut off at `count` parameters."""
    copies = -(-count // len(RESNET.parameters))
    parameters = [
        replace(
            p,
            name=f"{copy}.{p.name}",
            layer=1000 * copy + p.layer,
            needed=p.needed + copy * RESNET.forward_seconds,
            ready=p.ready + (copies - 1 - copy) * RESNET.backward_seconds,
        )
        for copy in range(copies)
        for p in RESNET.parameters
    ]
    return replace(
        RESNET,
        parameters=parameters[:count],
        forward_seconds=copies * RESNET.forward_seconds,
        backward_seconds=copies * RESNET.backward_seconds,
    )


def timed(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def drawing(profile, seed, shard):
    """timeit leaves out garbage collections, whose cost is that of this process's whole heap."""
    return timeit.timeit(lambda: Plan.random(profile, seed, shard=shard), number=1)


def step(profile, shard, overlap, limit):
    plan = search(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=limit)
    return simulate(plan, profile, overlap_forward=overlap).step_seconds, plan.memory_limit_bytes


def label(shard, overlap):
    return shard + ", overlap" * overlap


@pytest.mark.parametrize("shard", KINDS)
def test_time_to_draw(targets, shard):
    profiles = (RESNET, stacked(4670))
    turns = [[drawing(p, seed, shard) for p in profiles] for seed in range(21)]
    small, large = map(statistics.median, zip(*turns))
    targets.at_most(f"random plan, ResNet-152 ({shard})", 100, small * 1e3, " ms")
    targets.at_most(f"random plan, ten times the parameters ({shard})", 15, large / small)


@modes
def test_time_to_search(targets, shard, overlap):
    for name, profile, most in (("ResNet-152", RESNET, 1), ("5,000 parameters", stacked(5000), 10)):
        seconds = timed(search, profile, shard=shard, overlap_forward=overlap)
        targets.at_most(f"search, {name} ({label(shard, overlap)})", most, seconds, " s")


@modes
def test_quality_against_exhaustive_search(targets, shard, overlap):
    ratios = []
    for seed in range(24):
        count, halves = (3, False) if shard == "parameters" else ((6, False), (3, True))[seed % 2]
        profile = drawn(1000 + seed, count, odd=seed // 2 % 2)
        seconds, limit = step(profile, shard, overlap, limit_for(profile, shard, seed % 3 / 3))
        ratios.append(seconds / rivals.exhaustive(profile, shard, overlap, limit, halves))
    worst(targets, f"search / exhaustive ({label(shard, overlap)})", 1.02, ratios)


@modes
def test_quality_against_usual_and_random_plans(targets, shard, overlap):
    usual, lucky = [], []
    for seed in range(18):
        profile = drawn(2000 + seed, (4, 8, 13, 16, 24, 48)[seed % 6], odd=seed // 6 != 1)
        seconds, limit = step(profile, shard, overlap, limit_for(profile, shard, seed % 4 / 4))
        usual.append(seconds / rivals.usual(profile, shard, overlap, limit))
        lucky.append(seconds / rivals.best_random(profile, shard, overlap, limit, 1000))
    worst(targets, f"search / DDP's buckets or per layer ({label(shard, overlap)})", 1, usual)
    worst(targets, f"search / best of 1,000 random ({label(shard, overlap)})", 1, lucky)


@modes
def test_quality_on_the_built_in_models(targets, shard, overlap):
    usual, bounds = [], []
    for model in MODELS:
        for balance in (0.3, 1, 3):  # The all-reduce's time over compute's.
            settings = {"world": 16, "compute_seconds": 0.3}
            sizes = builtin_profile(model, bytes_per_second=1, **settings).parameters
            rate = 2 * sum(p.nbytes for p in sizes) / (0.3 * balance)
            profile = builtin_profile(model, bytes_per_second=rate, **settings)
            seconds, limit = step(profile, shard, overlap, None)
            usual.append(seconds / rivals.usual(profile, shard, overlap, limit))
            mode = {"shard": shard, "overlap_forward": overlap, "memory_limit_bytes": limit}
            bounds.append(seconds / lower_bound(profile, **mode))
    worst(targets, f"built-in: search / usual plans ({label(shard, overlap)})", 1, usual)
    worst(targets, f"built-in: search / bound ({label(shard, overlap)})", None, bounds)


@pytest.mark.parametrize("overlap", [False, True])
def test_auto_against_exhaustive_search(targets, overlap):
    ratios, leasts = [], []
    for seed in range(6):
        profile = drawn(3000 + seed, 3, odd=seed % 2)
        plans = rivals.frontier(profile, overlap)
        least = least_budget(profile, overlap_forward=overlap)
        leasts.append(least / min(plans)[0])
        for budget in rivals.budgets(plans, least, (0.2, 0.6, 1)):
            best = min(seconds for peak, seconds in plans if peak <= budget)
            ratios.append(chosen(profile, overlap, budget) / best)
    worst(targets, f"search / exhaustive ({label('auto', overlap)})", 1.02, ratios)
    worst(targets, f"least budget / exhaustive ({label('auto', overlap)})", None, leasts)


@pytest.mark.parametrize("overlap", [False, True])
def test_auto_against_single_modes(targets, overlap):
    ratios, times = [], []
    for model in ("gpt2", "vgg16", "resnet50"):
        settings = {"world": 8, "compute_seconds": 0.3, "optimizer_seconds": 0.02}
        size = sum(
            p.nbytes for p in builtin_profile(model, bytes_per_second=1, **settings).parameters
        )
        profile = builtin_profile(model, bytes_per_second=6 * size, **settings)
        plans = [search(profile, shard=shard, overlap_forward=overlap) for shard in KINDS]
        singles = [simulate(plan, profile, overlap_forward=overlap) for plan in plans]
        for budget in (each.peak_bytes for each in singles):
            began = time.perf_counter()
            seconds = chosen(profile, overlap, budget)
            times += [time.perf_counter() - began] * (model == "gpt2")
            ratios.append(seconds / min(s.step_seconds for s in singles if s.peak_bytes <= budget))
    worst(targets, f"search / best single mode that fits ({label('auto', overlap)})", 1, ratios)
    targets.at_most(f"search, GPT-2 ({label('auto', overlap)})", 10, max(times), " s")


def chosen(profile, overlap, budget):
    plan = search(profile, shard="auto", budget_bytes=budget, overlap_forward=overlap)
    prediction = simulate(plan, profile, overlap_forward=overlap)
    assert prediction.peak_bytes <= budget
    return prediction.step_seconds


def worst(targets, target, needed, ratios):
    detail = (
        f"worst of {len(ratios)}; median {statistics.median(ratios):.3f}x, best {min(ratios):.3f}x"
    )
    if needed is None:
        targets.record(target, "", f"{max(ratios):.4f}x", detail=detail)
    else:
        met = max(ratios) <= needed + 1e-9
        targets.record(target, f"<= {needed:g}x", f"{max(ratios):.4f}x", met, detail)
