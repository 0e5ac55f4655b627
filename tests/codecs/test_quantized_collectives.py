"""The narrow wires in the blocking calls, the scheduler and DDP's hook, on real processes."""

import functools
import gc
import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Laplace, LogNormal, StudentT
from torch.nn.parallel import DistributedDataParallel

import fusedcomm as fc
from fusedcomm.codecs.integers import codec
from fusedcomm.codecs.integers.quantizer import Quantizer
from tests.support import ranks
from tests.support.streams import maybe_simulated

INT8 = {"wire_dtype": torch.int8}
INT4 = {"wire_dtype": torch.int4}
ERRORS = {torch.int8: (1e-3, 0.013), torch.int4: (0.05, 0.14)}  # The least and the most.
both_wires = pytest.mark.parametrize("wire", [INT8, INT4], ids=["int8", "int4"])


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


def check_average(tensors, world, wire, factor=1):
    least, most = ERRORS[wire["wire_dtype"]]
    everyone = zip(*(drawn(rank, "cpu") for rank in range(world)))
    expected = [sum(each.double() for each in own) / world * factor for own in everyone]
    errors = [error(got.cpu(), wanted) for got, wanted in zip(tensors, expected, strict=True)]
    assert all(least < each < most for each in errors[:-2]), errors
    assert max(errors[-2:]) < 1e-6
    assert_same_on_all(tensors)


