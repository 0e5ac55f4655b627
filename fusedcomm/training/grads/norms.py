"""The norm of each gradient of which every rank has a part, by one small all-reduce."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch

from ... import _torch
from ...buffers.edits import Edit
from ...runtime.program_order import ProgramOrderQueue
from ...transport import streams
from ...transport.collective import Collective
from ..comm.reduce import ReduceWork
from ..params.param import Param

Tensor = torch.Tensor
_INDICES_KEPT = 16
_RUN = 1 << 17  # Over many more elements, the host's float32 sum is off in the third digit.


@dataclass(frozen=True)
class Column:
    """A place in the table that no shared parameter has."""

    index: int


Entry = Param | Column
Piece = tuple[Entry, Tensor, float]
"""Elements of a gradient that count on this rank alone, once multiplied by the scale."""


class NormTable:
    """The norms, by parameter and order. In float64, one is finite just if its gradient is."""

    def __init__(self, queue: ProgramOrderQueue, count: int, device: torch.device) -> None:
        self.orders: tuple[float, ...] = ()
        self._queue, self._count, self._device = queue, count, device
        self._known: set[Entry] = set()
        self._works: list[ReduceWork] = []
        self._sent: list[Tensor] = []  # Sums of powers with a last row of flags; then the maxima.
        self._table: Tensor | None = None  # A row for each order,
        self._written: streams.Event | None = None
        self._edits: list[tuple[Sequence[Entry], Edit]] = []  # and what it has yet to follow.
        self._flags: list[float] | None = None
        self._upload = functools.lru_cache(_INDICES_KEPT)(
            functools.partial(_upload, device=self._device)
        )

    def send(
        self,
        batches: Iterable[Sequence[Piece]],
        params: Collection[Entry],
        orders: Collection[float],
        label: str,
        lacking: Collection[Entry] = (),
    ) -> None:
        """All ranks call it. Each batch is measured as it comes.

        `lacking` are those of which this rank has made no gradient: see `anyone_has`.
        """
        self.forget()
        self.orders = ordered = tuple(sorted({2.0, *orders}))
        measured: list[Tensor] = []
        places: list[list[int]] = [[] for _ in range(self._count)]
        count = 0
        for batch in batches:
            alike: dict[tuple[torch.dtype, float], list[Tensor]] = defaultdict(list)
            numbers: dict[tuple[torch.dtype, float], list[int]] = defaultdict(list)
            for param, tensor, scale in batch:
                if tensor.numel():
                    alike[tensor.dtype, scale].append(tensor)
                    numbers[tensor.dtype, scale].append(param.index)
            for key, tensors in alike.items():
                rows = torch.stack([measure(tensors, order) for order in ordered])
                measured.append(rows if key[1] == 1.0 else rows * key[1])
                for count, number in enumerate(numbers[key], count + 1):  # noqa: B020
                    places[number].append(count)
        # Adding up by indexing, not by scattering, gives the same bits in every run.
        nothing = torch.zeros(len(ordered), 1, dtype=torch.float64, device=self._device)
        width = max(1, *map(len, places))
        index = tuple((*own, *[0] * (width - len(own))) for own in places)
        parts = torch.cat([nothing, *measured], 1)[:, self._upload(index)]
        sums = [parts[row].pow(p).sum(1) for row, p in enumerate(ordered) if math.isfinite(p)]
        absent = {param.index for param in lacking}
        having = self._upload(tuple(int(at not in absent) for at in range(self._count)))
        table = torch.stack([*sums, having.double()])
        self._launch(table, "sum", label, table[-1] if lacking else None)
        if math.inf in ordered:
            self._launch(parts[-1].amax(1), "max", label, None)
        self._known = set(params)

    def forget(self) -> None:
        self._known, self._works, self._sent, self._edits = set(), [], [], []
        self._table = self._flags = None

    def knows(self, param: Entry, order: float) -> bool:
        return param in self._known and order in self.orders

    def anyone_has(self, param: Entry) -> bool:
        """For one that was `lacking`. The host waits for the table, and for nothing behind it."""
        if self._flags is None:
            self._flags = self._works[0].read_trailer()
        return bool(self._flags[param.index])

    def follow(self, params: Sequence[Entry], edit: Edit | None) -> None:
        """Their gradients are edited so; by None, in some other way."""
        if edit is None or not edit.scales:
            self._known.difference_update(params)
        elif self._known and params:
            self._edits.append((once := list(dict.fromkeys(params)), edit))
            if len(once) < len(params):  # A tied one may be listed under each of its modules.
                self.follow(list((Counter(params) - Counter(once)).elements()), edit)

    def read(self, params: Sequence[Entry], order: float) -> Tensor:
        """A new tensor, for the current stream."""
        table = self._current()[self.orders.index(order)]
        if len(params) == 1:
            return table[params[0].index : params[0].index + 1].clone()
        return table[self._upload(tuple(param.index for param in params))]

    def _current(self) -> Tensor:
        streams.wait(self._device, [self._written])
        if self._table is not None and not self._edits:
            return self._table
        with torch.inference_mode(False):
            table = self._receive() if self._table is None else self._table.clone()
            for params, edit in self._edits:
                numbers = tuple(param.index for param in params)
                index = numbers[0] if len(numbers) == 1 else self._upload(numbers)
                table[:, index] = edit.rescale(table[:, index])
        self._table, self._edits, self._written = table, [], streams.record(self._device)
        return table

    def _receive(self) -> Tensor:
        for work in self._works:
            work.wait()
        sums = self._sent[0]
        rows = [sums[row].pow(1 / p) for row, p in enumerate(self.orders) if math.isfinite(p)]
        if math.inf in self.orders:  # NCCL's max drops a NaN, and its sum does not.
            rows.append(self._sent[1].where(~sums[0].isnan(), math.nan))
        return torch.stack(rows)

    def _launch(self, tensor: Tensor, op: str, label: str, flags: Tensor | None) -> None:
        collective = Collective("all_reduce", tensor.view(-1), op=op)
        work = ReduceWork(self._queue.session, collective, label, flags)
        self._queue.put(work)
        self._works.append(work)
        self._sent.append(tensor)


def measure(tensors: list[Tensor], order: float) -> Tensor:
    """The norm of each, in float64. The host tries float32 first, which is much quicker there."""
    dtype = tensors[0].dtype
    if streams.runtime(tensors[0].device) is None and order in (2.0, math.inf):
        narrow = torch.promote_types(dtype, torch.float32)
        runs = [each.flatten().split(_RUN) if each.numel() > _RUN else [each] for each in tensors]
        norms = torch.stack(_torch.foreach_norm(list(chain(*runs)), order, narrow)).double()
        if math.isfinite(norms.sum()):
            if len(norms) == len(tensors):
                return norms
            return torch.stack(_torch.foreach_norm(norms.split(list(map(len, runs))), order))
    wide = torch.promote_types(dtype, torch.float64)
    return torch.stack(_torch.foreach_norm(tensors, order, wide))


def _upload(values: tuple[object, ...], device: torch.device) -> Tensor:
    """Only for integers: the cache cannot tell them from equal floats."""
    with torch.inference_mode(False):
        return streams.upload(torch.tensor(values, device="cpu"), device)
