"""What a training step costs: the parameters, when compute touches them, and the link."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ..codecs import specs
from ..units import format_bytes
from . import files
from .fields import PlanError, amount, items, one_of, record, whole, wrong

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
MAX_PARAMETERS = 100_000
MOST_ROWS = 0.6  # A plan takes a table by rows up to this share of them.
_HEAPS = 0.7  # Distinct ids grow as about this power of all ids, in text as under Zipf's law.


def _assign(frozen: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


@dataclass(frozen=True)
class Parameter:
    """Times are seconds of compute, with no waiting in them.

    `needed` and `released` run from the start of the forward pass to the first and the last use;
    None is until the next layer is needed. `ready` runs from the start of backward until the
    gradient is complete. Parameters with the same `layer` >= 0 must be whole together.

    `rows` is for an embedding table: the share of its rows that the ranks look up in a step. Only
    those travel. If the table is `tied` to a head, the head's part travels too, early and in full.
    `wire` names the codec of its gradient, where that is not the one of the whole profile.
    """

    name: str
    numel: int
    dtype: str
    itemsize: int
    needed: float
    ready: float
    layer: int = -1
    trainable: bool = True
    released: float | None = None
    rows: float | None = None
    tied: bool = False
    wire: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise wrong("a parameter's name", "text", self.name)
        try:
            if not isinstance(self.dtype, str) or not self.dtype.isidentifier():
                raise wrong("dtype", "a name such as 'float32'", self.dtype)
            for name in ("trainable", "tied"):
                if not isinstance(getattr(self, name), bool):
                    raise wrong(name, "true or false", getattr(self, name))
            if self.rows is not None and amount(self.rows, "rows") > 1:
                raise wrong("rows", "a share of at most 1", self.rows)
            if self.wire is not None:
                one_of(self.wire, "wire", specs.SPECS)
            _assign(
                self,
                numel=whole(self.numel, "numel"),
                itemsize=whole(self.itemsize, "itemsize", 1),
                needed=amount(self.needed, "needed"),
                ready=amount(self.ready, "ready"),
                layer=whole(self.layer, "layer", -1),
                released=None if self.released is None else amount(self.released, "released"),
            )
        except PlanError as error:
            raise PlanError(f"parameter {self.name!r}: {error}") from None

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    def to_json(self) -> dict[str, Any]:
        """Without the fields of version 3 that it does not need."""
        unused = [key for key in _SINCE_3 if getattr(self, key) is getattr(Parameter, key)]
        return {key: value for key, value in vars(self).items() if key not in unused}


@dataclass(frozen=True)
class Link:
    """A collective over a whole buffer of n bytes takes `latency + n / bytes_per_second`."""

    latency: float
    bytes_per_second: float

    def __post_init__(self) -> None:
        rate = amount(self.bytes_per_second, "bytes_per_second", 1e-3)
        _assign(self, latency=amount(self.latency, "latency"), bytes_per_second=rate)

    def seconds(self, nbytes: float) -> float:
        return self.latency + nbytes / self.bytes_per_second


# A world of one sends nothing.
_NO_LINK = Link(0.0, 2.0**62)


@dataclass(frozen=True)
class Profile:
    """`parameters` are in forward order, and `optimizer_seconds` is an unsharded step.

    `links` hold at `world` ranks. `launch_seconds` is what each operation costs the training
    thread. Floats wider than `wire_itemsize` are reduced at that width: 1 is int8 and 0.5 int4.
    `optimizer_copies` is the size of the optimizer's state in copies of the weights, and only
    affects predicted memory.

    `master_itemsize` is for `param_dtype`: the width at which narrower floats that are placed as
    "parameters" keep their shards and state. Narrower floats are reduced at any `wire_itemsize`.
    A loop that `clips` needs the norm of every average before it steps, and `passes` counts those
    of a step, of which only the last sends its gradients. `other_seconds` is the rest of the loop.

    Where transfers take their time from compute, as on a CPU, the last three fields say how much:
    for a plain copy, for a quantizing codec's work, and for carrying a byte through an all-reduce.
    """

    parameters: tuple[Parameter, ...]
    forward_seconds: float
    backward_seconds: float
    optimizer_seconds: float
    world: int
    links: dict[str, Link]
    launch_seconds: float = 0.0
    wire_itemsize: float | None = None
    optimizer_copies: float = 2.0
    master_itemsize: int | None = None
    clips: bool = False
    passes: int = 1
    other_seconds: float = 0.0
    seconds_per_copied_byte: float = 0.0
    seconds_per_coded_byte: float = 0.0
    seconds_per_sent_byte: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.links, dict) or not self.links:
            raise wrong("links", f"a link for any of {', '.join(COLLECTIVES)}", self.links)
        for name, link in self.links.items():
            one_of(name, "links", COLLECTIVES)
            if not isinstance(link, Link):
                raise wrong(f"links[{name!r}]", "a Link", link)
        _assign(
            self,
            parameters=checked_parameters(self.parameters),
            world=whole(self.world, "world", 1),
            passes=whole(self.passes, "passes", 1),
            links={name: self.links[name] for name in COLLECTIVES if name in self.links},
            **{name: amount(getattr(self, name), name) for name in _AMOUNTS},
        )
        if not isinstance(self.clips, bool):
            raise wrong("clips", "true or false", self.clips)
        if self.wire_itemsize not in (None, specs.INT4.itemsize):
            _assign(self, wire_itemsize=whole(self.wire_itemsize, "wire_itemsize", 1))
        if self.master_itemsize is not None:
            _assign(self, master_itemsize=whole(self.master_itemsize, "master_itemsize", 1))

    @property
    def compute_seconds(self) -> float:
        passes = (self.forward_seconds + self.backward_seconds) * self.passes
        return passes + self.optimizer_seconds + self.other_seconds

    def link(self, collective: str) -> Link:
        """One that was not measured follows from another: an all-reduce is two of the others."""
        if self.world == 1:
            return _NO_LINK
        name = collective if collective in self.links else min(self.links)
        factor = (1 + (collective == "all_reduce")) / (1 + (name == "all_reduce"))
        return _scaled(self.links[name], factor, factor)

    def reduced_itemsize(self, parameter: Parameter) -> float:
        """The width at which its gradient travels."""
        codec = self.codec_of(parameter)
        if codec.width is None or "float" not in parameter.dtype:
            return parameter.itemsize
        if codec.quantizes and not self.is_quantized(parameter):
            return parameter.itemsize
        return min(self.kept_itemsize(parameter), codec.width)

    @property
    def codec(self) -> specs.CodecSpec:
        return specs.of_itemsize(self.wire_itemsize)

    def codec_of(self, parameter: Parameter) -> specs.CodecSpec:
        return specs.SPECS[parameter.wire] if parameter.wire else self.codec

    def is_quantized(self, parameter: Parameter) -> bool:
        """Whether its gradient is. The few bytes of exact tensors are not told apart."""
        codec = self.codec_of(parameter)
        return codec.quantizes and parameter.dtype in codec.dtypes

    def kept_itemsize(self, parameter: Parameter) -> int:
        """The width of its shard, if it is placed as "parameters"."""
        narrowed = self.master_itemsize if "float" in parameter.dtype else None
        return max(parameter.itemsize, narrowed or 0)

    def at_world(self, world: int | None) -> "Profile":
        """As in recursive halving: bytes sent grow as (n - 1) / n, and latency as log2(n)."""
        if world is None or (world := whole(world, "world", 1)) == self.world:
            return self
        if world == 1:
            return replace(self, world=1)
        if self.world == 1:
            raise PlanError(f"a profile of one rank has no link to predict {world} ranks from")
        rounds = math.log2(world) / math.log2(self.world)
        sent = (1 - 1 / world) / (1 - 1 / self.world)
        links = {name: _scaled(link, rounds, sent) for name, link in self.links.items()}
        per_byte = self.seconds_per_sent_byte * sent
        return replace(self.with_ranks(world), links=links, seconds_per_sent_byte=per_byte)

    def with_ranks(self, world: int) -> "Profile":
        """With the same links, and with the rows that so many ranks would look up."""
        growth = (world / self.world) ** _HEAPS
        parameters = (
            replace(p, rows=min(p.rows * growth, 1.0)) if p.rows else p for p in self.parameters
        )
        return replace(self, world=world, parameters=tuple(parameters))

    def at_speed(self, seconds: float) -> "Profile":
        """With forward and backward scaled alike to take `seconds` together."""
        if not (now := self.forward_seconds + self.backward_seconds):
            raise PlanError("this profile has no compute time to scale")
        k = amount(seconds, "seconds") / now
        parameters = tuple(
            replace(
                p, needed=p.needed * k, ready=p.ready * k, released=p.released and p.released * k
            )
            for p in self.parameters
        )
        forward, backward = self.forward_seconds * k, self.backward_seconds * k
        return replace(
            self, parameters=parameters, forward_seconds=forward, backward_seconds=backward
        )

    def to_json(self) -> dict[str, Any]:
        """In the oldest version that can hold it."""
        plain = all(getattr(self, name) == getattr(Profile, name) for name in _SINCE_2)
        newest = need_version_3(self.parameters) or self.codec == specs.INT4
        version = 3 if newest else 1 if plain else 2
        document = files.header("profile", version) | vars(self)
        for name in _SINCE_2 if plain else [each for each in _COSTS if not getattr(self, each)]:
            del document[name]
        document["links"] = {name: dict(vars(link)) for name, link in self.links.items()}
        document["parameters"] = [p.to_json() for p in document.pop("parameters")]
        return document

    @classmethod
    def from_json(cls, document: object) -> "Profile":
        names = [field.name for field in fields(cls)]
        found = record(files.body(document, "profile"), "profile", names[:6], names[6:])
        links = {}
        for name, link in record(found["links"], "links", (), COLLECTIVES).items():
            links[name] = Link(**record(link, f"link {name}", ("latency", "bytes_per_second")))
        found.update(links=links, parameters=parameters_from_json(found["parameters"]))
        return cls(**found)

    def save(self, path: files.Path) -> None:
        files.save(path, self.to_json())

    @classmethod
    def load(cls, path: files.Path) -> "Profile":
        return files.load(path, cls.from_json)

    def __str__(self) -> str:
        frozen = sum(not p.trainable for p in self.parameters)
        lines = [
            f"Profile of {len(self.parameters)} parameters"
            + (f" ({frozen} frozen)" if frozen else "")
            + f", {format_bytes(sum(p.nbytes for p in self.parameters))}, world size {self.world}",
            f"  forward {self.forward_seconds * 1e3:.1f} ms, "
            f"backward {self.backward_seconds * 1e3:.1f} ms, "
            f"optimizer {self.optimizer_seconds * 1e3:.1f} ms, "
            f"launch {self.launch_seconds * 1e6:.0f} us per operation",
        ]
        for name, link in self.links.items():
            rate = format_bytes(link.bytes_per_second)
            lines.append(f"  {name:<14}  {link.latency * 1e6:.0f} us + {rate}/s")
        if self.wire_itemsize is not None:
            lines.append(f"  gradients travel as {wire_name(self.wire_itemsize)}")
        for wire, count in Counter(p.wire for p in self.parameters if p.wire).items():
            lines.append(f"  parameters on another wire, {wire}: {count}")
        if tables := [p for p in self.parameters if p.rows]:  # A sparse one has no figure.
            share = sum((p.rows or 0) * p.nbytes for p in tables) / sum(p.nbytes for p in tables)
            lines.append(f"  {share:.1%} of the rows of {len(tables)} embedding table(s) travel")
        if self.clips:
            lines.append("  the loop clips")
        if self.passes > 1:
            lines.append(f"  the loop accumulates {self.passes} passes")
        return "\n".join(lines)


def without_costs(profile: Profile) -> Profile:
    costs: dict[str, Any] = dict.fromkeys(_COSTS, 0.0)
    return replace(profile, **costs)


def as_for_peers(profile: Profile) -> Profile:
    """As DDP and FSDP2 would run it: every gradient travels in full, and as it is."""
    dense = (p if p.rows is None else replace(p, rows=None, tied=False) for p in profile.parameters)
    return on_wire(replace(profile, parameters=tuple(dense)), None)


def on_wire(profile: Profile, itemsize: float | None) -> Profile:
    """With one wire for all parameters."""
    parameters = (replace(p, wire=None) if p.wire else p for p in profile.parameters)
    return replace(profile, parameters=tuple(parameters), wire_itemsize=itemsize)


def by_rows(parameters: Sequence[Parameter], placements: Sequence[str]) -> list[int]:
    """The tables that travel by rows under these placements."""
    if "parameters" in placements:
        return []
    return [
        index
        for index, (p, how) in enumerate(zip(parameters, placements))
        if p.rows is not None and (how == "none" or (how == "optimizer" and not p.tied))
    ]


def need_version_3(parameters: Sequence[Parameter]) -> bool:
    return any(p.rows is not None or p.tied or p.wire for p in parameters)


def wire_name(itemsize: float) -> str:
    codec = specs.of_itemsize(itemsize)
    return codec.name if codec.quantizes else f"{8 * itemsize}-bit floats"


_COSTS = (
    "other_seconds",
    "seconds_per_copied_byte",
    "seconds_per_coded_byte",
    "seconds_per_sent_byte",
)
_SINCE_3 = ("rows", "tied", "wire")
_SINCE_2 = ("master_itemsize", "clips", "passes", *_COSTS)
_AMOUNTS = (
    "forward_seconds",
    "backward_seconds",
    "optimizer_seconds",
    "launch_seconds",
    "optimizer_copies",
    *_COSTS,
)


def checked_profile(profile: object) -> Profile:
    if not isinstance(profile, Profile):
        raise wrong("profile", "a Profile, such as Profile.load(path) returns", profile)
    return profile


def checked_parameters(given: object) -> tuple[Parameter, ...]:
    parameters = items(given, "parameters", MAX_PARAMETERS)
    names = set()
    itemsizes: dict[str, int] = {}
    for p in parameters:
        if not isinstance(p, Parameter):
            raise wrong("parameters", "a Parameter", p)
        if p.name in names:
            raise PlanError(f"parameter {p.name!r} is listed twice")
        if itemsizes.setdefault(p.dtype, p.itemsize) != p.itemsize:
            raise PlanError(
                f"parameter {p.name!r}: itemsize {p.itemsize} differs from the "
                f"{itemsizes[p.dtype]} of the other {p.dtype} parameters"
            )
        names.add(p.name)
    return parameters


def parameters_from_json(given: object) -> tuple[Parameter, ...]:
    names = [field.name for field in fields(Parameter)]
    return tuple(
        Parameter(**record(entry, f"parameter {index}", names[:6], names[6:]))
        for index, entry in enumerate(items(given, "parameters", MAX_PARAMETERS))
    )


def _scaled(link: Link, latency: float, sent: float) -> Link:
    return Link(link.latency * latency, min(link.bytes_per_second / sent, 2.0**62))
