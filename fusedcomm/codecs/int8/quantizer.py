"""Codes tensors for the int8 wire, by whichever path the device has."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch.autograd.graph import increment_version

from ...buffers import path
from ...buffers.checks import Checked
from ...buffers.copier import Counted, precompile, unrecorded
from ...buffers.layout import Order
from ...kernels import gpu
from ...kernels.codes import BLOCK, Row
from ...kernels.table import Geometry
from . import aten, blocks
from .blocks import QuantizedLayout

if TYPE_CHECKING:
    from ...kernels.launch_codes import CodeLauncher

Tensor = torch.Tensor
_compiled: set[tuple[torch.dtype, torch.device, bool]] = set()


class Quantizer(Counted["CodeLauncher"]):
    """What a `Copier` is to an image in fp32, this is to its codes. The tensors have one dtype."""

    def __init__(
        self,
        image: QuantizedLayout,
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
        """A residual is flat, in fp32, and counted as its tensor is.

        It is added to the blocks of that tensor, and then holds what their codes leave out.
        """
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
        """With `add`, blocks are added to the tensors. Exact values replace theirs in any case."""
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


def recode(
    row: Row,
    received: Tensor,
    own: Tensor | None = None,
    sums: Tensor | None = None,
    errors: Tensor | None = None,
) -> None:
    """Decode the rows of `received`, add them in fp32 and in order, and code the sum into `own`.

    `sums` gets the image of `own`, or without that the sum itself. `errors` gets what the blocks
    of `own` leave out.
    """
    if path.uses_triton(received.device):
        from ...kernels import launch_codes

        return launch_codes.recode(row, received, own, sums, errors)
    with unrecorded():
        aten.recode(row, received, own, sums, errors)


def precompile_codes(dtype: torch.dtype, device: torch.device, add: bool = False) -> None:
    """As `precompile`. With `add`, also the variants with residuals, and those that add."""
    key = dtype, device, add
    if key in _compiled or not path.uses_triton(device) or gpu.capturing():
        return
    precompile([dtype], torch.float32, device)
    tensors = [torch.zeros(BLOCK, dtype=dtype, device=device)]
    image = blocks.dealt([(0, 0, BLOCK)], [False], 1)
    coder, buffer = Quantizer(image, [tensors[0].shape], dtype, device), image.empty(device)
    for adding in {False, add}:
        coder.encode(tensors, buffer, residuals=[None] if adding else None)
        coder.decode(tensors, buffer, adding)
    recode(image.row, buffer)
    _compiled.add(key)
