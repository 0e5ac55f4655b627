"""Encodes tensors as int8 or int4 and decodes them, by Triton or by torch's operators."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch.autograd.graph import increment_version

from ...buffers.checks import Checked
from ...buffers.copier import Counted, unrecorded
from ...buffers.layout import Order
from ...kernels.codes import Row
from ...kernels.table import Geometry
from ..images import QuantizedLayout
from . import aten

if TYPE_CHECKING:
    from ...kernels.launch_codes import CodeLauncher

Tensor = torch.Tensor


class Quantizer(Counted["CodeLauncher"]):
    """The `Encoder` of both codecs. The image's row says which."""

    def __init__(
        self,
        image: QuantizedLayout[Row],
        shapes: Sequence[torch.Size],
        dtype: torch.dtype,
        device: torch.device,
        orders: Sequence[Order | None] | None = None,
    ) -> None:
        super().__init__(shapes, [dtype] * len(shapes), device, orders)
        self.image, self.device = image, device

    def encode(
        self,
        tensors: Sequence[Tensor | None],
        buffer: Tensor,
        scale: float = 1.0,
        residuals: Sequence[Tensor | None] | None = None,
        checked: Checked | None = None,
    ) -> None:
        found = self._launcher(tensors, buffer, checked)
        kept = [0 if each is None else each.data_ptr() for each in residuals or ()] if found else []
        if not found or not self._ran(
            found[0].run(
                found[1], buffer.data_ptr(), encode=True, add=bool(kept), scale=scale,
                residuals=kept,
            )
        ):  # fmt: skip
            with unrecorded():
                self._aten.encode(self.as_counted(tensors), buffer, scale, residuals)

    def decode(
        self,
        tensors: Sequence[Tensor | None],
        buffer: Tensor,
        add: bool = False,
        checked: Checked | None = None,
    ) -> None:
        found = self._launcher(tensors, buffer, checked)
        if not found or not self._ran(
            found[0].run(found[1], buffer.data_ptr(), encode=False, add=add)
        ):
            with unrecorded():
                self._aten.decode(self.as_counted(tensors), buffer, add)
        increment_version([tensor for tensor in tensors if tensor is not None])

    @cached_property
    def _aten(self) -> aten.AtenQuantizer:
        return aten.AtenQuantizer(self.image, self.shapes, self._dtypes[0], self.device)

    def _new_launcher(self, geometry: list[Geometry], flat: Tensor) -> "CodeLauncher":
        from ...kernels.launch_codes import CodeLauncher  # Triton is slow to import.

        part, row, rows = self.image
        return CodeLauncher(part.segments, geometry, row, rows, flat.device)
