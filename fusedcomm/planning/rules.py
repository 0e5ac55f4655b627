"""What makes a plan legal. Each refusal names the operation and the rule."""

from collections.abc import Sequence
from itertools import accumulate

from ..units import format_bytes, parse_bytes
from .events import Events
from .fields import PlanError, whole
from .operation import COLLECTIVE, KINDS, REDUCTIONS, Operation, Part, describe, members
from .placement import Placements, mode_of, spread
from .profile import Parameter


def checked_mode(
    shard: object, limit: object, parameters: Sequence[Parameter]
) -> tuple[str, Placements, int | None]:
    """The mode, each parameter's placement, and the memory limit in bytes."""
    placements = spread(shard, parameters)
    mode = mode_of(placements, shard)
    return mode, placements, checked_limit(mode, placements, limit)


def checked_limit(mode: str, placements: Placements, limit: object) -> int | None:
    if limit is not None and mode != "parameters" and "parameters" not in placements:
        other = "a plan that places none so" if mode == "mixed" else f'shard="{mode}"'
        raise PlanError(f'memory_limit_bytes applies to shard="parameters", not to {other}')
    return checked_size(limit, "memory_limit_bytes")


def checked_size(size: object, what: str) -> int | None:
    if isinstance(size, str | float):
        size = parse_bytes(size, what)
    return None if size is None else whole(size, what)


def check(
    placements: Placements,
    parameters: Sequence[Parameter],
    operations: Sequence[Operation],
    limit: int | None,
) -> None:
    for number in range(len(operations)):
        _check_parts(placements, parameters, operations, number)
    for kind in COLLECTIVE:
        if any(kind in KINDS.get(how, ()) for how in set(placements)):
            _check_coverage(placements, parameters, operations, kind)
    check_chain(parameters, operations)
    if "parameters" in placements:
        events = Events(parameters, placements)
        check_limit(events, limit)
        _check_walk(events, operations, limit)


def check_limit(events: Events, limit: int | None) -> None:
    """Refuse a limit that no plan can keep."""
    floor = events.floor()
    if limit is None or max(floor) <= limit:
        return
    sizes = [0] * events.turn
    for event, nbytes in zip(events.need, events.nbytes):
        sizes[event] += nbytes
    if max(sizes) > limit:
        event = sizes.index(max(sizes))
        what = "the largest layer"
        held = [i for i, need in enumerate(events.need) if need == event]
    else:
        event = floor.index(max(floor))
        what = "the parameters that are in use at one time"
        held = [
            i
            for i in range(len(events.nbytes))
            if events.need[i] <= event < events.release[i]
            or events.reneed[i] <= event < events.ready[i]
        ]
    held = sorted((i for i in held if events.nbytes[i]), key=lambda i: -events.nbytes[i])
    names = ", ".join(repr(events.parameters[i].name) for i in held[:3])
    more = f" and {len(held) - 3} more" if len(held) > 3 else ""
    nbytes = sum(events.nbytes[i] for i in held)
    raise PlanError(
        f"memory_limit_bytes={limit} is below {what} ({names}{more}): {nbytes} bytes "
        f"({format_bytes(nbytes)}). The least limit for this model is {max(floor)}"
    )


def check_chain(parameters: Sequence[Parameter], operations: Sequence[Operation]) -> None:
    last = {kind: [-1] * len(parameters) for kind in ("gather", "regather")}
    for number, (kind, parts) in enumerate(operations):
        if kind in last:
            for part in parts:
                last[kind][part.parameter] = number
    gathers = list(accumulate(last["gather"], max))
    regathers = list(accumulate(reversed(last["regather"]), max))[::-1]
    for number, (kind, parts) in enumerate(operations):
        if kind == "regather" and (later := gathers[max(parts).parameter]) > number:
            rule = "chain"
            why = "a regather follows the gathers of its parameters and of all before them"
        elif kind in REDUCTIONS and (later := regathers[min(parts).parameter]) > number:
            rule = "chain"
            why = "a reduction follows the regathers of its parameters and of all after them"
        elif kind in REDUCTIONS and (later := gathers[-1]) > number:
            rule, why = "deadlock", "its gradients need a forward pass, which needs every gather"
        else:
            continue
        detail = f"{why}, but {_name(parameters, operations, later)} comes later"
        raise _broken(parameters, operations, number, rule, detail)


