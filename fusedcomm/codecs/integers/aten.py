"""The int8 and int4 wires in torch's own operators, with the bits of the kernels.

It works in pieces, which on the CPU stay in the cache through all their passes.
"""

from collections.abc import Iterator, Sequence

import torch

from ...buffers import layout
from ...buffers.copier import Copier
from ...kernels.codes import BLOCK, Row
from ..images import QuantizedLayout
from .formats import dequantize, lose, quantize

Tensor = torch.Tensor
Tensors = Sequence[Tensor | None]
_CPU_BLOCKS, _GPU_BLOCKS = 512, 16384  # To a piece, roughly.


class AtenQuantizer:
    """As `Quantizer`, for tensors whose row-major order is the one that the segments count in."""

    def __init__(
        self,
        image: QuantizedLayout[Row],
        shapes: Sequence[torch.Size],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._row = row = image.row

        def piece(number: int, start: int, stop: int) -> _Piece:
            part = image.layout.window(number * row.numel + start, number * row.numel + stop)
            return _Piece(part, shapes, dtype, device)

        cuts = [(cut.start * BLOCK, cut.stop * BLOCK) for cut in _cuts(row, device)]
        self._coded = [[piece(number, *cut) for cut in cuts] for number in range(image.rows)]
        self._exact = [piece(number, row.coded, row.numel) for number in range(image.rows)]

    def encode(self, tensors: Tensors, buffer: Tensor, scale: float, kept: Tensors | None) -> None:
        row = self._row
        buffer[:, row.zeros_at :].zero_()
        for own, coded, exact in zip(buffer, self._coded, self._exact):
            codes, steps, floats = row.parts(own)
            exact.read(tensors, floats, scale)
            for (cut, values, spare), piece in zip(_pieces(row, buffer.device), coded):
                source = None if kept else piece.in_place(tensors)
                if source is None:
                    piece.read(tensors, values.view(-1))
                if kept:
                    piece.residuals.pack(piece.of(kept), spare.view(-1))
                    values += spare
                source = values if source is None else source
                quantize(source, codes[cut], steps[cut], spare, scale, spare if kept else None)
                if kept:
                    lose(values, spare, values)
                    piece.residuals.unpack(piece.of(kept), values.view(-1))

    def decode(self, tensors: Tensors, buffer: Tensor, add: bool) -> None:
        row = self._row
        for own, coded, exact in zip(buffer, self._coded, self._exact):
            codes, steps, floats = row.parts(own)
            exact.write(tensors, floats)
            for (cut, values, spare), piece in zip(_pieces(row, buffer.device), coded):
                target = piece.in_place(tensors)
                if target is not None and not add:
                    dequantize(codes[cut], steps[cut], target)
                    continue
                dequantize(codes[cut], steps[cut], values)
                if target is not None:
                    target += values
                    continue
                if add:
                    piece.read(tensors, spare.view(-1))
                    values += spare
                piece.write(tensors, values.view(-1))


class _Piece:
    """A stretch of the image. Its copiers know only the tensors in it."""

    def __init__(
        self,
        part: layout.Layout,
        shapes: Sequence[torch.Size],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._indices, part = part.renumbered()
        own, count = [shapes[index] for index in self._indices], len(self._indices)
        self._copier = Copier(part, own, [dtype] * count, torch.float32, device)
        flat = [torch.Size([shape.numel()]) for shape in own]
        self.residuals = Copier(part, flat, [torch.float32] * count, torch.float32, device)
        alone = count == len(part.segments) == 1 and dtype == torch.float32
        self._alone = part.segments[0] if alone else None

    def of(self, tensors: Tensors) -> Tensors:
        return [tensors[index] for index in self._indices]

    def in_place(self, tensors: Tensors) -> Tensor | None:
        """Its blocks in a tensor's own memory, if they lie there as they do in the image."""
        if self._alone is None or (tensor := tensors[self._indices[0]]) is None:
            return None
        if not tensor.is_contiguous() or tensor.is_neg():
            return None
        first = tensor.storage_offset() + self._alone.start
        return tensor.as_strided((self._alone.length // BLOCK, BLOCK), (BLOCK, 1), first)

    def read(self, tensors: Tensors, flat: Tensor, scale: float = 1.0) -> None:
        if self._indices:
            self._copier.pack(self.of(tensors), flat, scale)
        else:
            flat.zero_()

    def write(self, tensors: Tensors, flat: Tensor) -> None:
        if self._indices:
            self._copier.unpack(self.of(tensors), flat)


def recode(
    row: Row, received: Tensor, own: Tensor | None, sums: Tensor | None, errors: Tensor | None
) -> None:
    """As `reference.recode`."""
    (codes, steps, floats), *others = map(row.parts, received)
    out = None if own is None else row.parts(own)
    for cut, total, spare in _pieces(row, received.device):
        within = slice(cut.start * BLOCK, cut.stop * BLOCK)
        wanted = None if sums is None else sums[within].view(-1, BLOCK)
        total = wanted if out is None and wanted is not None else total
        dequantize(codes[cut], steps[cut], total)
        for more, sizes, _ in others:
            total += dequantize(more[cut], sizes[cut], spare)
        if out is None:
            continue
        rounded = spare if wanted is None and errors is not None else wanted
        quantize(total, out[0][cut], out[1][cut], spare, rounded=rounded)
        if errors is not None and rounded is not None:
            lose(total, rounded, errors[within].view(-1, BLOCK))
    exact = sum((each[2] for each in others), floats)
    if out is not None:
        out[2].copy_(exact)
    if sums is not None:
        sums[row.coded :].copy_(exact)


def _cuts(row: Row, device: torch.device) -> list[slice]:
    """Of about equal size, the longest first: a short last one would cost as many calls."""
    count = round(row.blocks / (_CPU_BLOCKS if device.type == "cpu" else _GPU_BLOCKS))
    most = max(-(-row.blocks // max(count, 1)), 1)
    return [slice(first, min(first + most, row.blocks)) for first in range(0, row.blocks, most)]


def _pieces(row: Row, device: torch.device) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each range of blocks, with two scratch tensors of its size."""
    cuts = _cuts(row, device)
    scratch = torch.empty(2, cuts[0].stop if cuts else 0, BLOCK, dtype=torch.float32, device=device)
    first, second = scratch.unbind()
    for cut in cuts:
        count = cut.stop - cut.start
        yield (cut, first, second) if count == len(first) else (cut, first[:count], second[:count])
