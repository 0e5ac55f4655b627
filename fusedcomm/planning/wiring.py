"""The codecs and the route that a plan records. With them, every replay rounds the same way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..codecs.specs import EXACT, SPECS
from .fields import PlanError, items, one_of, record, whole, wrong
from .operation import REDUCTIONS, Operation, Part
from .profile import MAX_PARAMETERS, Parameter


class Codecs(NamedTuple):
    """The names of the codecs of one parameter's reductions, and of its gathers."""

    gradients: str = EXACT.name
    weights: str = EXACT.name

    def of(self, kind: str) -> str:
        return self.gradients if kind in REDUCTIONS else self.weights


class Routing(NamedTuple):
    """Which ranks reduce together first, and which hold one copy of the shards. None is all."""

    ranks_per_node: int | None = None
    shard_ranks: int | None = None


def checked_routing(given: object) -> Routing | None:
    """From a `Routing`, or from its JSON object."""
    if given is None:
        return None
    if isinstance(given, Routing):
        given = given._asdict()
    sizes = record(given, "route", (), Routing._fields)
    present = {key: size for key, size in sizes.items() if size is not None}
    return Routing(**{key: whole(size, f"route: {key}", 1) for key, size in present.items()})


def checked_codecs(
    given: object,
    parameters: Sequence[Parameter],
    placements: Sequence[str],
    operations: Sequence[Operation],
    route: Routing | None,
) -> tuple[Codecs, ...]:
    """One entry for each parameter, or none. What no operation carries is set to exact."""
    codecs = items(given, "codecs", MAX_PARAMETERS)
    if not codecs:
        return ()
    if len(codecs) != len(parameters) or not all(isinstance(each, Codecs) for each in codecs):
        raise wrong("codecs", f"Codecs for each of the {len(parameters)} parameters", codecs)
    names = []
    for number, (kind, parts) in enumerate(operations):
        what, index = f"operation {number}: codec", parts[0].parameter
        spec = SPECS[one_of(codecs[index].of(kind), what, SPECS)]
        if any(codecs[part.parameter].of(kind) != spec.name for part in parts):
            raise PlanError(f"{what}: expected one for all its parameters")
        if spec != EXACT and (dtype := parameters[index].dtype) not in spec.dtypes:
            raise wrong(what, f"one that takes {dtype}", spec.name)
        copied = placements[index] == "optimizer" and not (route and route.shard_ranks)
        if kind not in REDUCTIONS and spec != EXACT and not (spec.quantizes and copied):
            raise wrong(what, f"{EXACT.name!r} for this {kind}", spec.name)
        names.append(spec.name)
    return by_parameter(names, operations, parameters)


def by_parameter(
    names: Sequence[Any], operations: Sequence[Operation], parameters: Sequence[Parameter]
) -> tuple[Codecs, ...]:
    """From the codec of each operation. Those that carry parts of one tensor must agree."""
    found: list[dict[str, str]] = [{} for _ in parameters]
    for number, (name, (kind, parts)) in enumerate(zip(names, operations)):
        what, field = f"operation {number}: codec", "gradients" if kind in REDUCTIONS else "weights"
        for index, _, _ in parts:
            if (earlier := found[index].setdefault(field, one_of(name, what, SPECS))) != name:
                raise wrong(what, f"{earlier!r}, like the rest of {parameters[index].name!r}", name)
    return tuple(Codecs(**each) for each in found)


def split_by_codec(operations: Sequence[Operation], codecs: Sequence[Codecs]) -> list[Operation]:
    """In place of each operation, one for each of its codecs."""
    split: list[Operation] = []
    for kind, parts in operations:
        groups: dict[str, list[Part]] = {}
        for part in parts:
            groups.setdefault(codecs[part.parameter].of(kind), []).append(part)
        split += (Operation(kind, tuple(group)) for group in groups.values())
    return split


def contradiction(name: str, planned: str, asked: str) -> str:
    """The message for a `wire_dtype` that is not the plan's."""
    return (
        f"wire_dtype: the plan sends the gradient of {name!r} as {planned}, not as {asked}. Leave "
        "wire_dtype out, or make a new plan with it."
    )
