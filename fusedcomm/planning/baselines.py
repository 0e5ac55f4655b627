"""The usual ways of grouping parameters, which a search has to beat."""

from collections.abc import Sequence
from itertools import groupby

from .operation import Operation, Part, fuse, members
from .profile import Parameter

# The values of bucket_cap_mb that count as tuning DDP. None is its default.
BUCKET_CAPS_MB = (None, 0.25, 0.5, 1, 2, 4, 8, 16, 25, 50, 100, 200, 400, 1000)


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
