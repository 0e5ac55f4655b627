"""Small changes to an order, for a local search. A changed order may be illegal."""

from collections.abc import Iterator, Sequence

from .operation import ALIGNMENT, Operation, Part
from .profile import Parameter

Order = tuple[Operation, ...]


def merges(parameters: Sequence[Parameter], order: Order) -> Iterator[Order]:
    """Join each operation with the next one like it, in the place of either. Small ones first."""
    pairs = []
    previous: dict[tuple[str, str], int] = {}
    sizes = [sum(stop - start for _, start, stop in parts) for _, parts in order]
    for later, operation in enumerate(order):
        sort = _sort(parameters, operation)
        if sort in previous:
            pairs.append((sizes[previous[sort]] + sizes[later], previous[sort], later))
        previous[sort] = later
    for _, earlier, later in sorted(pairs):
        joined = _joined(order[earlier], order[later].parts)
        between = order[earlier + 1 : later]
        yield (*order[:earlier], *between, joined, *order[later + 1 :])
        if between:
            yield (*order[:earlier], joined, *between, *order[later + 1 :])


def changes(parameters: Sequence[Parameter], order: Order, sharded: bool) -> Iterator[Order]:
    """Every move of an operation, a part or a piece of one, to any place or any other operation."""
    for number, operation in enumerate(order):
        yield from _placed(parameters, (*order[:number], *order[number + 1 :]), operation)
    for number, (kind, parts) in enumerate(order):
        runs = [(i, i + 1) for i in range(len(parts))] if len(parts) > 1 else []
        runs += [run for i in range(2, len(parts) - 1) for run in ((0, i), (i, len(parts)))]
        for start, stop in runs:
            rest = _with(order, number, parts[:start] + parts[stop:])
            yield from _placed(parameters, rest, Operation(kind, parts[start:stop]))
    if sharded:
        yield from _keeping(parameters, order)
    for number, (kind, parts) in enumerate(order):
        for position, (index, start, stop) in enumerate(parts):
            for share in (0.5, 0.2, 0.8, 0.05):
                cut = start + int(share * (stop - start)) // ALIGNMENT * ALIGNMENT
                if start < cut:
                    left = (*parts[:position], Part(index, cut, stop), *parts[position + 1 :])
                    piece = Operation(kind, (Part(index, start, cut),))
                    yield from _placed(parameters, _with(order, number, left), piece)


def _keeping(parameters: Sequence[Parameter], order: Order) -> Iterator[Order]:
    """Keep one more parameter whole, one fewer, or one instead of another."""
    regathered = sorted({part[0] for kind, parts in order if kind == "regather" for part in parts})
    kept = [i for i, p in enumerate(parameters) if p.numel and i not in regathered]
    orders = [_without_regather(order, index) for index in regathered]
    yield from orders
    for fewer in (order, *orders):
        for index in kept:
            again = Operation("regather", (Part(index, 0, parameters[index].numel),))
            yield from _placed(parameters, fewer, again)


def _without_regather(order: Order, index: int) -> Order:
    left = (
        Operation(kind, tuple(part for part in parts if kind != "regather" or part[0] != index))
        for kind, parts in order
    )
    return tuple(operation for operation in left if operation.parts)


def _placed(parameters: Sequence[Parameter], order: Order, moved: Operation) -> Iterator[Order]:
    sort = _sort(parameters, moved)
    for number, operation in enumerate(order):
        if _sort(parameters, operation) == sort:
            yield (*order[:number], _joined(operation, moved.parts), *order[number + 1 :])
    gathers = sum(operation.kind == "gather" for operation in order)
    for place in range(gathers + 1) if moved.kind == "gather" else range(gathers, len(order) + 1):
        yield (*order[:place], moved, *order[place:])


def _sort(parameters: Sequence[Parameter], operation: Operation) -> tuple[str, str]:
    return operation.kind, parameters[operation.parts[0].parameter].dtype


def _with(order: Order, number: int, parts: tuple[Part, ...]) -> Order:
    return (*order[:number], Operation(order[number].kind, parts), *order[number + 1 :])


def _joined(operation: Operation, more: Sequence[Part]) -> Operation:
    parts: list[Part] = []
    for part in sorted((*operation.parts, *more)):
        if parts and parts[-1].parameter == part.parameter and parts[-1].stop == part.start:
            part = Part(part.parameter, parts.pop().start, part.stop)
        parts.append(part)
    return Operation(operation.kind, tuple(parts))
