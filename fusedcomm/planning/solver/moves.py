"""Small changes to an order, for a local search. A changed order may be illegal."""

from collections.abc import Iterator, Sequence
from math import ceil

from ..cost.machine import Machine
from ..operation import ALIGNMENT, Operation, Part

Order = tuple[Operation, ...]


def bounded(machine: Machine, order: Sequence[Operation], most: float) -> Order:
    """With each sharded operation of more than `most` bytes of weights cut into equal ones."""
    cut: list[Operation] = []
    for operation in order:
        kind, parts = operation
        numel = sum([stop - start for _, start, stop in parts])
        room = most / machine.parameters[parts[0][0]].itemsize
        if kind == "all_reduce" or numel <= room + 2 * ALIGNMENT:
            cut.append(operation)
            continue
        if kind == "reduce_scatter":
            ordered = sorted(parts, key=lambda part: machine.ready[part[0]])
        else:
            ordered = sorted(parts, reverse=kind == "regather")
        count = ceil(numel / room)
        pieces: list[list[Part]] = [[] for _ in range(count)]
        number = done = 0
        for index, start, stop in ordered:
            while start < stop:
                end = start + numel * (number + 1) // count - done
                end = stop if end >= stop else end // ALIGNMENT * ALIGNMENT
                if end > start:
                    pieces[number].append(Part(index, start, end))
                    start, done = end, done + end - start
                number += start < stop
        cut += [Operation(kind, tuple(sorted(piece))) for piece in pieces if piece]
    return tuple(cut)


def merges(machine: Machine, order: Order) -> Iterator[Order]:
    """Join each operation with the next one like it, in the place of either. Small ones first."""
    pairs = []
    previous: dict[tuple[str, str, str], int] = {}
    sizes = [sum(stop - start for _, start, stop in parts) for _, parts in order]
    for later, operation in enumerate(order):
        sort = _sort(machine, operation)
        if sort in previous:
            pairs.append((sizes[previous[sort]] + sizes[later], previous[sort], later))
        previous[sort] = later
    for _, earlier, later in sorted(pairs):
        joined = _joined(order[earlier], order[later].parts)
        between = order[earlier + 1 : later]
        yield (*order[:earlier], *between, joined, *order[later + 1 :])
        if between:
            yield (*order[:earlier], joined, *between, *order[later + 1 :])


def changes(machine: Machine, order: Order) -> Iterator[Order]:
    """Every move of an operation, a part or a piece of one, to any place or any other operation."""
    for number, operation in enumerate(order):
        yield from _placed(machine, (*order[:number], *order[number + 1 :]), operation)
    for number, (kind, parts) in enumerate(order):
        runs = [(i, i + 1) for i in range(len(parts))] if len(parts) > 1 else []
        runs += [run for i in range(2, len(parts) - 1) for run in ((0, i), (i, len(parts)))]
        for start, stop in runs:
            rest = _with(order, number, parts[:start] + parts[stop:])
            yield from _placed(machine, rest, Operation(kind, parts[start:stop]))
    if machine.fetches:
        yield from _keeping(machine, order)
    for number, (kind, parts) in enumerate(order):
        for position, (index, start, stop) in enumerate(parts):
            for share in (0.5, 0.2, 0.8, 0.05):
                cut = start + int(share * (stop - start)) // ALIGNMENT * ALIGNMENT
                if start < cut:
                    left = (*parts[:position], Part(index, cut, stop), *parts[position + 1 :])
                    piece = Operation(kind, (Part(index, start, cut),))
                    yield from _placed(machine, _with(order, number, left), piece)


def _keeping(machine: Machine, order: Order) -> Iterator[Order]:
    """Keep one more parameter whole, one fewer, or one instead of another."""
    regathered = sorted({part[0] for kind, parts in order if kind == "regather" for part in parts})
    kept = [index for index in machine.members("regather") if index not in regathered]
    orders = [_without_regather(order, index) for index in regathered]
    yield from orders
    for fewer in (order, *orders):
        for index in kept:
            again = Operation("regather", (Part(index, 0, machine.parameters[index].numel),))
            yield from _placed(machine, fewer, again)


def _without_regather(order: Order, index: int) -> Order:
    left = (
        Operation(kind, tuple(part for part in parts if kind != "regather" or part[0] != index))
        for kind, parts in order
    )
    return tuple(operation for operation in left if operation.parts)


def _placed(machine: Machine, order: Order, moved: Operation) -> Iterator[Order]:
    sort = _sort(machine, moved)
    for number, operation in enumerate(order):
        if _sort(machine, operation) == sort:
            yield (*order[:number], _joined(operation, moved.parts), *order[number + 1 :])
    gathers = sum(operation.kind == "gather" for operation in order)
    for place in range(gathers + 1) if moved.kind == "gather" else range(gathers, len(order) + 1):
        yield (*order[:place], moved, *order[place:])


def _sort(machine: Machine, operation: Operation) -> tuple[str, str, str]:
    index = operation.parts[0].parameter
    return operation.kind, machine.placements[index], machine.parameters[index].dtype


def _with(order: Order, number: int, parts: tuple[Part, ...]) -> Order:
    return (*order[:number], Operation(order[number].kind, parts), *order[number + 1 :])


def _joined(operation: Operation, more: Sequence[Part]) -> Operation:
    parts: list[Part] = []
    for part in sorted((*operation.parts, *more)):
        if parts and parts[-1].parameter == part.parameter and parts[-1].stop == part.start:
            part = Part(part.parameter, parts.pop().start, part.stop)
        parts.append(part)
    return Operation(operation.kind, tuple(parts))
