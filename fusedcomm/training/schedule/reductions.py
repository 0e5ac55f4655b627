"""The only cursor into a plan: it launches each operation when the pass has come far enough.

Note [Held]
The reduction with the gradient that comes last, and all after it, wait for the end of backward.
That costs nothing. So a rank on which backward fails never completes the step, and no other rank
can apply part of it. That reduction also carries the stamp of `agreement.py`.
"""

import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch

from ...codecs.feedback import Residuals
from ...errors import FusedCommError
from ...planning.plan import Plan
from ...runtime.program_order import ProgramOrderQueue
from ...transport import streams
from ..autotune.times import Recorder
from ..comm.coded import CodedGather, CodedHalves, CodedReduce, can_code
from ..comm.halves import SplitAllReduce
from ..comm.reduce import Gather, Range, Reduce
from ..options import Options
from ..params.param import ARRIVING, Arrival, Param
from .absences import Absences
from .access_log import UNKNOWN
from .consistency import ConsistencyCheck
from .join import JoinLog
from .negotiation import IN_BACKWARD
from .passes import PassSchedule, sort
from .prefetch import Prefetcher
from .prefetch import check_limit as check_limit

_STAGED = 2  # Reduce-scatters whose packed input is alive: one travels while the next is packed.


class Runner:
    """Call it unguarded, and outside the program's dispatch modes."""

    def __init__(
        self,
        queue: ProgramOrderQueue,
        params: list[Param],
        options: Options,
        agreement: ConsistencyCheck,
    ) -> None:
        self.queue = queue
        self.joining = JoinLog(queue)
        self.residuals = Residuals() if options.error_feedback else None
        self.recorder: Recorder | None = None
        self.early = False  # Whether whole parameters' gradients go before backward ends.
        self.orders: Sequence[float] = ()  # Of the norms between the halves of all-reduces, if any.
        self.syncing = False  # Whether this backward sends.
        self.missing: list[int] = []  # For each of its operations, the gradients yet to come.
        self.sent: list[tuple[Reduce, int]] = []  # In this backward, with the round of each.
        self.usage = UNKNOWN  # Of sharded weights, as the observed steps have shown it.
        self.trace = 0  # A checksum of what has been noted since the last backward.
        self._params, self._options, self._agreement = params, options, agreement
        self._backward = PassSchedule(IN_BACKWARD)
        self.fetcher = Prefetcher(self, params, options, self._backward)
        self.wholes = self.fetcher.wholes
        peers = queue.session.peers
        ordered = peers.world > 1 and peers.uses_nccl(params[0].device)
        self.absences = Absences() if ordered else None
        self._taken: dict[Param, torch.Tensor | None] = {}
        self._late: list[Param] = []
        self._staged: deque[Reduce] = deque()
        self._unplanned: dict[object, Gather | Reduce] = {}

    def follow(self, plan: Plan | None) -> None:
        """Build the operations of a new plan. Call it between passes."""
        self.queue.session.meter.restart()
        if self.residuals is not None:
            self.residuals.settle()
        params = self._params
        self.freed = [param for param in params if param.placement == "parameters"]
        self.averaged = [p for p in params if p.trainable and p.placement != "local"]
        self.tensors = [param.parameter for param in self.averaged]
        self.frozen = [p for p in params if not p.trainable and p.placement != "local"]
        self._negotiated = plan is not None and self.usage.unplannable
        if self._negotiated:
            plan, self.early = None, False
        after_step, forward, backward, self._held = sort(plan, params, self.averaged, self.early)
        self._agreement.cover(params)
        listed = {entry.name: at for at, entry in enumerate(plan.parameters if plan else ())}
        self.forward_order = {p: listed.get(p.name, len(listed) + p.index) for p in params}
        self._after_step = [
            (CodedGather if self.sends_changes(ranges[0].param) else Gather)(self.queue, ranges)
            for ranges in after_step
        ]
        self._backward.follow(
            [
                self.operation(gathers, ranges, self._agreement.size if at == self._held else 0)
                for at, (gathers, ranges) in enumerate(backward)
            ]
        )
        halves = [each for each in self._backward.operations if isinstance(each, SplitAllReduce)]
        for operation in halves[: plan.unhalved if plan and self.early else 0]:
            operation.at_once = True
        self._counts = [len(operation.params) for operation in self._backward.operations]
        self.fetcher.follow(plan, [Gather(self.queue, ranges) for ranges in forward], self.freed)
        self.regathers = plan is None or bool(self._backward.gathers)
        self._unplanned.clear()
        lasts: set[Param] = set()
        if self.absences is not None:
            reductions = [each for each in self._backward.operations if isinstance(each, Reduce)]
            self.absences.follow([each.params for each in reductions if self.early])
            lasts = self.absences.lasts
        for param in self._params:
            positions = self._backward.reductions.get(param, [])
            simple = self.early and not self.freed and len(positions) == param.firings == 1
            simple = simple and param not in lasts
            param.counted_in = positions[0] if simple and self.recorder is None else -1

    def operation(
        self, gathers: bool, ranges: list[Range], extra: int = 0, again: bool = False
    ) -> Gather | Reduce:
        """A reduction that is sent `again` replaces an earlier one of this backward."""
        if gathers:
            return Gather(self.queue, ranges)
        halved = self.orders and ranges[0].param.placement == "none" and not again
        if self._codes(ranges[0].param):
            kind = CodedHalves if halved else CodedReduce
            return kind(self.queue, ranges, self.residuals, extra)
        return (SplitAllReduce if halved else Reduce)(
            self.queue, ranges, self._options.wire_dtype, extra
        )

    def sends_changes(self, param: Param) -> bool:
        """Whether the gather after a step is of codes. Within a team of replicas it is exact."""
        return self._codes(param) and self.queue.session.routes.sharded.among is None

    def _codes(self, param: Param) -> bool:
        routes = self.queue.session.routes
        return self._options.wire_dtype is torch.int8 and can_code(param, routes.sharded)

    def note(self, deed: str) -> None:
        """Something that every rank must do alike. The next stamp tells if one has not."""
        self.trace = zlib.crc32(deed.encode(), self.trace)

    def fail(self, message: str) -> NoReturn:
        """Stop every rank."""
        session = self.queue.session
        error = FusedCommError(f"rank {session.ranks[session.peers.rank]}: {message}")
        session.fail(error)
        raise error

    def drop_wholes(self, only: Sequence[Param] | None = None) -> None:
        """Afterwards no gather reads the shards, and no copy of them is left to go stale."""
        self.fetcher.drop_wholes(only)

    def forget_writes(self) -> None:
        """Those inside fc.gathered are not lost, even if that is inside a pass."""
        self.fetcher.writes.begin(self.freed)

    # Backward.

    def await_forward(self, syncing: bool) -> None:
        """Backward begins, but other ranks may still need this one for their forward pass."""
        self.fetcher.close_forward()
        if self.freed and not self.fetcher.planned:
            with self.paused():
                place = "a backward pass" + ("" if syncing else " under no_sync")
                self.fetcher.negotiation.barrier(place)

    def begin_backward(self, syncing: bool) -> None:
        self.syncing = syncing
        self.sent, self._late, self._taken = [], [], {}
        self.missing = list(self._counts)
        self._agreement.trace, self.trace = self.trace, 0
        if syncing or self.freed:
            self.joining.announce("a backward pass", syncing, always=True)
        self.fetcher.begin_backward()
        self._complete(self.fetcher.lifetimes.skipped())
        absent = []
        if self.absences is not None and self.recorder is not None:
            self.absences.begin_observed(p for p in self.averaged if p.placement != "parameters")
        if self.absences is not None and syncing:
            absent = self.absences.begin_backward()
        if self._count(absent) or self.freed:
            self.advance()

    @property
    def may_only_count(self) -> bool:
        """Whether hooks need not call `gradient_ready` for a parameter with `counted_in`."""
        return self.absences is None or not self.absences.found

    def gradient_ready(self, param: Param, final: bool) -> None:
        """Backward has added to its gradient. Unless `final`, a hook may yet change that."""
        positions, due = self._backward.reductions.get(param), False
        if param.placement == "parameters":
            lifetimes = self.fetcher.lifetimes
            if not self.syncing and param.narrowed:
                self._widen(param)
            if positions is None:
                if final:
                    self.wholes.free(param)
                    self._request_reduction(param)
                return
            self.fetcher.free_spent()
            due = self.pass_by(param, by_gradient=True)
            final = final and lifetimes.counts_gradients(param)
        else:
            if self.absences is not None and self.recorder is not None:
                self.absences.observe(param)
            if not self.early:
                return
        assert positions is not None
        if self.syncing and positions[0] < self._backward.next:
            self._late.append(param)
            if not self.freed:  # Then nothing says that the other ranks are late too.
                self.fail(
                    f"backward added to the gradient of {param.name!r} {param.fired} times, more "
                    "than in the first steps, and it had already been sent. Reentrant checkpoints "
                    "that share a layer do this: pass use_reentrant=False."
                )
        if final and param.fired >= param.firings and param.placement == "parameters":
            self._complete([param])
            self._complete(self.fetcher.lifetimes.skipped())
            due = True
        elif final and param.fired == param.firings:
            due = self._count([param]) or bool(self.freed)
            if self.absences is not None and self.syncing:
                due = self._count(self.absences.after(param)) or due
                if param in self.absences.lasts and any(self.missing[at] for at in positions):
                    due = self._count(self.absences.search()) or due
        if due:
            self.advance()

    def pass_by(self, param: Param, by_gradient: bool) -> bool:
        """Backward is at this sharded weight. Returns whether that has completed any other."""
        passed = self.fetcher.lifetimes.passed(param, by_gradient)
        self._complete(passed)
        return bool(passed)

    def end_backward(self, before_held: Callable[[], None]) -> None:
        """Launch all that is left. `sent` then has the reductions."""
        fetcher = self.fetcher
        fetcher.lifetimes.complete.update(self.freed)
        if self.freed and not fetcher.planned:
            self._reduce_rest(self.freed)
        if self.syncing:
            self.advance(self._held - 1)
            before_held()
        if self.syncing or self.freed:
            self.advance(len(self._backward.operations) - 1)
        if self.syncing:
            if self.freed and fetcher.planned:  # What came after its turn.
                late = set(self._late)
                self._reduce_rest([p for p in self.averaged if p.placement != "none" or p in late])
            if self._negotiated and self._held == len(self._backward.operations):
                self._send_stamp()
            self.joining.announce("the end of backward")
            if self.residuals is not None:
                self.residuals.end_backward()
        self.free_staging(0)
        fetcher.end_backward()

    def end_step(self) -> None:
        """Errors, timelines and fc.report count a step for each backward that sends."""
        self.queue.session.end_step(self._params[0].device)

    def abandon_pass(self) -> None:
        """It has raised, before any gradient was sent."""
        self.fetcher.abandon_pass()

    def reduce(self, operation: Reduce, gradients: list[torch.Tensor | None], turn: int) -> None:
        """Reductions of one `turn` are parts of one average, and those of the next add to it."""
        details = operation.ranges, operation.extra, turn, operation.at_once
        self.joining.announce("a reduction", *details)
        if operation.scatters:
            with self.paused():
                self.free_staging(_STAGED - 1)
        try:
            operation.send(gradients, self._agreement.stamp if operation.extra else None)
        except FusedCommError as error:
            self.queue.session.raise_if_stopped()
            self.fail(str(error))
        if operation.scatters:
            self._staged.append(operation)
        self.sent.append((operation, turn))

    def reduce_unplanned(self, param: Param, asked: bool) -> None:
        """All ranks call it. One that has not `asked` adds nothing to a sharded gradient."""
        gradient = param.parameter.grad if asked or param.placement == "none" else None
        if asked and param.placement != "none":
            param.parameter.grad = None
        operation = self.cached(False, [Range(param, 0, param.numel)], again=True)
        assert isinstance(operation, Reduce)
        self.reduce(operation, [gradient], len(self.sent) + 1)

    def free_staging(self, keep: int) -> None:
        """Backward waits while the link is behind, or packed gradients would pile up."""
        while len(self._staged) > keep:
            self._staged.popleft().free_staging()

    # After a step.

    def gather_weights(self, stepped: set[Param], hiding: set[Param]) -> None:
        """Of those placed as "optimizer". They are ARRIVING afterwards, and some hidden."""
        home = streams.current(self._params[0].device)
        wholes = {p: p.hide() if p in hiding else p.parameter for p in stepped}
        for gather in self._after_step:
            if work := gather.send(wholes, "after a step", only=stepped):
                # Gathers finish in order, so a parameter's last one is behind its others.
                arrival = Arrival(work.wait, home, gather.params)
                for param in stepped.intersection(gather.params):
                    param.arrival = arrival
                    param.become(ARRIVING)

    def cached(
        self, gathers: bool, ranges: list[Range], extra: int = 0, again: bool = False
    ) -> Gather | Reduce:
        """An operation outside the plan. One that is still in use is not handed out again."""
        key = gathers, tuple(ranges), extra, again
        known = self._unplanned.get(key)
        if known is None or (not gathers and any(known is each for each, _ in self.sent)):
            known = self._unplanned[key] = self.operation(gathers, ranges, extra, again)
        return known

    def advance(self, forced: int = -1, needed: Sequence[Param] = ()) -> None:
        """Launch what the plan and the memory limit allow, and in any case through `forced`."""
        course = self.fetcher.current
        while course is not None and (position := course.next) < len(course.operations):
            operation = course.operations[position]
            if isinstance(operation, Gather):
                if not self.fetcher.launch(course, position, position <= forced, needed):
                    return
            elif self.syncing:
                if position > forced and (self.missing[position] or position >= self._held):
                    return
                self._send(operation, position)
            course.next += 1

    def _complete(self, params: list[Param]) -> None:
        """This backward has done with those sharded weights."""
        complete = self.fetcher.lifetimes.complete
        for param in params:
            self.wholes.free(param)
            if param not in complete:
                complete.add(param)
                self._count([param])

    def _count(self, ready: Sequence[Param]) -> bool:
        """Note these gradients as ready. Returns whether a reduction now has all of its own."""
        missing, due = self.missing, False
        for param in ready:
            for position in self._backward.reductions.get(param, ()):
                missing[position] -= 1
                due = due or not missing[position]
        return due

    def _send(self, operation: Reduce, position: int) -> None:
        if not operation.scatters:
            return self.reduce(operation, [p.parameter.grad for p in operation.params], 0)
        # These gradients leave their parameters, and are freed once they are all packed.
        gradients, taken, positions = [], self._taken, self._backward.reductions
        for param in operation.params:
            if positions[param][0] == position:
                gradient, param.parameter.grad = param.parameter.grad, None
            else:
                gradient = taken.pop(param)
            if positions[param][-1] != position:
                taken[param] = gradient
            gradients.append(gradient)
        self.reduce(operation, gradients, 0)

    def _widen(self, param: Param) -> None:
        """Gradients that are to travel wide are summed so too. `.grad` would refuse that dtype."""
        gradient, wire = param.parameter.grad, self._options.wire_dtype
        if gradient is not None and wire is not None and wire.itemsize > gradient.itemsize:
            gradient.data = gradient.detach().to(param.master_dtype)

    def _request_reduction(self, param: Param) -> None:
        if self.syncing and param.parameter.grad is not None:
            with self.paused():
                if self.usage.varies or not self.fetcher.planned:
                    return self.fetcher.negotiation.reduce(param)
                self.queue.barrier(
                    f"a gradient of {param.name!r} that the first steps did not show"
                )
                self.reduce_unplanned(param, asked=True)

    def _reduce_rest(self, params: list[Param]) -> None:
        """Where the ranks are known to differ, each asks whether another has more to reduce."""
        for param in reversed(params):
            self._request_reduction(param)
        if self.usage.varies or not self.fetcher.planned:
            with self.paused():
                self.fetcher.negotiation.barrier("the end of backward")

    def _send_stamp(self) -> None:
        """No planned reduction is there to carry it, so one with no gradient does."""
        param = min(self.averaged, key=lambda param: param.numel)
        ranges = [Range(param, 0, param.numel)]
        operation = self.cached(False, ranges, self._agreement.size, again=True)
        assert isinstance(operation, Reduce)
        self.reduce(operation, [None], len(self.sent) + 1)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return _NOT_TIMED if self.recorder is None else self.recorder.paused()


_NOT_TIMED = contextlib.nullcontext()
