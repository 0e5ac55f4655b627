"""The predicted step beside the measured one. Each mode is predicted from its own first steps."""

import statistics

import pytest

import fusedcomm as fc
from bench import models
from bench.ranks import on_ranks, once
from fusedcomm.measure import network, together
from fusedcomm.measure.train import Contender, step_times
from fusedcomm.measure.wire import fit_link
from fusedcomm.planning.simulate import simulate, simulate_ddp

# Each with whether it clips. DDP is predicted from the profile of the first.
LOOPS = [
    ("fc none", True),
    ("DDP", True),
    ("fc none overlap", False),
    ("fc none overlap clipped", True),
    ("fc optimizer overlap", True),
    ("fc parameters", False),
    ("fc none overlap int8", True),
]
WIRES = (None, 1.5)  # Loopback as it is, and a link on which an all-reduce takes 1.5 x compute.


def steps(model, scale=1, wires=WIRES):
    """For each link and loop: the name, the profile, the plan and the measured seconds."""
    workload = models.make(model, scale)
    for wire in wires:
        if wire:
            fit_link(Contender("compute", workload), wire, models.CPU)
        contenders = [Contender(name, workload, clips) for name, clips in LOOPS]
        times = together.slowest(step_times(contenders, models.CPU, rounds=3, steps=2))
        for each in contenders:
            ours = (each if each.ours else contenders[0]).model
            yield wire, each.name, fc.profile_of(ours), fc.plan_of(ours), times[each.name].median


def predicted(name, profile, plan):
    if name == "DDP":
        return simulate_ddp(profile).step_seconds
    return simulate(plan, profile, overlap_forward="overlap" in name).step_seconds


def errors(model):
    return [
        (wire, name, 100 * (predicted(name, profile, plan) / seconds - 1))
        for wire, name, profile, plan, seconds in steps(model)
    ]


def test_prediction(benchmark, targets):
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    gbit = network.OPEN_BITS_PER_SECOND * 1e-9
    found = once(
        benchmark, lambda: {m: on_ranks(2, errors, gbit, model=m)[1][0] for m in models.UNSEEN}
    )
    for model, rows in found.items():
        for wire in WIRES:
            detail = "; ".join(f"{name} {off:+.0f}%" for at, name, off in rows if at == wire)
            targets.record(f"{model}, wire {wire or 'open'}", "", "", detail=detail)
    signed = [off for rows in found.values() for *_, off in rows]
    targets.at_most("median error", 7, statistics.median(map(abs, signed)), "%")
    targets.at_most("worst error", 15, max(map(abs, signed)), "%")
    targets.record("median of the signed errors", "", f"{statistics.median(signed):+.1f}%")
