"""The int8 codec: blocks of 256 values, each with a byte for a value and one fp32 scale."""

import torch

from ...buffers import path
from ...buffers.copier import precompile, unrecorded
from ...kernels import gpu
from ...kernels.codes import BLOCK, LARGEST_CODE, Row
from .. import specs
from ..quantizing import QuantizingCodec
from . import aten
from .quantizer import Quantizer

Tensor = torch.Tensor
_compiled: set[tuple[torch.dtype, torch.device, bool]] = set()


class Int8Codec(QuantizingCodec[Row]):
    block, resolution = BLOCK, 1 / LARGEST_CODE
    row = staticmethod(Row)
    encoder = staticmethod(Quantizer)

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
        key = dtype, device, add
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


INT8 = Int8Codec(specs.INT8, torch.int8)
