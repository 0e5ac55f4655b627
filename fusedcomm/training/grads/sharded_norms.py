"""The table of norms of gradients that are spread over the ranks: sharded ones, and local ones.

It is sent after every backward, since one rank alone may ask for a norm, at any step. One that the
table lacks, as after a clamp, needs a barrier of all ranks.
"""

import functools
import zlib
from collections.abc import Iterable, Mapping, Sequence

import torch

from ... import _torch
from ..params.param import Param
from ..schedule.step import StepSchedule
from .norms import Column, Entry, NormTable, Piece

Tensor = torch.Tensor


class ShardedNorms:
    """Sends the table and reads it. All ranks make it together."""

    def __init__(self, schedule: StepSchedule, shards: Mapping[Param, Tensor]) -> None:
        self._schedule, self._shards, params = schedule, shards, schedule.params
        schedule.join.register(self.send)
        self._shared = [param for param in params if param.placement != "local"]
        own = sorted(params[len(self._shared) :], key=lambda param: param.name)
        digest = zlib.crc32(repr([param.name for param in own]).encode())
        dtypes = sorted({param.dtype_name for param in own if param.trainable})
        note = [digest, dtypes] if own else None
        notes = schedule.queue.barrier("the ranks' local parameters", note, gather=True).value
        alike = all(each and each[0] == digest for each in notes)
        count = len(own) if alike else int(any(notes))
        self.columns = [Column(len(self._shared) + at) for at in range(count)]
        """Of local gradients: one for each name, or one for all if the ranks' names differ."""
        self.column_of = {param: self.columns[at if alike else 0] for at, param in enumerate(own)}
        trained = (getattr(torch, name) for each in notes if each for name in each[1])
        self.local_dtype: torch.dtype = functools.reduce(torch.promote_types, trained, torch.bool)
        """The widest of any rank's local gradients."""
        self.versions: dict[Param, int] = {}  # Of the local gradients, as the table has them.
        self.table = NormTable(schedule.queue, len(self._shared) + count, params[0].device)

    @property
    def entries(self) -> list[Entry]:
        return [*(param for param in self._shared if param.shard is not None), *self.columns]

    def send(self, orders: Iterable[float] = (), label: str = "the norms of the shards") -> None:
        """All ranks call it. An order that has once been asked for is sent from then on."""
        routes = self._schedule.queue.session.routes
        pieces: list[Piece] = [
            (param, shard, 1.0)
            for param, shard in self._shards.items()
            if routes.restricted(param.replicas).sharded.counts
        ]
        self.versions = {}
        for param, column in () if self._schedule.join.listening else self.column_of.items():
            if (gradient := param.parameter.grad) is not None and not gradient.is_sparse:
                pieces.append((column, gradient, 1.0))
                self.versions[param] = _torch.version(gradient)
        known: list[Entry] = [*self._shared, *self.columns]
        self.table.send([pieces], known, {*self.table.orders, *orders}, label)

    def note_versions(self, versions: Mapping[Param, int | None]) -> None:
        """The table holds for these versions of local gradients, and for none where it is None."""
        merged = {**self.versions, **versions}.items()
        self.versions = {param: version for param, version in merged if version is not None}

    def refresh(self, order: float, label: str) -> None:
        """Send the table again, outside backward."""
        self._schedule.join.record("norms", self.send, [order], label, always=True)
        self.send([order], label)

    def read(self, entries: Sequence[Entry], order: float) -> Tensor:
        if not all(self.table.knows(entry, order) for entry in entries):
            subject = f"the {order:g}-norm of sharded or local gradients, which all must ask for"
            self._schedule.queue.barrier(subject)
            self.refresh(order, subject)
        return self.table.read(entries, order)
