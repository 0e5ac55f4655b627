"""Fits the default sizes on the CPU to the rate at which transfers are seen to finish."""

from .settings import Sizes, default_sizes

_PARTITION_SECONDS = 0.002  # Several times what Python takes to launch one.
_WINDOW_BYTES = 16 << 20
_MOST = 4  # Times the default. Larger buffers fall out of the cache, and are mapped afresh.


class Pace:
    """Only time in which a partition's worth is in flight counts, and not the program's pauses."""

    def __init__(self) -> None:
        self.sizes = self._least = default_sizes("cpu")
        self._nbytes, self._seconds, self._since = 0, 0.0, 0.0

    def note(self, now: float, in_flight: int, finished: int) -> bool:
        """`in_flight` has held since the last call. Returns whether the sizes have changed."""
        since, self._since = self._since, now
        if in_flight < self._least.partition_bytes // 2:
            return False
        self._nbytes += finished
        self._seconds += now - since
        if self._nbytes < _WINDOW_BYTES or not self._seconds:
            return False
        ideal = _PARTITION_SECONDS * self._nbytes / self._seconds
        self._nbytes, self._seconds = 0, 0.0
        factor = before = self.sizes.partition_bytes // self._least.partition_bytes
        if ideal > 1.5 * self.sizes.partition_bytes:
            factor = min(2 * factor, _MOST)
        elif ideal < 0.5 * self.sizes.partition_bytes:
            factor = max(factor // 2, 1)
        partition, credit, fusion = self._least
        self.sizes = Sizes(factor * partition, factor * credit, fusion)
        return factor != before
