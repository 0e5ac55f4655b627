"""Decides how long each sharded weight stays unsharded under a plan. It launches nothing.

Note [Lifetimes]
Ranks may use a weight a different number of times, or not at all, so forward counts no uses. It has
a frontier: the furthest layer of the plan that a use, or the end of a module's call, has reached. A
weight is unsharded until the frontier is past its last layer. It is then a spare, which goes as
soon as a gather needs the room, but serves until then for a use that the first steps did not show.
What is launched follows from the frontier alone, so it is the same on all ranks at the end of each
call.

Backward does count, for a weight that this rank has used as often as in the first steps. Any other
is done with once backward is at a weight that forward had left before it came to that one.
"""

from collections.abc import Iterable
from itertools import islice

from ...planning.events import Events
from ...planning.plan import Plan
from ..params.param import SHARDED, Param
from ..params.unsharded import UnshardedWeights
from .access_log import UNKNOWN, Usage
from .passes import PassSchedule


class ForwardUses:
    """This rank's uses by the passes that the next backward may go through."""

    def __init__(self) -> None:
        self.counts: dict[Param, int] = {}
        self.first: dict[Param, int] = {}  # On a clock that ticks with each use.
        self.last: dict[Param, int] = {}
        self.ungraphed: set[Param] = set()  # Used without a graph, as by a reentrant checkpoint.
        self.unseen: set[Param] = set()  # Unsharded inside fc.gathered, where no use shows.
        self.spent = False  # Whether a backward has come since.
        self._clock = 0

    def add(self, params: list[Param], graphed: bool) -> None:
        self._clock += 1
        for param in params:
            self.counts[param] = self.counts.get(param, 0) + 1
            self.first.setdefault(param, self._clock)
            self.last[param] = self._clock
        if not graphed:
            self.ungraphed.update(params)


class Lifetimes:
    """Tells which weights a pass may still use. See Note [Lifetimes]."""

    def __init__(self, unsharded: UnshardedWeights, backward: PassSchedule) -> None:
        self.usage = UNKNOWN
        self.uses = ForwardUses()
        self.frontier = -1
        self.keeping = False  # Whether a backward may follow this forward pass.
        self.revived: dict[Param, None] = {}  # Used after their time, and so kept for backward.
        self.complete: set[Param] = set()  # Those that this backward has done with.
        self.unusual: set[Param] = set()  # Those whose uses this backward cannot count.
        self._unsharded, self._backward = unsharded, backward
        self._absent: list[Param] = []  # Not used by this rank, in the plan's order.

    def follow(self, plan: Plan | None, usage: Usage, params: list[Param]) -> None:
        """Take the layers of a new plan, for these sharded weights."""
        self.usage = usage
        self.need: dict[Param, int] = {}
        self._release: dict[Param, int] = {}
        self._needed_at: list[list[Param]] = []
        self._released_at: list[list[Param]] = []
        if plan is None or not params:
            return
        events = Events(plan.parameters, plan.placements)
        listed = {entry.name: at for at, entry in enumerate(plan.parameters)}
        self.need = {param: events.need[listed[param.name]] for param in params}
        self._released_at = [[] for _ in range(events.turn + 1)]
        self._needed_at = [[] for _ in range(events.turn)]
        for param in params:
            self._needed_at[self.need[param]].append(param)
            # A plan that was given may know less of this loop than its first step has shown.
            layer = usage.layers[usage.last[param]] if param in usage.last else []
            seen = [self.need[each] + 1 for each in layer if each in self.need]
            self._release[param] = max([events.release[listed[param.name]], *seen])
            self._released_at[self._release[param]].append(param)
        self.end = events.turn

    # Forward.

    def begin_forward(self, keeping: bool) -> None:
        self.frontier, self.keeping = -1, keeping
        self.revived = {param: None for param in self.revived if param.state is not SHARDED}

    def note_unseen(self, params: Iterable[Param], begins: bool = False) -> None:
        """They are used inside fc.gathered. A pass that `begins` after a backward counts anew."""
        if begins and self.uses.spent:
            self.uses = ForwardUses()
        self.uses.unseen.update(params)

    def first_needed(self, start: int, stop: int) -> list[Param]:
        """The weights of those layers."""
        return [param for layer in self._needed_at[start:stop] for param in layer]

    def reach(self, layer: int) -> None:
        """Move the frontier on to it."""
        for released in self._released_at[self.frontier + 1 : layer + 1]:
            for param in released:
                if param.state is not SHARDED and not self.is_kept(param):
                    self._unsharded.retire(param)
        self.frontier = layer

    def is_due(self, param: Param) -> bool:
        """Whether this forward pass, or its backward, may still use it."""
        return self._release[param] > self.frontier or self.is_kept(param)

    def is_kept(self, param: Param) -> bool:
        """Whether it stays unsharded from this forward pass until backward."""
        return self.keeping and (
            (param not in self._backward.gathers and self.usage.backward.get(param, 1) > 0)
            or param in self.revived
        )

    def revive(self, params: Iterable[Param]) -> None:
        """Backward will want a weight that is used after its time before the plan regathers it."""
        for param in params:
            self._unsharded.revive(param)
            if not self.is_due(param):
                self.revived[param] = None

    # Backward.

    def begin_backward(self, params: list[Param]) -> None:
        counts, usual = self.uses.counts, self.usage.usual
        unseen = self.uses.unseen | self.usage.recomputed
        self.complete, self.unusual, self._absent = set(), set(), []
        if self.need:
            self.unusual = {p for p in params if counts.get(p, 0) != usual.get(p)} - unseen
            absent = [param for param in params if param not in counts and param not in unseen]
            self._absent = sorted(absent, key=self.need.__getitem__)

    def end_backward(self) -> None:
        self.uses.spent, self.revived = True, {}

    def is_wanted(self, param: Param) -> bool:
        """Whether this backward may still use it."""
        if param in self.complete:
            return False
        most = self.usage.backward.get(param, 1)
        return self._backward.uses[param] < most or (param in self.unusual and most > 0)

    def counts_gradients(self, param: Param) -> bool:
        """Whether the first steps tell how many parts its gradient comes in."""
        return param not in self.unusual or param not in self.uses.ungraphed

    def skipped(self) -> list[Param]:
        """The unused weights that backward would come to next. See Note [Absences]."""
        done = []
        while self._absent:
            later = islice(self._needed_at, self.need[self._absent[-1]], None)
            used = ([param for param in layer if param in self.uses.counts] for layer in later)
            if not self.complete.issuperset(next(filter(None, used), ())):
                break
            done.append(self._absent.pop())
        return done

    def passed(self, param: Param, by_gradient: bool) -> list[Param]:
        """Those that backward has done with, now that it is at this one."""
        done, uses = [], self.uses
        while self._absent and self.need[self._absent[-1]] >= self._release[param]:
            done.append(self._absent.pop())
        if self.unusual and (now := uses.last.get(param)) is not None:
            # A checkpoint recomputes forwards, so a use says nothing of those that have had none.
            done += [
                each
                for each in self._unsharded.alive
                if each in self.unusual
                and uses.first.get(each, 0) > now
                and (by_gradient or self._backward.uses[each])
                and (not each.trainable or not self.counts_gradients(each))
            ]
        return done
