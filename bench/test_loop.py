"""Loops as people write them, beside tuned DDP, on a link whose rate is set from the compute.

A fixed rate gives other ratios on a faster machine. Here an all-reduce of the gradients takes
`wire` times as long as a step without communication.
"""

from typing import NamedTuple

import pytest
import torch

from bench.ranks import on_ranks, once
from fusedcomm.measure import network, together
from fusedcomm.measure.train import Contender, make_workload, step_times
from fusedcomm.measure.turns import speedup
from fusedcomm.measure.wire import fit_link

CPU = torch.device("cpu")


class Case(NamedTuple):
    needed: float
    wire: float = 1.3
    ours: str = "fc none overlap"
    clip: bool = True
    accumulate: int = 1
    compiled: str | None = None
    model: str = "small-transformer"
    scale: float = 1
    world: int = 2
    caps_mb: tuple = (1, 4)  # Tuned DDP is the best of these bucket sizes.
    rounds: int = 5
    steps: int = 4
    node_ranks: int = 1
    peers: tuple = ()  # More to compare with, each with the speed-up that is needed over it.


# No name is part of another, so that -k picks one.
CASES = {
    "no_clipping": Case(1.15, wire=1, clip=False),
    "eager": Case(1.15),
    "compiled_blocks": Case(1.15, compiled="blocks"),
    "compiled_whole": Case(1.0, compiled="whole"),
    "default": Case(0.98, wire=0.5, ours="fc none", rounds=7),
    "resnet50": Case(0.98, model="resnet50", scale=0.5, rounds=3, steps=2),
    "distilgpt2": Case(0.98, model="distilgpt2", scale=0.5, caps_mb=(4,), rounds=3, steps=2),
    "four_ranks": Case(0.98, world=4, rounds=3, steps=3),
    "accumulation": Case(0.98, accumulate=4, rounds=3, steps=2),
    "slow_link": Case(
        2.8, wire=4, ours="fc none overlap int8", caps_mb=(1,), rounds=3, steps=3,
        peers=(
            ("DDP 1 MB bf16", 1.6), ("DDP 1 MB int8", None), ("DDP 100 MB PowerSGD", None),
            ("fc none overlap int8 feedback", None), ("fc optimizer overlap int8", None),
        ),
    ),
    "two_nodes": Case(
        1.3, wire=4, world=4, node_ranks=2, scale=0.5, caps_mb=(4,), rounds=3, steps=2,
        peers=(("fc none overlap flat", 1.0), ("fc none overlap int8", None)),
    ),
    "fast_nodes": Case(
        0.98, wire=0.1, world=4, node_ranks=2, scale=0.5, caps_mb=(4,), rounds=5, steps=2,
        peers=(("fc none overlap flat", 0.98),),
    ),
}  # fmt: skip


def race(name):
    case = CASES[name]
    workload = make_workload(case.model, case.scale, CPU)

    def contender(name):
        loop = case.clip, case.accumulate, case.compiled, "aot_eager"
        return Contender(name, workload, *loop, case.node_ranks)

    alone = contender("compute")
    rate, fitted = fit_link(alone, case.wire, CPU)
    sweep = [f"DDP {cap} MB" for cap in case.caps_mb]
    contenders = [alone, *map(contender, [case.ours, *sweep, *dict(case.peers)])]
    times = together.slowest(step_times(contenders, CPU, case.rounds, case.steps))
    tuned = min(sweep, key=lambda name: times[name].median)
    steps = "; ".join(f"{name} {timing.median * 1e3:.0f}" for name, timing in times.items())
    # The machine's speed may have drifted since the link was set.
    wire = case.wire * fitted / times["compute"].median
    detail = f"{rate * 1e-9:.2f} Gbit/s, wire {wire:.2f}x compute; ms: {steps}"
    return [speedup(times[case.ours], times[name]) for name in (tuned, *dict(case.peers))], detail


@pytest.mark.parametrize("name", CASES)
def test_loop(benchmark, targets, name):
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    case = CASES[name]
    gbit = network.OPEN_BITS_PER_SECOND * 1e-9
    arguments = case.world, race, gbit, case.node_ranks
    _, [((ratio, *others), detail), *_] = once(benchmark, on_ranks, *arguments, name=name)
    target = f"{name}, wire {case.wire:g}x compute: {case.ours} against"
    targets.at_least(f"{target} tuned DDP", case.needed, ratio, detail=detail)
    for (peer, needed), ratio in zip(case.peers, others):
        if needed is None:
            targets.record(f"{target} {peer}", "", f"{ratio:.2f}x")
        else:
            targets.at_least(f"{target} {peer}", needed, ratio)