def every_call(rank, world, wire, simulate=False, device="cpu"):
    least, most = ERRORS[wire["wire_dtype"]]
    with maybe_simulated(simulate, rank):
        for op, factor, size in ("avg", 1, None), ("sum", world, "20KiB"):
            fc.all_reduce(tensors := drawn(rank, device), op, bucket_bytes=size, **wire)
            check_average(tensors, world, wire, factor)

        owners = [nn.Parameter(torch.zeros_like(each)) for each in drawn(rank, device)]
        for owner, gradient in zip(owners, drawn(rank, device)):
            owner.grad = gradient
        rare, unused = (nn.Parameter(torch.ones(40, 40, device=device)) for _ in range(2))
        rare.grad = None if rank else torch.full_like(rare, world)
        fc.average_gradients([*owners, rare, unused], **wire)
        check_average([owner.grad for owner in owners], world, wire)
        torch.testing.assert_close(rare.grad, rare.detach())
        assert unused.grad is None

        for pattern in ("all_reduce", "parameter_server"):
            with fc.Scheduler(partition_bytes="64KiB", pattern=pattern) as scheduler:
                tensors, plain = drawn(rank, device), drawn(rank, device)[0]
                handles = [scheduler.all_reduce(each, "avg", **wire) for each in tensors]
                handles.append(scheduler.all_reduce(plain, "avg"))
                wholes = [each.repeat(world) for each in drawn(rank, device)[3::3]]
                shards = [whole.new_empty(len(whole) // world) for whole in wholes]
                handles.append(scheduler.reduce_scatter(shards, wholes, "avg", **wire))
                for handle in handles:
                    handle.wait()
            check_average(tensors, world, wire)
            assert least < error(tensors[0], plain) < most
            assert least < error(shards[0], tensors[3]) < most
            torch.testing.assert_close(shards[1], tensors[6])


@pytest.mark.parametrize(
    ("world", "wire", "simulate"),
    [(2, INT8, True), (3, INT8, False), (9, INT8, False), (2, INT4, True), (3, INT4, False)],
)
def test_every_call_is_close_and_alike_on_all_ranks(world, wire, simulate):
    ranks.run(world, every_call, wire, simulate)


def _error_of_an_average(wire, gradients):
    world, cpu = len(gradients), torch.device("cpu")
    image = wire.lay_out([(0, 0, 128 * 256)], [False], world)
    coder = Quantizer(image, [gradients.shape[1:]], torch.float32, cpu)
    sent = torch.stack([image.empty(cpu)] * world)
    for gradient, rows in zip(gradients, sent):
        coder.encode([gradient], rows, 1 / world)
    gathered, average = image.empty(cpu), torch.empty(128, 256)
    for rank in range(world):
        wire.recode(image.row, sent[:, rank].contiguous(), gathered[rank])
    coder.decode([average], gathered)
    return error(average, gradients.double().mean(0))


@pytest.mark.parametrize("world", [2, 7, 64])
@pytest.mark.parametrize("wire", [codec.INT8, codec.INT4], ids=["int8", "int4"])
def test_the_error_is_as_advised_and_does_not_grow_with_the_ranks(wire, world):
    gradients = torch.randn(world, 128, 256, generator=torch.Generator().manual_seed(0))
    assert _error_of_an_average(wire, gradients) == pytest.approx(wire.spec.error, rel=0.1)


@pytest.mark.parametrize("world", [2, 7, 64])
@pytest.mark.parametrize(
    "tails", [Laplace(0.0, 1.0), StudentT(3.0), StudentT(2.0), LogNormal(0.0, 1.0)], ids=str
)
def test_int4_is_within_a_fifth_on_heavy_tails(tails, world):
    torch.manual_seed(0)
    gradients = tails.sample((world, 128, 256)) * torch.randn(world, 128, 256).sign()
    assert _error_of_an_average(codec.INT4, gradients) < 0.2


def test_int4_takes_under_15_percent_of_the_bytes():
    image = codec.INT4.lay_out([(0, 0, 300 * 333)], [False], 3)
    assert image.empty(torch.device("cpu")).nbytes < 0.15 * 4 * 300 * 333


def _special_values(rank, world, wire):
    tensor = torch.randn(6, 256)
    tensor[3], tensor[4, ::2] = 0, 0
    if rank == 1:
        tensor[0, 9], tensor[1, 9] = math.nan, -math.inf
    largest = torch.full((4, 256), torch.finfo(torch.float16).max, dtype=torch.float16)
    fc.all_reduce([tensor, largest], "avg", **wire)
    assert tensor[0, 9].isnan() and tensor[1, 9] == -math.inf
    assert tensor[2:].isfinite().all()
    assert not tensor[3].any() and not tensor[4, ::2].any()
    assert (largest >= (65504 if wire == INT8 else 0.99 * 65504)).all() and largest.isfinite().all()


@both_wires
def test_special_values_survive_and_spoil_only_their_block(wire):
    ranks.run(3, _special_values, wire)


@pytest.mark.parametrize(
    ("dtype", "op", "wire_dtype", "words"),
    [
        (torch.float32, "max", torch.int8, 'tensor 1?0?: expected op "sum" or "avg"'),
        (torch.int32, "sum", torch.int8, "tensor 1: expected float32, .* got torch.int32"),
        (torch.float64, "sum", torch.int8, "got torch.float64"),
        (torch.float32, "sum", torch.uint8, "wire_dtype: expected torch.int8, torch.int4 or None"),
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
    mixed = {"": torch.int4, "2": torch.int8, "4.weight": None}
    for as_view, wire in ((False, torch.int8), (True, torch.int8), (True, mixed)):
        plain, hooked = _ddp(device), _ddp(device, gradient_as_bucket_view=as_view)
        fc.register_ddp_hook(hooked, wire_dtype=wire)
        for step in range(3):  # DDP rebuilds its buckets after the first.
            generator = torch.Generator().manual_seed(10 * step + rank)
            batch = torch.randn(32, 8, 4, 4, generator=generator).to(device)
            for model in (plain, hooked):
                model.zero_grad()
                model(batch).square().mean().backward()
            spans = [(0.05, 0.2), (1e-3, 0.02), (-1, 1e-6)] if wire is mixed else [(1e-3, 0.02)] * 3
            for at, (least, most) in zip((0, 2, 4), spans):
                ours, theirs = hooked.module[at], plain.module[at]
                assert least < error(ours.weight.grad, theirs.weight.grad) < most
                assert error(ours.bias.grad, theirs.bias.grad) < 1e-6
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
