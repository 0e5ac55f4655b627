"""Flat memory for one collective: the tensor's own where it can be, or else a packed copy."""

from collections.abc import Sequence

import torch
from torch.autograd.graph import increment_version

from .checks import Checked, is_lazy
from .copier import Copier
from .layout import Layout


class Staging:
    """The tensors have the buffer's dtype. With `copied`, `flat` is never their own memory."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor | None],
        copier: Copier,
        dtype: torch.dtype,
        device: torch.device,
        copied: bool = False,
    ) -> None:
        self._tensors = tensors
        self._copier = copier
        flat = None if copied else _own_memory(copier.as_counted(tensors)[0], copier.layout)
        self._direct = flat is not None
        if flat is None:
            flat = torch.empty(copier.layout.numel, dtype=dtype, device=device)
        self.flat = flat

    def fill(self, scale: float = 1.0) -> None:
        if self._direct:
            self._scale(scale)
        else:
            self._copier.pack(self._tensors, self.flat, scale)

    def drain(self, scale: float = 1.0, checked: Checked | None = None) -> None:
        if self._direct:
            self._scale(scale)
            increment_version(self._tensors[0])  # type: ignore[arg-type]
        else:
            self._copier.unpack(self._tensors, self.flat, scale, None, checked)

    def _scale(self, factor: float) -> None:
        if factor != 1.0:
            (torch.view_as_real(self.flat) if self.flat.is_complex() else self.flat).mul_(factor)


def _own_memory(tensor: torch.Tensor | None, layout: Layout) -> torch.Tensor | None:
    """The part of the first tensor that the layout is, if it is one unbroken range of that."""
    if tensor is None or not tensor.is_contiguous() or is_lazy(tensor):
        return None
    first = layout.segments[0].start
    if any(index or start - offset != first for index, start, _, offset in layout.segments):
        return None
    return tensor.as_strided((layout.numel,), (1,), tensor.storage_offset() + first)