def _check_parts(
    placements: Placements,
    parameters: Sequence[Parameter],
    operations: Sequence[Operation],
    number: int,
) -> None:
    kind, parts = operations[number]
    if kind not in COLLECTIVE:
        raise PlanError(
            f"operation {number} breaks the kind rule: the kinds are {', '.join(COLLECTIVE)}, "
            f"not {kind!r}"
        )
    start = f"operation {number} ({kind}) breaks the"
    if not parts:
        raise PlanError(f"{start} parts rule: it has no parts")
    for index, first, stop in parts:
        if index >= len(parameters):
            raise PlanError(f"{start} parts rule: no parameter {index} among {len(parameters)}")
        p, head = parameters[index], parameters[parts[0].parameter]
        how, heads = placements[index], placements[parts[0].parameter]
        if kind not in KINDS.get(how, ()):
            raise PlanError(
                f'operation {number} breaks the kind rule: {p.name!r} is placed "{how}", which has '
                f"{', '.join(KINDS.get(how, ['no operations']))}, not {kind!r}"
            )
        if how != heads:
            raise PlanError(
                f'{start} placement rule: {head.name!r} is placed "{heads}", but {p.name!r} "{how}"'
            )
        if not first < stop <= p.numel:
            raise PlanError(
                f"{start} parts rule: [{first}:{stop}] is empty or lies outside the {p.numel} "
                f"elements of {p.name!r}"
            )
        if p.dtype != head.dtype:
            raise PlanError(
                f"{start} dtype rule: {head.name!r} is {head.dtype}, but {p.name!r} is {p.dtype}"
            )
        if not p.trainable and (how != "parameters" or kind in REDUCTIONS):
            raise PlanError(f"{start} parts rule: {p.name!r} is frozen")


def _check_coverage(
    placements: Placements,
    parameters: Sequence[Parameter],
    operations: Sequence[Operation],
    kind: str,
) -> None:
    reached = [0] * len(parameters)
    cut = []
    for other, parts in operations:
        if other == kind:
            for part in parts:
                index, start, stop = part
                if start == reached[index] and stop == parameters[index].numel:
                    reached[index] = stop
                else:
                    cut.append(part)
    for index, start, stop in sorted(cut):
        if start < reached[index]:
            raise _twice(
                parameters, operations, kind, Part(index, start, min(stop, reached[index]))
            )
        if start > reached[index]:
            raise _gap(parameters[index], kind, reached[index], start)
        reached[index] = stop
    for index in members(parameters, placements, kind):
        kept = kind == "regather" and not reached[index]
        if reached[index] < parameters[index].numel and not kept:
            raise _gap(parameters[index], kind, reached[index], parameters[index].numel)


def _gap(p: Parameter, kind: str, start: int, stop: int) -> PlanError:
    detail = f"no {kind} covers elements [{start}:{stop}] of {p.name!r}"
    return PlanError(f"the plan breaks the coverage rule: {detail}")


def _twice(
    parameters: Sequence[Parameter], operations: Sequence[Operation], kind: str, twice: Part
) -> PlanError:
    first, second, *_ = (
        number
        for number, operation in enumerate(operations)
        for index, start, stop in operation.parts
        if operation.kind == kind and index == twice.parameter and start <= twice.start < stop
    )
    name = parameters[twice.parameter].name
    detail = f"elements [{twice.start}:{twice.stop}] of {name!r} are also in operation {first}"
    return _broken(parameters, operations, second, "coverage", detail)


def _check_walk(events: Events, operations: Sequence[Operation], limit: int | None) -> None:
    walk = events.walk(operations, limit)
    stuck = len(walk.at)
    if stuck == len(walk.order):
        return
    needed = min(range(stuck, len(walk.order)), key=walk.due.__getitem__)
    other = _name(events.parameters, operations, walk.order[needed])
    if limit is not None and walk.peak_bytes > limit:
        rule = "memory"
        cause = "it" if needed == stuck else f"the later {other}"
        detail = (
            f"when compute needs {cause}, {walk.peak_bytes} bytes of parameters are whole, "
            f"above memory_limit_bytes={limit}"
        )
    else:
        rule, detail = (
            "deadlock",
            f"its gradients wait for compute that waits for the later {other}",
        )
    raise _broken(events.parameters, operations, walk.order[stuck], rule, detail)


def _name(parameters: Sequence[Parameter], operations: Sequence[Operation], number: int) -> str:
    operation = operations[number]
    return f"operation {number} ({operation.kind} of {describe(parameters, operation)})"


def _broken(
    parameters: Sequence[Parameter],
    operations: Sequence[Operation],
    number: int,
    rule: str,
    detail: str,
) -> PlanError:
    return PlanError(f"{_name(parameters, operations, number)} breaks the {rule} rule: {detail}")
