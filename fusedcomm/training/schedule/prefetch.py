"""All-gathers sharded weights for their uses: by the plan, or else on demand.

Note [Off the plan]
The first steps have no plan for sharded weights, and neither has a submodule that the program calls
by itself. There the ranks negotiate each gather: see Note [Negotiation]. Under a plan, a rank may
need a weight that it has freed already. The others are not listening then, so that works only if
all come to the same barrier, and raises on every rank otherwise. A pass that keeps to the plan has
no barrier.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch

from ...callers import describe_caller
from ...errors import FusedCommError, InputError
from ...planning.plan import Plan
from ...runtime.work import Work
from ...transport import streams
from ...units import format_bytes
from ..comm.buckets import Range
from ..comm.gather import Gather
from ..comm.reduce import Reduce
from ..params.param import ALL_GATHERING, SHARDED, SUMMONED, UNSHARDED, Arrival, Param
from ..params.unsharded import UnshardedWeights
from .access_log import Usage, UsageLog
from .launcher import Launcher
from .lifetimes import Lifetimes
from .negotiation import Negotiation
from .passes import PassSchedule
from .writes import WriteCheck

# A smaller default would add operations to save less than the allocator rounds up to.
LEAST_WINDOW_BYTES = 1 << 20


class MemoryLimit(NamedTuple):
    """What the user allows for unsharded weights."""

    nbytes: int | None
    frugal: bool  # Whether a pass without a plan must keep nothing that it is not using.


class BackwardPass(Protocol):
    """Launches the reductions, which stand between the gathers of backward."""

    def launch(self, operation: Reduce, position: int, forced: bool) -> bool: ...

    def pass_by(self, param: Param, by_gradient: bool) -> bool: ...


class Prefetcher:
    """Launches the gathers of both passes, ahead of their uses and within the memory limit."""

    def __init__(
        self, launcher: Launcher, params: list[Param], limit: MemoryLimit, backward: PassSchedule
    ) -> None:
        self.unsharded = UnshardedWeights(params[0].device)
        self.lifetimes = Lifetimes(self.unsharded, backward)
        self.log = UsageLog()
        self.writes = WriteCheck(launcher.queue.session, self.unsharded)
        self.negotiation = Negotiation(
            launcher.queue, params, self._serve, launcher.reduce_unplanned
        )
        self.negotiates = False  # Whether this pass has no plan, and other ranks take part.
        self._launcher, self._recorder, self._given = launcher, launcher.recorder, limit
        self._forward, self._backward = PassSchedule(""), backward
        self._current: PassSchedule | None = None
        self._open = False  # Whether a submodule's call continues the model's forward pass.
        self._root = self._graphed = False  # Whether this call is the model's, and has gradients.
        self._recent: dict[
            Param, None
        ] = {}  # What a pass without a plan has used, the latest last.
        self._spent: list[Param] = []  # In backward, to be freed at the next use or gradient.
        self._short: tuple[Gather | None, int] = None, 0  # One that did not fit, and its bytes.
        self._last_gather: Work | None = None

    def serve(self, reductions: BackwardPass) -> None:
        self._reductions = reductions

    def follow(
        self, plan: Plan | None, gathers: list[Gather], sharded: list[Param], usage: Usage
    ) -> None:
        """Take up a new plan for these sharded weights. Call it between passes."""
        self._sharded, self.planned = sharded, plan is not None
        self._forward.follow(gathers)
        self.lifetimes.follow(plan, usage, sharded)
        given = self._given.nbytes
        sizes = sorted((param.nbytes for param in sharded), reverse=True)
        self._limit = (given if plan is None else plan.memory_limit_bytes) or sum(sizes)
        # What a pass without a plan keeps, where it has a choice. No plan would take less.
        least = max(LEAST_WINDOW_BYTES, sum(sizes[:1]) + 2 * sum(sizes[1:2]))
        self._window = 0 if self._given.frugal else min(given or least, self._limit)

    @property
    def regathers(self) -> bool:
        """Whether backward may have to gather a weight again."""
        return not self.planned or bool(self._backward.gathers)

    @property
    def in_pass(self) -> bool:
        return self._current is not None

    @property
    def ranks_may_differ(self) -> bool:
        """Whether a rank may ask for a transfer that the others do not expect."""
        return self.lifetimes.usage.varies or not self.planned

    def advance(self, forced: int = -1, needed: Sequence[Param] = ()) -> None:
        """Launch what the plan and the memory limit allow, and in any case through `forced`."""
        if (schedule := self._current) is None:
            return

        def launch(operation: Gather | Reduce, position: int) -> bool:
            if isinstance(operation, Gather):
                return self._launch(schedule, operation, position, position <= forced, needed)
            return self._reductions.launch(operation, position, position <= forced)

        schedule.advance(launch)

    # Forward.

    def begin_forward(self, root: bool, params: Sequence[Param]) -> None:
        """A call of the model begins, or of a submodule with these sharded weights by itself."""
        lifetimes, grad = self.lifetimes, torch.is_grad_enabled()
        continues = not root and self._open and grad == lifetimes.keeping  # As for a chunked loss.
        if not continues:
            self._launcher.join.poll("a forward pass")
        held = [param for param in params if param.state is SUMMONED]
        self._root, self._graphed = root, grad
        self.negotiates = len(held) < len(params) and not (self.planned and (root or continues))
        self.writes.begin(list(params))
        if grad:
            lifetimes.note_unseen(held, begins=True)
        self._recent = self._recent if continues else {}
        if continues:
            self._current = self._forward
            self.log.note_continued()
        elif len(held) == len(params):  # All is unsharded, so this rank may be alone.
            self._current = PassSchedule("")
        elif not root:
            self._current = PassSchedule("for a submodule")
            self.log.note_standalone(grad)
        else:
            self._begin_model(grad)

    def begin_module(self, params: Sequence[Param]) -> None:
        """Without a plan, a module that fits is unsharded for its call, which saves barriers."""
        if self._current is not None and self._fits(params):
            with self._recorder.paused():
                self._fetch_on_demand(self._current, [p for p in params if p.state is not SUMMONED])

    def end_module(self, name: str, params: Sequence[Param], start: int | None) -> None:
        """A module's call has ended. While passes are traced, `start` is where it began."""
        if self.negotiates and name and not self._fits(params):
            with self._recorder.paused():
                self.negotiation.leave(name)
        if self._current is not self._forward:
            return
        if (trace := self.log.trace) is not None and start is not None:
            trace.calls.setdefault(name, (start, len(trace.layers)))
        last = self.lifetimes.usage.ends.get(name)
        if last is not None and last in self.lifetimes.need:
            self._catch_up(self.lifetimes.need[last])

    def end_forward(self) -> None:
        """The outermost call has ended. What a submodule's call after it may use stays."""
        schedule, lifetimes = self._current, self.lifetimes
        if schedule is None:
            return
        if schedule is not self._forward:
            self._sweep(lambda param: param not in self._recent)
        elif self._root:
            if self.negotiates:
                self.negotiation.barrier(f"the end of a call {schedule.purpose}")
            continued = lifetimes.usage.continued if self.planned else self.log.continued
            if self.planned and not continued:
                self._catch_up(lifetimes.end)
            self._open = lifetimes.keeping or continued
            self._sweep(lambda param: self.planned and lifetimes.is_due(param))
        self._current = None
        self.writes.end()

    def await_forward(self, syncing: bool) -> None:
        """Backward begins, but other ranks may still need this one for their forward pass."""
        was_open, self._open = self._open and self.lifetimes.keeping, False
        self.log.end_trace()
        if self.planned and was_open and self._sharded:  # They may have called more submodules.
            self._current = self._forward
            self._catch_up(self.lifetimes.end)
            self._current = None
        if self._sharded and not self.planned:
            with self._recorder.paused():
                self.negotiation.barrier("a backward pass" + ("" if syncing else " under no_sync"))

    # Uses.

    def use(self, params: list[Param]) -> list[torch.Tensor]:
        """Their unsharded weights, for the current stream."""
        schedule, recorder, lifetimes = self._current, self._recorder, self.lifetimes
        if schedule is None:
            raise FusedCommError(
                f'with shard="parameters", {params[0].name!r} is freed outside a pass, and '
                f"{describe_caller()} uses it. Put `with fc.gathered(model):` around that, on all "
                "ranks; a part of the model will do. Or get the weights from fc.state_dict(model), "
                "and load them by fc.load_state_dict."
            )
        if schedule is not self._backward and self._graphed:
            lifetimes.uses.add(params, torch.is_grad_enabled())
        if recorder.recording:
            if schedule is self._forward:
                recorder.mark("use", *params)
                if self.log.trace is not None:
                    self.log.trace.use(params)
            recorder.mark("pause")
        if self.negotiates:
            self._fetch_on_demand(schedule, params)
        else:
            self._fetch_by_plan(schedule, params)
        here = streams.current(params[0].device) if self.unsharded.has_streams else None
        tensors, arrival = [], None
        for param in params:
            if param.arrival is not arrival:  # Those of one layer mostly come together.
                param.ready()
            arrival = param.arrival
            tensors.append(self.unsharded.use(param, here))
            schedule.uses[param] += 1
        if recorder.recording:
            recorder.mark("resume")
        if schedule is self._backward and self.planned:
            self._spent = [p for p in params if not p.trainable and not lifetimes.is_wanted(p)]
        return tensors

    def free_unsharded(self, only: Sequence[Param] | None = None) -> None:
        """Free all weights or `only` some. Afterwards no gather reads the shards."""
        if self._last_gather is not None:
            self._last_gather.wait()
            self._last_gather = None
        for param in only or ():
            self.unsharded.free(param)
        if self._current is None and only is None:
            self._open = False
            self._sweep(lambda _: False)

    def abandon_pass(self) -> None:
        self._current, self._spent, self._open = None, [], False
        self.log.abandon_trace()
        self.unsharded.unpin()
        self.writes.abandon()
        self._sweep(lambda _: False)

    # Backward.

    def begin_backward(self) -> None:
        lifetimes = self.lifetimes
        self._current, self.negotiates, self._recent = self._backward, not self.planned, {}
        self._backward.restart()
        self._short = None, 0
        if not self._sharded:
            return
        self.writes.begin(self._sharded)
        self._sweep(lambda p: self.planned and p.state is UNSHARDED and lifetimes.is_kept(p))
        lifetimes.begin_backward(self._sharded)

    def free_spent(self) -> None:
        spent, self._spent = self._spent, []
        for param in spent:
            self.unsharded.free(param)

    def end_backward(self) -> None:
        self._current, self._spent = None, []
        if not self._sharded:
            return
        if self._recorder.recording:
            self.log.end_backward(self._sharded, self.lifetimes.uses.counts, self._backward.uses)
        self.lifetimes.end_backward()
        self.negotiation.restart()
        self._sweep(lambda _: False)
        self.writes.end()

    # Gathers.

    def _launch(
        self,
        schedule: PassSchedule,
        gather: Gather,
        position: int,
        forced: bool,
        needed: Sequence[Param],
    ) -> bool:
        """Launch a planned gather if it is `forced` or there is room. Returns whether it has."""
        unsharded, lifetimes = self.unsharded, self.lifetimes
        room = self._limit - unsharded.nbytes + unsharded.spare_bytes
        if not forced and self._short[0] is gather and self._short[1] > room:
            return False
        wanted = lifetimes.is_wanted if schedule is self._backward else lifetimes.is_due
        first = [
            p for p in gather.params if p.state is SHARDED and schedule.gathers[p][0] == position
        ]
        new = [param for param in first if param in needed or wanted(param)]
        nbytes = sum([param.nbytes for param in new])
        if not forced and nbytes > max(room, 0):
            self._short = gather, nbytes
            return False
        if nbytes:
            late = [p for p in lifetimes.revived if p not in needed and schedule is self._forward]
            self._evict([*unsharded.spares, *late], self._limit - nbytes)
        for param in new:
            unsharded.allocate(param)
        # One that this rank has skipped travels anyway, and may yet be used.
        for param in first if len(new) < len(first) and schedule is self._forward else ():
            if param.state is SHARDED and unsharded.nbytes + param.nbytes <= self._limit:
                unsharded.allocate(param)
                unsharded.retire(param)
        self._gather(
            gather, schedule.purpose, lambda param: schedule.gathers[param][-1] == position
        )
        return True

    def _fits(self, params: Sequence[Param]) -> bool:
        return sum([param.nbytes for param in params]) <= self._window

    def _begin_model(self, grad: bool) -> None:
        """What an earlier pass keeps for the same backward stays."""
        schedule, lifetimes = self._forward, self.lifetimes
        shared = grad and lifetimes.keeping and self.planned
        self._sweep(lambda p: shared and p.state is UNSHARDED and p not in self.unsharded.spares)
        lifetimes.begin_forward(grad)
        self.log.end_trace()
        if grad and self._recorder.recording:
            self.log.begin_trace()
        schedule.restart("in a forward pass" + ("" if grad else " without gradients"))
        self._current, self._open, self._short = schedule, True, (None, 0)
        self.advance()

    def _catch_up(self, layer: int) -> None:
        """Launch what the ranks that have used every weight up to that layer have launched."""
        lifetimes, schedule = self.lifetimes, self._forward
        if layer <= lifetimes.frontier:
            return
        skipped = lifetimes.first_needed(lifetimes.frontier + 1, layer + 1)
        lifetimes.reach(layer)
        self.advance(max((schedule.gathers[param][-1] for param in skipped), default=-1))

    def _fetch_by_plan(self, schedule: PassSchedule, params: list[Param]) -> None:
        lifetimes, unsharded, moved = self.lifetimes, self.unsharded, False
        if schedule is self._backward:
            if self._spent:
                self._spent = [param for param in self._spent if param not in params]
                self.free_spent()
            moved = self._reductions.pass_by(params[0], by_gradient=False)
        elif schedule is self._forward:
            layer = max([lifetimes.need[param] for param in params])
            if moved := layer > lifetimes.frontier:
                lifetimes.reach(layer)
            lifetimes.revive(params)
        last = -1
        for param in params:
            if param.state is UNSHARDED:
                continue
            positions = schedule.gathers.get(param)
            if param.state is ALL_GATHERING and not (positions and positions[-1] >= schedule.next):
                unsharded.free(param)  # Begun by another pass.
            if positions and (param.state is ALL_GATHERING or positions[0] >= schedule.next):
                last = max(last, positions[-1])
        if moved or last >= 0:
            self.advance(last, params)
        if missing := [param for param in params if param.state is SHARDED]:
            names = ", ".join(repr(param.name) for param in missing)
            self._launcher.queue.barrier(
                f"a use of {names} {schedule.purpose} that the first steps did not show"
            )
            if schedule is not self._backward:  # What is needed last goes first.
                ahead = sorted(unsharded.alive, key=lifetimes.need.__getitem__, reverse=True)
                others = [
                    p for p in (*unsharded.spares, *lifetimes.revived, *ahead) if p not in params
                ]
                self._evict(others, self._limit - sum(param.nbytes for param in missing))
            self._serve(missing, schedule.purpose, asked=True)
        self.writes.let_go()

    def _fetch_on_demand(self, schedule: PassSchedule, params: list[Param]) -> None:
        for param in params:
            self.unsharded.revive(param)
            self._recent.pop(param, None)
        if missing := [param for param in params if param.state is not UNSHARDED]:
            check_limit(params, self._given.nbytes)
            # A loop that comes back to its weights keeps them, until it goes on to new ones.
            looping = all(param in schedule.uses for param in missing)
            self._recent = {p: None for p in self._recent if p.state is not SHARDED}
            most = self._limit if looping else self._window
            nbytes = sum(param.nbytes for param in missing if param.state is SHARDED)
            self._evict([*self.unsharded.spares, *self._recent], most - nbytes)
            self.writes.let_go()
            self.negotiation.fetch(missing, schedule.purpose)
        self._recent.update(dict.fromkeys(params))

    def _serve(self, params: list[Param], purpose: str, asked: bool) -> None:
        """Gather them outside the plan. All ranks do, and those that have `asked` keep them."""
        by_dtype: dict[torch.dtype, list[Range]] = defaultdict(list)
        for param in params:
            by_dtype[param.dtype].append(Range.all_of(param))
            if asked and param.state is SHARDED:
                self.unsharded.allocate(param)
        for ranges in by_dtype.values():
            self._gather(self._launcher.unplanned_gather(ranges), purpose, lambda _: True)

    def _gather(self, gather: Gather, purpose: str, finishes: Callable[[Param], bool]) -> None:
        alive = self.unsharded.alive
        filling = {p: alive[p].tensor for p in gather.params if p.state is ALL_GATHERING}
        if work := self._launcher.gather(gather, filling, purpose):
            self._last_gather = work
        arrival = work and Arrival(work.wait, None, ())
        for param in filling:  # Gathers finish in order.
            param.expect(UNSHARDED if finishes(param) else ALL_GATHERING, arrival or param.arrival)

    def _evict(self, candidates: Iterable[Param], most_bytes: int) -> None:
        for param in candidates:
            if self.unsharded.nbytes <= most_bytes:
                return
            self.unsharded.free(param)

    def _sweep(self, keep: Callable[[Param], bool]) -> None:
        for param in list(self.unsharded.alive):
            if not keep(param):
                self.unsharded.free(param)


def check_limit(layer: list[Param], limit: int | None) -> None:
    nbytes = sum(param.nbytes for param in layer)
    if limit is not None and nbytes > limit:
        raise InputError(
            f"memory_limit_bytes: expected at least {nbytes} ({format_bytes(nbytes)}) for the "
            f"layer of {layer[0].name!r}, which must be whole at once, got {limit}"
        )
