"""The entries of a plan."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .fields import printable
from .profile import Parameter

# The operations of each placement. "local" has none.
KINDS = {
    "none": ("all_reduce",),
    "optimizer": ("gather", "reduce_scatter"),
    "parameters": ("gather", "regather", "reduce_scatter"),
}
COLLECTIVE = {
    "all_reduce": "all_reduce",
    "gather": "all_gather",
    "regather": "all_gather",
    "reduce_scatter": "reduce_scatter",
}
REDUCTIONS = ("all_reduce", "reduce_scatter")
# Search cuts parameters at multiples of this many elements, which keeps partitions aligned.
ALIGNMENT = 64


class Part(NamedTuple):
    """Row-major elements [start, stop) of `plan.parameters[parameter]`."""

    parameter: int
    start: int
    stop: int


class Operation(NamedTuple):
    """One collective, over parts that share a dtype and a placement."""

    kind: str
    parts: tuple[Part, ...]


def members(
    parameters: Sequence[Parameter], placements: Sequence[str], kind: str, only: str | None = None
) -> list[int]:
    """The parameters that operations of this kind carry, or those of them with one placement."""
    carried = {how for how, kinds in KINDS.items() if kind in kinds and only in (None, how)}
    frozen_too = None if kind in REDUCTIONS else "parameters"
    return [
        index
        for index, (p, how) in enumerate(zip(parameters, placements))
        if how in carried and p.numel and (p.trainable or how == frozen_too)
    ]


def fuse(parameters: Sequence[Parameter], kind: str, indices: Iterable[int]) -> list[Operation]:
    """Whole parameters, in one operation per dtype."""
    by_dtype: dict[str, list[Part]] = {}
    for index in indices:
        p = parameters[index]
        by_dtype.setdefault(p.dtype, []).append(Part(index, 0, p.numel))
    return [Operation(kind, tuple(parts)) for parts in by_dtype.values()]


def ranges(
    parameters: Sequence[Parameter], kind: str, batches: Iterable[Iterable[tuple[int, int]]]
) -> list[Operation]:
    """Batches of (parameter, count of elements), in one operation per dtype.

    Of a parameter's counts only one may be no multiple of ALIGNMENT. It gets the last elements.
    """
    operations = []
    taken: dict[int, int] = {}
    for batch in batches:
        counts: dict[int, int] = {}
        for index, count in batch:
            counts[index] = counts.get(index, 0) + count
        by_dtype: dict[str, list[Part]] = {}
        for index in sorted(counts):
            p, count = parameters[index], counts[index]
            start = p.numel - count if count % ALIGNMENT else taken.get(index, 0)
            if not count % ALIGNMENT:
                taken[index] = start + count
            by_dtype.setdefault(p.dtype, []).append(Part(index, start, start + count))
        operations += [Operation(kind, tuple(parts)) for parts in by_dtype.values()]
    return operations


def describe(parameters: Sequence[Parameter], operation: Operation) -> str:
    def name(part: Part) -> str:
        p = parameters[part.parameter]
        cut = "" if part.stop - part.start == p.numel else f"[{part.start}:{part.stop}]"
        return printable(p.name) + cut

    parts = operation.parts
    if len(parts) <= 2:
        return ", ".join(map(name, parts))
    return f"{name(parts[0])}, {len(parts) - 2} more, {name(parts[-1])}"
