"""The cases that every path of the int8 and int4 wires must pass, bit for bit. See `cases.py`."""

import math

import pytest
import torch

from fusedcomm.buffers import layout
from fusedcomm.codecs.images import QuantizedLayout
from fusedcomm.codecs.integers.codec import INT4, INT8
from fusedcomm.codecs.integers.quantizer import Quantizer
from fusedcomm.kernels import reference
from fusedcomm.kernels.codes import BLOCK, DTYPES, Row
from tests.kernels.cases import F32, KINDS, Arena, assert_same, short, snapshot

SHAPES = [(33, 130), (3, 16, 8, 8), (17, 256), (5,), (700,), (2, 3, 4), (1, 256)]


def image_of(image, tensors):
    flat = torch.empty(image.layout.numel)
    reference.pack(image.layout.segments, snapshot(tensors), flat)
    return flat.view(image.rows, -1)


def assert_same_codes(row, actual, expected):
    for got, wanted in zip(actual.cpu(), expected):
        for parts in zip(row.parts(got), row.parts(wanted)):
            assert_same(*parts, any_nan=parts[0].is_floating_point())
        assert not got[row.zeros_at :].any()


def drawn(arena, shapes, codec):
    """An all-reduce's image or a reduce-scatter's, of whole tensors or of parts."""
    pick, rows = arena.random, arena.random.choice([1, 2, 3])
    shards = pick.choice([1, rows])
    spans = []
    for index, shape in enumerate(shapes):
        size = layout.shard_numel(math.prod(shape), shards)
        cuts = sorted(pick.sample(range(size + 1), 2))
        spans.append((index, *(cuts if pick.random() < 0.3 else (0, size))))
    part = codec.lay_out(spans, [pick.random() < 0.3 for _ in shapes], rows // shards)
    whole = layout.rank_major(part.layout, list(map(math.prod, shapes)), shards)
    return QuantizedLayout(whole, part.row, rows)


def buffer_for(arena, image):
    return arena.tensor((image.rows, image.row.nbytes), torch.uint8)


@pytest.mark.parametrize("codec", [INT8, INT4], ids=["int8", "int4"])
class CodeCases:
    @pytest.mark.parametrize("dtype", DTYPES, ids=short)
    def test_random_layouts(self, codec, device, seeds, dtype):
        for seed in range(seeds):
            arena = Arena(device, seed)
            pick = arena.random
            shapes = [torch.Size(shape) for shape in pick.sample(SHAPES, 4)]
            image, scale = drawn(arena, shapes, codec), pick.choice([1.0, 1 / 3])
            coder, buffer = Quantizer(image, shapes, dtype, device), buffer_for(arena, image)
            sources, targets = (
                [
                    None
                    if pick.random() < 0.1
                    else arena.tensor(shape, dtype, kind, ordinary=bool(seed % 4))
                    for shape, kind in zip(shapes, pick.choices((*KINDS, *["contiguous"] * 4), k=4))
                ]
                for _ in range(2)
            )
            coder.encode(sources, buffer, scale)
            expected = reference.encode(image.row, image_of(image, sources), scale)
            assert_same_codes(image.row, buffer, expected)

            wanted = snapshot(targets)
            values = reference.decode(image.row, expected)
            if add := bool(seed % 2):
                values[:, : image.row.coded] += image_of(image, targets)[:, : image.row.coded]
            reference.unpack(image.layout.segments, wanted, values.view(-1))
            coder.decode(targets, buffer, add)
            for got, right in zip(targets, wanted):
                if got is not None:
                    assert_same(got, right, any_nan=True)
            arena.assert_guards_intact()

    def test_residuals_are_added_and_take_what_is_lost(self, codec, device, seeds):
        for seed in range(seeds):
            arena = Arena(device, seed)
            shapes = [torch.Size(shape) for shape in SHAPES[:4]]
            image = drawn(arena, shapes, codec)
            kinds = arena.random.choices(("contiguous", "contiguous", "transposed"), k=4)
            tensors = [arena.tensor(s, F32, k, ordinary=True) for s, k in zip(shapes, kinds)]
            kept = [arena.tensor((shape.numel(),), F32, ordinary=True) for shape in shapes]
            tensors[2][3, 7] = math.inf
            tensors[seed % 2], kept[1 + seed % 3] = None, None
            coded, wanted = image.row.coded, snapshot(kept)
            total = image_of(image, tensors)
            total[:, :coded] += image_of(image, kept)[:, :coded]
            lost = reference.lost(image.row, total)
            lost[:, coded:] = image_of(image, kept)[:, coded:]
            reference.unpack(image.layout.segments, wanted, lost.view(-1))
            buffer = buffer_for(arena, image)
            Quantizer(image, shapes, F32, device).encode(tensors, buffer, 0.5, kept)
            assert_same_codes(image.row, buffer, reference.encode(image.row, total, 0.5))
            for got, right in zip(kept, wanted):
                if got is not None:
                    assert_same(got, right)
            arena.assert_guards_intact()

    @pytest.mark.parametrize(("rows", "row"), [(2, Row(19, 64)), (3, Row(0, 4128)), (5, Row(1, 0))])
    def test_rows_are_added_and_coded_again(self, codec, device, rows, row):
        arena, row = Arena(device), row._replace(bits=codec.bits)
        image = torch.randn(rows, row.numel, generator=arena.generator)
        if row.blocks > 3:
            image[0, 5], image[1, BLOCK], image[:, 2 * BLOCK : 3 * BLOCK] = math.nan, -math.inf, 0
        received = reference.encode(row, image)
        total, expected = reference.recode(row, received)
        sums, errors = arena.tensor((row.numel,), F32), arena.tensor((row.coded,), F32)
        codec.recode(row, received.to(device), sums=sums)
        assert_same(sums, total[0], any_nan=True)
        own = torch.zeros(row.nbytes, dtype=torch.uint8, device=device)
        codec.recode(row, received.to(device), own, sums, errors)
        assert_same_codes(row, own[None], expected)
        assert_same(sums, reference.decode(row, expected)[0], any_nan=True)
        assert_same(errors, reference.lost(row, total)[0, : row.coded])
        arena.assert_guards_intact()

    def test_special_values_spoil_only_their_group(self, codec, device):
        largest = torch.finfo(F32).max
        values = torch.randn(8, BLOCK, generator=torch.Generator().manual_seed(0))
        values[0, 3], values[1, 4], values[1, 5] = math.nan, math.inf, -math.inf
        values[2], values[3, ::2] = 0.0, 0.0
        values[4] *= 1e-7
        values[5] *= 300
        values[6, :2] = torch.tensor([largest, -largest])
        values[7] *= 1e-29
        tensor = values.to(device, copy=True)
        image = codec.lay_out([(0, 0, values.numel())], [False], 1)
        coder, buffer = Quantizer(image, [values.shape], F32, device), image.empty(device)
        coder.encode([tensor], buffer)
        coder.decode([tensor], buffer)
        back = tensor.cpu()
        group = image.row.group
        assert back[0, :group].isnan().all() and back[:2, group:].isfinite().all()
        assert back[1, 4:6].tolist() == [math.inf, -math.inf]
        assert not back[2:][values[2:] == 0].any()
        error = (back[2:].double() - values[2:]).abs().amax(1)
        assert (error <= values[2:].abs().amax(1) / {8: 253, 4: 7.5}[codec.bits]).all()
