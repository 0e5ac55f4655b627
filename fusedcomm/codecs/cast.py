"""The codecs whose values a backend can add: tensors as they are, or cast to another float.

Note [Lines]
NCCL and the kernel use wide accesses only on aligned memory. So on a device with streams, every
persistent range starts on a 128-byte line in its buffer and in its shard, and every row is whole
lines long. On the host, where a gap costs a call of its own, only a reduction's rows are padded.
"""

import functools

import torch
from torch.autograd.graph import increment_version

from ..buffers import layout
from ..buffers.checks import Checked
from ..buffers.copier import Copier, precompile
from ..transport import alignment, streams
from ..transport.collective import Collective, scales
from ..transport.routes import Route
from . import specs
from .base import Codec, Gatherer, Payload, Ranges, Reducer, Tensors, Unpack
from .feedback import Feedback

Tensor = torch.Tensor


class CastCodec(Codec):
    """Sends floats as its `wire_dtype`. Without one, it sends every tensor exactly."""

    def serves(self, dtype: torch.dtype, master: torch.dtype) -> bool:
        """Only under `param_dtype` may a gradient travel wider than it is."""
        if self.wire_dtype is None or dtype not in self.dtypes:
            return False
        return self.wire_dtype.itemsize < dtype.itemsize or dtype != master

    def alignment(self, dtype: torch.dtype, device: torch.device) -> int:
        return alignment.line_numel(self.wire_dtype or dtype, device)

    def precompile(self, dtype: torch.dtype, device: torch.device) -> None:
        precompile([dtype], self.wire_dtype or dtype, device)

    def reducer(self, ranges: Ranges, route: Route, feedback: bool = False) -> "CastReducer":
        return CastReducer(ranges, route, self.wire_dtype or ranges.dtype)

    def gatherer(self, ranges: Ranges, route: Route) -> "CastGatherer":
        return CastGatherer(ranges, route)


EXACT = CastCodec(specs.EXACT, None)


class CastReducer(Reducer):
    """One collective on a flat buffer of `dtype`, with a row for each shard."""

    def __init__(self, ranges: Ranges, route: Route, dtype: torch.dtype) -> None:
        self._ranges, self._route, self._dtype = ranges, route, dtype
        self._op, self._before, self._after = scales(ranges.op, dtype, route.world)
        count, scatters = len(ranges.shapes), ranges.shards is not None
        self.trailer_rows = rows = route.shards if scatters else 1
        row = _row(ranges, dtype, (count, 0, ranges.trailer))
        self._trailer_at = slice(row.numel - ranges.trailer, row.numel)
        if ranges.persistent:
            divided = not scatters and (ranges.split or route.inner is not None)
            row = alignment.filled(row, dtype, route.world if divided else 1)
        elif rows > 1 and streams.runtime(ranges.device) is not None:
            row = alignment.filled(row, dtype)
        self._row, self._kept = row, ranges.persistent and not scatters
        shapes, orders = [*ranges.shapes], [*(ranges.orders or [None] * count)]
        if ranges.trailer:
            shapes, orders = [*shapes, torch.Size([rows, ranges.trailer])], [*orders, None]
        numels = [shape.numel() for shape in shapes]
        whole = layout.rank_major(row, numels, rows, route.order) if scatters else row
        self.nbytes = whole.numel * dtype.itemsize
        self._packers = {}
        for source in {ranges.dtype, ranges.result_dtype}:
            precompile([source], dtype, ranges.device)
            self._packers[source] = Copier(
                whole, shapes, [source] * len(shapes), dtype, ranges.device,
                keep_views=self._kept, orders=orders,
            )  # fmt: skip
        self.packer = self.unpacker = self._packers[ranges.dtype]
        if scatters or ranges.trailer:
            self.unpacker = Copier(
                row.without(count), ranges.shards or ranges.shapes, [ranges.result_dtype] * count,
                dtype, ranges.device, keep_views=self._kept, orders=ranges.orders,
            )  # fmt: skip

    def start(
        self,
        sources: Tensors,
        shards: Tensors | None = None,
        *,
        widened: bool = False,
        checked: Checked | None = None,
        first_half: bool = False,
        feedback: Feedback | None = None,
    ) -> Payload:
        route, scatters = self._route, self._ranges.shards is not None
        packer = self._packers[self._ranges.result_dtype] if widened else self.packer
        # The input of a reduce-scatter is only read, so it cannot be scaled where it lies.
        lent = None if scatters and self._before != 1.0 else self._borrow(sources, packer)
        if lent is None:
            flat = self._buffer if self._kept else self._empty(packer)
            packer.pack(sources, flat, self._before, checked=checked)
        else:
            flat = _scaled(lent, self._before)
        if scatters:
            lent = None if shards is None else self._borrow(shards, self.unpacker)
            own = self._empty(self.unpacker) if lent is None else lent
            collective = route.reduce_scatter(own, flat.view(route.shards, -1))
        elif first_half:
            own, rows = flat, flat.view(route.world, -1)
            collective = route.reduce_scatter(rows[route.place], rows)
        else:
            own, collective = flat, route.all_reduce(flat)
        if self._op != "sum":
            collective = collective._replace(op=self._op)
        return self._payload(collective, own, in_place=lent is not None)

    def broadcast(self, tensors: Tensors, root: int, is_source: bool) -> Payload:
        """Send the same ranges from one rank. Only that one packs, and only the others unpack."""
        lent = self._borrow(tensors, self.packer)
        flat = self._empty(self.packer) if lent is None else lent
        collective = Collective("broadcast", flat, root=root)
        if not is_source:
            return self._payload(collective, flat, in_place=lent is not None)
        if lent is None:
            self.packer.pack(tensors, flat)
        return Payload(collective, lambda targets, checked: None)

    def own_pieces(self) -> list[tuple[int, Tensor, float]]:
        own = self._buffer.view(self._route.world, -1)[self._route.place]
        start = self._route.place * len(own)
        return [
            (index, own[offset : offset + length], self._after)
            for index, _, length, offset in self._row.window(start, start + len(own)).segments
            if 0 <= index < len(self._ranges.shapes)
        ]

    def second_half(self) -> Payload:
        rows = self._buffer.view(self._route.world, -1)
        return self._payload(self._route.all_gather(rows), self._buffer, in_place=False)

    def views(self) -> dict[int, Tensor]:
        ranges, views = self._ranges, {}
        if not self._kept or self._dtype != ranges.dtype or self._after != 1.0:
            return {}
        for index, _, length, offset in self._row.segments:
            if 0 <= index < len(ranges.shapes) and length == ranges.shapes[index].numel():
                order = ranges.orders and ranges.orders[index]
                flat = self._buffer[offset : offset + length]
                views[index] = layout.shaped(flat, ranges.shapes[index], order or None)
        return views

    @functools.cached_property
    def _buffer(self) -> Tensor:
        return self._empty(self.packer)

    def _empty(self, copier: Copier) -> Tensor:
        return self._ranges.empty((copier.layout.numel,), self._dtype)

    def _borrow(self, tensors: Tensors, copier: Copier) -> Tensor | None:
        if self._ranges.persistent or self._dtype != self._ranges.dtype:
            return None
        return _own_memory(tensors, copier, self._ranges)

    def _payload(self, collective: Collective, result: Tensor, in_place: bool) -> Payload:
        unpack = _unpacking(None if in_place else self.unpacker, result, self._after)
        trailer = result[self._trailer_at] if self._ranges.trailer else None
        return Payload(collective, unpack, trailer)


