"""Counts the gradients that a backward has produced, and those that each reduction still lacks."""

from collections.abc import Collection, Iterable, Sequence

from ...transport import streams
from ..params.param import Param
from .passes import PassSchedule


class Readiness:
    """Its lists go by `Param.index`, since a hook counts every parameter in every step."""

    def __init__(self, params: list[Param], backward: PassSchedule) -> None:
        self.fired = [0] * len(params)
        """How often this backward has added to each gradient."""
        self.expected = [0] * len(params)
        """The most that any observed backward did."""
        self.missing: list[int] = []
        """For each operation of backward, the gradients that are yet to come."""
        self._backward, self._device = backward, params[0].device
        self._has_streams = streams.runtime(self._device) is not None
        self._streams: list[object] = [None] * len(params)  # Where each was last added to.
        self._counted_in = [-1] * len(params)  # The one reduction of each that `follow` was given.
        self._counting = False

    def learn(self, params: Sequence[Param]) -> tuple[int, ...]:
        """Take note of an observed backward. Returns how often it has added to each gradient."""
        for param in params:
            self.expected[param.index] = max(self.expected[param.index], self.fired[param.index], 1)
        return tuple(self.fired[param.index] for param in params)

    def follow(self, simple: Iterable[Param]) -> None:
        """Take up new operations. The gradients of `simple` need only be counted as they come."""
        self._counted_in = [-1] * len(self.fired)
        for param in simple:
            positions = self._backward.reductions.get(param, [])
            if len(positions) == self.expected[param.index] == 1:
                self._counted_in[param.index] = positions[0]

    def begin_backward(self) -> None:
        self.fired = [0] * len(self.fired)
        self.missing = [len(operation.params) for operation in self._backward.operations]

    def allow_counting(self, allowed: bool) -> None:
        """Whether `only_count` may serve, for the rest of this backward."""
        self._counting = allowed

    def only_count(self, index: int) -> bool:
        """Count a gradient if nothing more follows from it. Otherwise, return False."""
        position = self._counted_in[index]
        if not self._counting or position < 0 or self.fired[index] or self.missing[position] == 1:
            return False
        self.missing[position] -= 1
        self.add(index)
        return True

    def add(self, index: int) -> None:
        """Backward has added to a gradient, on the current stream."""
        self.fired[index] += 1
        if self._has_streams:
            self._streams[index] = streams.current(self._device)

    def is_final(self, param: Param) -> bool:
        """Whether its gradient has had as many parts as in the observed steps."""
        return self.fired[param.index] >= self.expected[param.index]

    def count(self, ready: Sequence[Param]) -> bool:
        """Note these gradients as ready. Returns whether a reduction now has all of its own."""
        missing, due = self.missing, False
        for param in ready:
            for position in self._backward.reductions.get(param, ()):
                missing[position] -= 1
                due = due or not missing[position]
        return due

    def producers(self, params: Sequence[Param]) -> Collection[object]:
        """The streams that have produced their gradients."""
        if not self._has_streams:
            return ()
        return {self._streams[param.index] for param in params} - {None}
