"""On one GPU: the encoders beside a bare copy, and a training step beside the plain loop."""

import copy

import pytest
import torch

import fusedcomm as fc
from bench.test_pack import needs_gpu
from fusedcomm.buffers import layout
from fusedcomm.codecs.integers.codec import INT4, INT8
from fusedcomm.measure.train import make_workload
from fusedcomm.measure.turns import in_turns, speedup
from tests.support.gpus import run_placed

MODES = {"default": {}, "overlap": {"overlap_forward": True}}


def encoder_beside_a_copy(codec, megabytes, rounds=20):
    """Bytes read and written per second, over those of a copy of the same values."""
    device = torch.device("cuda", torch.cuda.current_device())
    tensors = list(torch.randn(64, megabytes * 10**6 // 64 // 4096, 1024, device=device))
    shapes = tuple(each.shape for each in tensors)
    spans = tuple(layout.whole(each.numel() for each in tensors))
    image = codec.lay_out(spans, [False] * len(shapes), 8)
    coder = codec.encoder(image, shapes, torch.float32, device)
    codes, flat = image.empty(device), torch.cat(tensors)
    target = torch.empty_like(flat)
    contenders = {"ours": lambda: coder.encode(tensors, codes), "copy": lambda: target.copy_(flat)}
    ours, bare = in_turns(contenders, device, rounds=rounds, calls=5).values()
    return speedup(ours.device, bare.device) * (flat.nbytes + codes.nbytes) / (2 * flat.nbytes)


@needs_gpu
@pytest.mark.parametrize("megabytes", [64, 1024])
@pytest.mark.parametrize("codec", [INT8, INT4], ids=["int8", "int4"])
def test_encoder(targets, codec, megabytes):
    name = f"GPU {codec.spec.name} encoder, {megabytes} MB: bandwidth vs copy"
    targets.at_least(name, 0.8, encoder_beside_a_copy(codec, megabytes))


def steps_over_plain(rank, world, device, name, scale, rounds=15):
    workload = make_workload(name, scale, device)

    def stepper(options):
        model = copy.deepcopy(workload.model)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        if options is not None:
            fc.parallelize(model, optimizer, **options)

        def step():
            workload.loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    contenders = {mode: stepper(options) for mode, options in {"plain": None, **MODES}.items()}
    results = in_turns(contenders, device, rounds=rounds, calls=4, warmup=17)
    return {mode: speedup(results["plain"].wall, results[mode].wall) for mode in MODES}


@needs_gpu
@pytest.mark.parametrize("scale", [16, 64])
def test_a_step_on_one_rank(targets, scale):
    [ratios] = run_placed([0], "cpu:gloo,cuda:nccl", steps_over_plain, "transformer", scale)
    for mode, ratio in ratios.items():
        name = f"GPU step on one rank, {256 * scale} tokens, {mode}: time over the plain loop's"
        targets.at_most(name, 1.03, ratio)
