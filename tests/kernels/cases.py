"""The value cases that every path must pass: the interpreted kernel, ATen, and a real GPU.

A test class inherits `ValueCases` and supplies the fixtures `device` and `seeds`. Expected values
come from torch on the CPU, and are compared bit for bit.
"""

import itertools
import math
import random

import pytest
import torch

import fusedcomm as fc
from fusedcomm.buffers import layout
from fusedcomm.buffers.copier import Copier
from fusedcomm.kernels import reference
from fusedcomm.kernels.table import FLOATS

F16, BF16, F32, F64 = FLOATS
COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
DTYPES = (
    *FLOATS,
    *COMPLEX,
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    torch.float8_e8m0fnu,
)
# The tensors' dtypes and the buffer's. A short list, since a GPU compiles once for each.
MIXES = [
    *(((dtype,), dtype) for dtype in (F32, BF16, torch.complex64, torch.int8, torch.int64)),
    *(((F32,), BF16), ((F16,), F32), ((F16, BF16, F32), F32), (FLOATS, F16)),
]
KINDS = ("contiguous", "misaligned", "channels_last", "transposed", "permuted", "sliced")
_GUARD_BYTES = 256
_TILED = [(80, 144), (3, 176, 3, 3), (16, 528), (528, 16), (48, 127), (7, 16, 2, 1), (32, 131)]
_TILED += [(2, 48, 144), (67, 130), (5, 3, 7, 7)]


def short(value):
    return str(value).removeprefix("torch.")


def raw(tensor):
    """The bytes of each element, one row each, on the CPU."""
    values = tensor.detach().resolve_conj().resolve_neg().cpu()
    dense = torch.empty(values.shape, dtype=values.dtype).copy_(values)
    return dense.view(-1).view(torch.uint8).view(-1, values.itemsize)


