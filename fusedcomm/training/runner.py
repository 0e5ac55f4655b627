"""The only cursor into a plan: it launches each operation when the pass has come far enough.

Note [Off the plan]
Sharded weights have no plan in the first steps, and a later pass may use one more often than those
did. Then the ranks meet, and gather or reduce just what is needed. That is slower but right, and it
raises on every rank unless all want the same. A pass that keeps to the plan has no meeting.

Note [Held]
The reduction with the gradient that comes last, and all after it, wait for the end of backward.
That costs nothing. So a rank on which backward fails never completes the step, and no other rank
can apply part of it. That reduction also carries the stamp of `agreement.py`.
"""

import contextlib
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import torch

from .. import _torch
from ..errors import FusedCommError, InputError
from ..planning.plan import Plan
from ..runtime.replay import Replay
from ..runtime.ticket import Ticket
from ..transport import streams
from ..units import format_bytes
from .agreement import Agreement
from .coded import CodedGather, CodedHalves, CodedReduce, can_code
from .course import Course, sort
from .halves import Halves
from .joining import Joining
from .ops import Gather, Range, Reduce
from .options import Options
from .params import ARRIVING, FETCHED, FILLING, FREED, HELD, Arrival, Param
from .recorder import Recorder
from .residuals import Residuals
from .wholes import Wholes

_STAGED = 2  # Reduce-scatters whose packed input is alive: one travels while the next is packed.


