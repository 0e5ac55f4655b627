"""The most tensor memory that a block of code holds at once."""

from itertools import accumulate
from typing import Self

import torch


class PeakMemory:
    """Counts what is allocated inside the block, by any thread. So build the model inside it too.

    The CPU allocator keeps no statistics, so there the profiler lists its calls, which is slow.
    """

    def __init__(self, device: torch.device) -> None:
        self.peak_bytes = 0
        self._device = device

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
            self._before = torch.cuda.memory_allocated(self._device)
            return self
        self._profiler = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            profile_memory=True,
            experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True),
        )
        self._profiler.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._device.type == "cuda":
            self.peak_bytes = torch.cuda.max_memory_allocated(self._device) - self._before
            return
        self._profiler.stop()
        assert self._profiler.profiler is not None
        events = self._profiler.profiler.kineto_results.events()
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        self.peak_bytes = max(accumulate(nbytes for _, nbytes in changes), default=0)
