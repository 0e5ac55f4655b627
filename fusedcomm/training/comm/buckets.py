"""Buckets: the ranges of parameters that one operation carries."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...buffers import layout
from ...buffers.checks import Checked, Strides
from ...codecs.base import Codec, Ranges, Tensors
from ..params.param import Param
from .wires import Wires

_SMALLEST_BUCKET_BYTES, _LARGEST_BUCKET_BYTES, _BUCKETS = 1 << 20, 32 << 20, 16


class Range(NamedTuple):
    param: Param
    start: int
    stop: int

    @classmethod
    def all_of(cls, param: Param) -> "Range":
        return cls(param, 0, param.numel)


def plain_buckets(params: Sequence[Param], wires: Wires) -> list[list[Range]]:
    """Without a plan: uncut parameters, last first, by dtype, placement, codec and replicas."""
    share = sum(param.nbytes for param in params) // _BUCKETS
    most = min(max(share, _SMALLEST_BUCKET_BYTES), _LARGEST_BUCKET_BYTES)
    buckets: list[list[Range]] = []
    filling: dict[object, tuple[list[Range], int]] = {}
    for param in reversed(params):
        codecs = wires.gradients(param), wires.weights(param)
        kind = param.dtype, param.master_dtype, param.placement, codecs, param.replicas
        bucket, nbytes = filling.get(kind, ([], most))
        if nbytes + param.nbytes > most:
            bucket, nbytes = [], 0
            buckets.append(bucket)
        bucket.append(Range.all_of(param))
        filling[kind] = bucket, nbytes + param.nbytes
    return buckets


def apart(ranges: Sequence[Range]) -> list[list[Range]]:
    """Those that can travel together. A plan knows neither masters nor meshes."""
    kinds: dict[object, list[Range]] = {}
    for each in ranges:
        kinds.setdefault((each.param.master_dtype, each.param.replicas), []).append(each)
    return list(kinds.values())


def members(bucket: Sequence[Range]) -> list[Param]:
    """Its parameters, each once."""
    return list(dict.fromkeys(each.param for each in bucket))


def describe(bucket: Sequence[Range], codec: Codec, shards: int | None) -> Ranges:
    """The bucket as a codec takes it: cut where that allows, within one of `shards` if given."""
    params, count = members(bucket), shards or 1
    first, index = params[0], {param: at for at, param in enumerate(params)}
    align = codec.alignment(first.dtype, first.device)

    def cut(param: Param, element: int) -> int:
        rounded = -(-layout.shard_numel(element, count) // align) * align
        return min(rounded, layout.shard_numel(param.numel, count))

    spans = tuple((index[p], cut(p, start), cut(p, stop)) for p, start, stop in bucket)
    sizes = tuple(torch.Size([layout.shard_numel(param.numel, count)]) for param in params)
    return Ranges(
        tuple(param.shape for param in params), spans, first.dtype, first.device,
        shards=sizes if shards else None, master=first.master_dtype, persistent=True,
    )  # fmt: skip


def located(tensors: Tensors, strides: Strides) -> Checked | None:
    """Vouch for tensors that we have made ourselves, with those strides, if all are there."""
    addresses = [each.data_ptr() for each in tensors if each is not None]
    return Checked(strides, addresses) if len(addresses) == len(tensors) else None


def label_of(verb: str, params: list[Param]) -> str:
    others = f" and {len(params) - 1} more" if len(params) > 1 else ""
    return f"the {verb} of {params[0].name!r}{others}"
