"""Plays one step on a training thread and a link that serves first in, first out.

Every operation is waited for within the step that launches it, if a step with
overlap_forward=True is counted from the start of backward. The link is idle at both ends, so one
step is the steady state.
"""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple

from .course import Course
from .operation import COLLECTIVE, REDUCTIONS, Operation
from .profile import Profile


class Launches(NamedTuple):
    """Per operation, in launch order. `at` and `due` are events; `seconds` is time on the link."""

    order: Sequence[int]
    at: list[int]
    due: list[int]
    seconds: list[float]
    held: list[int]  # Bytes of gradients that a reduce-scatter holds until it has finished.
    peak_whole_bytes: int


class Trace(NamedTuple):
    transfers: list[tuple[float, float]]
    pauses: list[tuple[str, int, float]]  # "wait" or "launch", the event, and for how long.


class Machine:
    """`times` gives the compute seconds before each event, and `phases` where each pass ends."""

    def __init__(self, profile: Profile, shard: str, overlap: bool) -> None:
        self.profile, self.shard, self.overlap = profile, shard, overlap
        self.parameters = profile.parameters
        self.links = {kind: profile.link(name) for kind, name in COLLECTIVE.items()}
        self.reduced = [profile.reduced_itemsize(p) for p in self.parameters]
        self.stepping = profile.optimizer_seconds / (1 if shard == "none" else profile.world)
        self.compute = profile.forward_seconds + profile.backward_seconds + self.stepping
        if shard == "parameters":
            self._lay_out_sharded()
        else:
            self._lay_out_replicated()

    def _lay_out_sharded(self) -> None:
        forward, backward = self.profile.forward_seconds, self.profile.backward_seconds
        self.course = course = Course(self.parameters)
        self.times = [min(time, forward) for time in course.times[: course.turn]]
        self.times += [forward + min(time, backward) for time in course.times[course.turn : -1]]
        self.times.append(forward + backward)
        self.ready, self.need = course.ready, course.need
        self.phases = [("forward", forward), ("backward", forward + backward)]
        self.phases.append(("optimizer", self.compute))

    def _lay_out_replicated(self) -> None:
        forward, backward = self.profile.forward_seconds, self.profile.backward_seconds
        readies = [min(p.ready, backward) for p in self.parameters]
        self.times = sorted(set(readies))
        events = {time: event for event, time in enumerate(self.times)}
        self.ready = [events[time] for time in readies]
        self.turn = len(self.times)  # The end of backward. The next event is the end of step().
        lazy = self.overlap and self.shard == "none"
        stepped = backward + (0.0 if lazy else self.stepping)
        self.times += [backward, stepped]
        self.phases = [("backward", backward), ("optimizer", stepped), ("forward", self.compute)]
        if not self.overlap:
            self.need = [self.turn + (self.shard != "none")] * len(readies)
            return
        sizes = [p.nbytes * (p.trainable and lazy) for p in self.parameters]
        per_byte = self.stepping / (sum(sizes) or 1)
        needed = accumulate((min(p.needed, forward) for p in self.parameters), max)
        self.need = list(range(len(self.times), len(self.times) + len(sizes)))
        for time, before in zip(needed, accumulate(sizes, initial=0)):
            self.times.append(stepped + time + before * per_byte)

    def width(self, kind: str, index: int) -> int:
        """Bytes per element on the link."""
        return self.reduced[index] if kind in REDUCTIONS else self.parameters[index].itemsize

    def window(self, kind: str, index: int) -> tuple[int, int]:
        """The first event at which a gather or reduction may be launched, and when it is due."""
        sharded = self.shard == "parameters"
        if kind == "reduce_scatter":
            return self.ready[index], self.course.end if sharded else self.turn
        if kind == "gather":
            return 0 if sharded else self.turn + 1, self.need[index]
        return self.ready[index], self.need[index]

    def launches(self, operations: Sequence[Operation], limit: int | None) -> Launches | None:
        """None if the order deadlocks or breaks the memory limit."""
        order: Sequence[int] = range(len(operations))
        if self.shard == "parameters":
            order, at, due, peak = self.course.walk(operations, limit)
            if len(at) < len(operations):
                return None
        else:
            at, due = self._events(operations)
            peak = 0
        seconds, held = [], []
        for number in order:
            kind, parts = operations[number]
            numel = sum([stop - start for _, start, stop in parts])
            nbytes = numel * self.width(kind, parts[0].parameter)
            seconds.append(self.links[kind].seconds(nbytes))
            held.append(nbytes if kind == "reduce_scatter" else 0)
        return Launches(order, at, due, seconds, held, peak)

    def _events(self, operations: Sequence[Operation]) -> tuple[list[int], list[int]]:
        """Counted from the start of backward, the gathers that a plan lists first come last."""
        at, due = [], []
        event = 0
        for kind, parts in operations:
            if kind == "gather":
                at.append(self.turn + 1)
            else:
                event = max(event, *[self.ready[part[0]] for part in parts])
                at.append(event)
            due.append(self.turn if kind == "reduce_scatter" else self.need[min(parts)[0]])
        return at, due

    def play(
        self,
        launches: Launches,
        limit: int | None,
        slowdown: float = 1.0,
        trace: Trace | None = None,
    ) -> float:
        """The step time, on a link that takes `slowdown` times as long."""
        _, at, due, seconds, held, _ = launches
        times, cost = self.times, self.profile.launch_seconds
        count = len(at)
        # At one event, launches come first, then the stall on reduce-scatters, then waits.
        agenda = [(3 * event, k) for k, event in enumerate(at)]
        agenda += [(3 * event + 2, k) for k, event in enumerate(due)]
        if limit is not None:
            agenda += [(3 * at[k] + 1, k) for k in range(count) if held[k]]
        agenda.sort()
        budget = inf if limit is None else limit / 2
        finish = [0.0] * count
        flying: deque[int] = deque()
        delay = free = 0.0
        holding = 0
        for key, k in agenda:
            event, action = divmod(key, 3)
            if action == 0:
                delay += cost
                start = max(free, times[event] + delay)
                free = finish[k] = start + seconds[k] * slowdown
                if held[k]:
                    flying.append(k)
                    holding += held[k]
                if trace is not None:
                    trace.pauses.append(("launch", event, cost))
                    trace.transfers[k] = (start, free)
                continue
            until = finish[k] if action == 2 else 0.0
            while action == 1 and len(flying) > 1 and holding > budget:
                oldest = flying.popleft()
                holding -= held[oldest]
                until = finish[oldest]
            if (wait := until - times[event] - delay) > 0:
                delay += wait
                if trace is not None:
                    trace.pauses.append(("wait", event, wait))
        return self.compute + delay

    def seconds(self, operations: Sequence[Operation], limit: int | None = None) -> float:
        launches = self.launches(operations, limit)
        return inf if launches is None else self.play(launches, limit)
