"""Chooses between the Triton kernel and ATen, once per device."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..errors import FusedCommError, InputError
from ..kernels.table import Geometry, Segment

if TYPE_CHECKING:
    from ..kernels.launch import Launcher

_VARIABLE = "FUSEDCOMM_KERNELS"


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" and _triton_works(device)


def path_name(device: torch.device) -> str:
    return "Triton" if uses_triton(device) else "ATen"


def new_launcher(
    segments: Sequence[Segment],
    tensors: Sequence[Geometry],
    flat_dtype: torch.dtype,
    device: torch.device,
) -> "Launcher":
    from ..kernels.launch import Launcher  # Triton is slow to import, and absent off Linux.

    return Launcher(segments, tensors, flat_dtype, device)


@functools.cache
def _triton_works(device: torch.device) -> bool:
    """Try one small launch: Triton also needs a C compiler and a device that it supports."""
    choice = os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    if choice not in ("auto", "triton", "aten"):
        raise InputError(f"{_VARIABLE}: expected auto, triton or aten, got {choice!r}")
    if choice == "aten":
        return False
    try:
        source, flat = torch.zeros(2, 4, dtype=torch.float32, device=device)
        geometry = Geometry(source.dtype, source.shape, source.stride())
        launcher = new_launcher([Segment(0, 0, 4, 0)], [geometry], flat.dtype, device)
        launcher.run([source.data_ptr()], flat.data_ptr(), pack=True)
    except Exception as error:
        message = f"Triton does not work on {device} ({type(error).__name__}: {error})"
        if choice == "triton":
            raise FusedCommError(message) from error
        warnings.warn(f"{message}; fusedcomm uses ATen there, which is slower", stacklevel=2)
        return False
    return True
