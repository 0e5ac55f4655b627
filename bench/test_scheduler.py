"""The scheduler beside bare torch.distributed, on two CPU ranks."""

import gc
import statistics
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from bench.ranks import on_ranks, once
from fusedcomm.measure.turns import in_turns, speedup


def urgent_behind_bulk(pause):
    bulk, urgent, waits = torch.zeros(32_000_000), torch.zeros(256), []

    def scheduled():
        handle = scheduler.all_reduce(bulk, name="bulk", priority=9)
        time.sleep(pause * (1 + len(waits)))  # At a different point of the bulk each time.
        began = time.perf_counter()
        scheduler.all_reduce(urgent, name="urgent", priority=0).wait()
        waits.append(time.perf_counter() - began)
        handle.wait()

    with fc.Scheduler() as scheduler:
        contenders = {"ours": scheduled, "bare": lambda: dist.all_reduce(bulk)}
        times = in_turns(contenders, rounds=7, warmup=1, before=dist.barrier)
    ours, bare = times["ours"].wall, times["bare"].wall
    return statistics.median(waits), max(waits), ours.median, speedup(ours, bare)


@pytest.mark.parametrize(("gbit", "pause"), [(1, 0.02), (None, 0.004)])
def test_urgent_behind_bulk(benchmark, targets, gbit, pause):
    link, results = once(benchmark, on_ranks, 2, urgent_behind_bulk, gbit, pause=pause)
    wait, worst, bulk, rate = max(results)
    detail = f"{wait * 1e3:.0f} ms (worst {worst * 1e3:.0f}) of {bulk * 1e3:.0f} ms"
    targets.at_most(f"urgent tensor / 128 MB of bulk, {link}", 0.1, wait / bulk, detail=detail)
    if gbit:
        targets.at_least(f"rate of the bulk / bare all_reduce, {link}", 0.95, rate)


def small_tensors():
    tensors = [torch.zeros(256) for _ in range(10_000)]
    names = [f"tensor {index}" for index in range(len(tensors))]
    submitting = {1000: [], 10_000: []}

    def scheduled(count):
        began = time.thread_time()
        handles = [scheduler.all_reduce(t, name=n) for t, n in zip(tensors[:count], names)]
        submitting[count].append((time.thread_time() - began) / count)
        for handle in handles:
            handle.wait()

    def bare_async():
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:1000]]:
            work.wait()

    with fc.Scheduler() as scheduler:
        contenders = {
            "1000": lambda: scheduled(1000),
            "10000": lambda: scheduled(10_000),
            "bare": lambda: [dist.all_reduce(tensor) for tensor in tensors[:1000]],
            "async": bare_async,
        }
        times = in_turns(contenders, rounds=5, warmup=1, before=dist.barrier)
    walls = {name: result.wall.median for name, result in times.items()}
    return walls, [statistics.median(each) for each in submitting.values()]


def test_small_tensors(benchmark, targets):
    _, [(walls, (few, many)), _] = once(benchmark, on_ranks, 2, small_tensors)
    for peer, label in [("bare", "one dist.all_reduce each"), ("async", "the same, async_op")]:
        detail = f"{walls['1000'] * 1e3:.0f} ms against {walls[peer] * 1e3:.0f}"
        targets.at_least(
            f"1,000 x 1 KB against {label}", 10, walls[peer] / walls["1000"], detail=detail
        )
    targets.at_most("submission, 1,000 outstanding", 20, few * 1e6, " us")
    targets.at_most("submission, 10,000 outstanding", 20, many * 1e6, " us")
    targets.at_most("time per tensor, 10,000 / 1,000", 1.1, walls["10000"] / 10 / walls["1000"])


def idle_and_memory():
    def resident_bytes(steps):
        for _ in range(steps):
            for handle in [scheduler.all_reduce(t, name=str(i)) for i, t in enumerate(tensors)]:
                handle.wait()
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    tensors = [torch.zeros(size) for size in (10, 300, 5000)]
    with fc.Scheduler() as scheduler:
        before = resident_bytes(500)
        growth = resident_bytes(10_000) - before
        began = time.process_time()
        time.sleep(3)
        busy = (time.process_time() - began) / 3
        dist.barrier()
    return busy, growth


def test_idle_and_memory(benchmark, targets):
    _, results = once(benchmark, on_ranks, 2, idle_and_memory)
    busy, growth = map(max, zip(*results))
    targets.at_most("idle, of one core", 2, 100 * busy, "%")
    targets.at_most("memory growth over 10,000 steps", 1, growth / 1e6, " MB")
