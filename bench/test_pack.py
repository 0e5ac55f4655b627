"""Packing and unpacking beside torch's best, on the CPU and, if there is one, on the GPU."""

import pytest
import torch

from fusedcomm.buffers import path
from fusedcomm.measure import pack
from fusedcomm.measure.pack import COPY, FOREACH, IDIOM, OURS
from fusedcomm.measure.turns import in_turns, speedup
from fusedcomm.measure.workloads import WORKLOADS, make_tensors

CEILING_FROM_BYTES = 64e6
MANY_TENSORS = 500
GPU_JOBS = [pack.pack, pack.unpack, pack.pack_shards, pack.cast_scale_norm, pack.drop_in]


def needs_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")(test))


def measure(benchmark, job, device, **turns):
    """The ratios come from the turns. pytest-benchmark's own table shows fusedcomm alone."""
    job.verify()
    results = in_turns(job.contenders, device, **turns)
    benchmark.extra_info["seconds"] = {
        name: {clock: timing.median for clock, timing in vars(result).items()}
        for name, result in results.items()
    }

    def once():
        job.contenders[OURS]()
        if device == "cuda":
            torch.cuda.synchronize()

    benchmark.pedantic(once, rounds=5, warmup_rounds=1)
    return results


def ratio(results, peer, clock="wall"):
    """How many times faster we are, and the times behind that."""
    timings = {name: getattr(results[name], clock) for name in (OURS, peer)}
    detail = ", ".join(
        f"{name} {timing.median * 1e3:.3g} ms (spread {timing.spread:.0%})"
        for name, timing in timings.items()
    )
    return {"measured": speedup(*timings.values()), "detail": detail}


def fastest_peer(job, results):
    return min(job.peers, key=lambda name: results[name].wall.median)


@pytest.mark.benchmark(group="CPU: pack with scale, then unpack")
@pytest.mark.parametrize("workload", WORKLOADS)
def test_cpu_round_trip(benchmark, targets, workload):
    job = pack.round_trip(make_tensors(workload))
    rounds = max(8, min(200, int(8e9 // job.moved_bytes)))
    results = measure(benchmark, job, "cpu", rounds=rounds, warmup=1)
    name = f"CPU round trip, {workload}"
    targets.at_least(f"{name}: vs idiom", 3, **ratio(results, IDIOM))
    needed = 0.8 if workload == "2000x256" else 1
    targets.at_least(f"{name}: vs foreach", needed, **ratio(results, FOREACH))
    ceiling = ratio(results, COPY)
    targets.record(
        f"{name}: vs two copies", "", f"{ceiling['measured']:.2f}x", None, ceiling["detail"]
    )


@pytest.fixture
def triton_gpu():
    assert path.uses_triton(torch.device("cuda", torch.cuda.current_device()))
    yield
    torch.cuda.empty_cache()


@needs_gpu
@pytest.mark.benchmark(group="GPU")
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("make_job", GPU_JOBS, ids=lambda job: job.__name__)
def test_gpu(benchmark, targets, triton_gpu, make_job, workload):
    tensors = make_tensors(workload, "cuda")
    job = make_job(tensors)
    results = measure(benchmark, job, "cuda", rounds=20, calls=5)
    name = f"GPU {make_job.__name__}, {workload}"
    needed = 2 if len(tensors) >= MANY_TENSORS or make_job is pack.cast_scale_norm else 1
    targets.at_least(f"{name}: vs fastest", needed, **ratio(results, fastest_peer(job, results)))
    if sum(tensor.nbytes for tensor in tensors) >= CEILING_FROM_BYTES:
        targets.at_least(f"{name}: vs copy, device time", 0.95, **ratio(results, COPY, "device"))
    if make_job is pack.pack:
        host = results[OURS].host.median * 1e6
        targets.at_most(f"{name}: host time", 40 + 0.5 * len(tensors), host, " us")


@needs_gpu
@pytest.mark.benchmark(group="GPU: 64 equal tensors")
@pytest.mark.parametrize("megabytes", [64, 256, 1024])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("extra", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("make_job", [pack.pack, pack.unpack], ids=lambda job: job.__name__)
def test_gpu_bandwidth(benchmark, targets, triton_gpu, request, make_job, extra, dtype, megabytes):
    numel = megabytes * 10**6 // 64 // dtype.itemsize + extra
    numel += 0 if extra else -numel % 16
    job = make_job([torch.randn(numel, dtype=dtype, device="cuda") for _ in range(64)])
    results = measure(benchmark, job, "cuda", rounds=20, calls=5)
    name = f"GPU {request.node.callspec.id} MB"
    targets.at_least(f"{name}: vs copy, device time", 0.95, **ratio(results, COPY, "device"))
    targets.at_least(f"{name}: vs fastest", 1, **ratio(results, fastest_peer(job, results)))


@needs_gpu
@pytest.mark.benchmark(group="GPU: channels_last")
@pytest.mark.parametrize("make_job", [pack.pack, pack.unpack], ids=lambda job: job.__name__)
def test_gpu_channels_last(benchmark, targets, triton_gpu, make_job):
    tensors = [
        tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
        for tensor in make_tensors("resnet50", "cuda")
    ]
    job = make_job(tensors)
    results = measure(benchmark, job, "cuda", rounds=20, calls=5)
    name = f"GPU {make_job.__name__}, resnet50 in channels_last"
    targets.at_least(f"{name}: vs fastest", 1, **ratio(results, fastest_peer(job, results)))