class CastGatherer(Gatherer):
    """Each shard is packed into its row, in the dtype of the unsharded tensors."""

    def __init__(self, ranges: Ranges, route: Route) -> None:
        assert ranges.shards is not None
        self._ranges, self._route = ranges, route
        dtype, device, count = ranges.dtype, ranges.device, len(ranges.shapes)
        for source in {dtype, ranges.result_dtype}:
            precompile([source], dtype, device)
        row = _row(ranges, dtype)
        if streams.runtime(device) is not None and (ranges.persistent or route.shards > 1):
            row = alignment.filled(row, dtype)
        numels = [shape.numel() for shape in ranges.shapes]
        rows = layout.rank_major(row, numels, route.shards, route.order)
        self.packer = Copier(row, ranges.shards, [ranges.result_dtype] * count, dtype, device)
        self.unpacker = Copier(rows, ranges.shapes, [dtype] * count, dtype, device)
        self.nbytes = rows.numel * dtype.itemsize

    def start(
        self,
        shards: Tensors,
        targets: Tensors,
        *,
        checked: Checked | None = None,
        copied: bool = False,
        deltas: Tensors | None = None,
    ) -> Payload:
        ranges, route = self._ranges, self._route
        flat = lent = None if copied else _own_memory(targets, self.unpacker, ranges)
        if flat is None:
            flat = torch.empty(self.unpacker.layout.numel, dtype=ranges.dtype, device=ranges.device)
        rows = flat.view(route.shards, -1)
        self.packer.pack(shards, rows[route.place], checked=checked)
        unpack = _unpacking(self.unpacker if lent is None else None, flat, 1.0)
        return Payload(route.all_gather(rows), unpack)


def _row(ranges: Ranges, dtype: torch.dtype, *more: layout.Span) -> layout.Layout:
    """See Note [Lines]. Other ranges start on the kernel's widest access."""
    line = alignment.line_numel(dtype, ranges.device)
    align = line if ranges.persistent else layout.alignment(dtype.itemsize)
    return layout.in_order([*ranges.spans, *more], align)


def _own_memory(tensors: Tensors, copier: Copier, ranges: Ranges) -> Tensor | None:
    if alignment.cut_askew(copier.layout, ranges.dtype, ranges.device):
        return None
    return copier.own_memory(tensors)


def _unpacking(copier: Copier | None, result: Tensor, scale: float) -> Unpack:
    """Without a `copier`, the result lies in the first target already."""

    def unpack(targets: Tensors, checked: Checked | None) -> None:
        if copier is not None:
            return copier.unpack(targets, result, scale, None, checked)
        _scaled(result, scale)
        increment_version(targets[0])  # type: ignore[arg-type]

    return unpack


def _scaled(flat: Tensor, factor: float) -> Tensor:
    if factor != 1.0:
        (torch.view_as_real(flat) if flat.is_complex() else flat).mul_(factor)
    return flat
