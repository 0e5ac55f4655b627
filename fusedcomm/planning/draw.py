"""Random legal plans, to test a runtime on orders that no search would choose."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from random import Random

from .events import Events
from .operation import KINDS, Operation, Part, members
from .profile import Parameter
from .rules import check_limit

_MOST_FUSED = 8
_MOST_PARTITIONS = 4
# Under a memory limit a fetch moves ahead by at most this many events, which keeps drawing linear.
_REACH = 12

_Timed = tuple[int, Operation]


def draw(
    parameters: Sequence[Parameter], seed: int, placements: Sequence[str], limit: int | None
) -> list[Operation]:
    rng = Random(seed)
    gathers: list[Operation] = []
    reductions: list[Operation] = []
    for how in ("optimizer", "none"):
        for kind in KINDS[how] if how in placements else ():
            drawn = gathers if kind == "gather" else reductions
            drawn += _groups(parameters, kind, members(parameters, placements, kind, how), rng)
            rng.shuffle(drawn)
    if "parameters" in placements:
        return gathers + _Sharded(Events(parameters, placements), rng, limit).draw(reductions)
    return gathers + reductions


def _groups(
    parameters: Sequence[Parameter], kind: str, indices: list[int], rng: Random
) -> list[Operation]:
    if rng.random() < 0.5:  # Otherwise neighbours are fused.
        rng.shuffle(indices)
    operations: list[Operation] = []
    filling: dict[str, list[Part]] = {}
    for index in indices:
        p = parameters[index]
        parts, fused = _fate(index, p.numel, rng)
        if fused:
            filling.setdefault(p.dtype, []).append(parts.pop())
            if len(filling[p.dtype]) >= rng.randint(2, _MOST_FUSED):
                operations.append(Operation(kind, tuple(filling.pop(p.dtype))))
        for part in parts:
            operations.append(Operation(kind, (part,)))
    return operations + [Operation(kind, tuple(group)) for group in filling.values()]


def _fate(index: int, numel: int, rng: Random) -> tuple[list[Part], bool]:
    """A parameter's parts, and whether the last of them is fused with others."""
    fate = rng.randrange(3)
    if fate < 2 or numel == 1:
        return [Part(index, 0, numel)], fate == 1
    cuts = {rng.randrange(1, numel) for _ in range(rng.randrange(1, _MOST_PARTITIONS))}
    parts = [Part(index, *bounds) for bounds in pairwise([0, *sorted(cuts), numel])]
    rng.shuffle(parts)
    return parts, rng.random() < 0.25


class _Sharded:
    """Gives each operation an event at which it could be launched, and sorts by that.

    A fetch gets an event no later than its need, and books its bytes from there. A reduction
    gets one no earlier than its gradients. The runtime forces nothing before its event, so the
    order can neither deadlock nor exceed what was booked.
    """

    def __init__(self, events: Events, rng: Random, limit: int | None) -> None:
        check_limit(events, limit)
        self.events, self.rng = events, rng
        self.fetched = members(events.parameters, events.placements, "regather")
        self.kept = self._keep(self.fetched, limit)
        self.room = None if limit is None else [limit - used for used in events.floor(self.kept)]

    def draw(self, others: list[Operation]) -> list[Operation]:
        """`others` are the reductions of the other placements."""
        events, rng, fetched = self.events, self.rng, self.fetched
        gathers = self._fetches("gather", fetched, events.need, 0)
        again = [index for index in fetched if index not in self.kept]
        backward = self._fetches("regather", again, events.reneed, events.turn)
        trained = members(events.parameters, events.placements, "reduce_scatter", "parameters")
        delay = rng.choice((0, _REACH, events.end))
        for operation in _groups(events.parameters, "reduce_scatter", trained, rng) + others:
            ready = max(events.ready[part.parameter] for part in operation.parts)
            backward.append((ready + rng.randint(0, delay), operation))
        return self._mingle(self._ordered(gathers), self._ordered(backward))

    def _keep(self, indices: list[int], limit: int | None) -> set[int]:
        share = self.rng.choice((0.0, 0.25, 0.5))
        spare = sum(self.events.nbytes) if limit is None else limit - max(self.events.floor())
        kept = set()
        for index in self.rng.sample(indices, len(indices)):
            if self.rng.random() < share and self.events.nbytes[index] <= spare:
                spare -= self.events.nbytes[index]
                kept.add(index)
        return kept

    def _fetches(self, kind: str, indices: list[int], need: list[int], first: int) -> list[_Timed]:
        rng, parameters = self.rng, self.events.parameters
        if self.room is None:
            return [
                (rng.randint(first, min(need[part.parameter] for part in drawn.parts)), drawn)
                for drawn in _groups(parameters, kind, indices, rng)
            ]
        groups: list[tuple[int, list[Part]]] = []
        filling: dict[str, tuple[int, list[Part]]] = {}
        for index in sorted(indices, key=need.__getitem__):
            p, due = parameters[index], need[index]
            parts, fused = _fate(index, p.numel, rng)
            group = filling.get(p.dtype) if fused else None
            if group and len(group[1]) < _MOST_FUSED and self._book(group[0], due, p.nbytes):
                event = group[0]
                group[1].append(parts.pop())
            else:
                event = max(first, due - rng.randrange(_REACH // 2))
                event = event if self._book(event, due, p.nbytes) else due
                groups.append((event, [parts.pop()]))
                if fused:
                    filling[p.dtype] = groups[-1]
            groups += [(rng.randint(event, due), [part]) for part in parts]
        return [(event, Operation(kind, tuple(parts))) for event, parts in groups]

    def _book(self, start: int, stop: int, nbytes: int) -> bool:
        assert self.room is not None
        if stop - start > _REACH or min(self.room[start:stop], default=nbytes) < nbytes:
            return False
        self.room[start:stop] = [room - nbytes for room in self.room[start:stop]]
        return True

    def _ordered(self, timed: list[_Timed]) -> list[Operation]:
        self.rng.shuffle(timed)
        return [operation for _, operation in sorted(timed, key=lambda entry: entry[0])]

    def _mingle(self, gathers: list[Operation], backward: list[Operation]) -> list[Operation]:
        """List the first regathers among the gathers, where the chain allows it."""
        last = [0] * len(self.events.parameters)
        for number, operation in enumerate(gathers):
            for part in operation.parts:
                last[part.parameter] = number
        after = list(accumulate(last, max))
        listed: list[Operation] = []
        done = moved = 0
        for operation in backward:
            if operation.kind != "regather" or done == len(gathers):
                break
            least = after[max(operation.parts).parameter] + 1
            place = max(done, self.rng.randint(least, len(gathers)))
            listed += [*gathers[done:place], operation]
            done, moved = place, moved + 1
        return listed + gathers[done:] + backward[moved:]
