"""The usual ways of grouping parameters, which a search has to beat."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ..events import Events
from ..operation import Operation, Part, fuse, members
from ..profile import Parameter

# The values of bucket_cap_mb that count as tuning DDP. None is its default.
BUCKET_CAPS_MB = (None, 0.25, 0.5, 1, 2, 4, 8, 16, 25, 50, 100, 200, 400, 1000)
_BLOCK = re.compile(r"(?:[^.]*\.)*?\d+\.")  # Up to the first number, as in "transformer.h.3.".


def ddp_buckets(
    parameters: Sequence[Parameter],
    bucket_cap_mb: float | None = None,
    kind: str = "all_reduce",
    among: Sequence[int] | None = None,
) -> list[Operation]:
    """DDP's buckets once it has rebuilt them in the order in which gradients arrive.

    A bucket closes when it reaches the cap. By default that is 1 MiB for the first bucket of each
    dtype and 25 MiB for the rest.
    """
    first, later = (1, 25) if bucket_cap_mb is None else (bucket_cap_mb, bucket_cap_mb)
    closed = []
    filling: dict[str, list[Part]] = {}
    room: dict[str, float] = {}
    trained = _trained(parameters) if among is None else among
    for index in sorted(trained, key=lambda i: (parameters[i].ready, -i)):
        p = parameters[index]
        filling.setdefault(p.dtype, []).append(Part(index, 0, p.numel))
        room[p.dtype] = room.get(p.dtype, first * 2**20) - p.nbytes
        if room[p.dtype] <= 0:
            closed.append(filling.pop(p.dtype))
            room[p.dtype] = later * 2**20
    return [Operation(kind, tuple(parts)) for parts in [*closed, *filling.values()]]


def _trained(parameters: Sequence[Parameter]) -> list[int]:
    return members(parameters, ["none"] * len(parameters), "all_reduce")


def per_layer(
    parameters: Sequence[Parameter], kind: str, among: Sequence[int] | None = None
) -> list[Operation]:
    """One operation per layer: gathers in forward order, reductions as their gradients arrive."""
    trained = _trained(parameters) if among is None else among
    runs = groupby(trained, lambda i: parameters[i].layer if parameters[i].layer >= 0 else -1 - i)
    layers = [list(run) for _, run in runs]
    if kind != "gather":
        layers.sort(key=lambda layer: (max(parameters[i].ready for i in layer), -layer[0]))
    return [operation for layer in layers for operation in fuse(parameters, kind, layer)]


def in_blocks(parameters: Sequence[Parameter]) -> list[Parameter]:
    """With a layer for each of FSDP2's usual units: the numbered blocks, and the root."""
    blocks: dict[str, int] = {}
    names = [found[0] if (found := _BLOCK.match(p.name)) else "" for p in parameters]
    return [
        replace(p, layer=blocks.setdefault(name, len(blocks))) for p, name in zip(parameters, names)
    ]


def fsdp2_order(parameters: Sequence[Parameter]) -> tuple[list[Operation], int]:
    """Of parameters `in_blocks`, with the memory limit that lets one block be fetched ahead.

    The root stays whole through backward.
    """
    events = Events(parameters)
    units: dict[int, list[int]] = {}
    for index, p in enumerate(parameters):
        if p.numel:
            units.setdefault(p.layer, []).append(index)
    kept = [own for own in units.values() if not _BLOCK.match(parameters[own[0]].name)]
    blocks = [own for own in units.values() if own not in kept]
    backward, event = [], events.turn
    for own in sorted(blocks, key=lambda own: min(events.reneed[index] for index in own)):
        backward.append((event, 1, fuse(parameters, "regather", own)))
        event = min(events.reneed[index] for index in own)
    for own in units.values():
        if trained := [index for index in own if parameters[index].trainable]:
            event = max(events.ready[index] for index in trained)
            backward.append((event, 0, fuse(parameters, "reduce_scatter", trained)))
    order = [each for own in units.values() for each in fuse(parameters, "gather", own)]
    order += [each for *_, some in sorted(backward, key=lambda entry: entry[:2]) for each in some]
    ahead = max((sum(events.nbytes[index] for index in own) for own in blocks), default=0)
    return order, max(events.floor({index for own in kept for index in own})) + ahead
