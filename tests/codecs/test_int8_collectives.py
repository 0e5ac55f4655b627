"""The int8 wire in the blocking calls, the scheduler and DDP's hook, on real processes."""

import functools
import gc
import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fusedcomm as fc
from fusedcomm.codecs.int8 import codec
from fusedcomm.codecs.int8.quantizer import Quantizer
from tests.support import ranks
from tests.support.streams import maybe_simulated

INT8 = {"wire_dtype": torch.int8}
MOST_ERROR = 0.013


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.double().norm())


def assert_same_on_all(tensors):
    for tensor in tensors:
        own = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
        first = own.clone()
        dist.broadcast(first, 0)
        assert torch.equal(own, first)


def drawn(rank, device):
    """Sizes far apart side by side, in three dtypes and layouts. The last two travel exactly."""
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(rank))
    tensors = [
        normal(37, 61) * 1e-7,
        (normal(45, 53) * 300).t(),
        normal(8, 16, 3, 3).contiguous(memory_format=torch.channels_last),
        normal(70_001),
        normal(40, 40).bfloat16(),
        normal(40, 40).half(),
        normal(3000),
        normal(5, 5),
    ]
    return [tensor.to(device) for tensor in tensors]


def check_average(tensors, world, factor=1):
    everyone = zip(*(drawn(rank, "cpu") for rank in range(world)))
    expected = [sum(each.double() for each in own) / world * factor for own in everyone]
    errors = [error(got.cpu(), wanted) for got, wanted in zip(tensors, expected, strict=True)]
    assert all(1e-3 < each < MOST_ERROR for each in errors[:-2]), errors
    assert max(errors[-2:]) < 1e-6
    assert_same_on_all(tensors)