class Runner:
    """Call it unguarded, and outside the program's dispatch modes."""

    def __init__(
        self, replay: Replay, params: list[Param], options: Options, agreement: Agreement
    ) -> None:
        self.replay = replay
        self.wholes = Wholes(params[0].device)
        self.joining = Joining(replay)
        self.residuals = Residuals() if options.error_feedback else None
        self.recorder: Recorder | None = None
        self.early = False  # Whether whole parameters' gradients go before backward ends.
        self.orders: Sequence[float] = ()  # Of the norms between the halves of all-reduces, if any.
        self.syncing = False  # Whether this backward sends.
        self.missing: list[int] = []  # For each of its operations, the gradients yet to come.
        self.sent: list[tuple[Reduce, int]] = []  # In this backward, with the round of each.
        self.current: Course | None = None
        self.trace = 0  # A checksum of the uses of sharded weights since the last backward.
        self._params, self._options, self._agreement = params, options, agreement
        self._forward, self._backward = Course(""), Course("in backward")
        self._keeping = False  # Whether a backward may follow this forward.
        self._open = False  # Whether a submodule's call continues the model's forward pass.
        self._complete: set[Param] = set()
        self._taken: dict[Param, torch.Tensor | None] = {}
        self._late: list[Param] = []
        self._spent: list[Param] = []
        self._versions: list[int] = []
        self._staged: deque[Reduce] = deque()
        self._last_gather: Ticket | None = None
        self._unplanned: dict[object, Gather | Reduce] = {}

    def follow(self, plan: Plan | None) -> None:
        """Between passes."""
        self.replay.session.meter.restart()
        if self.residuals is not None:
            self.residuals.settle()
        params = self._params
        self.freed = [param for param in params if param.placement == "parameters"]
        self.averaged = [p for p in params if p.trainable and p.placement != "local"]
        self.tensors = [param.parameter for param in self.averaged]
        self.frozen = [p for p in params if not p.trainable and p.placement != "local"]
        after_step, forward, backward, self._held = sort(plan, params, self.averaged, self.early)
        self._agreement.cover(params)
        listed = {entry.name: at for at, entry in enumerate(plan.parameters if plan else ())}
        self.forward_order = {p: listed.get(p.name, len(listed) + p.index) for p in params}
        self._after_step = [
            (CodedGather if self.sends_changes(ranges[0].param) else Gather)(self.replay, ranges)
            for ranges in after_step
        ]
        self._forward.follow([Gather(self.replay, ranges) for ranges in forward])
        self._backward.follow(
            [
                self.operation(gathers, ranges, self._agreement.size if at == self._held else 0)
                for at, (gathers, ranges) in enumerate(backward)
            ]
        )
        halves = [each for each in self._backward.operations if isinstance(each, Halves)]
        for operation in halves[: plan.unhalved if plan and self.early else 0]:
            operation.at_once = True
        self._counts = [len(operation.params) for operation in self._backward.operations]
        self.planned = plan is not None
        self.regathers = not self.planned or bool(self._backward.gathers)
        self._limit = self._options.memory_limit_bytes or 0
        if plan is not None:
            self._limit = plan.memory_limit_bytes or sum(param.nbytes for param in self.freed)
        self._unplanned.clear()
        for param in self._params:
            positions = self._backward.reductions.get(param, [])
            simple = self.early and not self.freed and len(positions) == param.firings == 1
            param.counted_in = positions[0] if simple and self.recorder is None else -1

    def operation(
        self, gathers: bool, ranges: list[Range], extra: int = 0, again: bool = False
    ) -> Gather | Reduce:
        """A reduction that is sent `again` replaces an earlier one of this backward."""
        if gathers:
            return Gather(self.replay, ranges)
        halved = self.orders and ranges[0].param.placement == "none" and not again
        if self._codes(ranges[0].param):
            kind = CodedHalves if halved else CodedReduce
            return kind(self.replay, ranges, self.residuals, extra)
        return (Halves if halved else Reduce)(self.replay, ranges, self._options.wire_dtype, extra)

    def sends_changes(self, param: Param) -> bool:
        """Whether the gather after a step is of codes. Within a team of replicas it is exact."""
        return self._codes(param) and self.replay.session.routes.sharded.among is None

    def _codes(self, param: Param) -> bool:
        routes = self.replay.session.routes
        return self._options.wire_dtype is torch.int8 and can_code(param, routes.sharded)

    def note(self, deed: str) -> None:
        """Something that every rank must do alike. The next stamp tells if one has not."""
        self.trace = zlib.crc32(deed.encode(), self.trace)

    def signal(self, sign: int) -> None:
        """Something that the next stamp tells all ranks."""
        self._agreement.signs |= sign

    def fail(self, message: str) -> NoReturn:
        """Stop every rank."""
        session = self.replay.session
        error = FusedCommError(f"rank {session.ranks[session.peers.rank]}: {message}")
        session.fail(error)
        raise error

    # Forward, for sharded weights.

    def begin_forward(self, root: bool) -> None:
        """Of the model, or of a submodule that the program calls by itself."""
        self.joining.announce("a forward pass", always=True)
        grad = torch.is_grad_enabled()
        self._versions = self._read_versions()
        if not root and self._open and grad == self._keeping:  # As for a chunked loss.
            self.current = self._forward
        elif not root:
            self.current = Course("for a submodule")
        elif any(param.state is not HELD for param in self.freed):
            self._sweep(lambda param: param.state is FETCHED and grad)
            self._keeping, self._open = grad, True
            self._forward.purpose = "in a forward pass" + ("" if grad else " without gradients")
            self._begin(self._forward)
        else:  # All is whole, so this rank may be alone.
            self.current = Course("")

    def end_forward(self) -> None:
        """What is prefetched for a submodule's call that is still to come stays."""
        course, self._spent = self.current, []
        if course is None:
            return
        self.current = None
        if course is self._forward:
            if self._keeping:
                self._learn(course)
            self._sweep(lambda p: self._stays(p, course) or (self._keeping and course.wants(p)))
        else:
            self._sweep(lambda param: not course.uses[param])
        self._check_unwritten()

    def use(self, params: list[Param]) -> list[torch.Tensor]:
        """The parameters whole, for the current stream."""
        course = self.current
        if course is None:
            raise FusedCommError(
                f'with shard="parameters", {params[0].name!r} is freed outside a pass. Call a '
                "module, read it inside fc.gathered(module), or get it from fc.state_dict(model)."
            )
        if self._spent:
            self._spent = [param for param in self._spent if param not in params]
            self._free_spent()
        if course is not self._backward and torch.is_grad_enabled():
            for param in params:
                self.trace = (self.trace * 8191 + param.index + 1) & 0xFFFFFFFF
        if self.recorder is not None and course is self._forward:
            self.recorder.mark("use", *params)
        if self.recorder is not None:
            self.recorder.mark("pause")
        for param in params:
            if param.state is not FETCHED:
                self._fetch(course, params)
        here = streams.current(params[0].device) if self.wholes.has_streams else None
        wholes, arrival = [], None
        for param in params:
            if param.arrival is not arrival:  # Those of one layer mostly come together.
                param.ready()
            assert param.whole is not None
            arrival = param.arrival
            wholes.append(param.whole)
            if here is not None and here != self.wholes.alive[param] and here not in param.users:
                streams.lend(param.whole)  # A view of it may outlast `Wholes.free`.
            param.users.add(here)
            course.uses[param] += 1
        if self.recorder is not None:
            self.recorder.mark("resume")
        self._spent = [p for p in params if not course.wants(p) and not self._stays(p, course)]
        return wholes

    def used(self) -> None:
        if self.current is not None and self.current is not self._backward:
            self._free_spent()
            self._advance()

    def drop_wholes(self, only: Sequence[Param] | None = None) -> None:
        """Afterwards no gather reads the shards, and no copy of them is left to go stale."""
        if self._last_gather is not None:
            self._last_gather.wait()
            self._last_gather = None
        for param in only or ():
            self.wholes.free(param)
        if self.current is None and only is None:
            self._open = False
            self._sweep(lambda _: False)

    def forget_writes(self) -> None:
        """Those inside fc.gathered are not lost, even if that is inside a pass."""
        self._versions = self._read_versions()

    # Backward.

    def begin_backward(self, syncing: bool) -> None:
        self.syncing, self._open = syncing, False
        self.sent, self._late, self._taken = [], [], {}
        self.missing = list(self._counts)
        self._agreement.trace, self.trace = self.trace, 0
        if syncing or self.freed:
            self.joining.announce("a backward pass", syncing, always=True)
        if self.freed:
            self._versions = self._read_versions()
            self._sweep(lambda param: param.state is FETCHED and self._stays(param, self._forward))
            if not self.planned:
                sync = "" if syncing else " under no_sync"
                with self.paused():
                    self.replay.meet(
                        f"a backward pass{sync} through modules with checksum "
                        f"{self._agreement.trace:08x}"
                    )
        self._begin(self._backward)

    def gradient_ready(self, param: Param, final: bool) -> None:
        """Backward has added to its gradient. Unless `final`, a hook may yet change that."""
        positions = self._backward.reductions.get(param)
        if param.placement == "parameters":
            if not self.syncing and param.narrowed:
                self._widen(param)
            if self._spent:
                self._free_spent()
            if final and (positions is None or param.fired >= param.firings):
                self.wholes.free(param)
            if positions is None:
                return self._reduce_unplanned(param) if final else None
        elif not self.early:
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
        elif final and param.fired == param.firings:
            missing, due = self.missing, bool(self.freed)
            for position in positions:
                missing[position] -= 1
                due = due or not missing[position]
            if self.freed:
                self._complete.add(param)
            if due:
                self._advance()

    def end_backward(self, before_held: Callable[[], None]) -> None:
        """Launch all that is left. `sent` then has the reductions."""
        if self.syncing:
            self._complete.update(self.freed)
            self._advance(self._held - 1)
            before_held()
            self._advance(len(self._backward.operations) - 1)
            late = {p for p in self._late if p.placement == "none"}
            for param in self.averaged if self.freed else ():  # What came after its turn.
                if param.placement != "none" or param in late:
                    self._reduce_unplanned(param)
            self.joining.announce("the end of backward")
            if self.residuals is not None:
                self.residuals.end_backward()
        self.current, self._spent = None, []
        self.free_staging(0)
        if self.freed:
            self._learn(self._backward)
            self._sweep(lambda _: False)
            self._check_unwritten()

    def end_step(self) -> None:
        """Errors, timelines and fc.report count a step for each backward that sends."""
        self.replay.session.end_step(self._params[0].device)

    def abandon_pass(self) -> None:
        """It has raised, before any gradient was sent."""
        self.current, self._spent, self._open = None, [], False
        self._sweep(lambda _: False)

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
            self.replay.session.raise_if_stopped()
            self.fail(str(error))
        if operation.scatters:
            self._staged.append(operation)
        self.sent.append((operation, turn))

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
            if ticket := gather.send(wholes, "after a step", only=stepped):
                # Gathers finish in order, so a parameter's last one is behind its others.
                arrival = Arrival(ticket.wait, home, gather.params)
                for param in stepped.intersection(gather.params):
                    param.arrival = arrival
                    param.become(ARRIVING)

    def fetch_unplanned(self, params: Iterable[Param], purpose: str) -> None:
        """The ranks must have met. See Note [Off the plan]."""
        by_dtype: dict[torch.dtype, list[Range]] = defaultdict(list)
        for param in params:
            by_dtype[param.dtype].append(Range(param, 0, param.numel))
            self.wholes.allocate(param)
        for ranges in by_dtype.values():
            gather = self.cached(True, ranges)
            assert isinstance(gather, Gather)
            self._gather(gather, purpose, lambda _: True)

    def cached(
        self, gathers: bool, ranges: list[Range], extra: int = 0, again: bool = False
    ) -> Gather | Reduce:
        """An operation outside the plan. One that is still in use is not handed out again."""
        key = gathers, tuple(ranges), extra, again
        known = self._unplanned.get(key)
        if known is None or (not gathers and any(known is each for each, _ in self.sent)):
            known = self._unplanned[key] = self.operation(gathers, ranges, extra, again)
        return known

    def _begin(self, course: Course) -> None:
        self.current, course.next, course.short = course, 0, (-1, 0)
        course.uses.clear()
        self._complete.clear()
        if self.freed:
            self._advance()

    def _advance(self, forced: int = -1, needed: Sequence[Param] = ()) -> None:
        """Launch what the plan and the memory limit allow, and in any case through `forced`."""
        course = self.current
        while course is not None and (position := course.next) < len(course.operations):
            operation = course.operations[position]
            if isinstance(operation, Gather):
                stuck, nbytes = course.short
                if stuck == position > forced and self.wholes.nbytes + nbytes > self._limit:
                    return
                new = [
                    param
                    for param in operation.params
                    if param.state is FREED
                    and course.gathers[param][0] == position
                    and (param in needed or (course.wants(param) and param not in self._complete))
                ]
                nbytes = sum([param.nbytes for param in new])
                if position > forced and nbytes and self.wholes.nbytes + nbytes > self._limit:
                    course.short = position, nbytes
                    return
                for param in new:
                    self.wholes.allocate(param)
                ends = course.gathers
                self._gather(operation, course.purpose, lambda p: ends[p][-1] == position)  # noqa: B023
            elif self.syncing:
                if position > forced and (self.missing[position] or position >= self._held):
                    return
                self._send(operation, position)
            course.next += 1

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

    def _reduce_unplanned(self, param: Param) -> None:
        if not self.syncing or (gradient := param.parameter.grad) is None:
            return
        if param.placement != "none":
            param.parameter.grad = None
        with self.paused():
            self.replay.meet(f"a gradient of {param.name!r}")
            operation = self.cached(False, [Range(param, 0, param.numel)], again=True)
            assert isinstance(operation, Reduce)
            self.reduce(operation, [gradient], len(self.sent) + 1)

    def _fetch(self, course: Course, params: list[Param]) -> None:
        if not self.planned:
            check_limit(params, self._options.memory_limit_bytes)
        last = -1
        for param in params:
            positions = course.gathers.get(param)
            if param.state is FILLING and not (positions and positions[-1] >= course.next):
                self.wholes.free(param)  # Begun by another pass.
            if positions and (
                param.state is FILLING or (param.state is FREED and positions[0] >= course.next)
            ):
                last = max(last, positions[-1])
        self._advance(last, params)
        if missing := [param for param in params if param.state is FREED]:
            names = ", ".join(repr(param.name) for param in missing)
            self.replay.meet(f"a use of {names} {course.purpose}")
            self.fetch_unplanned(missing, course.purpose)

    def _gather(self, gather: Gather, purpose: str, finishes: Callable[[Param], bool]) -> None:
        self.joining.announce("a gather", gather.ranges, purpose)
        filling = {p: p.whole for p in gather.params if p.state is FILLING and p.whole is not None}
        if ticket := gather.send(filling, purpose):
            self._last_gather = ticket
        arrival = ticket and Arrival(ticket.wait, None, ())
        for param in filling:
            param.arrival = arrival or param.arrival  # They finish in order.
            if finishes(param):
                param.state = FETCHED

    def _stays(self, param: Param, course: Course) -> bool:
        """Whether it is kept whole after its last use in that pass."""
        if not self.planned:
            return False
        if course is self._backward:
            return param.trainable and param not in self._complete
        regathered, used = param in self._backward.gathers, self._backward.most_uses[param]
        return course is self._forward and self._keeping and not regathered and used > 0

    def _learn(self, course: Course) -> None:
        for param, uses in course.uses.items() if self.recorder is not None else ():
            course.most_uses[param] = max(course.most_uses[param], uses)

    def _sweep(self, keep: Callable[[Param], bool]) -> None:
        for param in list(self.wholes.alive):
            if not keep(param):
                self.wholes.free(param)

    def _free_spent(self) -> None:
        spent, self._spent = self._spent, []
        for param in spent:
            self.wholes.free(param)

    def _read_versions(self) -> list[int]:
        return [_torch.version(param.parameter) for param in self.freed]

    def _check_unwritten(self) -> None:
        versions = self._read_versions()
        for param, old, new in zip(self.freed, self._versions, versions):
            if old != new and param.state is not HELD:
                raise FusedCommError(
                    f'{param.name!r} was written during a pass, which shard="parameters" would '
                    "lose. Write it inside fc.gathered(module)."
                )

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return _NOT_TIMED if self.recorder is None else self.recorder.paused()


_NOT_TIMED = contextlib.nullcontext()


def check_limit(layer: list[Param], limit: int | None) -> None:
    nbytes = sum(param.nbytes for param in layer)
    if limit is not None and nbytes > limit:
        raise InputError(
            f"memory_limit_bytes: expected at least {nbytes} ({format_bytes(nbytes)}) for the "
            f"layer of {layer[0].name!r}, which must be whole at once, got {limit}"
        )