def assert_same(actual, expected, *, any_nan=False):
    """The same bits. After arithmetic, `any_nan` lets one NaN stand for another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if any_nan and actual.is_complex():
        actual, expected = (torch.view_as_real(t.resolve_conj()) for t in (actual, expected))
    differs = (raw(actual) != raw(expected)).any(dim=1)
    if any_nan:
        differs &= ~(actual.cpu().isnan() & expected.cpu().isnan()).reshape(-1)
    wrong = differs.nonzero().flatten().tolist()
    assert not wrong, (
        f"{len(wrong)} of {len(differs)} differ; element {wrong[0]} has the bytes "
        f"{raw(actual)[wrong[0]].tolist()}, not {raw(expected)[wrong[0]].tolist()}"
    )


def assert_stats(stats, written):
    parts = [torch.view_as_real(t) if t.is_complex() else t for t in written]
    values = torch.cat([part.cpu().double().reshape(-1) for part in parts])
    squares, flag = map(float, stats)
    assert flag == float(not values.isfinite().all()), f"the non-finite flag is {flag}"
    if not flag:
        expected = values.square().sum().item()
        assert squares == pytest.approx(expected, rel=1e-5), f"{squares}, not {expected}"


class Arena:
    """Makes tensors inside random bytes, and later shows that only the tensors have changed."""

    def __init__(self, device, seed=0):
        self.device = device
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self._made = []

    def tensor(self, shape, dtype, kind="contiguous", *, ordinary=False):
        """Any bit pattern at all, or with `ordinary` finite values near one."""
        strides = self._strides(shape, kind)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides) if size)
        guard = _GUARD_BYTES // dtype.itemsize
        offset = guard + (self.random.choice([1, 3]) if kind == "misaligned" else 0)
        count = offset + extent + guard
        if ordinary and (dtype in FLOATS or dtype.is_complex):
            real = dtype.to_real()
            words = count * dtype.itemsize // real.itemsize
            values = torch.randn(words, dtype=F64, generator=self.generator)
            memory = values.to(real).view(torch.uint8)
        else:
            limit, size = 2 if dtype == torch.bool else 256, (count * dtype.itemsize,)
            memory = torch.randint(limit, size, dtype=torch.uint8, generator=self.generator)
        on_device = memory.to(self.device, copy=True)
        self._made.append((on_device, memory, dtype.itemsize, (shape, strides, offset)))
        return on_device.view(dtype).as_strided(shape, strides, offset)

    def assert_guards_intact(self):
        for now, before, itemsize, place in self._made:
            changed = (now.cpu() != before).view(-1, itemsize).any(dim=1)
            changed.as_strided(*place).fill_(False)
            assert not changed.any(), f"wrote outside the tensor at {place}"

    def _strides(self, shape, kind):
        order = list(range(len(shape)))  # Outermost first.
        if kind == "channels_last":
            order = order[:1] + order[2:] + order[1:2]
        elif kind == "transposed":
            order.reverse()
        elif kind == "permuted":
            self.random.shuffle(order)
        strides, stride = [0] * len(shape), self.random.choice([1, 2]) if kind == "sliced" else 1
        for dim in reversed(order):
            if kind != "expanded" or dim % 2:
                strides[dim] = stride
                stride *= max(shape[dim], 1) + (kind == "sliced")
        return strides


def snapshot(tensors):
    return [t if t is None else t.detach().cpu().clone().contiguous() for t in tensors]


def joined(tensors, dtype, scale=1.0):
    return torch.cat([reference.convert(t.reshape(-1), dtype, scale) for t in snapshot(tensors)])


def check_copier(arena, plan, sources, targets, flat_dtype, scale=1.0, *, stats=False, flat=None):
    """Pack `sources` and unpack into `targets`, beside the reference. None leaves one out."""
    like = [target if source is None else source for source, target in zip(sources, targets)]
    if flat is None:
        flat = arena.tensor((plan.numel,), flat_dtype)
    copier = Copier.of(plan, like, flat_dtype)
    totals = torch.full((2,), -1.0, dtype=F64, device=arena.device) if stats else None
    before, (expected,) = snapshot(sources), snapshot([flat])
    any_nan = scale != 1.0 or any(tensor.dtype != flat_dtype for tensor in like)

    copier.pack(sources, flat, scale, totals)
    reference.pack(plan.segments, before, expected, scale)
    assert_same(flat, expected, any_nan=any_nan)
    if stats:
        assert_stats(totals, [expected])

    wanted = snapshot(targets)
    (packed,) = snapshot([flat])
    copier.unpack(targets, flat, scale, totals)
    reference.unpack(plan.segments, wanted, expected, scale)
    for target, values in zip(targets, wanted):
        if target is not None:
            assert_same(target, values, any_nan=any_nan)
    if stats:
        written = [
            wanted[index].view(-1)[start : start + length]
            for index, start, length, _ in plan.segments
            if index >= 0 and wanted[index] is not None
        ]
        assert_stats(totals, [torch.zeros(0), *written])

    assert_same(flat, packed)
    for source, values in zip(sources, before):
        if source is not None:
            assert_same(source, values)
    arena.assert_guards_intact()


def end_to_end(tensors):
    return layout.in_order(layout.whole(tensor.numel() for tensor in tensors))


def _random_shape(rng):
    if rng.random() < 0.35:  # Around the edges of vectors, tiles and blocks.
        return (rng.choice([16, 512, 2048, 4096, 8192, 16384]) + rng.choice([-1, 0, 0, 1, 7]),)
    sizes = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16]
    return tuple(rng.choice(sizes) for _ in range(rng.randrange(5)))


def _random_layout(rng, numels):
    world = rng.choice([1, 1, 2, 3, 8])
    spans = layout.whole(layout.shard_numel(numel, world) for numel in numels)
    if rng.random() < 0.3:
        rng.shuffle(spans)
    plan = layout.rank_major(layout.in_order(spans, rng.choice([1, 8])), numels, world)
    if rng.random() < 0.4:
        return plan.window(*sorted(rng.randint(0, plan.numel) for _ in range(2)))
    return plan


@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
class ValueCases:
    @pytest.mark.parametrize("mix", range(len(MIXES)))
    def test_random_layouts_match_the_reference(self, device, seeds, mix):
        dtypes, flat_dtype = MIXES[mix]
        scalable = flat_dtype in FLOATS or flat_dtype.is_complex
        for seed in range(1000 * mix, 1000 * mix + seeds):
            print("seed", seed)
            arena = Arena(device, seed)
            rng = arena.random
            stats = scalable and rng.random() < 0.4
            sources, targets, numels = [], [], []
            for dtype in [*dtypes, *rng.choices(dtypes, k=rng.randrange(5))]:
                shape = _random_shape(rng)
                kinds = rng.choice([*KINDS, "expanded"]), rng.choice(KINDS)
                pair = [arena.tensor(shape, dtype, kind, ordinary=stats) for kind in kinds]
                if rng.random() < 0.2:
                    pair[rng.randrange(2)] = None
                sources.append(pair[0])
                targets.append(pair[1])
                numels.append(math.prod(shape))
            plan = _random_layout(rng, numels)
            scale = rng.choice([1.0, 1 / 3, -2.5]) if scalable else 1.0
            flat = arena.tensor((plan.numel,), flat_dtype, rng.choice(KINDS[:2]))
            check_copier(arena, plan, sources, targets, flat_dtype, scale, stats=stats, flat=flat)

    @pytest.mark.parametrize("mix", range(len(MIXES)))
    def test_tiles_match_the_reference(self, device, seeds, mix):
        """Rows short and long, few and many, and cut anywhere by shards and partitions."""
        dtypes, flat_dtype = MIXES[mix]
        scalable = flat_dtype in FLOATS or flat_dtype.is_complex
        for seed in range(1000 * mix, 1000 * mix + seeds // 2):
            print("seed", seed)
            arena = Arena(device, seed)
            rng = arena.random
            stats = scalable and rng.random() < 0.4
            shapes = [
                _TILED[(3 * seed + n + mix) % len(_TILED)] for n in range(max(len(dtypes), 2))
            ]
            forms = [
                (shape, dtype, "channels_last" if len(shape) > 2 else "transposed")
                for shape, dtype in zip(shapes, itertools.cycle(dtypes))
            ]
            sources, targets = ([arena.tensor(*f, ordinary=stats) for f in forms] for _ in range(2))
            plan = end_to_end(sources)
            if seed % 2:
                plan = _random_layout(rng, [tensor.numel() for tensor in sources])
            scale = rng.choice([1.0, 1 / 3]) if scalable else 1.0
            check_copier(arena, plan, sources, targets, flat_dtype, scale, stats=stats)

    @pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "misaligned"])
    def test_tiles_follow_the_addresses_and_pack_zeros_for_an_absent_tensor(self, device, shift):
        arena = Arena(device)
        made = [arena.tensor((144 * 80 + 1,), F32)[shift:][: 144 * 80] for _ in range(2)]
        source, target = (tensor.view(144, 80).t() for tensor in made)
        buffer = fc.FusedBuffer(source)
        assert_same(buffer.pack(source), joined([source], F32))
        buffer.unpack(target)
        assert_same(target, source)
        copier, flat = (
            Copier.of(end_to_end([source]), [source], F32),
            arena.tensor((144 * 80,), F32),
        )
        copier.pack([source], flat)
        copier.pack([None], flat)  # With the table that was made for tiles.
        assert_same(flat, torch.zeros(144 * 80))
        arena.assert_guards_intact()

    @pytest.mark.parametrize("mix", range(len(MIXES)))
    def test_many_tiny_tensors_match_the_reference(self, device, mix):
        dtypes, flat_dtype = MIXES[mix]
        arena = Arena(device, mix)
        rng, stats = arena.random, flat_dtype in FLOATS and mix % 2 == 0
        sizes = [1, 3, 16, 16, 64, 127, 128, 129, 256, 513, 1024, 2049]
        forms = [((rng.choice(sizes),), dtypes[n % len(dtypes)]) for n in range(40)]
        sources, targets = (
            [arena.tensor(*form, rng.choice(KINDS[:2]), ordinary=stats) for form in forms]
            for _ in range(2)
        )
        plan = layout.in_order(layout.whole(tensor.numel() for tensor in sources), align=8)
        sources[5] = targets[6] = None
        scale = -2.5 if flat_dtype in FLOATS else 1.0
        check_copier(arena, plan, sources, targets, flat_dtype, scale, stats=stats)

    @pytest.mark.parametrize("dtype", DTYPES, ids=short)
    def test_plain_copies_keep_every_bit(self, device, dtype):
        arena = Arena(device)
        forms = [((9000,), "contiguous"), ((), "contiguous"), ((0, 3), "contiguous")]
        forms += [((70,), "misaligned"), ((65, 67), "transposed")]
        sources, targets = ([arena.tensor(s, dtype, kind) for s, kind in forms] for _ in range(2))
        check_copier(arena, end_to_end(sources), sources, targets, dtype)

    @pytest.mark.parametrize("scale", [1.0, 0.1])
    @pytest.mark.parametrize("flat_dtype", FLOATS, ids=short)
    @pytest.mark.parametrize("dtype", FLOATS, ids=short)
    def test_casts_and_scales_round_as_torch_does(self, device, dtype, flat_dtype, scale):
        arena = Arena(device)
        edges = [0.0, math.inf, math.nan, 65504.0, 65519.9, 65520.0, 3.4e38, 1e39, 1e-40, 1e-320]
        for bits in (8, 11, 24):  # Ties in bf16, fp16 and fp32, and values that round twice.
            edges += [1 + odd * 2.0**-bits + tiny for odd in (1, 3) for tiny in (0, 2.0**-40)]
        edges += [2.0**-24, 2.0**-25, 3 * 2.0**-25, 2.0**-133, 2.0**-134]
        special = torch.tensor(edges, dtype=F64)
        special = torch.cat([special, -special]).to(dtype).to(device)
        sources = [arena.tensor((2048,), dtype), special]
        sources += [arena.tensor(shape, dtype, ordinary=True) for shape in [(8200,), (), (1,)]]
        targets = [arena.tensor(source.shape, dtype) for source in sources]
        check_copier(arena, end_to_end(sources), sources, targets, flat_dtype, scale)

    @pytest.mark.parametrize("dtype", COMPLEX, ids=short)
    def test_complex_parts_are_scaled_apart(self, device, dtype):
        arena = Arena(device)
        sources, targets = ([arena.tensor((n,), dtype) for n in (8200, 5)] for _ in range(2))
        for source in sources:
            torch.view_as_real(source)[0] = torch.tensor([math.inf, 1.0])
        check_copier(arena, end_to_end(sources), sources, targets, dtype, 0.3)

    def test_the_scale_is_applied_before_the_cast(self, device):
        large = torch.full((3,), 160000.0, device=device)
        buffer = fc.FusedBuffer(large, F16)
        assert buffer.pack(large, 0.25).tolist() == [40000.0] * 3
        buffer.unpack(large.zero_(), 4)
        assert large.tolist() == [160000.0] * 3

    @pytest.mark.parametrize("kind", [*KINDS, "expanded"])
    def test_order_is_row_major_whatever_the_strides(self, device, kind):
        arena = Arena(device)
        shapes = [(9, 16, 6, 11), (2, 3, 2, 3, 2, 3), (5, 1, 1, 4), (33,)]
        sources = [arena.tensor(shape, F32, kind) for shape in shapes]
        buffer = fc.FusedBuffer([torch.empty(shape, device=device) for shape in shapes])
        assert_same(buffer.pack(sources), joined(sources, F32))
        targets = [arena.tensor(s, F32, "sliced" if kind == "expanded" else kind) for s in shapes]
        buffer.unpack(targets)
        for target, source in zip(targets, sources):
            assert_same(target, source)
        arena.assert_guards_intact()

    @pytest.mark.parametrize("kind", KINDS)
    def test_segments_count_in_the_given_orders_whatever_the_strides(self, device, kind):
        arena = Arena(device)
        shapes = [(5, 16, 3, 3), (33,), (96, 90), (2, 3, 4), (4, 5)]
        orders = [(0, 2, 3, 1), None, (1, 0), (2, 0, 1), (1, 0)]
        sources, targets = (
            [arena.tensor(shape, F32, kind, ordinary=True) for shape in shapes] for _ in range(2)
        )
        plan = end_to_end(sources)
        plan = plan.window(7, plan.numel - 3)
        copier = Copier.of(plan, sources, F32, orders=orders)

        def counted(tensors):
            views = [t if order is None else t.permute(order) for t, order in zip(tensors, orders)]
            return joined(views, F32)

        flat, totals = arena.tensor((plan.numel,), F32), torch.empty(2, dtype=F64, device=device)
        expected = counted(sources)
        expected[-20:] = 0
        copier.pack([*sources[:-1], None], flat)
        assert_same(flat, expected[7:-3])
        wanted = counted(targets)
        wanted[7:-3] = expected[7:-3]
        copier.unpack(targets, flat, stats=totals)
        assert_same(counted(targets), wanted)
        assert_stats(totals, [flat])
        arena.assert_guards_intact()

    @pytest.mark.parametrize("scale", [1.0, 0.5])
    @pytest.mark.parametrize("numel", [5, 8200])
    def test_conjugate_and_negative_views_give_their_values(self, device, numel, scale):
        arena = Arena(device)
        for view, dtype in [(torch.conj, torch.complex64), (lambda z: z.conj().imag, F32)]:
            made = [arena.tensor((numel,), torch.complex64, ordinary=True) for _ in range(2)]
            source, target = map(view, made)
            buffer = fc.FusedBuffer([source])
            buffer.pack([source.resolve_conj().resolve_neg()])  # A plain one must not fool it.
            assert_same(buffer.pack([source], scale), joined([source], dtype, scale))
            buffer.unpack([target], 1 / scale, stats=True)
            assert_same(target, source)
            assert_stats([buffer.sum_of_squares, buffer.non_finite], [buffer.flat / scale])

    @pytest.mark.parametrize("shards", [2, 3, 8])
    def test_shards_are_rank_major_with_zeroed_padding(self, device, shards):
        arena = Arena(device)
        forms = [((5001,), "contiguous"), ((), "contiguous"), ((3, 5, 2, 2), "channels_last")]
        sources, targets = ([arena.tensor(s, F32, kind) for s, kind in forms] for _ in range(2))
        buffer = fc.FusedBuffer(sources, shards=shards)
        buffer.flat.fill_(math.nan)
        lines = [tensor.view(-1).view(torch.int32) for tensor in snapshot(sources)]
        padded = [torch.cat([line, line.new_zeros(-len(line) % shards)]) for line in lines]
        expected = torch.cat([line.view(shards, -1) for line in padded], dim=1)
        assert_same(buffer.pack(sources), expected.view(-1).view(F32))
        buffer.unpack(targets)
        for target, source in zip(targets, sources):
            assert_same(target, source)
        arena.assert_guards_intact()

    def test_a_partition_touches_only_its_own_elements(self, device):
        arena = Arena(device)
        forms = [((12001,), "contiguous"), ((3, 5, 7, 2), "channels_last"), ((40,), "sliced")]
        sources, targets = ([arena.tensor(s, F32, kind) for s, kind in forms] for _ in range(2))
        buffer = fc.FusedBuffer(sources)
        values, packed = joined(sources, F32), torch.zeros(len(buffer.flat))
        unpacked = joined(targets, F32)
        partitions = buffer.split(weights=[3, 6000, 0, 6031, 4, 100, 90, 23])
        arena.random.shuffle(partitions)
        for partition in partitions:
            place = slice(partition.storage_offset(), partition.storage_offset() + len(partition))
            packed[place] = unpacked[place] = values[place]
            assert_same(buffer.pack(sources, partition=partition), packed)
            buffer.unpack(targets, partition=partition)
            assert_same(joined(targets, F32), unpacked)
        assert_same(packed, values)
        arena.assert_guards_intact()

    @pytest.mark.parametrize("scale", [1.0, -2.0, math.inf])
    def test_an_absent_tensor_packs_as_plain_zeros(self, device, scale):
        arena = Arena(device)
        targets = [arena.tensor((numel,), F32) for numel in (5, 6, 9000)]
        sources = [None, arena.tensor((6,), F32), None]
        check_copier(arena, end_to_end(targets), sources, targets, F32, scale)

    def test_tensors_may_be_the_buffers_own_views(self, device):
        arena = Arena(device)
        sources = [arena.tensor((n,), F32, ordinary=True) for n in [9000, *[4] * 8]]
        buffer = fc.FusedBuffer(sources)
        buffer.pack(sources)
        mixed = [*buffer.views[:-1], sources[-1]]
        assert_same(buffer.pack(mixed, 0.5), joined(sources, F32, 0.5))
        buffer.unpack(buffer.views, 4.0)
        assert_same(buffer.flat, joined(sources, F32, 2.0))
        Copier.of(end_to_end(sources), sources, F32).pack([*mixed[:-1], None], buffer.flat)
        assert_same(buffer.flat, joined([*sources[:-1], torch.zeros(4)], F32, 2.0))

    def test_a_tensor_named_twice_is_scaled_once(self, device):
        tied = torch.ones(5, device=device)
        buffer = fc.FusedBuffer([tied, tied])
        buffer.pack([tied, tied])
        buffer.unpack([tied, tied], 3.0)
        assert tied.tolist() == [3.0] * 5

    @pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan, 70000.0])
    def test_one_non_finite_value_raises_the_flag_wherever_it_is(self, device, bad):
        arena = Arena(device)
        forms = [((8, 3), "transposed"), ((16,), "contiguous"), ((4099,), "contiguous")]
        forms += [((9,), "misaligned"), ((3, 4), "transposed")]
        tensors = [arena.tensor(shape, F32, kind, ordinary=True) for shape, kind in forms]
        buffer = fc.FusedBuffer(tensors, F16)  # 70000 overflows only in the cast.
        for index, place in [(0, (7, 1)), (1, 9), (2, 17), (2, 4098), (3, 8), (4, (2, 1))]:
            tensors[index][place] = bad
            buffer.pack(tensors, stats=True)
            assert buffer.non_finite.item()
            tensors[index][place] = 1.0
        buffer.pack(tensors, stats=True)
        assert_stats([buffer.sum_of_squares, buffer.non_finite], [buffer.flat])

    def test_a_sum_that_overflows_does_not_raise_the_flag(self, device):
        large = torch.full((4,), 1e30, device=device)
        buffer = fc.FusedBuffer(large)
        buffer.pack(large, stats=True)
        assert (buffer.sum_of_squares.item(), buffer.non_finite.item()) == (math.inf, False)

    def test_stats_are_the_same_every_time(self, device):
        arena = Arena(device)
        tensors = [arena.tensor((numel,), F32, ordinary=True) for numel in (20000, 3, 777)]
        buffer = fc.FusedBuffer(tensors, BF16)
        sums = set()
        for _ in range(3):
            buffer.pack(tensors, 0.7, stats=True)
            sums.add(buffer.sum_of_squares.item())
        assert len(sums) == 1
        assert_stats([*sums, buffer.non_finite], [buffer.flat])

    def test_only_empty_tensors(self, device):
        tensors = [torch.empty(0, device=device), torch.empty(3, 0, device=device)]
        buffer = fc.FusedBuffer(tensors)
        assert buffer.pack(tensors, 2.0, stats=True).shape == (0,)
        buffer.unpack(tensors, 2.0, stats=True)
        assert (buffer.sum_of_squares.item(), buffer.non_finite.item()) == (0.0, False)

    def test_new_addresses_and_strides_are_followed(self, device):
        arena = Arena(device)
        sets = [[arena.tensor((6, 4, 3), F32, kind)] for kind in KINDS]
        buffer = fc.FusedBuffer(sets[0])
        for tensors in [*sets, *reversed(sets)]:
            assert_same(buffer.pack(tensors), joined(tensors, F32))
        sets[0][0].data = sets[3][0]  # The same object, somewhere else.
        assert_same(buffer.pack(sets[0]), joined(sets[3], F32))

    def test_autograd_sees_the_writes(self, device):
        weight = torch.ones(3, device=device, requires_grad=True)
        buffer = fc.FusedBuffer([weight])
        for saved, write in [(buffer.flat, buffer.pack), (weight, buffer.unpack)]:
            loss = (weight * saved).sum()
            write([weight], 2.0)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        loss = weight.square().sum()
        buffer.pack([weight])  # Reading is no change.
        loss.backward()
        assert weight.grad.tolist() == [8.0] * 3
        assert not buffer.flat.requires_grad

    def test_inference_mode_on_either_side(self, device):
        with torch.inference_mode():
            inside = [torch.ones(3, device=device)]
            buffer = fc.FusedBuffer(inside)
            buffer.pack(inside, 2.0, stats=True)
            buffer.unpack(inside, 2.0)
        buffer.flat.add_(1)
        buffer.unpack(inside, 2.0, stats=True)
        assert (inside[0].tolist(), buffer.sum_of_squares.item()) == ([6.0] * 3, 108.0)

    @pytest.mark.parametrize(
        "dtypes", [(F32,), (F16, BF16, F32), (torch.int64,), (torch.int32, F16)], ids=short
    )
    def test_flatten_gives_what_torch_gives(self, device, dtypes):
        arena = Arena(device)
        forms = [((3, 4, 2, 2), "channels_last"), ((), "contiguous"), ((0,), "contiguous")]
        forms += [((4100,), "misaligned"), ((4, 3), "expanded")]
        for _ in range(2):
            tensors = [
                arena.tensor(shape, dtypes[number % len(dtypes)], kind, ordinary=True)
                for number, (shape, kind) in enumerate(forms)
            ]
            assert_same(fc.flatten(tensors), torch._utils._flatten_dense_tensors(tensors))
