"""Records how the observed passes use sharded weights, and merges all ranks' records into one.

Note [Merged order]
Which weights a pass uses, in which order and how often may depend on its data. The plan is made for
one order that covers every observed pass of every rank. A weight is unsharded there from its first
use to its last in any of them. Where a loop over several weights varies, those within the innermost
module that covers the loop become one layer. A weight that no pass has used, such as an idle
expert, gets a place beside its siblings.
"""

import heapq
import json
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise, takewhile
from typing import Any, NamedTuple

from ...runtime.program_order import ProgramOrderQueue
from ..params.param import Param

_MOST_TRACES = 64  # Of all ranks together. Every rank receives them all.


@dataclass
class Trace:
    """One forward pass. Parameters go by their index, and a position is one in `layers`."""

    layers: list[list[int]] = field(default_factory=list)  # What each call was the first to use.
    last: dict[int, int] = field(default_factory=dict)  # The newest layer at each one's last use.
    counts: dict[int, int] = field(default_factory=dict)
    calls: dict[str, tuple[int, int]] = field(default_factory=dict)  # A module's first: its layers.
    continued: bool = False  # Whether submodules were called after the model.

    def use(self, params: list[Param]) -> None:
        if new := [param.index for param in params if param.index not in self.last]:
            self.layers.append(new)
        for param in params:
            self.last[param.index] = len(self.layers) - 1
            self.counts[param.index] = self.counts.get(param.index, 0) + 1

    def dump(self) -> str:
        tables = [list(each.items()) for each in (self.last, self.counts, self.calls)]
        return json.dumps([self.layers, *tables, self.continued], separators=(",", ":"))

    @classmethod
    def load(cls, text: str) -> "Trace":
        layers, last, counts, calls, continued = json.loads(text)
        return cls(layers, dict(last), dict(counts), dict(calls), continued)


class Usage(NamedTuple):
    """What all ranks know of the observed steps. See Note [Merged order]."""

    layers: list[list[Param]]
    last: dict[Param, int]  # The layer through which each stays whole,
    earliest: dict[Param, int]  # and the one that backward may have to reach for its gradient.
    ends: dict[str, Param]  # By module: the last weight that its call is the first to use.
    usual: dict[Param, int]  # Uses between two backward passes, where those never varied.
    backward: dict[Param, int]  # The most uses in one backward.
    recomputed: frozenset[Param]  # Seen only in backward, as under a checkpoint around the model.
    continued: bool  # Whether the loop calls submodules after the model.
    varies: bool  # Between steps or ranks.
    reordered: bool  # Whether `layers` is other than what timing any one step gives.
    unplannable: bool  # Whether ranks differ in calls that no pass of the model covers.


UNKNOWN = Usage([], {}, {}, {}, {}, {}, frozenset(), False, False, False, False)


