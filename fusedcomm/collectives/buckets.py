"""Cuts a list of tensors into bounded buckets, and moves them through a wire in a pipeline."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from ..buffers import layout
from ..buffers.copier import Copier, precompile
from ..buffers.staging import Staging
from ..codecs.int8 import codec
from ..codecs.int8.quantizer import precompile_codes
from ..transport import alignment
from ..transport.collective import Backend, Collective, Finish, Kind, scales
from ..transport.routes import Route, StagedBackend

Traits = tuple[tuple[torch.Size, torch.dtype, torch.device], ...]

# While one bucket travels, the next is packed or the last unpacked. gloo needs a round trip to
# begin one, which a third hides. A size that the user gave bounds memory at twice that.
_IN_FLIGHT, _IN_FLIGHT_BY_DEFAULT_ON_CPU = 2, 3
_PLANS_KEPT = 32


class Bucket(NamedTuple):
    indices: list[int]
    copier: Copier
    dtype: torch.dtype
    device: torch.device
    in_flight: int = _IN_FLIGHT


def default_bucket_bytes(device: torch.device) -> int:
    """On the CPU, small enough to stay in cache; on a GPU, large enough to hide the launches."""
    return 2 << 20 if device.type == "cpu" else 64 << 20


@functools.lru_cache(maxsize=_PLANS_KEPT)
def plan_buckets(traits: Traits, bucket_bytes: int | None) -> list[Bucket]:
    """The cuts depend on sizes and dtypes alone, never on strides, so all ranks make the same."""
    lanes: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for index, (shape, dtype, device) in enumerate(traits):
        if shape.numel():
            lanes.setdefault((dtype, device), []).append(index)
    buckets = []
    for (dtype, device), indices in lanes.items():
        precompile([dtype], dtype, device)
        most = max((bucket_bytes or default_bucket_bytes(device)) // dtype.itemsize, 1)
        align = layout.alignment(dtype.itemsize)
        spans = [(index, 0, traits[index][0].numel()) for index in indices]
        # A large tensor travels by itself, so that it need not be copied.
        small = [span for span in spans if 2 * span[2] < most]
        for group in [small, *([span] for span in spans if 2 * span[2] >= most)]:
            joined = layout.in_order(group, align)
            bounds = alignment.even_bounds(joined.numel, most, dtype.itemsize, device.type)
            for start, stop in pairwise(bounds):
                if start < stop:
                    bucket = _bucket(joined.window(start, stop), traits, dtype, device)
                    if bucket_bytes is None and device.type == "cpu":
                        bucket = bucket._replace(in_flight=_IN_FLIGHT_BY_DEFAULT_ON_CPU)
                    buckets.append(bucket)
    return buckets


def _bucket(
    part: layout.Layout, traits: Traits, dtype: torch.dtype, device: torch.device
) -> Bucket:
    """The copier of a bucket knows only the tensors in it."""
    indices, part = part.renumbered()
    shapes = [traits[index][0] for index in indices]
    copier = Copier(part, shapes, [dtype] * len(shapes), dtype, device)
    return Bucket(indices, copier, dtype, device)


def run_buckets(
    buckets: list[Bucket],
    tensors: Sequence[torch.Tensor | None],
    wires: Mapping[torch.device, Backend],
    kind: Kind,
    *,
    op: str = "sum",
    world: int,
    root: int = 0,
    is_source: bool = False,
) -> None:
    """Reduce or broadcast in place. A tensor that is None counts as zeros.

    All memory belongs to the current stream, which waits for each collective before the memory is
    dropped. So no event is needed here.
    """

    def start(bucket: Bucket) -> Finish:
        own = [tensors[index] for index in bucket.indices]
        wire_op, before, after = scales(op, bucket.dtype, world)
        copied = alignment.cut_askew(bucket.copier.layout, bucket.dtype, bucket.device)
        staging = Staging(own, bucket.copier, bucket.dtype, bucket.device, copied)
        if kind != "broadcast" or is_source:
            staging.fill(before)
        arrive = wires[bucket.device].start(Collective(kind, staging.flat, None, wire_op, root))

        def finish() -> None:
            arrive()
            if not is_source:
                staging.drain(after)

        return finish

    _in_a_pipeline(buckets, start)


def run_coded(
    buckets: list[Bucket],
    tensors: Sequence[torch.Tensor | None],
    wires: Mapping[torch.device, Backend],
    op: str,
    route: Route,
) -> None:
    """As `run_buckets`, for an all-reduce on the int8 wire."""
    staged = {device: StagedBackend(wire) for device, wire in wires.items()}
    for dtype, device in {(bucket.dtype, bucket.device) for bucket in buckets}:
        precompile_codes(dtype, device)

    def start(bucket: Bucket) -> Finish:
        copier, own = bucket.copier, [tensors[index] for index in bucket.indices]
        spans = tuple((i, at, at + n) for i, at, n, _ in copier.layout.segments if i >= 0)
        coder = codec.dealing(tuple(copier.shapes), spans, bucket.dtype, bucket.device, route.world)
        reduction = codec.Reduction(own, coder, route, op)
        arrive = staged[bucket.device].start(reduction.collective)

        def finish() -> None:
            arrive()
            reduction.drain()

        return finish

    _in_a_pipeline(buckets, start)


def _in_a_pipeline(buckets: list[Bucket], start: Callable[[Bucket], Finish]) -> None:
    flying: deque[Finish] = deque()
    with torch.inference_mode():
        for bucket in buckets:
            while len(flying) >= bucket.in_flight:
                flying.popleft()()
            flying.append(start(bucket))
        while flying:
            flying.popleft()()
