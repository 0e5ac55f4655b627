import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.collectives import buckets
from tests.support import ranks
from tests.support.data import LAYOUTS, assert_same, laid_out, reduced, values
from tests.support.streams import maybe_simulated

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
OTHERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
RARE = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn]
SHAPES = [(), (0, 3), (7,), (5, 3), (2, 3, 4, 5), (700,)]


def _cases(op):
    dtypes = FLOATS + ([] if op == "avg" else OTHERS + RARE)
    dtypes += [torch.complex64] if op in ("sum", "avg") else []
    return list(enumerate((shape, dtype) for shape in SHAPES for dtype in dtypes))


def _own(cases, rank):
    """Each rank has other strides for the same tensor."""
    return [laid_out(values(i, rank, *case), LAYOUTS[(i + rank) % 4]) for i, case in cases]


def _mixed(rank, world, simulate):
    with maybe_simulated(simulate):
        for op, size in [("sum", None), ("sum", 1000), ("avg", 512), ("min", None), ("max", 2000)]:
            cases = _cases(op)
            tensors = _own(cases, rank)
            fc.all_reduce(tensors, op, bucket_bytes=size)
            for tensor, (i, case) in zip(tensors, cases):
                assert_same(tensor, reduced([values(i, r, *case) for r in range(world)], op), op)
        cases = _cases("sum")
        tensors = _own(cases, rank)
        fc.broadcast(dict(enumerate(tensors)), src=world - 1, bucket_bytes=1000)
        for tensor, (i, case) in zip(tensors, cases):
            assert_same(tensor, values(i, world - 1, *case))


@pytest.mark.parametrize(("world", "simulate"), [(1, False), (2, False), (3, False), (2, True)])
def test_any_mix_of_dtypes_and_strides(world, simulate):
    ranks.run(world, _mixed, simulate)


