"""The launcher's calls into the GPU runtime. Tests replace them with a stub."""

import numpy as np
import numpy.typing as npt
import torch

from .. import _torch


def select(device: torch.device) -> int:
    """Make `device` current, since Triton launches there. Returns what `restore` takes."""
    return _torch.exchange_device(device.index)


def restore(previous: int) -> None:
    _torch.restore_device(previous)


def stream_id(device: torch.device) -> int:
    return _torch.raw_stream(device.index)


def is_nvidia() -> bool:
    return torch.version.hip is None


def capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def upload(array: npt.NDArray[np.int64], device: torch.device) -> torch.Tensor:
    """Copy to new device memory, in order on the current stream, without waiting for it.

    torch's pinned allocator holds the host copy until the transfer has run.
    """
    return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
