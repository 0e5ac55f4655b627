"""A plan: which parameters travel together or in pieces, and in which order."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from ..units import format_bytes
from . import files, placement, rules, wiring
from .draw import draw
from .fields import PlanError, items, record, whole, wrong
from .operation import KINDS, Operation, Part, describe
from .placement import Shard
from .profile import (
    MAX_PARAMETERS,
    Parameter,
    Profile,
    by_rows,
    checked_parameters,
    checked_profile,
    need_version_3,
    parameters_from_json,
)
from .wiring import Codecs, Routing

__all__ = ["Operation", "Part", "Plan", "PlanError"]

MAX_OPERATIONS = 1_000_000


@dataclass(frozen=True, repr=False)
class Plan:
    """An ordered list of operations. Only a legal one can be made.

    `parameters` are those of the profile that it was made for. Their times are kept for the order
    that they give, which the deadlock and memory rules depend on. `shard` is the placement that
    they all have, or "mixed", and only then must `placements` be given. Where a loop that clips
    has its all-reduces cut in halves, the first `unhalved` of them stay in one piece.

    A plan that training has made also records each parameter's `codecs`, and the `route`. One
    without them leaves those to the arguments of fc.parallelize.
    """

    shard: str
    parameters: tuple[Parameter, ...]
    operations: tuple[Operation, ...]
    memory_limit_bytes: int | None = None
    placements: tuple[str, ...] = ()
    unhalved: int = 0
    codecs: tuple[Codecs, ...] = ()
    route: Routing | None = None

    def __post_init__(self) -> None:
        parameters = checked_parameters(self.parameters)
        placements = _checked_placements(self.shard, self.placements, parameters)
        shard = placement.mode_of(placements, self.shard)
        operations = items(self.operations, "operations", MAX_OPERATIONS)
        vars(self).update(
            shard=shard,
            parameters=parameters,
            placements=placements,
            operations=tuple(_checked(entry, number) for number, entry in enumerate(operations)),
            memory_limit_bytes=rules.checked_limit(shard, placements, self.memory_limit_bytes),
            unhalved=whole(self.unhalved, "unhalved"),
            route=wiring.checked_routing(self.route),
        )
        self.check()
        vars(self)["codecs"] = wiring.checked_codecs(
            self.codecs, parameters, placements, self.operations, self.route
        )

    @classmethod
    def random(
        cls,
        profile: Profile,
        seed: int = 0,
        *,
        shard: Shard = "none",
        memory_limit_bytes: int | None = None,
    ) -> "Plan":
        """Fuses, partitions or leaves each parameter per kind, and picks a random legal order."""
        parameters = checked_profile(profile).parameters
        mode, placements, limit = rules.checked_mode(shard, memory_limit_bytes, parameters)
        seed = seed if type(seed) is int else whole(seed, "seed")
        operations = tuple(draw(parameters, seed, placements, limit))
        return cls(mode, parameters, operations, limit, placements)

    @cached_property
    def fingerprint(self) -> str:
        """Covers everything that a runtime acts on, and so not the times."""
        model = [(p.name, p.numel, p.dtype, p.trainable, p.layer) for p in self.parameters]
        shard = self.placements if self.shard == "mixed" else self.shard
        facts: list[object] = [shard, self.memory_limit_bytes, model, self.operations]
        if self.unhalved:
            facts.append(self.unhalved)
        if self.codecs or self.route:
            facts += [self.codecs, self.route]
        if tables := [(p.name, p.tied) for p in self.parameters if p.rows is not None]:
            facts.append(tables)
        text = json.dumps(facts)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def check(self, profile: Profile | None = None) -> None:
        """With a profile: that it is of the same model, and that the rules hold in its order."""
        parameters = self.parameters if profile is None else self.arrange(profile)
        rules.check(self.placements, parameters, self.operations, self.memory_limit_bytes)

    def arrange(self, profile: Profile) -> tuple[Parameter, ...]:
        """The profile's parameters, once they are known to be the plan's, in the same order."""
        theirs = checked_profile(profile).parameters
        if theirs is not self.parameters:
            self.check_model((p.name, p.numel, p.dtype, p.trainable) for p in theirs)
            for position, (own, other) in enumerate(zip(self.parameters, theirs)):
                if own.name != other.name:
                    raise PlanError(
                        f"the plan is for another forward order: parameter {position} is "
                        f"{own.name!r} in the plan, but {other.name!r} in the profile"
                    )
        return theirs

    def check_model(self, entries: Iterable[tuple[str, int, str, bool]]) -> None:
        """`entries` are (name, numel, dtype, trainable), in any order."""
        unseen = {p.name: p for p in self.parameters}
        start = "the plan is for another model:"
        for name, numel, dtype, trainable in entries:
            p = unseen.pop(name, None)
            if p is None:
                raise PlanError(f"{start} it has no parameter {name!r}")
            for planned, found in (
                (f"has {p.numel} elements", f"has {numel} elements"),
                (f"is {p.dtype}", f"is {str(dtype).removeprefix('torch.')}"),
                (_state(p.trainable), _state(trainable)),
            ):
                if planned != found:
                    raise PlanError(f"{start} {name!r} {planned} in the plan, but {found} here")
        if unseen:
            raise PlanError(f"{start} its parameter {next(iter(unseen))!r} is missing here")

    def nbytes(self, operation: Operation) -> int:
        itemsize = self.parameters[operation.parts[0].parameter].itemsize
        return itemsize * sum(part.stop - part.start for part in operation.parts)

    def to_json(self) -> dict[str, Any]:
        """In the oldest version that can hold it.

        Version 2 has `unhalved` and placements, and version 3 the codecs, the route and tables.
        """
        names = [p.name for p in self.parameters]
        entries = [p.to_json() for p in self.parameters]
        version = 2 if self.shard not in KINDS or self.unhalved else 1
        version = 3 if self.codecs or self.route or need_version_3(self.parameters) else version
        for entry, how in zip(entries, self.placements) if version >= 2 else ():
            entry["placement"] = how
        operations = []
        for kind, parts in self.operations:
            codec = {"codec": self.codecs[parts[0].parameter].of(kind)} if self.codecs else {}
            named = [[names[index], *bounds] for index, *bounds in parts]
            operations.append({"kind": kind, **codec, "parts": named})
        return files.header("plan", version) | {
            "shard": self.shard,
            "memory_limit_bytes": self.memory_limit_bytes,
            **({"unhalved": self.unhalved} if self.unhalved else {}),
            **({"route": self.route._asdict()} if self.route else {}),
            "parameters": entries,
            "operations": operations,
        }

    @classmethod
    def from_json(cls, document: object) -> "Plan":
        keys = ("shard", "parameters", "operations"), ("memory_limit_bytes", "unhalved", "route")
        found = record(files.body(document, "plan"), "plan", *keys)
        entries = found["parameters"]
        placements: list[str] = []
        if isinstance(document, dict) and document["version"] >= 2:
            entries, placements = _without_placements(entries)
            if placements and found["shard"] not in ("mixed", placement.mode_of(placements)):
                raise wrong("shard", repr(placement.mode_of(placements)), found["shard"])
        parameters = checked_parameters(parameters_from_json(entries))
        indices = {p.name: index for index, p in enumerate(parameters)}
        listed = items(found["operations"], "operations", MAX_OPERATIONS)
        operations = tuple(
            _from_json(entry, f"operation {number}", indices) for number, entry in enumerate(listed)
        )
        names = [entry.get("codec") for entry in listed]
        codecs = wiring.by_parameter(names, operations, parameters) if any(names) else ()
        limit, unhalved = found.get("memory_limit_bytes"), found.get("unhalved", 0)
        return cls(
            found["shard"],
            parameters,
            operations,
            limit,
            tuple(placements),
            unhalved,
            codecs,
            found.get("route"),
        )

    def save(self, path: files.Path) -> None:
        files.save(path, self.to_json())

    @classmethod
    def load(cls, path: files.Path) -> "Plan":
        return files.load(path, cls.from_json)

    def __repr__(self) -> str:
        return f"<{self._title()}>"

    def __str__(self) -> str:
        lines = [self._title()]
        digits = len(str(len(self.operations) - 1))
        width = max((len(operation.kind) for operation in self.operations), default=0)
        for number, operation in enumerate(self.operations):
            size = format_bytes(self.nbytes(operation))
            what = describe(self.parameters, operation)
            lines.append(f"  {number:>{digits}}  {operation.kind:<{width}}  {size:>10}  {what}")
        return "\n".join(lines)

    def _title(self) -> str:
        counts = Counter(operation.kind for operation in self.operations)
        facts = [f'shard="{self.shard}"', f"{len(self.parameters)} parameters"]
        if self.shard == "mixed":
            placed = (f'{count} "{how}"' for how, count in Counter(self.placements).items())
            facts[-1] += f" ({', '.join(placed)})"
        facts += [f"{count} {kind}" for kind, count in counts.items()]
        if self.unhalved:
            facts.append(f"{self.unhalved} unhalved")
        if lossy := {each.gradients for each in self.codecs} - {Codecs().gradients}:
            facts.append(f"gradients as {' or '.join(sorted(lossy))}")
        if tables := by_rows(self.parameters, self.placements):
            facts.append(f"{len(tables)} by rows")
        sizes = self.route._asdict().items() if self.route else ()
        facts += [f"{name}={size}" for name, size in sizes if size]
        if self.memory_limit_bytes is not None:
            facts.append(f"memory limit {format_bytes(self.memory_limit_bytes)}")
        return f"Plan {self.fingerprint}: {', '.join(facts)}"


def _checked_placements(
    shard: object, given: object, parameters: tuple[Parameter, ...]
) -> tuple[str, ...]:
    placements = items(given, "placements", MAX_PARAMETERS)
    for how in placements:
        placement.checked(how, "placements")
    if shard == "mixed":
        if len(placements) != len(parameters):
            raise PlanError(
                f'shard="mixed" needs a placement for each of the {len(parameters)} parameters, '
                f"got {len(placements)}"
            )
        return placements
    if len(set(placements)) > 1:
        raise wrong("shard", "'mixed', since the placements differ", shard)
    # The mode overrides uniform placements, which dataclasses.replace carries over.
    return (placement.checked(shard, "shard"),) * len(parameters)


def _without_placements(given: object) -> tuple[list[dict[str, Any]], list[str]]:
    entries, placements = [], []
    for index, entry in enumerate(items(given, "parameters", MAX_PARAMETERS)):
        what = f"parameter {index}"
        found = dict(record(entry, what, ("placement",), [f.name for f in fields(Parameter)]))
        placements.append(placement.checked(found.pop("placement"), f"{what}: placement"))
        entries.append(found)
    return entries, placements


def _state(trainable: bool) -> str:
    return "is trainable" if trainable else "is frozen"


def _checked(entry: object, number: int) -> Operation:
    if type(entry) is Operation and _is_plain(entry):
        return entry
    what = f"operation {number}"
    if not isinstance(entry, Operation) or not isinstance(entry.kind, str):
        raise wrong(what, "an Operation(kind, parts)", entry)
    parts = []
    for part in items(entry.parts, what, MAX_OPERATIONS):
        if not isinstance(part, tuple) or len(part) != 3:
            raise wrong(what, "a Part(parameter, start, stop)", part)
        parts.append(Part(*(whole(value, what) for value in part)))
    return Operation(entry.kind, tuple(parts))


def _is_plain(operation: Operation) -> bool:
    if type(operation.kind) is not str or type(operation.parts) is not tuple:
        return False
    for part in operation.parts:
        if type(part) is not Part:
            return False
        index, start, stop = part
        if not (type(index) is type(start) is type(stop) is int) or (index | start | stop) < 0:
            return False
    return True


def _from_json(entry: object, what: str, indices: dict[str, int]) -> Operation:
    found = record(entry, what, ("kind", "parts"), ("codec",))
    parts = []
    for part in items(found["parts"], what, MAX_OPERATIONS):
        if not isinstance(part, list) or len(part) != 3 or not isinstance(part[0], str):
            raise wrong(what, "a part as [name, start, stop]", part)
        if part[0] not in indices:
            raise PlanError(f"{what}: {part[0]!r} is not among the plan's parameters")
        parts.append(Part(indices[part[0]], part[1], part[2]))
    return Operation(found["kind"], tuple(parts))
