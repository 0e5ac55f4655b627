"""Makes the operations on buckets and launches them. Others decide when."""

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...codecs.feedback import Residuals
from ...errors import FusedCommError
from ...runtime.program_order import ProgramOrderQueue
from ...runtime.work import Work
from ...transport import streams
from ..comm.buckets import Range
from ..comm.gather import Gather
from ..comm.reduce import Reduce, add_up
from ..comm.wires import Wires
from ..params.param import Param
from .consistency import ConsistencyCheck
from .join import JoinLog
from .readiness import Readiness
from .recorder import Recorder

_STAGED = 2  # Reduce-scatters whose packed input is alive: one travels while the next is packed.


class Launcher:
    """Every launch is entered in the log of fc.join."""

    def __init__(
        self,
        queue: ProgramOrderQueue,
        wires: Wires,
        residuals: Residuals | None,
        consistency: ConsistencyCheck,
        join: JoinLog,
        readiness: Readiness,
        recorder: Recorder,
    ) -> None:
        self.queue, self.wires, self.join, self.recorder = queue, wires, join, recorder
        self.orders: Sequence[float] = ()
        """Of the norms between the halves of all-reduces. Without any, they are not split."""
        self.sent: list[tuple[Reduce, int]] = []
        """The reductions of this backward, with the turn of each."""
        self.has_sent = False
        """Whether this backward has launched one of those, or anything ahead of them."""
        self._residuals, self._consistency, self._readiness = residuals, consistency, readiness
        self._staged: deque[Reduce] = deque()
        self._reductions: dict[object, Reduce] = {}  # Those outside the plan.
        self._gathers: dict[object, Gather] = {}
        join.register(self._reduce_nothing, self._gather_nothing)

    def restart(self, orders: Sequence[float]) -> None:
        """A new plan begins."""
        self.orders = orders
        self._reductions.clear()
        self._gathers.clear()

    def splits(self, ranges: list[Range]) -> bool:
        """Whether the planned reduction of these goes in halves. See Note [Halves]."""
        return bool(self.orders) and ranges[0].param.placement == "none"

    def reduction(
        self, ranges: list[Range], extra: int = 0, split: bool = False, at_once: bool = False
    ) -> Reduce:
        codec = self.wires.gradients(ranges[0].param)
        return Reduce(self.queue, ranges, codec, extra, self._residuals, split, at_once)

    def reduce(
        self, operation: Reduce, gradients: Sequence[torch.Tensor | None], turn: int
    ) -> None:
        """Reductions of one `turn` are parts of one average, and those of the next add to it."""
        if self.join.someone:
            how = operation.extra, operation.split, not operation.first_half_only
            self.join.record("a reduction", self._reduce_nothing, operation.ranges, how, turn)
        if operation.scatters:
            with self.recorder.paused():
                self.free_staging(_STAGED - 1)
        fingerprint = self._consistency.fingerprint if operation.extra else None
        try:
            operation.send(gradients, self._readiness.producers(operation.params), fingerprint)
        except FusedCommError as error:
            self.queue.session.raise_if_stopped()
            self.queue.session.refuse(str(error))
        if operation.scatters:
            self._staged.append(operation)
        self.sent.append((operation, turn))
        self.has_sent = True

    def send_presence(self, split: list[Param]) -> None:
        """A split parameter has a gradient if any of its parts has: idle experts get zeros."""
        having = {p for each, _ in self.sent for p, has in zip(each.params, each.present) if has}
        flags = torch.tensor([param in having for param in split], dtype=torch.int32, device="cpu")
        work = add_up(self.queue, streams.upload(flags, split[0].device), "the parts' flags")
        sums = functools.cache(lambda: dict(zip(split, work.read_trailer())))
        for operation, _ in self.sent:
            operation.consult(lambda param: bool(param.split and sums()[param]))

    def note_sent_ahead(self) -> None:
        self.has_sent = True

    def reduce_unplanned(self, param: Param, asked: bool, extra: int = 0) -> None:
        """All ranks call it. One that has not `asked` adds nothing to a sharded gradient.

        An all-reduce replaces any earlier one of this backward. One with `extra` carries only the
        fingerprint.
        """
        replicated = param.placement == "none"
        gradient = param.parameter.grad if (asked or replicated) and not extra else None
        if asked and not replicated:
            param.parameter.grad = None
        operation = self._unplanned([Range.all_of(param)], (extra, False, True))
        self.reduce(operation, [gradient], len(self.sent) + 1)

    def free_staging(self, keep: int) -> None:
        """Backward waits while the link is behind, or packed gradients would pile up."""
        while len(self._staged) > keep:
            self._staged.popleft().free_staging()

    def forget_sent(self) -> None:
        self.sent, self.has_sent = [], False

    def unplanned_gather(self, ranges: list[Range]) -> Gather:
        if (key := tuple(ranges)) not in self._gathers:
            self._gathers[key] = Gather(self.queue, ranges)
        return self._gathers[key]

    def gather(
        self, operation: Gather, targets: Mapping[Param, torch.Tensor], purpose: str
    ) -> Work | None:
        self.join.record("a gather", self._gather_nothing, operation.ranges, purpose)
        return operation.send(targets, purpose)

    def _unplanned(self, ranges: list[Range], how: tuple[Any, ...]) -> Reduce:
        """One that is still in use is not handed out again."""
        known = self._reductions.get(key := (tuple(ranges), how))
        if known is None or any(known is each for each, _ in self.sent):
            known = self._reductions[key] = self.reduction(ranges, *how)
        return known

    def _reduce_nothing(self, ranges: list[list[Any]], how: list[Any], turn: int) -> None:
        operation = self._unplanned([Range(*each) for each in ranges], tuple(how))
        self.reduce(operation, [None] * len(operation.params), turn)

    def _gather_nothing(self, ranges: list[list[Any]], purpose: str) -> None:
        self.unplanned_gather([Range(*each) for each in ranges]).send({}, purpose)
