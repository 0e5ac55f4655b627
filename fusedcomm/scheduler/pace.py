"""Fits the default sizes on the CPU to the rate at which transfers are seen to finish."""

from .settings import Sizes, default_sizes

_PARTITION_SECONDS = 0.005  # About ten times what Python takes to launch and finish one.
_WINDOW_BYTES = 16 << 20
# The credit grows less, since an urgent tensor waits behind it. Larger buffers leave the cache.
_LEVELS = default_sizes("cpu"), Sizes(2 << 20, 8 << 20, 2 << 20), Sizes(4 << 20, 10 << 20, 4 << 20)


class Pace:
    """Only time in which a partition's worth is in flight counts, and not the program's pauses."""

    def __init__(self) -> None:
        self._level = self._nbytes = 0
        self._seconds = self._since = 0.0

    @property
    def sizes(self) -> Sizes:
        return _LEVELS[self._level]

    def note(self, now: float, in_flight: int, finished: int) -> bool:
        """`in_flight` has held since the last call. Returns whether the sizes have changed."""
        since, self._since = self._since, now
        if in_flight < _LEVELS[0].partition_bytes // 2:
            return False
        self._nbytes += finished
        self._seconds += now - since
        if self._nbytes < _WINDOW_BYTES or not self._seconds:
            return False
        ideal = _PARTITION_SECONDS * self._nbytes / self._seconds
        self._nbytes, self._seconds = 0, 0.0
        before = self._level
        if ideal > 1.5 * self.sizes.partition_bytes:
            self._level = min(before + 1, len(_LEVELS) - 1)
        elif ideal < 0.5 * self.sizes.partition_bytes:
            self._level = max(before - 1, 0)
        return self._level != before
