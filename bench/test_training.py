"""fc.parallelize beside DDP, ZeroRedundancyOptimizer and FSDP2, on CPU ranks."""

import gc

import pytest
import torch

import fusedcomm as fc
from bench.ranks import on_ranks, once
from fusedcomm.measure.memory import PeakMemory
from fusedcomm.measure.train import BUCKET_CAPS_MB, Contender, make_workload, step_times
from fusedcomm.measure.turns import Timing, speedup
from fusedcomm.planning.simulate import simulate

CPU = torch.device("cpu")
SWEEP = [f"DDP {cap} MB" for cap in BUCKET_CAPS_MB]
OVERLAP, PLAIN = "fc none overlap", "fc none"
STATE, PARAMETERS = "fc optimizer overlap", "fc parameters"


def measure(names):
    workload = make_workload("transformer", 1, CPU)
    contenders = [Contender(name, workload) for name in names]
    times = step_times(contenders, CPU)
    predicted = {
        each.name: simulate(
            fc.plan_of(each.model),
            fc.profile_of(each.model),
            overlap_forward="overlap" in each.name,
        )
        for each in contenders
        if each.ours
    }
    samples = {name: timing.samples for name, timing in times.items()}
    return samples, {name: (p.step_seconds, p.link_seconds) for name, p in predicted.items()}


class Race:
    """One run. Each sample is the slowest rank's."""

    def __init__(self, benchmark, targets, label, names, gbit):
        link, results = once(benchmark, on_ranks, 2, measure, gbit, names=names)
        self.targets, self.label, self.predicted = targets, f"{label}, {link}", results[0][1]
        self.times = {
            name: Timing(tuple(map(max, zip(*(samples[name] for samples, _ in results)))))
            for name in names
        }
        sweep = [name for name in names if name.endswith(" MB")]
        self.tuned = min(sweep, key=lambda name: self.times[name].median, default=None)
        steps = (f"{name} {timing.median * 1e3:.0f}" for name, timing in self.times.items())
        targets.record(f"{self.label}: ms", "", "", detail="; ".join(steps))

    def compare(self, ours, peer, needed=None):
        ratio = speedup(self.times[ours], self.times[self.tuned if peer == "tuned DDP" else peer])
        target = f"{self.label}: {ours} against {peer}"
        if needed is None:
            self.targets.record(target, "", f"{ratio:.2f}x")
        else:
            self.targets.at_least(target, needed, ratio)


def test_reference_on_a_slow_link(benchmark, targets):
    names = ["compute", "DDP", *SWEEP, PLAIN, OVERLAP, f"{OVERLAP} bf16"]
    race = Race(benchmark, targets, "reference", names, 1)
    race.compare(OVERLAP, "DDP", 1.35)
    race.compare(OVERLAP, "tuned DDP", 1.2)
    race.compare(PLAIN, "tuned DDP", 0.97)
    floor = max(race.times["compute"].median, race.predicted[OVERLAP][1])
    targets.at_most(
        f"{race.label}: {OVERLAP} / max(compute, wire)", 1.05, race.times[OVERLAP].median / floor
    )


def test_reference_on_loopback(benchmark, targets):
    race = Race(benchmark, targets, "reference", ["DDP", *SWEEP[1:], PLAIN, OVERLAP], None)
    race.compare(OVERLAP, "tuned DDP", 0.97)
    race.compare(PLAIN, "tuned DDP")


@pytest.mark.parametrize("gbit", [1, None])
def test_sharded(benchmark, targets, gbit):
    names = ["ZeRO", STATE, "FSDP2", PARAMETERS]
    race = Race(benchmark, targets, "reference", names, gbit)
    race.compare(STATE, "ZeRO", gbit and 1.7)
    race.compare(PARAMETERS, "FSDP2", gbit and 1.8)


def peaks(names):
    """Megabytes of tensors per rank: all that a contender keeps, and the most in steady steps."""
    workload, results = make_workload("transformer", 1, CPU), {}
    for name in names:
        with PeakMemory(CPU) as memory:
            contender = Contender(name, workload)
            for step in range(6 if contender.ours else 3):
                if step == (5 if contender.ours else 2):
                    memory.restart()
                contender.step()
            contender.finish()
        results[name] = memory.peak_bytes / 1e6
        del contender
        gc.collect()
        torch.distributed.barrier()
    return results


@pytest.mark.parametrize("world", [2, 4])
def test_peak_memory(benchmark, targets, world):
    names = ["compute", "DDP", OVERLAP, "ZeRO", STATE, "FSDP2", PARAMETERS]
    _, results = once(benchmark, on_ranks, world, peaks, names=names)
    peak = {name: max(each[name] for each in results) for name in names}
    detail = "; ".join(f"{name} {megabytes:.0f}" for name, megabytes in peak.items())
    targets.record(f"peak MB per rank, {world} ranks", "", "", detail=detail)
    targets.at_most(
        f"peak of {PARAMETERS} / FSDP2, {world} ranks", 1, peak[PARAMETERS] / peak["FSDP2"]
    )
