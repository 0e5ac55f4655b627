"""Plays one step on a training thread and a link that serves first in, first out.

A step is counted from the start of backward. Every operation that it launches is waited for by the
end of the next forward pass. So the link is idle at both ends, and one step is the steady state.
The passes before the last of an accumulating loop send no gradient, and are added on.

If the loop clips, an all-reduce that overlaps is played as two halves. The first is due when
backward ends, and the second halves follow in forward order. The first few may go `unhalved`.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple

from ..events import Events
from ..operation import COLLECTIVE, REDUCTIONS, Operation, members
from ..profile import Profile, by_rows

# Backward waits for the oldest reduce-scatter before it packs one more than this.
STAGED = 2
_FEWEST_ROWS = 1e-6


class Cost(NamedTuple):
    """What a launch takes from compute: before it travels, while it does, and when it is due."""

    before: float
    during: float
    after: float


class Launches(NamedTuple):
    """Per operation, in launch order. `at` and `due` are events; `seconds` is time on the link."""

    order: list[int]
    at: list[int]
    due: list[int]
    seconds: list[float]
    held: list[int]  # Bytes in a reduce-scatter's staging buffer.
    peak_whole_bytes: int
    fetching: list[bool]  # Whether it gathers sharded weights, which every pass must.
    costs: list[Cost]


class Trace(NamedTuple):
    transfers: list[tuple[float, float]]
    pauses: list[tuple[str, int, float]]  # "wait" or "launch", the event, and for how long.


class Machine:
    """Events run through backward, whose end is `turn`, the end of step(), and then forward.

    `times` gives the compute seconds before each event, and `phases` where each pass ends. `ready`
    and `need` give each parameter's events: its gradient is complete, and compute waits for it.
    """

    def __init__(self, profile: Profile, placements: str | Sequence[str], overlap: bool) -> None:
        self.profile, self.overlap = profile, overlap
        self.parameters = parameters = profile.parameters
        if isinstance(placements, str):
            placements = [placements] * len(parameters)
        self.placements = tuple(placements)
        self.fetches = "parameters" in self.placements
        self.halved = overlap and profile.clips
        self.unsent = (profile.passes - 1) * (profile.forward_seconds + profile.backward_seconds)
        self.links = {kind: profile.link(name) for kind, name in COLLECTIVE.items()}
        self.reduced = [profile.reduced_itemsize(p) for p in parameters]
        self._mixed = any(p.wire for p in parameters)
        self.shares: dict[int, float] = {}
        """For a table that travels by rows, what its reduction sends, in dense ones."""
        for index in by_rows(parameters, self.placements):
            # Rows are all-reduced, also where a dense gradient would only be scattered.
            table, scattered = parameters[index], self.placements[index] != "none"
            self.shares[index] = max((table.rows or 0) * (1 + scattered), _FEWEST_ROWS) + table.tied
        self._free = Cost(profile.launch_seconds, 0.0, 0.0)
        self._costly = bool(profile.seconds_per_copied_byte or profile.seconds_per_sent_byte)
        forward, backward = profile.forward_seconds, profile.backward_seconds
        if self.fetches:
            self.events = events = Events(parameters, self.placements)
            self.times = [min(time, backward) for time in events.times[events.turn : -1]]
            self.ready = [event - events.turn for event in events.ready]
            uses, used = events.times[: events.turn], events.need
        else:
            readies = [min(p.ready, backward) for p in parameters]
            for index in (index for index in self.shares if parameters[index].tied):
                readies[index] = min(readies)  # The head's part is all but the whole.
            self.times = sorted(set(readies))
            numbers = {time: event for event, time in enumerate(self.times)}
            self.ready = [numbers[time] for time in readies]
            uses = list(accumulate((p.needed for p in parameters), max))
            used = list(range(len(parameters)))
        self.turn = turn = len(self.times)

        # With overlap, a replicated parameter is stepped at its first use, and not in step().
        waits = {} if overlap else {"none": turn, "optimizer": turn + 1}
        self.need = [waits.get(how, turn + 2 + use) for how, use in zip(self.placements, used)]
        deferred, at_once = [0] * len(uses), 0.0
        for p, how, use in zip(parameters, self.placements, used):
            if p.trainable and overlap and how == "none":
                deferred[use] += p.nbytes
            elif p.trainable:
                at_once += p.nbytes / (1 if how in ("none", "local") else profile.world)
        trained = sum(p.nbytes for p in parameters if p.trainable)
        per_byte = profile.optimizer_seconds / (trained or 1)
        self.stepping = (at_once + sum(deferred)) * per_byte + profile.other_seconds
        self.compute = forward + backward + self.stepping
        stepped = backward + at_once * per_byte + profile.other_seconds
        self.times += [backward, stepped]
        for time, before in zip(uses, accumulate(deferred, initial=0)):
            self.times.append(stepped + min(time, forward) + before * per_byte)
        self.phases = [("backward", backward), ("optimizer", stepped), ("forward", self.compute)]

    def members(self, kind: str, placement: str | None = None) -> list[int]:
        return members(self.parameters, self.placements, kind, placement)

    def event(self, of_course: int) -> int:
        """The course counts from the start of forward."""
        turn = self.events.turn
        return of_course - turn if of_course >= turn else self.turn + 2 + of_course

    def width(self, kind: str, index: int) -> float:
        """Bytes per element on the link."""
        if index in self.shares and kind in REDUCTIONS:
            return self.shares[index] * self.reduced[index]
        parameter = self.parameters[index]
        changes = self.placements[index] == "optimizer" and self.profile.is_quantized(parameter)
        return self.reduced[index] if kind in REDUCTIONS or changes else parameter.itemsize

    def window(self, kind: str, index: int) -> tuple[int, int]:
        """The first event at which a gather or reduction may be launched, and when it is due."""
        if kind == "gather":
            return self.turn + 1 + (self.placements[index] == "parameters"), self.need[index]
        return self.ready[index], self.turn if kind == "reduce_scatter" else self.need[index]

    def launches(
        self, operations: Sequence[Operation], limit: int | None, unhalved: int = 0
    ) -> Launches | None:
        """None if the order deadlocks or breaks the memory limit."""
        starts: dict[int, tuple[int, int]] = {}  # When each is launched, and when it is due.
        peak = event = 0
        if self.fetches:
            walk = self.events.walk(operations, limit)
            if len(walk.at) < len(walk.order):
                return None
            for number, first, last in zip(walk.order, walk.at, walk.due):
                starts[number] = self.event(first), self.event(last)
            peak = walk.peak_bytes
        timed = []
        reducing = [number for number, (kind, _) in enumerate(operations) if kind == "all_reduce"]
        halves = set(reducing[unhalved:] if self.halved else ())
        for number, (kind, parts) in enumerate(operations):
            if number in starts:
                first, last = starts[number]
            elif kind == "gather":
                first = self.turn + 1
            else:
                first = event = max(event, *[self.ready[part[0]] for part in parts])
                last = self.turn
            if kind == "all_reduce" or first == self.turn + 1:
                last = min([self.need[part[0]] for part in parts])
            if kind == "all_reduce" and self.halved:
                timed.append((first, 0, number, self.turn))
                timed += [(self.turn, last, number, last)] if number in halves else []
            else:
                timed.append((first, 0, number, last))
        timed.sort()
        launches = Launches([], [], [], [], [], peak, [], [])
        begun: set[int] = set()
        for first, _, number, last in timed:
            kind, parts = operations[number]
            numel = sum([stop - start for _, start, stop in parts])
            index = parts[0].parameter
            if self.shares and kind in REDUCTIONS:
                numel = round(sum([(stop - at) * self.shares.get(i, 1) for i, at, stop in parts]))
            width = self.reduced[index] if kind in REDUCTIONS else self.width(kind, index)
            nbytes = round(numel * width)
            if self._mixed:
                nbytes = round(sum([(stop - at) * self.width(kind, i) for i, at, stop in parts]))
            launches.order.append(number)
            launches.at.append(first)
            launches.due.append(last)
            share = 0.5 if number in halves else 1
            launches.seconds.append(self.links[kind].seconds(nbytes * share))
            launches.fetching.append(number in starts and kind not in REDUCTIONS)
            launches.held.append(nbytes if kind == "reduce_scatter" else 0)
            if number in halves:
                kind = "second half" if number in begun else "reduce_scatter"
                begun.add(number)
            launches.costs.append(self._cost(kind, index, numel, nbytes))
        return launches

    def _cost(self, kind: str, index: int, numel: int, nbytes: int) -> Cost:
        """A reduce-scatter packs the whole and unpacks a shard, and a gather does the reverse."""
        profile, parameter = self.profile, self.parameters[index]
        if not self._costly:
            return self._free
        coded = nbytes < numel * parameter.itemsize and profile.is_quantized(parameter)
        per_byte = profile.seconds_per_coded_byte / 2 if coded else profile.seconds_per_copied_byte
        copy = numel * parameter.itemsize * per_byte
        sending = nbytes * profile.seconds_per_sent_byte
        if kind == "all_reduce":
            return Cost(profile.launch_seconds + copy, sending, copy)
        whole, shard = copy, copy / profile.world
        packed, unpacked = (whole, shard) if kind == "reduce_scatter" else (shard, whole)
        return Cost(profile.launch_seconds + packed, sending / 2, unpacked)

    def play(self, launches: Launches, slowdown: float = 1.0, trace: Trace | None = None) -> float:
        """The step time, on a link that takes `slowdown` times as long."""
        delay = self._delay(launches, range(len(launches.at)), slowdown, trace)
        if self.profile.passes > 1 and self.fetches:
            gathers = [k for k, fetching in enumerate(launches.fetching) if fetching]
            delay += (self.profile.passes - 1) * self._delay(launches, gathers, slowdown, None)
        return self.compute + self.unsent + delay

    def _delay(
        self, launches: Launches, played: Sequence[int], slowdown: float, trace: Trace | None
    ) -> float:
        _, at, due, seconds, held, *_ = launches
        times, costs = self.times, launches.costs
        # At one event, launches come before waits.
        agenda = [(2 * at[k], k) for k in played] + [(2 * due[k] + 1, k) for k in played]
        agenda.sort()
        finish = [0.0] * len(at)
        scattered = [0.0] * STAGED
        delay = free = 0.0
        for key, k in agenda:
            event, waiting = divmod(key, 2)
            until = finish[k] if waiting else scattered[-STAGED] if held[k] else 0.0
            if (wait := until - times[event] - delay) > 0:
                delay += wait
                if trace is not None:
                    trace.pauses.append(("wait", event, wait))
            before, during, after = costs[k]
            if waiting:
                delay += after
                if after and trace is not None:
                    trace.pauses.append(("launch", event, after))
                continue
            start = max(free, times[event] + delay + before)
            delay += before + during
            free = finish[k] = start + seconds[k] * slowdown
            if held[k]:
                scattered.append(free)
            if trace is not None:
                trace.pauses.append(("launch", event, before + during))
                trace.transfers[k] = (start, free)
        return delay

    def seconds(self, operations: Sequence[Operation], limit: int | None = None) -> float:
        launches = self.launches(operations, limit)
        return inf if launches is None else self.play(launches)
