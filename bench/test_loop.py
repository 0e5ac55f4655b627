"""Overlap beside tuned DDP, on a link whose rate is set from this machine's own compute.

A fixed rate gives other ratios on a faster machine. Here an all-reduce of the gradients takes as
long as a step's compute, which is where the order of transfers matters most.
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import fusedcomm as fc
from bench.ranks import on_ranks, once

WIDTH, BLOCKS, TCP_SHARE = 256, 6, 0.956  # Headers take the rest of the line's rate.


def contender(name):
    torch.manual_seed(0)
    layers = (
        nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(BLOCKS)
    )
    model = nn.Sequential(*layers)
    optimizer, batch = torch.optim.AdamW(model.parameters(), 1e-4), torch.randn(6, 128, WIDTH)
    if name == "ours":
        fc.parallelize(model, optimizer, overlap_forward=True)
    elif name == "tuned DDP":
        model = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=1, gradient_as_bucket_view=True
        )

    def seconds(steps):
        """Per step, from the end of the first: that one has nothing pending to finish."""
        dist.barrier()
        ends = []
        for _ in range(1 + steps):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            ends.append(time.perf_counter())
        if name == "ours":
            fc.synchronize(model)
        return (ends[-1] - ends[0]) / steps

    seconds(5)
    return seconds, sum(parameter.nbytes for parameter in model.parameters())


def compute():
    seconds, nbytes = contender("alone")
    return statistics.median(seconds(3) for _ in range(3)), nbytes


def race():
    timers = {name: contender(name)[0] for name in ("ours", "tuned DDP", "alone")}
    return [{name: seconds(5) for name, seconds in timers.items()} for _ in range(3)]


def test_wire_as_long_as_compute(benchmark, targets):
    _, [(seconds, nbytes), _] = on_ranks(2, compute)
    link, [rounds, _] = once(benchmark, on_ranks, 2, race, 8e-9 * nbytes / seconds / TCP_SHARE)
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    detail = "; ".join(f"{name} {each * 1e3:.0f} ms" for name, each in medians.items())
    ratio = statistics.median(each["tuned DDP"] / each["ours"] for each in rounds)
    targets.at_least(
        f"overlap against tuned DDP, {link}",
        1.15,
        ratio,
        detail=f"wire {seconds * 1e3:.0f} ms; {detail}",
    )