class UsageLog:
    """This rank's record. It outlasts a plan, since the next one must cover the same passes."""

    def __init__(self) -> None:
        self.trace: Trace | None = None  # Of the pass under way.
        self._containers: Collection[str] = ()
        self.continued = False
        self._standalone = False  # Whether backward has followed a call outside the model's pass.
        self._traces: dict[str, None] = {}
        self._counts: dict[int, tuple[int, int]] = {}  # The fewest uses and the most.
        self._backward: dict[int, int] = defaultdict(int)
        self._checksum = 0  # Of all that the forward passes have done, in order.

    def name_containers(self, names: Collection[str]) -> None:
        """The names of module lists and the like, whose children run in no fixed order."""
        self._containers = names

    def begin_trace(self) -> None:
        self.trace = Trace()

    def note_continued(self) -> None:
        """A submodule is called after the model, as part of its pass."""
        if self.trace is not None:
            self.trace.continued = self.continued = True

    def note_standalone(self, with_gradients: bool) -> None:
        """A submodule is called outside the model's pass."""
        self._standalone |= with_gradients

    def abandon_trace(self) -> None:
        self.trace = None

    def end_trace(self) -> None:
        if self.trace is not None and self.trace.layers:
            text = self.trace.dump()
            self._checksum = zlib.crc32(text.encode(), self._checksum)
            if len(self._traces) < _MOST_TRACES:
                self._traces[text] = None
        self.trace = None

    def end_backward(
        self, params: list[Param], forward: Mapping[Param, int], backward: Mapping[Param, int]
    ) -> None:
        """With the uses before it and within it."""
        counts = [forward.get(param, 0) for param in params]
        self._checksum = zlib.crc32(repr(counts).encode(), self._checksum)
        for param, count in zip(params, counts):
            fewest, most = self._counts.get(param.index, (count, count))
            self._counts[param.index] = min(fewest, count), max(most, count)
            self._backward[param.index] = max(self._backward[param.index], backward.get(param, 0))

    def merge(self, queue: ProgramOrderQueue, params: list[Param]) -> Usage:
        """All ranks call it, with their sharded weights, and get the same."""
        if not params:
            return UNKNOWN
        peers, subject = queue.session.peers, "the uses of sharded weights"
        rows = [[*self._counts.get(p.index, (0, 0)), self._backward[p.index]] for p in params]
        records: list[Any] = [[list(self._traces), rows, self._standalone]]
        checksums = queue.barrier(f"a checksum of {subject}", self._checksum, gather=True).value
        differ = len(set(checksums)) > 1
        if differ:
            share = max(_MOST_TRACES // peers.world, 1)
            own = [list(self._traces)[:share], rows, self._standalone]
            own_turn = peers.rank < _MOST_TRACES
            records = queue.barrier(subject, own if own_turn else None, gather=True).value
            records = list(filter(None, records))
        texts = dict.fromkeys(text for record in records for text in record[0])
        usual, backward, recomputed = {}, {}, set()
        for param, *seen in zip(params, *(record[1] for record in records)):
            fewest, most, regathered = zip(*seen)
            if min(fewest) == max(most):
                usual[param] = max(most)
            # No backward has shown what it needs of a weight that was never used.
            backward[param] = max(regathered) or int(not max(most))
            if max(regathered) and not max(most):
                recomputed.add(param)
        traces = list(map(Trace.load, texts))
        usage = _merge(traces, params, self._containers)
        varies = differ or len(traces) > 1 or len(usual) < len(params)
        return usage._replace(
            usual=usual,
            backward=backward,
            recomputed=frozenset(recomputed),
            varies=varies,
            reordered=usage.reordered or differ or (varies and bool(traces)),
            unplannable=differ and any(record[2] for record in records),
        )


def _merge(traces: list[Trace], params: list[Param], containers: Collection[str]) -> Usage:
    by_index = {param.index: param for param in params}
    layers = [[by_index[i] for i in layer if i in by_index] for layer in _merged_layers(traces)]
    layers = list(filter(None, layers))  # "auto" may have placed some otherwise since.
    used = {param for layer in layers for param in layer}
    idle = [param for param in params if param not in used]
    reordered = _insert_idle(layers, idle, containers)
    layers = _join_loops(layers, traces)
    last, earliest = _lifetimes(traces, layers)
    at = {param.index: number for number, layer in enumerate(layers) for param in layer}
    ends: dict[str, int] = {}
    for trace in traces:
        for name, (start, stop) in trace.calls.items():
            if reached := [at[i] for layer in trace.layers[start:stop] for i in layer if i in at]:
                ends[name] = max([ends.get(name, 0), *reached])
    for name, end in ends.items():  # Idle weights of its own may follow.
        for number in range(end + 1, len(layers)):
            if not all(p not in used and is_within(p.name, name) for p in layers[number]):
                break
            ends[name] = number
    return UNKNOWN._replace(
        layers=layers,
        last=last,
        earliest=earliest,
        ends={name: layers[end][0] for name, end in ends.items()},
        continued=any(trace.continued for trace in traces),
        reordered=reordered,
    )


def _merged_layers(traces: list[Trace]) -> list[list[int]]:
    """An order that all agree with, if there is one. Ties and conflicts go by registration."""
    leader: dict[int, int] = {}  # A layer goes by its first parameter.
    members: dict[int, list[int]] = defaultdict(list)
    after: dict[int, set[int]] = defaultdict(set)
    for trace in traces:
        for layer in trace.layers:
            for index in (new := [index for index in layer if index not in leader]):
                leader[index] = new[0]
                members[new[0]].append(index)
        chain = dict.fromkeys(leader[index] for layer in trace.layers for index in layer)
        for earlier, later in pairwise(chain):
            after[earlier].add(later)
    waiting = dict.fromkeys(members, 0)
    for later in (each for followers in after.values() for each in followers):
        waiting[later] += 1
    heap = [(count > 0, True, key) for key, count in waiting.items()]
    heapq.heapify(heap)
    order: dict[int, None] = {}
    while heap:  # First what waits for nothing, and then what follows a layer that has its place.
        if (key := heapq.heappop(heap)[2]) not in order:
            order[key] = None
            for later in after[key]:
                waiting[later] -= 1
                heapq.heappush(heap, (waiting[later] > 0, False, later))
    return [members[key] for key in order]


def _insert_idle(layers: list[list[Param]], idle: list[Param], containers: Collection[str]) -> bool:
    """Each module's go among their siblings. Returns whether any went elsewhere than last."""
    inside = False
    for _, run in groupby(idle, key=lambda param: param.module):
        layer, place = list(run), len(layers)
        owner = layer[0].name.rpartition(".")[0]
        while owner and not (near := _layers_within(layers, owner)):
            owner = owner.rpartition(".")[0]
        if owner:
            place = near[-1] + 1
        if owner in containers and (near := _layers_within(layers, owner)):
            earlier = [at for at in near if layers[at][0].index < layer[0].index]
            place = earlier[-1] + 1 if earlier else near[0]
        inside = inside or place < len(layers)
        layers.insert(place, layer)
    return inside


def _lifetimes(
    traces: list[Trace], layers: list[list[Param]]
) -> tuple[dict[Param, int], dict[Param, int]]:
    """`Usage.last` and `Usage.earliest`."""
    last = {param: number for number, layer in enumerate(layers) for param in layer}
    earliest, at = dict(last), {param.index: number for param, number in last.items()}
    by_index = {param.index: param for param in last}
    for trace in traces:
        places = [[at[index] for index in layer if index in at] for layer in trace.layers]
        reached = list(accumulate((max(each, default=0) for each in places), max))
        to_come = list(accumulate((min(each, default=len(layers)) for each in places[::-1]), min))
        for layer, lowest in zip(trace.layers, to_come[::-1]):
            for param in filter(None, map(by_index.get, layer)):
                last[param] = max(last[param], reached[trace.last[param.index]])
                earliest[param] = min(earliest[param], lowest)
    return last, earliest


def _irregular(traces: list[Trace], layers: list[list[Param]]) -> set[Param]:
    """Those that are idle, out of order in some pass, or not used alike in all."""
    at = {param.index: number for number, layer in enumerate(layers) for param in layer}
    ways: dict[int, set[object]] = defaultdict(set)
    for trace in traces:
        order = [index for layer in trace.layers for index in layer if index in at]
        moved = {i for i, j in zip(order, sorted(order, key=at.__getitem__)) if i != j}
        for index in at:
            usual = index in trace.last and index not in moved
            ways[index].add(usual and (trace.counts[index], trace.layers[trace.last[index]][0]))
    odd = {index for index, seen in ways.items() if len(seen) > 1 or False in seen}
    return {param for layer in layers for param in layer if param.index in odd}


def _join_loops(layers: list[list[Param]], traces: list[Trace]) -> list[list[Param]]:
    """Other data may make any weight of such a loop come first or last, so they are one layer."""
    last, irregular = _lifetimes(traces, layers)[0], _irregular(traces, layers)
    varying = [not irregular.isdisjoint(layer) for layer in layers]
    joined = [False] * len(layers)  # To the one before it.
    for start, layer in enumerate(layers):
        stop = max(last[param] for param in layer)
        if stop == start or not all(varying[start : stop + 1]):
            continue
        if not (cover := common_module(layer[0].name, layers[stop][0].name)):
            continue
        while start and varying[start - 1] and is_within(layers[start - 1][0].name, cover):
            start -= 1
        while stop + 1 < len(layers) and varying[stop + 1]:
            if not is_within(layers[stop + 1][0].name, cover):
                break
            stop += 1
        joined[start + 1 : stop + 1] = [True] * (stop - start)
    merged: list[list[Param]] = []
    for layer, joins in zip(layers, joined):
        if joins:
            merged[-1] += layer
        else:
            merged.append(list(layer))
    return merged


def _layers_within(layers: Sequence[list[Param]], module: str) -> list[int]:
    return [at for at, layer in enumerate(layers) if is_within(layer[0].name, module)]


def is_within(name: str, module: str) -> bool:
    return not module or name.startswith(f"{module}.")


def common_module(name: str, other: str) -> str:
    """The name of the innermost module that holds both parameters."""
    pairs = zip(name.split(".")[:-1], other.split(".")[:-1])
    return ".".join(part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
