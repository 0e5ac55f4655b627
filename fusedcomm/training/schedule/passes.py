"""Sorts a plan's operations into the passes of a step, and keeps each pass's place among them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from ...planning.plan import Plan
from ..comm.buckets import Range, apart, plain_buckets
from ..comm.gather import Gather
from ..comm.reduce import Reduce
from ..comm.wires import Wires
from ..params.param import Param


class PassSchedule:
    """The operations of one forward or backward pass, and how far it has got."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose  # Which pass it is, in words for labels and errors.
        self.uses: Counter[Param] = Counter()
        self.follow([])

    def follow(self, operations: Sequence[Gather | Reduce]) -> None:
        """Take up the operations of a new plan."""
        self.operations = operations
        self.restart()
        self.gathers: dict[Param, list[int]] = {}  # The positions of each one's.
        self.reductions: dict[Param, list[int]] = {}
        for position, operation in enumerate(operations):
            positions = self.gathers if isinstance(operation, Gather) else self.reductions
            for param in operation.params:
                positions.setdefault(param, []).append(position)

    def restart(self, purpose: str | None = None) -> None:
        self.next, self.purpose = 0, purpose or self.purpose
        self.uses.clear()

    def advance(self, launch: Callable[[Gather | Reduce, int], bool]) -> None:
        """Offer each operation in turn with its position, until one has to wait."""
        while self.next < len(self.operations) and launch(self.operations[self.next], self.next):
            self.next += 1


class Sorted(NamedTuple):
    """The buckets of a step."""

    after_step: list[list[Range]]  # Gathers of weights that are placed as "optimizer".
    forward: list[list[Range]]
    backward: list[tuple[bool, list[Range]]]  # With whether each is a regather.
    last: int  # The position of the first that waits for the end. See Note [Last reduction].
    unsplit: int  # How many of the plan's all-reduces stay in one piece. See Note [Halves].


def sort(
    plan: Plan | None,
    params: list[Param],
    averaged: list[Param],
    early: bool,
    wires: Wires,
    tables: Mapping[Param, bool],
) -> Sorted:
    """What the plan leaves out goes in plain buckets, after it. See also Note [Off the plan].

    `tables` travel by rows, each with whether it is tied. They are left out, and belong at `last`.
    """
    named = {param.name: param for param in params}
    listed = [named.get(entry.name) for entry in plan.parameters] if plan else []
    after_step, forward, backward = [], [], []
    unhalved, unsplit, tables_at = plan.unhalved if plan and early else 0, 0, inf
    for kind, parts in plan.operations if plan else ():
        ranges = [Range(param, *span) for at, *span in parts if (param := listed[at])]
        if kind == "regather":
            backward.append((True, ranges))
        elif kind != "gather":
            if any(tables.get(part.param) is False for part in ranges):
                tables_at = min(tables_at, len(backward))
            ranges = [each for each in ranges if not (each.param in tables or each.param.sparse)]
            for alike in apart(ranges):
                backward.append((False, alike))
                unsplit += kind == "all_reduce" and unhalved > 0
            unhalved -= kind == "all_reduce"
        elif ranges[0].param.placement == "optimizer":
            after_step.append(ranges)
        else:
            forward.append(ranges)
    reduced = {part.param for gathers, ranges in backward if not gathers for part in ranges}
    rest = [p for p in averaged if p not in reduced and (plan or p.placement != "parameters")]
    rest = [param for param in rest if param not in tables]
    for ranges in plain_buckets(rest, wires):
        backward.append((False, ranges))
        if ranges[0].param.placement == "optimizer":
            after_step.append(ranges)
    if not early:  # Other parameters wait for the end, and must not hold up sharded weights.
        backward.sort(key=lambda entry: entry[1][0].param.placement != "parameters")

    first = next((param for param in (*listed, *rest) if param in reduced or param in rest), None)
    reducing = [at for at, (gathers, _) in enumerate(backward) if not gathers]
    with_first = (at for at in reducing if any(part.param is first for part in backward[at][1]))
    last = int(min(next(with_first, len(backward)), tables_at))
    return Sorted(after_step, forward, backward, last, unsplit)
