"""A model's gradients at each fusion size beside torch's ways, as `fusedcomm bench fusion` runs."""

import pytest
import torch

from bench.ranks import on_ranks, once
from fusedcomm.measure import fusion
from fusedcomm.measure.turns import Timing, speedup
from fusedcomm.planning.builtin import builtin_profile
from fusedcomm.units import format_bytes
from tests.support.gpus import on_gpus

OURS = {fusion.BUCKET: "fc.all_reduce", fusion.FUSION: "fc.Scheduler"}
PEERS = (fusion.PER_TENSOR, fusion.IDIOM, fusion.COALESCED, fusion.DDP)


def race(model, sizes, rounds):
    """Only our defaults and DDP's buckets, which leaves time for more rounds."""

    def wanted(method, size):
        return size is None if method in OURS else method == fusion.DDP and size is not None

    return sweep(model, sizes, rounds, wanted=wanted)


def sweep(model, sizes, rounds, device="cpu", **options):
    profile = builtin_profile(model, world=1, bytes_per_second=1, compute_seconds=1)
    measured = fusion.sweep(profile.parameters, sizes, torch.device(device), rounds, **options)
    return [(each.method, each.setting, each.timing.samples, each.wrong) for each in measured]


def report(benchmark, targets, title, rows, needed=None):
    """Our defaults against the fastest peer at its best size, and against our own best size."""
    assert not any(wrong for *_, wrong in rows)
    timings = {(method, size): Timing(tuple(samples)) for method, size, samples, _ in rows}

    def name(key):
        return f"{key[0]} at {format_bytes(key[1])}" if key[1] else key[0]

    def fastest(methods):
        return min((key for key in timings if key[0] in methods), key=lambda k: timings[k].median)

    benchmark.extra_info["seconds"] = {name(key): each.median for key, each in timings.items()}
    for method, call in OURS.items():
        ours = timings[method, None]
        own = [method] if method == fusion.BUCKET else [method, fusion.PARTITION]
        rivals = ("the fastest peer", fastest(PEERS)), ("its best size", fastest(own))
        for label, key in rivals[: 1 if needed else 2]:
            other = timings[key]
            detail = f"{ours.median * 1e3:.3g} ms, {name(key)} {other.median * 1e3:.3g} ms"
            ratio, target = speedup(ours, other), f"{title}: {call} vs {label}"
            if needed:
                targets.at_least(target, needed[method], ratio, detail=detail)
            else:
                targets.record(target, "", f"{ratio:.2f}x", None, detail)


@pytest.mark.benchmark(group="fusion sweep, CPU")
@pytest.mark.parametrize("model", ["resnet50", "gpt2"])
@pytest.mark.parametrize("gbit", [None, 1], ids=["loopback", "1gbit"])
def test_cpu(benchmark, targets, gbit, model):
    rounds = {"resnet50": (31, 3), "gpt2": (9, 2)}[model][bool(gbit)]
    sizes = [4 << 20] if gbit else [1 << 20, 4 << 20, 16 << 20]
    link, (rows, _) = once(
        benchmark, on_ranks, 2, race, gbit, model=model, sizes=sizes, rounds=rounds
    )
    needed = dict(zip(OURS, (0.98, 0.98) if gbit else (1.1, 0.95)))
    report(benchmark, targets, f"{model}, {link}", rows, needed)


def _on_gpu(rank, world, device, model, sizes, rounds):
    return sweep(model, sizes, rounds, device)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.benchmark(group="fusion sweep, NCCL")
@pytest.mark.parametrize("model", ["resnet50", "bert-base"])
def test_nccl(benchmark, targets, model):
    """With one GPU, NCCL sends nothing: the times are those of launching and packing."""
    results = once(benchmark, on_gpus, "nccl", _on_gpu, model, [4 << 20, 16 << 20, 128 << 20], 7)
    report(benchmark, targets, f"{model}, NCCL on {len(results)} GPU(s)", results[0])
