"""A transfer made of ranges of submitted tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..buffers import layout
from ..buffers.copier import Copier
from ..buffers.staging import Staging
from ..codecs.int8 import blocks, codec
from ..codecs.int8.quantizer import Quantizer
from ..errors import FusedCommError
from ..runtime.engine import Transfer
from ..transport import alignment, streams
from ..transport.collective import Collective, scales
from ..transport.peers import Peers
from ..transport.routes import Route
from ..transport.streams import Event
from .handle import Book, Job

_COPIERS_KEPT = 256


class Part(NamedTuple):
    """A range of one of a job's runs."""

    job: Job
    run: int
    start: int
    stop: int


class Batch(Transfer):
    """Parts that share their collective, dtype and device. `owner` makes it a push and pull."""

    def __init__(
        self, book: Book, peers: Peers, parts: Sequence[Part], owner: int | None = None
    ) -> None:
        first = parts[0]
        self._book = book
        self._peers = peers
        self._parts = parts
        self._owner = owner
        self._spec = spec = first.job.spec
        self._dtype = spec.runs[first.run].dtype
        self._is_source = spec.kind == "broadcast" and spec.root == peers.rank
        self._drain: Callable[[], None]
        self._counts = [(part.job, part.stop - part.start) for part in parts]
        self._op, self._before, self._after = scales(spec.op, self._dtype, peers.world)
        self.device = first.job.device
        self.ready = [part.job.ready for part in parts]  # One per stream that produced a part.
        self.nbytes = sum(count for _, count in self._counts) * self._dtype.itemsize
        self.nbytes *= peers.world if spec.sharded else 1
        others = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
        self.label = f"{first.job.name!r}{others}"
        for job, count in self._counts:
            job.to_launch -= count

    def pack(self) -> Collective:
        spec, world = self._spec, self._peers.world
        shards, wholes, spans = self._collect()
        if spec.coded and world > 1:
            return self._pack_codes(shards, wholes, spans)
        kind = spec.kind if self._owner is None else "push_pull"
        root = spec.root if self._owner is None else self._owner
        padded = spec.sharded and world > 1 and streams.runtime(self.device) is not None
        local = _staged(shards, spans, self._dtype, 1, padded)
        self._drain = functools.partial(local.drain, self._after)
        if not spec.sharded:
            if kind != "broadcast" or self._is_source:
                local.fill(self._before)
            return Collective(kind, local.flat, None, self._op, root)
        # Scaling in place would change an input.
        rows = _staged(wholes, spans, self._dtype, world, padded, copied=self._before != 1.0)
        if kind == "all_gather":
            local.fill(1.0)
            self._drain = functools.partial(rows.drain, self._after)
        else:
            rows.fill(self._before)
        self._sides = local, rows
        return Collective(kind, local.flat, rows.flat.view(world, -1), self._op)

    def unpack(self) -> None:
        if not self._is_source:
            self._drain()

    def enqueued(self, done: Event | None) -> None:
        self._book.enqueued(self._counts, done)

    def finished(self) -> None:
        self._book.finished(self._counts)

    def _pack_codes(
        self, shards: list[torch.Tensor], wholes: list[torch.Tensor], spans: tuple[layout.Span, ...]
    ) -> Collective:
        """Each row has an owner already, so there is no push and pull."""
        route, device = Route(self._peers.rank, self._peers.world), self.device
        shapes = tuple([tensor.shape for tensor in shards])
        if not self._spec.sharded:
            coder = codec.dealing(shapes, spans, self._dtype, device, route.world)
            reduction = codec.Reduction(shards, coder, route, self._spec.op)
            self._drain = reduction.drain
            return reduction.collective
        whole_shapes = tuple([tensor.shape for tensor in wholes])
        coder, copier = _scattering(whole_shapes, shapes, spans, self._dtype, device, route.world)
        rows = coder.image.empty(device)
        coder.encode(wholes, rows, 1 / route.world if self._spec.op == "avg" else 1.0)
        sums = torch.empty(copier.layout.numel, dtype=torch.float32, device=device)
        self._drain = functools.partial(copier.unpack, shards, sums)
        return codec.add_up(route, coder.image.row, rows, None, sums)

    def _collect(self) -> tuple[list[torch.Tensor], list[torch.Tensor], tuple[layout.Span, ...]]:
        shards: list[torch.Tensor] = []
        wholes: list[torch.Tensor] = []
        spans = []
        for job, run, start, stop in self._parts:
            spec = job.spec
            for index, low, high in spec.runs[run].spans(start, stop):
                tensor, numel = job.tensors[index], spec.tensors[index][1].numel()
                changed = tensor.numel() != numel or tensor.dtype != self._dtype
                if spec.sharded:
                    wholes.append(job.rows[index])
                    changed = changed or wholes[-1].numel() != numel * self._peers.world
                if changed or not tensor.data_ptr():
                    raise FusedCommError(f"{job.name!r} was resized or freed while in flight")
                spans.append((len(shards), low, high))
                shards.append(tensor)
        return shards, wholes, tuple(spans)


def _staged(
    tensors: list[torch.Tensor],
    spans: tuple[layout.Span, ...],
    dtype: torch.dtype,
    world: int,
    padded: bool,
    copied: bool = False,
) -> Staging:
    shapes = tuple([tensor.shape for tensor in tensors])
    device = tensors[0].device
    copier = _copier(shapes, spans, dtype, device, world, padded)
    copied = copied or alignment.cut_askew(copier.layout, dtype, device)
    return Staging(tensors, copier, dtype, device, copied)


@functools.lru_cache(maxsize=_COPIERS_KEPT)
def _copier(
    shapes: tuple[torch.Size, ...],
    spans: tuple[layout.Span, ...],
    dtype: torch.dtype,
    device: torch.device,
    world: int,
    padded: bool,
) -> Copier:
    part = layout.in_order(spans, layout.alignment(dtype.itemsize))
    if padded:
        part = alignment.filled(part, dtype)
    if world > 1:
        part = layout.rank_major(part, [shape.numel() for shape in shapes], world)
    return Copier(part, shapes, [dtype] * len(shapes), dtype, device)


@functools.lru_cache(maxsize=_COPIERS_KEPT)
def _scattering(
    wholes: tuple[torch.Size, ...],
    shards: tuple[torch.Size, ...],
    spans: tuple[layout.Span, ...],
    dtype: torch.dtype,
    device: torch.device,
    world: int,
) -> tuple[Quantizer, Copier]:
    """The ranks agree only on the sizes of a reduce-scatter, so its tensors count as 1-D."""
    numels = [shape.numel() for shape in wholes]
    one = blocks.dealt(spans, [blocks.is_exact([numel], world) for numel in numels], 1)
    image = blocks.QuantizedLayout(layout.rank_major(one.layout, numels, world), one.row, world)
    copier = Copier(one.layout, shards, [dtype] * len(shards), torch.float32, device)
    return Quantizer(image, wholes, dtype, device), copier
