"""A codec that the package knows nothing of. It is lossless, and yet a backend cannot add it."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from fusedcomm.buffers.copier import Copier
from fusedcomm.codecs import registry, specs
from fusedcomm.codecs.quantizing import QuantizingCodec
from fusedcomm.kernels.table import PADDING

BLOCK, F32 = 32, torch.float32


class Row(NamedTuple):
    """The image itself, with every bit of its blocks flipped."""

    coded: int
    numel: int
    nbytes: int

    def exact_values(self, row):
        return row.view(F32)[self.coded :]

    def flipped(self, rows):
        """A copy in fp32. It takes codes to their image, and an image to its codes."""
        values = rows.view(F32).clone()
        values[..., : self.coded].view(torch.int32).bitwise_not_()
        return values


class Encoder:
    def __init__(self, image, shapes, dtype, device, orders=None):
        self.image, self.device = image, device
        dtypes = [dtype] * len(shapes)
        self.copier = Copier(image.layout, shapes, dtypes, F32, device, orders=orders)

    def encode(self, tensors, buffer, scale=1.0, residuals=None, checked=None):
        values = self._packed(tensors)
        for index, start, length, offset in self.image.layout.segments if residuals else ():
            if index != PADDING and (residual := residuals[index]) is not None:
                values.view(-1)[offset : offset + length] += residual[start : start + length]
                residual[start : start + length] = 0
        buffer.view(F32).copy_(self.image.row.flipped(values * scale))
        ToyCodec.launches += 1

    def decode(self, tensors, buffer, add=False, checked=None):
        values, coded = self.image.row.flipped(buffer), self.image.row.coded
        if add:
            values[:, :coded] += self._packed(tensors)[:, :coded]
        self.copier.unpack(tensors, values.view(-1))

    def _packed(self, tensors):
        values = torch.empty(self.image.rows, self.image.row.numel, device=self.device)
        self.copier.pack(tensors, values.view(-1))
        return values


class ToyCodec(QuantizingCodec):
    block, resolution, launches = BLOCK, 0.0, 0
    encoder = Encoder

    def row(self, blocks, exact):
        return Row(blocks * BLOCK, blocks * BLOCK + exact, 4 * (blocks * BLOCK + exact))

    def recode(self, row, received, own=None, sums=None, errors=None):
        total = row.flipped(received).sum(0)
        if own is not None:
            own.view(F32).copy_(row.flipped(total))
        if sums is not None:
            sums.copy_(total)
        if errors is not None:
            errors.zero_()

    def precompile(self, dtype, device, add=False):
        pass


TOY = ToyCodec(specs.CodecSpec("toy", 4, ("float32",), quantizes=True), torch.int32)


@contextlib.contextmanager
def registered():
    with mock.patch.dict(registry._codecs), mock.patch.dict(specs.SPECS):
        registry.register(TOY)
        yield
