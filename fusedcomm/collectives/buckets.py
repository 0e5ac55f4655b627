"""Cuts a list of tensors into bounded buckets, and sends them with a few in flight at a time."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from ..buffers import layout
from ..codecs.base import Codec, Payload, Ranges, Reducer, Tensors
from ..codecs.cast import EXACT, CastReducer
from ..transport import alignment
from ..transport.collective import Backend, Finish
from ..transport.routes import Route

Traits = tuple[tuple[torch.Size, torch.dtype, torch.device], ...]

# While one bucket travels, the next is packed or the last unpacked. gloo needs a round trip to
# begin one, which a third hides. A size that the user gave bounds memory at twice that.
_IN_FLIGHT, _IN_FLIGHT_BY_DEFAULT_ON_CPU = 2, 3
_PLANS_KEPT = 32


class Bucket(NamedTuple):
    """Ranges of the tensors at `indices`, which one collective carries."""

    indices: list[int]
    ranges: Ranges
    reducer: Reducer
    in_flight: int

    @property
    def exact(self) -> CastReducer:
        """Its reducer, for a bucket that was planned without a codec."""
        assert isinstance(self.reducer, CastReducer)
        return self.reducer


def default_bucket_bytes(device: torch.device) -> int:
    """On the CPU, small enough to stay in cache; on a GPU, large enough to hide the launches."""
    return 2 << 20 if device.type == "cpu" else 64 << 20


@functools.lru_cache(maxsize=_PLANS_KEPT)
def plan_buckets(
    traits: Traits,
    bucket_bytes: int | None = None,
    codec: Codec = EXACT,
    op: str = "sum",
    rank: int = 0,
    world: int = 1,
) -> list[Bucket]:
    """The cuts depend on sizes and dtypes alone, never on strides, so all ranks make the same."""
    lanes: dict[tuple[torch.dtype, torch.device], list[layout.Span]] = {}
    for index, (shape, dtype, device) in enumerate(traits):
        if shape.numel():
            lanes.setdefault((dtype, device), []).append((index, 0, shape.numel()))
    buckets = []
    for (dtype, device), spans in lanes.items():
        most = max((bucket_bytes or default_bucket_bytes(device)) // dtype.itemsize, 1)
        by_default_on_cpu = bucket_bytes is None and device.type == "cpu"
        in_flight = _IN_FLIGHT_BY_DEFAULT_ON_CPU if by_default_on_cpu else _IN_FLIGHT
        for part in _cut(spans, most, dtype, device):
            indices, part = part.renumbered()
            if not indices:  # A bucket smaller than the alignment may have only padding.
                continue
            own = tuple((i, at, at + length) for i, at, length, _ in part.segments if i >= 0)
            ranges = Ranges(tuple(traits[index][0] for index in indices), own, dtype, device, op)
            reducer = codec.reducer(ranges, Route(rank, world))
            buckets.append(Bucket(indices, ranges, reducer, in_flight))
    return buckets


def all_reduce_buckets(
    buckets: list[Bucket], tensors: Tensors, backends: Mapping[torch.device, Backend]
) -> None:
    """Reduce in place. A tensor that is None counts as zeros."""
    _run(buckets, tensors, backends, lambda bucket, own: bucket.reducer.start(own))


def broadcast_buckets(
    buckets: list[Bucket],
    tensors: Tensors,
    backends: Mapping[torch.device, Backend],
    root: int,
    is_source: bool,
) -> None:
    _run(buckets, tensors, backends, lambda each, own: each.exact.broadcast(own, root, is_source))


def _cut(
    spans: Sequence[layout.Span], most: int, dtype: torch.dtype, device: torch.device
) -> list[layout.Layout]:
    """A large tensor travels by itself, so that it need not be copied."""
    small, parts = [span for span in spans if 2 * span[2] < most], []
    for group in [small, *([span] for span in spans if 2 * span[2] >= most)]:
        joined = layout.in_order(group, layout.alignment(dtype.itemsize))
        bounds = alignment.even_bounds(joined.numel, most, dtype.itemsize, device.type)
        parts += [joined.window(start, stop) for start, stop in pairwise(bounds) if start < stop]
    return parts


def _run(
    buckets: list[Bucket],
    tensors: Tensors,
    backends: Mapping[torch.device, Backend],
    pack: Callable[[Bucket, Tensors], Payload],
) -> None:
    """All memory belongs to the current stream, which waits for each collective before the memory
    is dropped. So no event is needed here.
    """
    flying: deque[tuple[Finish, Payload, Tensors]] = deque()

    def finish() -> None:
        arrive, payload, own = flying.popleft()
        arrive()
        payload.unpack(own, None)

    def start(bucket: Bucket) -> None:
        payload = pack(bucket, own := [tensors[index] for index in bucket.indices])
        flying.append((backends[bucket.ranges.device].start(payload.collective), payload, own))

    with torch.inference_mode():
        for bucket in buckets:
            while len(flying) >= bucket.in_flight:
                finish()
            start(bucket)
        while flying:
            finish()
