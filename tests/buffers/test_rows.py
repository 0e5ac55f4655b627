"""Tiny CPU tensors, which are moved by address."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fusedcomm as fc
from fusedcomm.buffers import layout
from fusedcomm.buffers.rows import Rows
from fusedcomm.kernels import reference
from tests.kernels.cases import (
    BF16,
    F16,
    F32,
    F64,
    KINDS,
    Arena,
    assert_same,
    joined,
    short,
    snapshot,
)

CPU = torch.device("cpu")


@pytest.fixture
def moves(monkeypatch):
    """How many segments each move by address took."""
    counts, move = [], Rows.move

    def counted(rows, *args, **kwargs):
        counts.append(len(rows.taken))
        move(rows, *args, **kwargs)

    monkeypatch.setattr(Rows, "move", counted)
    return counts


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.complex128], ids=short)
def test_rows_among_other_tensors_keep_every_bit(moves, dtype):
    arena = Arena(CPU)
    shapes = [(), (3, 5), (15,), (256,)] * 100 + [(9000,), (0,), (7,)]
    arena.random.shuffle(shapes)
    sources, targets = (
        [arena.tensor(s, dtype, arena.random.choice(KINDS)) for s in shapes] for _ in range(2)
    )
    buffer = fc.FusedBuffer(sources)
    expected = joined(sources, dtype)
    assert_same(buffer.pack(sources), expected)
    buffer.unpack(targets)
    assert_same(joined(targets, dtype), expected)
    buffer.flat.zero_()
    for partition in buffer.split(weights=[1, 9]):
        buffer.pack(targets, partition=partition)
    assert_same(buffer.flat, expected)
    arena.assert_guards_intact()
    assert len(moves) >= 3
    assert min(moves[:2]) > 150


def test_scales_own_views_and_new_addresses(moves):
    tensors = [torch.randn(4) for _ in range(64)]
    buffer = fc.FusedBuffer(tensors)
    buffer.pack(tensors, 2.0)
    assert_same(buffer.pack(buffer.views, 2.0), joined(tensors, torch.float32, 4.0))
    others = [torch.zeros(4) for _ in tensors]
    buffer.unpack(others, 0.25)
    assert_same(buffer.pack(others), torch.cat(tensors))
    assert moves == [64] * 4


@pytest.mark.parametrize("scale", [1.0, -0.3])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "flat_dtype"),
    [(F32, F32), (BF16, BF16), (F32, BF16), (F16, F32), (F16, BF16), (F64, F16)],
    ids=short,
)
def test_shards_and_casts_match_the_reference(moves, dtype, flat_dtype, shards, scale):
    arena = Arena(CPU)
    forms = [((4, 5), dtype)] * 150 + [((9000,), dtype), ((30000,), dtype), ((4, 5), F64)]
    arena.random.shuffle(forms)
    kinds = [*KINDS, *["contiguous"] * 6]
    sources, targets = (
        [arena.tensor(*form, arena.random.choice(kinds)) for form in forms] for _ in range(2)
    )
    numels = [tensor.numel() for tensor in sources]
    shard = layout.in_order(layout.whole(layout.shard_numel(n, shards) for n in numels))
    segments = layout.rank_major(shard, numels, shards).segments
    buffer = fc.FusedBuffer(sources, flat_dtype, shards=shards)
    expected, wanted = torch.empty_like(buffer.flat), snapshot(targets)
    reference.pack(segments, sources, expected, scale)
    reference.unpack(segments, wanted, expected, scale)
    buffer.pack(sources, scale)
    buffer.unpack(targets, scale)
    for actual, values in zip([buffer.flat, *targets], [expected, *wanted]):
        assert_same(actual, values, any_nan=True)
    arena.assert_guards_intact()
    assert len(moves) == 2
    assert min(moves) >= 64 * shards


def test_lazy_views_and_tracers_are_left_to_torch(moves):
    tensors = [torch.randn(4, dtype=torch.complex64).conj() for _ in range(64)]
    assert_same(fc.FusedBuffer(tensors).pack(tensors), torch.cat(tensors))
    tensors = [torch.randn(4) for _ in range(64)]
    buffer = fc.FusedBuffer(tensors)
    assert "_foreach_copy_" in make_fx(lambda ts: buffer.pack(ts))(tensors).code
    assert not moves


def test_the_memory_between_rows_is_never_touched(moves):
    """A large allocation lies far from the small ones, with unmapped addresses in between."""
    tensors = [torch.empty(1 << 26)[:4].fill_(1), *(torch.ones(4) for _ in range(63))]
    buffer = fc.FusedBuffer(tensors)
    buffer.pack(tensors, 3.0)
    buffer.unpack(tensors)
    assert torch.cat(tensors).tolist() == [3.0] * 256
    assert moves == [64, 64]
