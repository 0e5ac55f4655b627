"""Loops as people write them, beside tuned DDP, on a link whose rate is set from the compute.

A fixed rate gives other ratios on a faster machine. Here an all-reduce of the gradients takes
`wire` times as long as a step without communication.
"""

import gc
import statistics
import time
from typing import NamedTuple

import pytest
import torch

from bench import models
from bench.ranks import on_ranks, once
from fusedcomm.measure import network, together
from fusedcomm.measure.train import Contender, step_times
from fusedcomm.measure.turns import speedup
from fusedcomm.measure.wire import fit_link

CPU = torch.device("cpu")


class Case(NamedTuple):
    needed: float | None
    wire: float = 1.3
    ours: str = "fc none overlap"
    clip: bool = True
    accumulate: int = 1
    compiled: str | None = None
    model: str = "small-transformer"
    scale: float = 1
    world: int = 2
    caps_mb: tuple = (1,)  # Tuned DDP is the best of these bucket sizes.
    rounds: int = 2
    steps: int = 3
    node_ranks: int = 1
    cpu: float | None = None  # The most processor time that we may add, over what DDP adds.
    peers: tuple = ()  # More to compare with, each with the speed-up that is needed over it.


# No name is part of another, so that -k picks one.
CASES = {
    "no_clipping": Case(1.15, wire=1, clip=False),
    "eager": Case(1.15),
    "compiled_blocks": Case(1.15, compiled="blocks"),
    "compiled_whole": Case(1.1, compiled="whole"),
    "default": Case(0.98, wire=0.5, ours="fc none", caps_mb=(1, 4)),
    "qwen_exact": Case(1.25, model="untied qwen"),
    "llama_slow": Case(1.08, model="tied llama"),
    # What a step adds hardly depends on the batch. With a large one, the machine's drift hides it.
    "llama_cpu": Case(None, wire=2, model="tied llama", scale=0.25, rounds=4, steps=2, cpu=1.2),
    "llama_fast": Case(1.0, wire=0.6, model="tied llama"),
    "dlrm": Case(3, wire=4, model="dlrm", caps_mb=(4,)),
    "blocks_int4": Case(
        5.5, wire=8, ours="fc none overlap int4", rounds=1, peers=(("fc none overlap int8", None),)
    ),
    "qwen_int4": Case(5, wire=8, ours="fc none overlap int4", model="untied qwen",
                      rounds=1, steps=2),
    "resnet50": Case(0.98, model="resnet50", scale=0.5, caps_mb=(1, 4), steps=2),
    "distilgpt2": Case(0.98, model="distilgpt2", scale=0.5, caps_mb=(4,), steps=2),
    "four_ranks": Case(0.98, world=4),
    "accumulation": Case(0.98, accumulate=4, steps=2),
    "slow_link": Case(
        2.8, wire=4, ours="fc none overlap int8",
        peers=(
            ("DDP 1 MB bf16", 1.6), ("DDP 1 MB int8", None), ("DDP 100 MB PowerSGD", None),
            ("fc none overlap int8 feedback", None), ("fc optimizer overlap int8", None),
        ),
    ),
    "two_nodes": Case(
        1.3, wire=4, world=4, node_ranks=2, scale=0.5, caps_mb=(4,), steps=2,
        peers=(("fc none overlap flat", 1.0), ("fc none overlap int8", None)),
    ),
    "fast_nodes": Case(
        0.98, wire=0.1, world=4, node_ranks=2, scale=0.5, caps_mb=(4,), steps=2,
        peers=(("fc none overlap flat", 0.98),),
    ),
}  # fmt: skip


class Metered(Contender):
    """Notes the processor time of each step, in all threads of this rank."""

    def warm_up(self):
        self.used = []
        super().warm_up()
        self.used = []

    def step(self):
        began = time.process_time()
        super().step()
        self.used.append(time.process_time() - began)


def race(case):
    workload = models.make(case.model, case.scale)

    def contender(name):
        loop = case.clip, case.accumulate, case.compiled, "aot_eager"
        return Metered(name, workload, *loop, case.node_ranks)

    alone = contender("compute")
    _, fitted = fit_link(alone, case.wire, CPU)
    sweep = [f"DDP {cap} MB" for cap in case.caps_mb]
    contenders = [alone, *map(contender, [case.ours, *sweep, *dict(case.peers)])]
    times = together.slowest(step_times(contenders, CPU, case.rounds, case.steps))
    tuned = min(sweep, key=lambda name: times[name].median)
    used = {each.name: statistics.median(each.used) for each in contenders}
    return {
        "ratios": [speedup(times[case.ours], times[name]) for name in (tuned, *dict(case.peers))],
        "seconds": {name: timing.median for name, timing in times.items()},
        "added": [used[name] - used["compute"] for name in (case.ours, tuned)],
        # The machine's speed may have drifted since the link was set.
        "wire": case.wire * fitted / times["compute"].median,
    }


def races(name, runs):
    """Each has its own models, link and plan."""
    results = []
    for _ in range(runs):
        network.set_own_rate(network.OPEN_BITS_PER_SECOND)
        torch.compiler.reset()
        results.append(race(CASES[name]))
        gc.collect()
    return results


@pytest.mark.parametrize("name", CASES)
def test_loop(benchmark, targets, request, name):
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    case, count = CASES[name], request.config.getoption("runs")
    arguments = case.world, races, network.OPEN_BITS_PER_SECOND * 1e-9, case.node_ranks
    _, [runs, *_] = once(benchmark, on_ranks, *arguments, name=name, runs=count)

    def median(read):
        return statistics.median(map(read, runs))

    steps = [f"{k} {median(lambda r, k=k: r['seconds'][k]) * 1e3:.0f}" for k in runs[0]["seconds"]]
    detail = f"wire {median(lambda run: run['wire']):.2f}x compute; ms: {'; '.join(steps)}"
    target = f"{name}, wire {case.wire:g}x compute: {case.ours} against"
    ratios = zip(*(run["ratios"] for run in runs))
    for at, ((peer, needed), own) in enumerate(
        zip([("tuned DDP", case.needed), *case.peers], ratios)
    ):
        targets.over_runs(f"{target} {peer}", needed, own, "" if at else detail)
    if case.cpu is not None:
        added = [ours / theirs for ours, theirs in (run["added"] for run in runs)]
        ours, theirs = (median(lambda run, at=at: run["added"][at]) * 1e3 for at in range(2))
        detail = f"{ours:.0f} ms; DDP {theirs:.0f} ms"
        targets.over_runs(f"{name}: added processor time over DDP's", case.cpu, added, detail, True)
