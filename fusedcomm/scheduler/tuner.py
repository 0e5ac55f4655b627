"""Tunes the "auto" sizes on rank 0 while the program runs. The caller tells it the time."""

import logging
import math
import statistics
from collections.abc import Generator

from ..units import format_bytes
from .settings import Settings, Sizes
from .spec import is_unnamed

_log = logging.getLogger("fusedcomm")

_STEPS_PER_TRIAL = 3  # After one that is left out, since it overlaps the sizes before.
_MOST_TRIALS = 12
_CLEAR_GAIN = 0.02
_LONGEST_STEP = 100_000  # Submissions. It bounds the names kept when none ever repeats.
_PATIENCE = 200  # Idle spells without a repeat, after which names are taken never to repeat.
_SMALLEST, _LARGEST = 64 << 10, 256 << 20


def starting_sizes(latency: float, bytes_per_second: float) -> Sizes:
    """A partition lasts eight latencies, so its fixed cost is small; three are in flight."""
    ideal = min(max(8 * latency * bytes_per_second, _SMALLEST), _LARGEST)
    partition = 1 << round(math.log2(ideal))
    return Sizes(partition, 3 * partition, partition)


def search(start: Sizes, names: list[str]) -> Generator[Sizes, float, Sizes]:
    """Yields sizes to try, is sent their cost, and returns the best.

    One size at a time moves up, or else down, for as long as that clearly helps.
    """
    best, lowest, trials = start, (yield start), 1
    for name in names:
        for factor in (2.0, 0.5):
            before = best
            while trials < _MOST_TRIALS and (trial := _moved(best, name, factor, names)) != best:
                cost = yield trial
                trials += 1
                if cost > lowest * (1 - _CLEAR_GAIN):
                    break
                best, lowest = trial, cost
            if best != before:
                break
    return best


def _moved(sizes: Sizes, name: str, factor: float, names: list[str]) -> Sizes:
    size = round(getattr(sizes, name) * factor)
    if not _SMALLEST <= size <= 4 * _LARGEST:
        return sizes
    changes = {name: size}
    if name == "partition_bytes" and "credit_bytes" in names:  # As many partitions in flight.
        changes["credit_bytes"] = round(sizes.credit_bytes * factor)
    return sizes._replace(**changes)


class Tuner:
    """Finds the program's steps, and scores each trial by the median seconds per byte of a few.

    A step ends when a name comes round again. If none does, it ends when the scheduler was idle.
    """

    def __init__(self, settings: Settings, start: Sizes) -> None:
        self.settled = False
        self._search = search(start, settings.automatic())
        self.sizes = next(self._search)
        self._names: set[str] = set()
        self._began: float | None = None
        self._nbytes = 0
        self._pauses = 0
        self._costs: list[float] = []

    def observe(self, name: str, idle: bool, now: float) -> bool:
        """Note a submission that all ranks have made. Returns whether the choice has changed."""
        if self.settled:
            return False
        repeated = name in self._names
        self._pauses = 0 if repeated else self._pauses + idle
        ended = repeated or (idle and (is_unnamed(name) or self._pauses > _PATIENCE))
        changed = False
        if self._began is None or ended or len(self._names) >= _LONGEST_STEP:
            if self._began is not None and self._nbytes:
                changed = self._score((now - self._began) / self._nbytes)
            if repeated or len(self._names) >= _LONGEST_STEP:
                self._names.clear()
            self._began, self._nbytes = now, 0
        self._names.add(name)
        return changed

    def count(self, nbytes: int) -> None:
        self._nbytes += nbytes

    def _score(self, cost: float) -> bool:
        self._costs.append(cost)
        if len(self._costs) <= _STEPS_PER_TRIAL:
            return False
        try:
            self.sizes = self._search.send(statistics.median(self._costs[1:]))
        except StopIteration as end:
            self.sizes, self.settled = end.value, True
        self._costs.clear()
        return True


def log_choice(rank: int, sizes: Sizes, settled: bool) -> None:
    text = ", ".join(f"{name}={format_bytes(size)}" for name, size in sizes._asdict().items())
    level = logging.INFO if settled else logging.DEBUG
    _log.log(level, "rank %d %s %s", rank, "has settled on" if settled else "is trying", text)
