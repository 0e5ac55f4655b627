"""Rank 0's decisions: what is ready everywhere, how it is cut, and what goes next.

No threads, clocks or tensors: `cut` and `decide` are pure, and `Agenda` keeps their state.
"""

import itertools
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..buffers import layout
from ..transport import alignment
from .settings import Sizes
from .spec import Spec, parse_spec

# How far past unlike pieces to look for like ones. It keeps the cost per tensor flat.
_LOOKAHEAD = 256
# While this many underfilled batches are in flight, the next waits and fills.
_SMALL_IN_FLIGHT = 2
_LARGE_BYTES = 1 << 20  # Twice what is quicker to copy than to launch.


class Piece(NamedTuple):
    """A partition, or a whole small run. Pieces sort in the order they should go."""

    queued: bool  # False for an immediate one.
    priority: float
    arrival: int
    run: int
    start: int
    stop: int
    name: str
    nbytes: int
    kind: tuple[object, ...]  # Equal for pieces that can be fused.
    sizes: Sizes
    alone: bool


class Load(NamedTuple):
    """What is in flight."""

    nbytes: int = 0
    small_batches: int = 0


def cut(
    name: str, spec: Spec, priority: float, arrival: int, sizes: Sizes, world: int
) -> list[Piece]:
    pieces = []
    for index, run in enumerate(spec.runs):
        numel, itemsize = run.bounds[-1], run.dtype.itemsize
        width = itemsize * world if spec.sharded else itemsize
        most = max(min(sizes.partition_bytes, sizes.credit_bytes) // width, 1)
        if spec.weights is not None:
            bounds = layout.weighted_bounds(numel, spec.weights)
        elif numel <= most or spec.immediate:
            bounds = [0, numel]
        else:
            bounds = alignment.even_bounds(numel, most, itemsize, spec.device_type)
        kind = spec.kind, spec.op, spec.root, spec.device_type, run.dtype, spec.codec
        # One large tensor needs no copy if it travels by itself.
        large = len(run.bounds) == 2 and 2 * numel * width >= max(sizes.fusion_bytes, _LARGE_BYTES)
        alone = len(bounds) > 2 or spec.immediate or large
        for start, stop in itertools.pairwise(bounds):
            if start < stop:
                order = not spec.immediate, priority, arrival, index, start
                pieces.append(Piece(*order, stop, name, (stop - start) * width, kind, sizes, alone))
    return pieces


def is_small(batch: Sequence[Piece]) -> bool:
    first = batch[0]
    return not first.alone and 4 * sum(piece.nbytes for piece in batch) < _fusion_bytes(first)


def decide(queue: Sequence[Piece], load: Load) -> list[list[int]]:
    """The batches to launch now, as positions in the sorted queue.

    The head goes if the credit has room for it, or if nothing is in flight; nothing passes a head
    that must wait. Like pieces join it, up to the fusion size and the credit.
    """
    batches: list[list[int]] = []
    taken: set[int] = set()
    in_flight, small = load
    for position, head in enumerate(queue):
        if position in taken:
            continue
        room = head.sizes.credit_bytes - in_flight
        if head.queued and in_flight and head.nbytes > room:
            break
        batch = _fuse(queue, position, min(_fusion_bytes(head), room), taken)
        pieces = [queue[each] for each in batch]
        if is_small(pieces):
            if small >= _SMALL_IN_FLIGHT:
                break
            small += 1
        batches.append(batch)
        taken.update(batch)
        in_flight += sum(piece.nbytes for piece in pieces)
    return batches


def _fusion_bytes(piece: Piece) -> int:
    return min(piece.sizes.fusion_bytes, piece.sizes.credit_bytes)


def _fuse(queue: Sequence[Piece], first: int, most: int, taken: set[int]) -> list[int]:
    head = queue[first]
    batch, total, passed = [first], head.nbytes, 0
    for position in range(first + 1, first if head.alone else len(queue)):
        piece = queue[position]
        if position in taken:
            continue
        if piece.kind == head.kind and not piece.alone:
            if total + piece.nbytes > most:
                break
            batch.append(position)
            total += piece.nbytes
        elif (passed := passed + 1) > _LOOKAHEAD + len(batch):
            break
    return batch


@dataclass(slots=True)
class Waiting:
    """A name that some ranks have submitted."""

    since: float
    priority: float
    specs: dict[int, str] = field(default_factory=dict)


class Agenda:
    def __init__(self, world: int) -> None:
        self.world = world
        self.waiting: dict[str, Waiting] = {}  # Oldest first.
        self.queue: list[Piece] = []
        self._arrivals = itertools.count()
        self._owned_bytes = [0] * world

    def report(
        self, rank: int, name: str, spec: str, priority: float, now: float
    ) -> Waiting | None:
        """Returns the name's entry once every rank has submitted it."""
        entry = self.waiting.get(name)
        if entry is None:
            entry = self.waiting[name] = Waiting(now, priority)
        entry.specs[rank] = spec
        entry.priority = min(entry.priority, priority)
        return self.waiting.pop(name) if len(entry.specs) == self.world else None

    def admit(self, name: str, entry: Waiting, sizes: Sizes) -> int:
        """Queue a name on which all agree. Returns its bytes."""
        spec = parse_spec(entry.specs[0])
        pieces = cut(name, spec, entry.priority, next(self._arrivals), sizes, self.world)
        for piece in pieces:
            insort(self.queue, piece)
        return sum(piece.nbytes for piece in pieces)

    def take(self, load: Load) -> list[list[Piece]]:
        queue = self.queue
        batches = decide(queue, load)
        if not batches:
            return []
        pieces = [[queue[position] for position in batch] for batch in batches]
        taken = {position for batch in batches for position in batch}
        end = max(taken) + 1
        queue[:end] = [queue[position] for position in range(end) if position not in taken]
        return pieces

    def next_owner(self, nbytes: int) -> int:
        """The rank that has owned the fewest bytes so far."""
        owner = min(range(self.world), key=self._owned_bytes.__getitem__)
        self._owned_bytes[owner] += nbytes
        return owner
