"""The int8 and int4 codecs. They differ only in their row: see Note [Images]."""

import torch

from ...buffers import path
from ...buffers.copier import precompile, unrecorded
from ...kernels import gpu
from ...kernels.codes import BLOCK, LARGEST_CODE, ZERO, Row
from .. import specs
from ..quantizing import QuantizingCodec
from . import aten
from .quantizer import Quantizer

Tensor = torch.Tensor
_compiled: set[tuple[torch.dtype, torch.device, bool, int]] = set()


class IntegerCodec(QuantizingCodec[Row]):
    block = BLOCK
    encoder = staticmethod(Quantizer)

    def __init__(self, spec: specs.CodecSpec, bits: int) -> None:
        super().__init__(spec, getattr(torch, spec.name))
        self.bits, self.resolution = bits, 1 / (LARGEST_CODE if bits == 8 else ZERO)

    def row(self, blocks: int, exact: int) -> Row:
        return Row(blocks, exact, self.bits)

    def recode(
        self,
        row: Row,
        received: Tensor,
        own: Tensor | None = None,
        sums: Tensor | None = None,
        errors: Tensor | None = None,
    ) -> None:
        if path.uses_triton(received.device):
            from ...kernels import launch_codes  # Triton is slow to import.

            return launch_codes.recode(row, received, own, sums, errors)
        with unrecorded():
            aten.recode(row, received, own, sums, errors)

    def precompile(self, dtype: torch.dtype, device: torch.device, add: bool = False) -> None:
        key = dtype, device, add, self.bits
        if key in _compiled or not path.uses_triton(device) or gpu.capturing():
            return
        precompile([dtype], torch.float32, device)
        tensors = [torch.zeros(BLOCK, dtype=dtype, device=device)]
        image = self.lay_out([(0, 0, BLOCK)], [False], 1)
        encoder, buffer = Quantizer(image, [tensors[0].shape], dtype, device), image.empty(device)
        for adding in {False, add}:
            encoder.encode(tensors, buffer, residuals=[None] if adding else None)
            encoder.decode(tensors, buffer, adding)
        self.recode(image.row, buffer)
        _compiled.add(key)


INT8 = IntegerCodec(specs.INT8, 8)
INT4 = IntegerCodec(specs.INT4, 4)
