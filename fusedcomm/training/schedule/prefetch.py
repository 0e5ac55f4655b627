"""Makes sharded weights whole for their uses: by the plan's gathers, or else on demand.

Note [Off the plan]
The first steps have no plan for sharded weights, and neither has a submodule that the program calls
by itself. There the ranks negotiate each gather: see Note [Negotiation]. Under a plan, a rank may
need a weight that it has freed already. The others are not listening then, so that works only if
all come to the same meeting, and raises on every rank otherwise. A pass that keeps to the plan has
no meeting.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from ...errors import FusedCommError, InputError
from ...planning.plan import Plan
from ...runtime.work import Work
from ...transport import streams
from ...units import format_bytes
from ..comm.reduce import Gather, Range
from ..options import Options
from ..params.param import ALL_GATHERING, SHARDED, SUMMONED, UNSHARDED, Arrival, Param
from ..params.unsharded import UnshardedWeights
from .access_log import Trace, UsageLog
from .lifetimes import ForwardUses, Lifetimes
from .negotiation import Negotiation
from .passes import PassSchedule
from .writes import WriteCheck

if TYPE_CHECKING:
    from .reductions import Runner

# A smaller default would add operations to save less than the allocator rounds up to.
LEAST_WINDOW_BYTES = 1 << 20


class Prefetcher:
    """Owns the forward passes, and the gathers of backward. Call it as the runner is called."""

    def __init__(
        self, runner: "Runner", params: list[Param], options: Options, backward: PassSchedule
    ) -> None:
        self.wholes = UnshardedWeights(params[0].device)
        self.lifetimes = Lifetimes(self.wholes, backward)
        self.log = UsageLog()
        self.writes = WriteCheck(runner.queue, runner.fail)
        self.negotiation = Negotiation(runner.queue, params, self._serve, runner.reduce_unplanned)
        self.current: PassSchedule | None = None
        self._runner, self._options = runner, options
        self._forward, self._backward = PassSchedule(""), backward
        self._open = False  # Whether a submodule's call continues the model's forward pass.
        self._root = self._graphed = False  # Whether this call is the model's, and has gradients.
        self.negotiates = False  # Whether this pass has no plan, and other ranks take part.
        self._recent: dict[Param, None] = {}  # What such a pass has used, the latest last.
        self._spent: list[Param] = []  # In backward, to be freed at the next use or gradient.
        self._last_gather: Work | None = None

    def follow(self, plan: Plan | None, gathers: list[Gather], freed: list[Param]) -> None:
        """Take up a new plan for these sharded weights. Call it between passes."""
        self._freed, self.planned = freed, plan is not None
        self._forward.follow(gathers)
        self.lifetimes.follow(plan, self._runner.usage, freed)
        given = self._options.memory_limit_bytes
        sizes = sorted((param.nbytes for param in freed), reverse=True)
        self._limit = (given if plan is None else plan.memory_limit_bytes) or sum(sizes)
        # What a pass without a plan keeps whole, where it has a choice. No plan would take less.
        least = max(LEAST_WINDOW_BYTES, sum(sizes[:1]) + 2 * sum(sizes[1:2]))
        self._window = min(given or least, self._limit)
        if self._options.budget_bytes is not None:
            self._window = 0

    # Forward.

    def begin_forward(self, root: bool, params: Sequence[Param]) -> None:
        """A call of the model begins, or of a submodule with these sharded weights by itself."""
        runner, lifetimes, grad = self._runner, self.lifetimes, torch.is_grad_enabled()
        continues = not root and self._open and grad == lifetimes.keeping  # As for a chunked loss.
        if not continues:
            runner.joining.announce("a forward pass", always=True)
        held = [param for param in params if param.state is SUMMONED]
        self._root, self._graphed = root, grad
        self.negotiates = len(held) < len(params) and not (self.planned and (root or continues))
        self.writes.begin(list(params))
        if grad and lifetimes.uses.spent:
            lifetimes.uses = ForwardUses()
        if grad:
            lifetimes.uses.unseen.update(held)
        self._recent = self._recent if continues else {}
        if continues:
            self.current = self._forward
            if self.log.trace is not None:
                self.log.trace.continued = self.log.continued = True
        elif len(held) == len(params):  # All is whole, so this rank may be alone.
            self.current = PassSchedule("")
        elif not root:
            self.current = PassSchedule("for a submodule")
            self.log.standalone |= grad
        else:
            self._begin_model(grad)

    def begin_module(self, params: Sequence[Param]) -> None:
        """Without a plan, a module that fits is whole for its call, which saves meetings."""
        if self.current is not None and self._fits(params):
            with self._runner.paused():
                self._fetch_on_demand(self.current, [p for p in params if p.state is not SUMMONED])

    def end_module(self, name: str, params: Sequence[Param], start: int | None) -> None:
        """A module's call has ended. While passes are traced, `start` is where it began."""
        if self.negotiates and name and not self._fits(params):
            with self._runner.paused():
                self.negotiation.leave(name)
        if self.current is not self._forward:
            return
        if (trace := self.log.trace) is not None and start is not None:
            trace.calls.setdefault(name, (start, len(trace.layers)))
        last = self.lifetimes.usage.ends.get(name)
        if last is not None and last in self.lifetimes.need:
            self._catch_up(self.lifetimes.need[last])

    def end_forward(self) -> None:
        """The outermost call has ended. What a submodule's call after it may use stays."""
        course, lifetimes = self.current, self.lifetimes
        if course is None:
            return
        if course is not self._forward:
            self._sweep(lambda param: param not in self._recent)
        elif self._root:
            if self.negotiates:
                self.negotiation.barrier(f"the end of a call {course.purpose}")
            continued = lifetimes.usage.continued if self.planned else self.log.continued
            if self.planned and not continued:
                self._catch_up(lifetimes.end)
            self._open = lifetimes.keeping or continued
            self._sweep(lambda param: self.planned and lifetimes.is_due(param))
        self.current = None
        self.writes.end()

    def close_forward(self) -> None:
        """Backward begins. Other ranks may have called more submodules since the model."""
        was_open, self._open = self._open and self.lifetimes.keeping, False
        self.log.end_trace()
        if self.planned and was_open and self._freed:
            self.current = self._forward
            self._catch_up(self.lifetimes.end)
            self.current = None

    # Uses.

    def use(self, params: list[Param]) -> list[torch.Tensor]:
        """The parameters whole, for the current stream."""
        course, recorder, lifetimes = self.current, self._runner.recorder, self.lifetimes
        if course is None:
            raise FusedCommError(
                f'with shard="parameters", {params[0].name!r} is freed outside a pass. Call a '
                "module, read it inside fc.gathered(module), or get it from fc.state_dict(model)."
            )
        if course is not self._backward and self._graphed:
            lifetimes.uses.add(params, torch.is_grad_enabled())
        if recorder is not None:
            if course is self._forward:
                recorder.mark("use", *params)
                if self.log.trace is not None:
                    self.log.trace.use(params)
            recorder.mark("pause")
        if self.negotiates:
            self._fetch_on_demand(course, params)
        else:
            self._fetch_by_plan(course, params)
        here = streams.current(params[0].device) if self.wholes.has_streams else None
        wholes, arrival = [], None
        for param in params:
            if param.arrival is not arrival:  # Those of one layer mostly come together.
                param.ready()
            assert param.whole is not None
            arrival = param.arrival
            wholes.append(param.whole)
            if here is not None and here != self.wholes.alive[param] and here not in param.users:
                streams.lend(param.whole)  # A view of it may outlast `UnshardedWeights.free`.
            param.users.add(here)
            course.uses[param] += 1
        if recorder is not None:
            recorder.mark("resume")
        if course is self._backward and self.planned:
            self._spent = [p for p in params if not p.trainable and not lifetimes.is_wanted(p)]
        return wholes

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

    def abandon_pass(self) -> None:
        self.current, self._spent, self._open, self.log.trace = None, [], False, None
        self.writes.abandon()
        self._sweep(lambda _: False)

    # Backward.

    def begin_backward(self) -> None:
        lifetimes = self.lifetimes
        self.current, self.negotiates, self._recent = self._backward, not self.planned, {}
        self._backward.restart()
        if not self._freed:
            return
        self.writes.begin(self._freed)
        self._sweep(lambda p: self.planned and p.state is UNSHARDED and lifetimes.is_kept(p))
        lifetimes.begin_backward(self._freed)

    def free_spent(self) -> None:
        spent, self._spent = self._spent, []
        for param in spent:
            self.wholes.free(param)

    def end_backward(self) -> None:
        self.current, self._spent = None, []
        if not self._freed:
            return
        if self._runner.recorder is not None:
            self.log.end_backward(self._freed, self.lifetimes.uses.counts, self._backward.uses)
        self.lifetimes.end_backward()
        self.negotiation.restart()
        self._sweep(lambda _: False)
        self.writes.end()

    # Gathers.

    def launch(
        self, course: PassSchedule, position: int, forced: bool, needed: Sequence[Param]
    ) -> bool:
        """The plan's gather at that position, if it is `forced` or there is room. Says whether."""
        wholes, lifetimes, gather = self.wholes, self.lifetimes, course.operations[position]
        assert isinstance(gather, Gather)
        room = self._limit - wholes.nbytes + wholes.spare_bytes
        if not forced and course.short[0] == position and course.short[1] > room:
            return False
        wanted = lifetimes.is_wanted if course is self._backward else lifetimes.is_due
        first = [
            p for p in gather.params if p.state is SHARDED and course.gathers[p][0] == position
        ]
        new = [param for param in first if param in needed or wanted(param)]
        nbytes = sum([param.nbytes for param in new])
        if not forced and nbytes > max(room, 0):
            course.short = position, nbytes
            return False
        if nbytes:
            late = [p for p in lifetimes.revived if p not in needed and course is self._forward]
            self._evict([*wholes.spares, *late], self._limit - nbytes)
        for param in new:
            wholes.allocate(param)
        # One that this rank has skipped travels anyway, and may yet be used.
        for param in first if len(new) < len(first) and course is self._forward else ():
            if param.state is SHARDED and wholes.nbytes + param.nbytes <= self._limit:
                wholes.allocate(param)
                wholes.retire(param)
        self._gather(gather, course.purpose, lambda param: course.gathers[param][-1] == position)
        return True

    def _fits(self, params: Sequence[Param]) -> bool:
        return sum([param.nbytes for param in params]) <= self._window

    def _begin_model(self, grad: bool) -> None:
        """What an earlier pass keeps for the same backward stays."""
        course, lifetimes = self._forward, self.lifetimes
        shared = grad and lifetimes.keeping and self.planned
        self._sweep(lambda p: shared and p.state is UNSHARDED and p not in self.wholes.spares)
        lifetimes.begin_forward(grad)
        self.log.end_trace()
        if grad and self._runner.recorder is not None:
            self.log.trace = Trace()
        course.purpose = "in a forward pass" + ("" if grad else " without gradients")
        course.restart()
        self.current, self._open = course, True
        self._runner.advance()

    def _catch_up(self, layer: int) -> None:
        """Launch what the ranks that have used every weight up to that layer have launched."""
        lifetimes, course = self.lifetimes, self._forward
        if layer <= lifetimes.frontier:
            return
        skipped = lifetimes.first_needed(lifetimes.frontier + 1, layer + 1)
        lifetimes.reach(layer)
        self._runner.advance(max((course.gathers[param][-1] for param in skipped), default=-1))

    def _fetch_by_plan(self, course: PassSchedule, params: list[Param]) -> None:
        lifetimes, wholes, moved = self.lifetimes, self.wholes, False
        if course is self._backward:
            if self._spent:
                self._spent = [param for param in self._spent if param not in params]
                self.free_spent()
            moved = self._runner.pass_by(params[0], by_gradient=False)
        elif course is self._forward:
            layer = max([lifetimes.need[param] for param in params])
            if moved := layer > lifetimes.frontier:
                lifetimes.reach(layer)
            lifetimes.revive(params)
        last = -1
        for param in params:
            if param.state is UNSHARDED:
                continue
            positions = course.gathers.get(param)
            if param.state is ALL_GATHERING and not (positions and positions[-1] >= course.next):
                wholes.free(param)  # Begun by another pass.
            if positions and (param.state is ALL_GATHERING or positions[0] >= course.next):
                last = max(last, positions[-1])
        if moved or last >= 0:
            self._runner.advance(last, params)
        if missing := [param for param in params if param.state is SHARDED]:
            names = ", ".join(repr(param.name) for param in missing)
            self._runner.queue.barrier(
                f"a use of {names} {course.purpose} that the first steps did not show"
            )
            if course is not self._backward:  # What is needed last goes first.
                ahead = sorted(wholes.alive, key=lifetimes.need.__getitem__, reverse=True)
                others = [
                    p for p in (*wholes.spares, *lifetimes.revived, *ahead) if p not in params
                ]
                self._evict(others, self._limit - sum(param.nbytes for param in missing))
            self._serve(missing, course.purpose, asked=True)
        self.writes.let_go()

    def _fetch_on_demand(self, course: PassSchedule, params: list[Param]) -> None:
        for param in params:
            self.wholes.revive(param)
            self._recent.pop(param, None)
        if missing := [param for param in params if param.state is not UNSHARDED]:
            check_limit(params, self._options.memory_limit_bytes)
            # A loop that comes back to its weights keeps them, until it goes on to new ones.
            looping = all(param in course.uses for param in missing)
            self._recent = {p: None for p in self._recent if p.whole is not None}
            most = self._limit if looping else self._window
            nbytes = sum(param.nbytes for param in missing if param.whole is None)
            self._evict([*self.wholes.spares, *self._recent], most - nbytes)
            self.writes.let_go()
            self.negotiation.fetch(missing, course.purpose)
        self._recent.update(dict.fromkeys(params))

    def _serve(self, params: list[Param], purpose: str, asked: bool) -> None:
        """Gather them outside the plan. All ranks do, and those that have `asked` keep them."""
        by_dtype: dict[torch.dtype, list[Range]] = defaultdict(list)
        for param in params:
            by_dtype[param.dtype].append(Range(param, 0, param.numel))
            if asked and param.state is SHARDED:
                self.wholes.allocate(param)
        for ranges in by_dtype.values():
            gather = self._runner.cached(True, ranges)
            assert isinstance(gather, Gather)
            self._gather(gather, purpose, lambda _: True)

    def _gather(self, gather: Gather, purpose: str, finishes: Callable[[Param], bool]) -> None:
        self._runner.joining.announce("a gather", gather.ranges, purpose)
        filling = {
            p: p.whole for p in gather.params if p.state is ALL_GATHERING and p.whole is not None
        }
        if work := gather.send(filling, purpose):
            self._last_gather = work
        arrival = work and Arrival(work.wait, None, ())
        for param in filling:
            param.arrival = arrival or param.arrival  # They finish in order.
            if finishes(param):
                param.state = UNSHARDED

    def _evict(self, candidates: Iterable[Param], most_bytes: int) -> None:
        for param in candidates:
            if self.wholes.nbytes <= most_bytes:
                return
            self.wholes.free(param)

    def _sweep(self, keep: Callable[[Param], bool]) -> None:
        for param in list(self.wholes.alive):
            if not keep(param):
                self.wholes.free(param)


def check_limit(layer: list[Param], limit: int | None) -> None:
    nbytes = sum(param.nbytes for param in layer)
    if limit is not None and nbytes > limit:
        raise InputError(
            f"memory_limit_bytes: expected at least {nbytes} ({format_bytes(nbytes)}) for the "
            f"layer of {layer[0].name!r}, which must be whole at once, got {limit}"
        )