def _edges(rank, world):
    half = torch.tensor([40000.0, 65504.0, -65504.0], dtype=torch.float16)
    expected = half.clone()
    fc.all_reduce(half, dist.ReduceOp.AVG)
    assert torch.equal(half, expected)

    for op in ("min", "max"):
        poisoned = torch.tensor([float("nan") if rank == r else 1.0 for r in range(world)])
        fc.all_reduce(poisoned, op)
        assert poisoned.isnan().all()

    large = torch.tensor([2**62 // world + 1]), torch.tensor([2**63 + rank], dtype=torch.uint64)
    fc.all_reduce(large[0])
    fc.all_reduce(
        [large[1], tiny := torch.tensor([rank << 63 & 2**64 - 1], dtype=torch.uint64)], "max"
    )
    assert large[0].item() == (2**62 // world + 1) * world
    assert (large[1].item(), tiny.item()) == (2**63 + world - 1, 2**63)

    tied, filler = torch.ones(300), [torch.ones(100) for _ in range(9)]
    fc.all_reduce([tied, *filler, tied, tied.detach()], bucket_bytes=1024)
    assert torch.equal(tied, torch.full((300,), float(world)))

    weight = torch.nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    fc.all_reduce(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("world", [2, 3])
def test_overflow_nan_ties_and_autograd(world):
    ranks.run(world, _edges)


def _gradients(rank, world, simulate):
    with maybe_simulated(simulate):
        used, partly, unused, twin, other = (torch.nn.Parameter(torch.ones(4)) for _ in range(5))
        frozen = torch.nn.Parameter(torch.ones(4), requires_grad=False)
        used.grad = torch.full((4,), float(rank))
        if rank == 0:
            partly.grad = torch.full((4,), 6.0)
        twin.grad = other.grad = torch.full((4,), 2.0 * rank)
        fc.average_gradients(
            iter([used, frozen, partly, unused, used, twin, other]), bucket_bytes=16
        )
        assert used.grad.tolist() == [0.5] * 4
        assert partly.grad.tolist() == [3.0] * 4
        assert twin.grad.tolist() == other.grad.tolist() == [1.0] * 4
        assert unused.grad is None
        assert frozen.grad is None


@pytest.mark.parametrize("simulate", [False, True])
def test_missing_gradients_are_treated_as_ddp_treats_them(simulate):
    ranks.run(2, _gradients, simulate)


def _subgroup(rank, world):
    group = dist.new_group([1, 2])
    tensor = torch.tensor([float(rank)])
    if rank == 0:
        with pytest.raises(fc.InputError, match="rank 0 is not a member"):
            fc.all_reduce(tensor, group=group)
        return
    with pytest.raises(fc.InputError, match="src: expected one of the group's ranks 1, 2, got 0"):
        fc.broadcast(tensor, src=0, group=group)
    fc.broadcast(tensor, src=2, group=group)
    fc.all_reduce(tensor, group=group)
    assert tensor.item() == 4.0


def test_src_is_a_global_rank():
    ranks.run(3, _subgroup)


def _disagree(rank, world):
    tensors = [torch.ones(3), torch.ones(409600 - 2 * rank)]
    with pytest.raises(fc.MismatchError, match=r"tensor 1 is 409600 .* rank 0; 409598 .* rank 1"):
        fc.all_reduce(tensors)
    with pytest.raises(fc.MismatchError, match="op is sum on rank 0; max on rank 1"):
        fc.all_reduce(tensors[0], ["sum", "max"][rank])
    with pytest.raises(fc.FusedCommError, match="tensor 1: expected a tensor, got None"):
        fc.all_reduce([tensors[0], None if rank else torch.ones(1)])
    assert all(tensor.eq(1).all() for tensor in tensors)
    fc.all_reduce(tensors[0])
    assert tensors[0].eq(2).all()


def test_ranks_that_differ_all_raise_and_can_go_on():
    ranks.run(2, _disagree)


def _peer_dies(rank, world):
    dist.barrier()
    if rank == 1:
        ranks.die()
    with pytest.raises(fc.FusedCommError, match="Has a rank stopped"):
        fc.all_reduce(torch.ones(3))


def test_a_dead_peer_is_an_error():
    ranks.run(2, _peer_dies, lost=[1])


BASE = torch.ones(10)


@pytest.mark.parametrize(
    ("bad", "op", "message"),
    [
        (torch.ones(2, dtype=torch.int64), "avg", "tensor 'bad': .* \"avg\", got torch.int64"),
        (torch.ones(2, dtype=torch.complex64), "max", "'bad': expected a real dtype"),
        (torch.ones(2).to_sparse(), "sum", "'bad': expected a dense tensor"),
        (torch.ones(1).expand(4), "sum", "'bad': .* overlaps itself"),
        (BASE[3:], "sum", "'bad': .* overlaps tensor 'good'"),
        (3.0, "sum", "'bad': expected a tensor, got float"),
        (torch.ones(2), "mean", "op: expected .* got 'mean'"),
    ],
)
def test_bad_input_is_named(bad, op, message):
    with pytest.raises(fc.InputError, match=message):
        fc.all_reduce({"good": BASE[:5], "bad": bad}, op)


def test_a_sparse_gradient_is_named():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3).to_sparse()
    with pytest.raises(fc.InputError, match="gradient of tensor 'embed': expected a dense"):
        fc.average_gradients({"embed": weight})


def test_without_a_group_values_stay():
    tensor = torch.arange(6.0).view(2, 3).t()
    fc.all_reduce(tensor, "avg")
    fc.broadcast(tensor)
    assert torch.equal(tensor, torch.arange(6.0).view(2, 3).t())


def test_staging_memory_does_not_grow_with_the_model():
    made, peak, empty = [], 0, torch.empty

    def counting(*args, **kwargs):
        nonlocal peak
        tensor = empty(*args, **kwargs)
        made.append(
            (
                torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()),
                tensor.nbytes,
            )
        )
        peak = max(peak, sum(nbytes for storage, nbytes in made if not storage.expired()))
        return tensor

    tensors = [torch.ones(100) for _ in range(400)] + [torch.ones(200, 200).t()]
    with mock.patch.object(buckets.torch, "empty", counting):
        fc.all_reduce(tensors, bucket_bytes=4096)
    gc.collect()
    assert 4096 // 2 < peak <= 2 * 4096
    assert all(storage.expired() for storage, _ in made)
    for size in range(1, 100):
        fc.all_reduce(torch.ones(size))
    assert buckets.plan_buckets.cache_info().currsize <= 32


def _tiny_buckets(rank, world):
    tensors = [torch.ones(1, dtype=torch.uint8) for _ in range(5)]
    fc.all_reduce(tensors, bucket_bytes=4)
    assert torch.cat(tensors).tolist() == [world] * 5


def test_buckets_may_be_smaller_than_the_padding_between_tensors():
    ranks.run(2, _tiny_buckets)
