"""The most memory that a block of code holds at once."""

import ctypes
import threading
from collections.abc import Callable
from typing import Self

import torch

from ..errors import FusedCommError

_SAMPLE_SECONDS = 0.0005


class _Mallinfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def _heap_reader() -> Callable[[], int]:
    try:
        mallinfo2 = ctypes.CDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError):
        raise FusedCommError("peak memory on the CPU needs glibc 2.33 or later") from None
    mallinfo2.restype = _Mallinfo

    def read() -> int:
        info = mallinfo2()
        return int(info.field4 + info.field7)  # In use in mapped blocks, and in the arenas.

    return read


class PeakMemory:
    """Counts what is allocated inside the block, by any thread. So build the model inside it too.

    torch's CPU allocator keeps no statistics, so there a thread samples what malloc has in use.
    """

    def __init__(self, device: torch.device) -> None:
        self.peak_bytes = 0
        self._device = device
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            self._before = torch.cuda.memory_allocated(self._device)
        else:
            self._read = _heap_reader()
            self._before = self._read()
            self._sampler = threading.Thread(target=self._sample, name="peak-memory", daemon=True)
            self._sampler.start()
        self.restart()
        return self

    def restart(self) -> None:
        """Forget the peak so far, such as that of setting up. What is still held still counts."""
        self.peak_bytes = 0
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def __exit__(self, *_: object) -> None:
        if self._device.type == "cuda":
            self.peak_bytes = torch.cuda.max_memory_allocated(self._device) - self._before
        else:
            self._stop.set()
            self._sampler.join(5.0)

    def _sample(self) -> None:
        while not self._stop.wait(_SAMPLE_SECONDS):
            if (held := self._read() - self._before) > self.peak_bytes:
                self.peak_bytes = held
