"""Checks of a submission's arguments."""

import math
import numbers
from collections.abc import Iterable

import torch

from ..buffers import checks, layout
from ..buffers.checks import Keys
from ..buffers.overlap import overlapping_pairs
from ..errors import InputError
from ..transport.collective import Kind
from ..transport.peers import Peers


def check_pairs(
    kind: Kind, shards: list[torch.Tensor], rows: list[torch.Tensor], keys: Keys, peers: Peers
) -> None:
    large, small = ("output", "input") if kind == "all_gather" else ("input", "output")
    if len(rows) != len(shards):
        raise InputError(f"expected one {large} per {small}, so {len(shards)}, got {len(rows)}")
    checks.check_each(rows, keys, written=kind == "all_gather")
    for index, (shard, whole) in enumerate(zip(shards, rows)):
        expected = shard.numel() * peers.world, shard.dtype, shard.device
        got = whole.numel(), whole.dtype, whole.device
        if got != expected:
            raise InputError(
                "{} {}: expected {} elements of {} on {}, got {} of {} on {}".format(
                    large, checks.label(index, keys), *expected, *got
                )
            )
    count = len(shards)
    for first, second in overlapping_pairs([*shards, *rows]):
        if (second < count) if kind == "all_gather" else (first >= count):
            continue  # Both are only read.
        shard, whole = shards[first % count], rows[second % count]
        own = whole.data_ptr() + peers.rank * shard.nbytes
        dense = shard.is_contiguous() and whole.is_contiguous()
        if not (second == first + count and dense and shard.data_ptr() == own):
            raise InputError(
                f"{checks.label(first % count, keys)}: expected an output that overlaps nothing "
                "but this rank's own part of its pair, got one that does"
            )


def read_priority(value: object) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"priority: expected a finite number, got {value!r}")
    return float(value)


def read_weights(values: Iterable[float]) -> tuple[float, ...]:
    weights = list(values) if isinstance(values, Iterable) else values
    layout.weighted_bounds(0, weights)
    return tuple(map(float, weights))