def every_call(rank, world, simulate=False, device="cpu"):
    with maybe_simulated(simulate, rank):
        for op, factor, size in ("avg", 1, None), ("sum", world, "20KiB"):
            fc.all_reduce(tensors := drawn(rank, device), op, bucket_bytes=size, **INT8)
            check_average(tensors, world, factor)

        owners = [nn.Parameter(torch.zeros_like(each)) for each in drawn(rank, device)]
        for owner, gradient in zip(owners, drawn(rank, device)):
            owner.grad = gradient
        rare, unused = (nn.Parameter(torch.ones(40, 40, device=device)) for _ in range(2))
        rare.grad = None if rank else torch.full_like(rare, world)
        fc.average_gradients([*owners, rare, unused], **INT8)
        check_average([owner.grad for owner in owners], world)
        torch.testing.assert_close(rare.grad, rare.detach())
        assert unused.grad is None

        for pattern in ("all_reduce", "parameter_server"):
            with fc.Scheduler(partition_bytes="64KiB", pattern=pattern) as scheduler:
                tensors, plain = drawn(rank, device), drawn(rank, device)[0]
                handles = [scheduler.all_reduce(each, "avg", **INT8) for each in tensors]
                handles.append(scheduler.all_reduce(plain, "avg"))
                wholes = [each.repeat(world) for each in drawn(rank, device)[3::3]]
                shards = [whole.new_empty(len(whole) // world) for whole in wholes]
                handles.append(scheduler.reduce_scatter(shards, wholes, "avg", **INT8))
                for handle in handles:
                    handle.wait()
            check_average(tensors, world)
            assert 1e-3 < error(tensors[0], plain) < MOST_ERROR
            assert 1e-3 < error(shards[0], tensors[3]) < MOST_ERROR
            torch.testing.assert_close(shards[1], tensors[6])


@pytest.mark.parametrize(("world", "simulate"), [(2, True), (3, False), (9, False)])
def test_every_call_is_close_and_alike_on_all_ranks(world, simulate):
    ranks.run(world, every_call, simulate)


@pytest.mark.parametrize("world", [2, 8, 64])
def test_the_error_does_not_grow_with_the_ranks(world):
    gradients = torch.randn(world, 128, 256, generator=torch.Generator().manual_seed(0))
    image, cpu = codec.INT8.lay_out([(0, 0, 128 * 256)], [False], world), torch.device("cpu")
    coder = Quantizer(image, [gradients.shape[1:]], torch.float32, cpu)
    sent = torch.stack([image.empty(cpu)] * world)
    for gradient, rows in zip(gradients, sent):
        coder.encode([gradient], rows, 1 / world)
    gathered, average = image.empty(cpu), torch.empty(128, 256)
    for rank in range(world):
        codec.INT8.recode(image.row, sent[:, rank].contiguous(), gathered[rank])
    coder.decode([average], gathered)
    assert error(average, gradients.double().mean(0)) < MOST_ERROR


def _special_values(rank, world):
    tensor = torch.randn(6, 256)
    tensor[3], tensor[4, ::2] = 0, 0
    if rank == 1:
        tensor[0, 9], tensor[1, 9] = math.nan, -math.inf
    largest = torch.full((4, 256), torch.finfo(torch.float16).max, dtype=torch.float16)
    fc.all_reduce([tensor, largest], "avg", **INT8)
    assert tensor[0, 9].isnan() and tensor[1, 9] == -math.inf
    assert tensor[2:].isfinite().all()
    assert not tensor[3].any() and not tensor[4, ::2].any()
    assert (largest == torch.finfo(torch.float16).max).all()


def test_special_values_survive_and_spoil_only_their_block():
    ranks.run(3, _special_values)


@pytest.mark.parametrize(
    ("dtype", "op", "wire_dtype", "words"),
    [
        (torch.float32, "max", torch.int8, 'tensor 1?0?: expected op "sum" or "avg"'),
        (torch.int32, "sum", torch.int8, "tensor 1: expected float32, .* got torch.int32"),
        (torch.float64, "sum", torch.int8, "got torch.float64"),
        (torch.float32, "sum", torch.uint8, "wire_dtype: expected torch.int8 or None"),
    ],
)
def test_what_it_cannot_serve_is_refused(dtype, op, wire_dtype, words):
    tensors = [torch.ones(3), torch.ones(3, dtype=dtype)]
    with pytest.raises(fc.InputError, match=words):
        fc.all_reduce(tensors, op, wire_dtype=wire_dtype)
    with fc.Scheduler() as scheduler, pytest.raises(fc.InputError, match=words):
        scheduler.all_reduce(tensors, op, wire_dtype=wire_dtype)


def _other_wires(rank, world):
    wire = {"wire_dtype": torch.int8 if rank else None}
    with pytest.raises(fc.MismatchError, match="wire_dtype is None on rank 0"):
        fc.all_reduce(torch.ones(64, 64), **wire)
    with pytest.raises(fc.MismatchError, match="wire_dtype"), fc.Scheduler() as scheduler:
        scheduler.all_reduce(torch.ones(64, 64), **wire).wait()


def test_the_ranks_must_agree_on_the_wire():
    ranks.run(2, _other_wires)


def _ddp(device="cpu", **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 32, 3), nn.Flatten(), nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 40)
    model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    return DistributedDataParallel(model, bucket_cap_mb=0.01, **options)


def hook_beside_plain_ddp(rank, world, device="cpu"):
    for as_view in (False, True):
        plain, hooked = _ddp(device), _ddp(device, gradient_as_bucket_view=as_view)
        fc.register_ddp_hook(hooked, wire_dtype=torch.int8)
        for step in range(3):  # DDP rebuilds its buckets after the first.
            generator = torch.Generator().manual_seed(10 * step + rank)
            batch = torch.randn(32, 8, 4, 4, generator=generator).to(device)
            for model in (plain, hooked):
                model.zero_grad()
                model(batch).square().mean().backward()
            for ours, theirs in zip(hooked.parameters(), plain.parameters()):
                off = error(ours.grad, theirs.grad)
                assert off < 1e-6 if ours.dim() == 1 else 1e-3 < off < 0.02
            assert_same_on_all(each.grad for each in hooked.parameters())
    with pytest.raises(fc.InputError, match="no hook yet"):
        fc.register_ddp_hook(hooked)
    with pytest.raises(fc.InputError, match="expected a DistributedDataParallel"):
        fc.register_ddp_hook(plain.module)
    with pytest.raises(fc.InputError, match=r"'0.weight'.*float64"):
        fc.register_ddp_hook(DistributedDataParallel(_ddp(device).module.double()))


def test_the_hook_gives_ddp_the_wire():
    ranks.run(2, hook_beside_plain_ddp)


def _hook_without_its_peer(rank, world):
    model = _ddp()
    fc.register_ddp_hook(model, timeout=1)
    if rank:
        return time.sleep(4)
    with pytest.raises(Exception, match="rank 1 has stalled"):
        model(torch.ones(1, 8, 4, 4)).sum().backward()


def test_the_hook_names_a_rank_that_stalls():
    ranks.run(2, _hook_without_its_peer)


def _hook_outlasts_its_peer(rank, world):
    model, decode = _ddp(), Quantizer.decode
    fc.register_ddp_hook(model)

    def slowly(*args, **kwargs):
        time.sleep(rank)
        decode(*args, **kwargs)

    with mock.patch.object(Quantizer, "decode", slowly):
        model(torch.ones(1, 8, 4, 4)).sum().backward()
    del model
    gc.collect()


def test_the_hook_finishes_a_backward_that_a_peer_has_finished_and_left():
    ranks.run(2, _hook_outlasts_its_peer)
