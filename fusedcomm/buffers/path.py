"""Chooses between the Triton kernel and ATen, once per device."""

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..errors import FusedCommError, InputError
from ..kernels import gpu
from ..kernels.table import Geometry, Segment

if TYPE_CHECKING:
    from ..kernels.launch import Launcher

_VARIABLE = "FUSEDCOMM_KERNELS"
_verdicts: dict[torch.device, bool] = {}


def uses_triton(device: torch.device) -> bool:
    verdict = _verdicts.get(device)
    if verdict is None:
        choice = _choice()
        if device.type != "cuda" or choice == "aten":
            verdict = False
        elif gpu.capturing():  # The trial would break the capture. Decide later.
            return False
        else:
            verdict = _triton_works(device, required=choice == "triton")
        _verdicts[device] = verdict
    return verdict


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


def _choice() -> str:
    choice = os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    if choice not in ("auto", "triton", "aten"):
        raise InputError(f"{_VARIABLE}: expected auto, triton or aten, got {choice!r}")
    return choice


def _triton_works(device: torch.device, required: bool) -> bool:
    try:
        from ..kernels.launch import self_test

        self_test(device)
    except torch.OutOfMemoryError:  # It says nothing about Triton, and may pass.
        raise
    except Exception as error:
        message = f"Triton does not work on {device} ({type(error).__name__}: {error})"
        if required:
            raise FusedCommError(message) from error
        warnings.warn(f"{message}; fusedcomm uses ATen there, which is slower", stacklevel=2)
        return False
    return True
