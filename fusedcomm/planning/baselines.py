"""The usual ways of grouping parameters, which a search has to beat."""

from collections.abc import Sequence
from itertools import groupby

from .operation import KINDS, Operation, Part, fuse, members
from .profile import Parameter

# The values of bucket_cap_mb that count as tuning DDP. None is its default.
BUCKET_CAPS_MB = (None, 0.25, 0.5, 1, 2, 4, 8, 16, 25, 50, 100, 200, 400, 1000)


def ddp_buckets(
    parameters: Sequence[Parameter], bucket_cap_mb: float | None = None, kind: str = "all_reduce"
) -> list[Operation]:
    """DDP's buckets once it has rebuilt them in the order in which gradients arrive.

    A bucket closes when it reaches the cap. By default that is 1 MiB for the first bucket of each
    dtype and 25 MiB for the rest.
    """
    first, later = (1, 25) if bucket_cap_mb is None else (bucket_cap_mb, bucket_cap_mb)
    closed = []
    filling: dict[str, list[Part]] = {}
    room: dict[str, float] = {}
    for index in by_readiness(parameters):
        p = parameters[index]
        filling.setdefault(p.dtype, []).append(Part(index, 0, p.numel))
        room[p.dtype] = room.get(p.dtype, first * 2**20) - p.nbytes
        if room[p.dtype] <= 0:
            closed.append(filling.pop(p.dtype))
            room[p.dtype] = later * 2**20
    return [Operation(kind, tuple(parts)) for parts in [*closed, *filling.values()]]


def per_layer(parameters: Sequence[Parameter], shard: str) -> list[Operation]:
    """One operation per layer and kind, each where compute needs it or makes it possible."""
    layers = [
        list(run)
        for _, run in groupby(
            members(parameters, shard, "gather"),
            key=lambda i: parameters[i].layer if parameters[i].layer >= 0 else -1 - i,
        )
    ]
    operations = []
    if shard != "none":
        operations += [one for layer in layers for one in fuse(parameters, "gather", layer)]
    layers.reverse()
    layers.sort(key=lambda layer: max(parameters[index].ready for index in layer))
    for layer in layers:
        operations += fuse(parameters, KINDS[shard][-1], layer)
    return operations


def by_readiness(parameters: Sequence[Parameter]) -> list[int]:
    trained = members(parameters, "none", "all_reduce")
    return sorted(trained, key=lambda index: (parameters[index].ready, -index))
