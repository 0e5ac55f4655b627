"""A transfer made of ranges of submitted tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..buffers import layout
from ..codecs import registry
from ..codecs.base import Payload, Ranges
from ..codecs.cast import CastReducer
from ..errors import FusedCommError
from ..runtime.engine import Transfer
from ..transport.collective import Collective
from ..transport.peers import Peers
from ..transport.streams import Event
from .handle import Book, Job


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
        self._counts = [(part.job, part.stop - part.start) for part in parts]
        self.device = first.job.device
        self.ready = [part.job.ready for part in parts]  # One per stream that produced a part.
        self.nbytes = sum(count for _, count in self._counts) * self._dtype.itemsize
        self.nbytes *= peers.world if spec.sharded else 1
        others = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
        self.label = f"{first.job.name!r}{others}"
        for job, count in self._counts:
            job.to_launch -= count

    def pack(self) -> Collective:
        shards, unsharded, spans = self._collect()
        self._targets = unsharded if self._spec.kind == "all_gather" else shards
        self._payload = self._start(shards, unsharded, spans)
        collective = self._payload.collective
        # A codec with rounds of its own has dealt the rows among the ranks already.
        if self._owner is not None and collective.kind == "all_reduce":
            return collective._replace(kind="push_pull", root=self._owner)
        return collective

    def unpack(self) -> None:
        self._parts[0].job.check_order()  # Another thread may have slipped in during the launch.
        self._payload.unpack(self._targets, None)

    def enqueued(self, done: Event | None) -> None:
        self._book.enqueued(self._counts, done)

    def finished(self) -> None:
        self._book.finished(self._counts)

    def _start(
        self,
        shards: list[torch.Tensor],
        unsharded: list[torch.Tensor],
        spans: tuple[layout.Span, ...],
    ) -> Payload:
        spec, rank, world = self._spec, self._peers.rank, self._peers.world
        shapes = tuple([tensor.shape for tensor in shards])
        ranges = Ranges(shapes, spans, self._dtype, self.device, spec.op)
        if spec.sharded:
            ranges = ranges._replace(shapes=tuple([t.shape for t in unsharded]), shards=shapes)
        if spec.kind == "all_gather":
            return registry.flat_gatherer(ranges, rank, world).start(shards, unsharded)
        reducer = registry.flat_reducer(spec.codec, ranges, rank, world)
        if spec.kind == "broadcast":
            assert isinstance(reducer, CastReducer)
            return reducer.broadcast(shards, spec.root, spec.root == rank)
        return reducer.start(unsharded, shards) if spec.sharded else reducer.start(shards)

    def _collect(self) -> tuple[list[torch.Tensor], list[torch.Tensor], tuple[layout.Span, ...]]:
        shards: list[torch.Tensor] = []
        unsharded: list[torch.Tensor] = []
        spans = []
        for job, run, start, stop in self._parts:
            spec = job.spec
            for index, low, high in spec.runs[run].spans(start, stop):
                tensor, numel = job.tensors[index], spec.tensors[index][1].numel()
                changed = tensor.numel() != numel or tensor.dtype != self._dtype
                if spec.sharded:
                    unsharded.append(job.rows[index])
                    changed = changed or unsharded[-1].numel() != numel * self._peers.world
                if changed or not tensor.data_ptr():
                    raise FusedCommError(f"{job.name!r} was resized or freed while in flight")
                spans.append((len(shards), low, high))
                shards.append(tensor)
        return shards, unsharded, tuple(spans)
