"""What verifying adds to a save and a load, and how long wait=False pauses training.

The folder is pytest's temporary one: choose the disk with --basetemp.
"""

import contextlib
import os
import statistics
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import fusedcomm as fc
from bench.ranks import on_ranks, once
from fusedcomm.checkpoint.storage import parts

WIDTH, LAYERS = 2048, 6  # 96 MiB of weights, and twice that of AdamW's state.
SLOW_BYTES_PER_SECOND = 100e6  # For each rank.
SHARDS = ["none", "parameters"]


class Bench:
    def __init__(self, shard, folder):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        self.pair = fc.parallelize(model, torch.optim.AdamW(model.parameters()), shard)
        self.folder, self._seconds = Path(folder), defaultdict(list)
        self.step()
        self.save()

    def step(self):
        model, optimizer = self.pair
        optimizer.zero_grad()
        model(torch.ones(2, WIDTH)).square().mean().backward()
        optimizer.step()

    def save(self, wait=True):
        return fc.save_checkpoint(self.folder, *self.pair, wait=wait)

    def load(self):
        fc.load_checkpoint(self.folder, *self.pair)

    def evict(self):
        for file in self.folder.glob("*/*"):
            with open(file, "rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def time(self, name, action, *args):
        fc.barrier()
        start = time.perf_counter()
        result = action(*args)
        self._seconds[name].append(time.perf_counter() - start)
        return result

    def seconds(self):
        return self._seconds


def _slowest(results):
    """For each name, the slowest rank's seconds in each round."""
    return {name: list(map(max, *(each[name] for each in results))) for name in results[0]}


def _compared(seconds, name, base):
    """The median of the rounds' ratios, and the two medians in words."""
    ratio = statistics.median(a / b for a, b in zip(seconds[name], seconds[base]))
    first, second = (statistics.median(seconds[each]) * 1e3 for each in (name, base))
    return ratio, f"{first:.0f} ms against {second:.0f} ms"


def with_and_without_digests(shard, folder, rounds):
    bench, unverified = Bench(shard, folder), mock.patch.object(parts, "digest", lambda _: "0" * 16)
    turns = [("", contextlib.nullcontext()), (", unverified", unverified)]
    for _ in range(rounds):
        turns.reverse()
        for suffix, context in turns:
            with context:
                bench.time(f"save{suffix}", bench.save)
                bench.time(f"load from the cache{suffix}", bench.load)
                bench.evict()
                bench.time(f"load from the disk{suffix}", bench.load)
                fc.barrier()
    return bench.seconds()


@pytest.mark.parametrize("shard", SHARDS)
def test_verifying(benchmark, targets, shard, tmp_path):
    arguments = {"shard": shard, "folder": str(tmp_path), "rounds": 10}
    seconds = _slowest(once(benchmark, on_ranks, 2, with_and_without_digests, **arguments)[1])
    for name in ("save", "load from the cache", "load from the disk"):
        ratio, detail = _compared(seconds, name, f"{name}, unverified")
        targets.at_most(f"verifying, shard={shard}: {name}", 1.15, ratio, detail=detail)


def _slowly(file, tensors, mode, write=parts.write):
    """The real write, and then a sleep until a slow disk would have done it."""
    end = time.monotonic() + sum(each.nbytes for each in tensors.values()) / SLOW_BYTES_PER_SECOND
    found = write(file, tensors, mode)
    time.sleep(max(end - time.monotonic(), 0))
    return found


def blocking_and_not(shard, folder, rounds):
    bench = Bench(shard, folder)
    for _ in range(4):  # Until the plan is followed.
        bench.step()
    for _ in range(rounds):
        for disk, write in (("slow disk", _slowly), ("this disk", parts.write)):
            with mock.patch.object(parts, "write", write):
                bench.time(f"{disk}, step", bench.step)
                bench.time(f"{disk}, blocking", bench.save)
                handle = bench.time(f"{disk}, pause", bench.save, False)
                bench.time(f"{disk}, next step", bench.step)
                handle.wait()
    return bench.seconds()


@pytest.mark.parametrize("shard", SHARDS)
def test_pause(benchmark, targets, shard, tmp_path):
    arguments = {"shard": shard, "folder": str(tmp_path), "rounds": 3}
    seconds = _slowest(once(benchmark, on_ranks, 2, blocking_and_not, **arguments)[1])
    name = f"wait=False, shard={shard}"
    ratio, detail = _compared(seconds, "slow disk, pause", "slow disk, blocking")
    targets.at_most(f"{name}: pause on a slow disk", 0.25, ratio, detail=detail)
    for what, pair in {
        "pause on this disk": ("this disk, pause", "this disk, blocking"),
        "the step during the write": ("this disk, next step", "this disk, step"),
    }.items():
        ratio, detail = _compared(seconds, *pair)
        targets.record(f"{name}: {what}", "", f"{ratio:.2f}x", detail=detail)
