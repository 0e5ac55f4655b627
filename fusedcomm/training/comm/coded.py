"""A plan's operations on the int8 wire. See Note [Codes], and for two levels Note [Levels].

On a route with an inner team, the image itself is packed and reduced there. Only the share that
crosses to the other teams is coded.

Note [Owed]
Weights that are placed as "optimizer" have a copy on every rank, so only their change travels.
Each shard notes what the copies are still *owed*: its steps, less all that the codes have carried.
Rounding therefore never adds up.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._torch import no_torch_function
from ...buffers import layout
from ...buffers.checks import Checked
from ...buffers.copier import Copier
from ...codecs.feedback import Residuals
from ...codecs.int8 import blocks, codec
from ...codecs.int8.blocks import QuantizedLayout
from ...codecs.int8.quantizer import Quantizer, precompile_codes
from ...kernels.codes import DTYPES
from ...kernels.table import PADDING, Segment
from ...runtime.program_order import ProgramOrderQueue
from ...runtime.session import Session
from ...runtime.work import Work
from ...transport.collective import Collective
from ...transport.routes import Route
from ..grads.norms import Piece
from ..params.param import Param
from .halves import SplitAllReduce
from .reduce import Gather, Range, Reduce, Reducing, TensorGuard, label_of, shard_spans

Tensor = torch.Tensor


def can_code(param: Param, route: Route) -> bool:
    return param.dtype in DTYPES and param.master_dtype in DTYPES and route.world > 1


class CodedReduce(Reduce):
    """An all-reduce or a reduce-scatter. The trailer is exact, and in every row."""

    def __init__(
        self,
        queue: ProgramOrderQueue,
        ranges: list[Range],
        residuals: Residuals | None,
        extra: int = 0,
    ) -> None:
        self._residuals = residuals
        super().__init__(queue, ranges, torch.float32, extra)

    def _lay_out(self) -> None:
        route, first, count = self._route, self.params[0], len(self.params)
        self._dtype, self._before, self._after = torch.float32, 1 / route.world, 1.0
        shards, width = route.shards if self.scatters else 1, count + self.extra
        self._trailer = self._new_trailer(route.world)
        self._shapes = [*(param.shape for param in self.params), self._trailer.shape]
        self._orders = [*(None if self.scatters else param.order for param in self.params), None]
        exact = [blocks.is_exact(param.shape, shards) for param in self.params]
        _, spans = shard_spans(self.ranges, shards, blocks.VECTOR)
        # Of one shard. A row of it is this rank's to add up.
        self._part = part = blocks.dealt(spans, exact, route.world // shards, width)
        numels = [shape.numel() for shape in self._shapes]
        whole = layout.rank_major(part.layout, numels, shards, route.order if shards > 1 else None)
        self._image = image = QuantizedLayout(whole, part.row, route.world)
        self._recodes = part.rows > 1
        self._place = route.place * part.rows + route.outer.own if self._copied else route.place  # type: ignore[union-attr]
        own = image.one(self._place).segments
        self._own = [segment for segment in own if 0 <= segment.tensor < count]
        at = next(segment.offset for segment in own if segment.tensor == count)
        self._trailer_at = slice(at, at + width)
        self._packers: dict[torch.dtype, Any] = {}
        for dtype in {first.dtype, first.master_dtype, torch.float32}:
            precompile_codes(dtype, self._device, self._residuals is not None)
        if route.inner is not None:
            rows = route.world // route.inner.size
            start = route.inner.own * rows * part.row.numel
            self._share = _Share(whole.window(start, start + rows * part.row.numel), part, rows)
        targets = [torch.Size([layout.shard_numel(numel, shards)]) for numel in numels[:count]]
        lean = part.layout.without(count)
        if not self.scatters:
            shapes, orders = self._shapes[:count], self._orders[:count]
            self._decoder = Quantizer(
                part._replace(layout=lean), shapes, first.dtype, self._device, orders
            )
        elif self._recodes:
            self._decoder = Quantizer(
                part._replace(layout=lean), targets, first.master_dtype, self._device
            )
        else:
            dtypes = [first.master_dtype] * count
            self._unpacker = Copier(lean, targets, dtypes, torch.float32, self._device)
        self._sums: Tensor | None = None

    @property
    def _copied(self) -> bool:
        return self.scatters and self._route.copies > 1

    def _pack(
        self, sources: list[Tensor | None], dtype: torch.dtype, checked: Checked | None
    ) -> Reducing:
        route, row, device = self._route, self._image.row, self._device
        kept, errors = self._feedback()
        with torch.inference_mode(False):
            if not self.scatters and self._result is None:
                self._result = self._image.empty(device)
            count = route.world if route.outer is None else route.outer.size
            rows = self._bytes(count) if self.scatters else route.share(self._buffer())
            received = self._bytes(count)
        own = None if not self._recodes else rows[self._place % count]
        sums = self._outputs(rows)
        then: Callable[[], Collective] | None = None
        if self._copied:
            then = functools.partial(Collective, "all_gather", own, rows, among=route.outer)  # type: ignore[arg-type]
        elif not self.scatters and (self.at_once or not self.halved):
            then = functools.partial(route.all_gather, self._buffer())
        collective = codec.add_up(route, row, rows, own, sums, errors, then, received)
        if route.inner is None:
            self._packer_for(dtype).encode(sources, rows, self._before, kept, checked)
        else:
            image = self._empty(self._image.layout.numel)
            self._packer_for(dtype).pack(sources, image, checked=checked)
            share, across = route.share(image), collective

            def encode() -> Collective:
                self._share.encode(share, rows, self._before, kept)
                return across

            collective = route.within(image, encode)
        if self.halved and not self.at_once:
            work = Reducing(
                self._queue.session, collective, f"the first half of {self._label}", None
            )
        else:
            work = self._reading(collective, self._read_from(own, sums), self._label)
        work.nbytes = route.world * row.nbytes
        return work

    def _outputs(self, rows: Tensor) -> Tensor | None:
        """Notes what `unpack` will read. Returns where the sum is wanted in fp32, if it is."""
        if self._copied:
            self._result = rows
        elif self.scatters:
            self._result = self._empty(self._image.row.numel)
            return self._result
        elif self.halved and self._sums is None:
            self._sums = self._empty(self._image.row.numel)
        return self._sums

    def _read_from(self, own: Tensor | None, sums: Tensor | None) -> Tensor:
        """The trailer of this rank's row."""
        row, at = self._image.row, self._trailer_at
        if own is not None:
            return row.parts(own)[2][at.start - row.coded : at.stop - row.coded]
        assert sums is not None
        return sums[at]

    def _unpack(self, targets: list[Tensor | None], checked: Checked | None) -> None:
        assert self._result is not None
        if self._recodes:
            self._decoder.decode(targets, self._result, checked=checked)
        else:
            super()._unpack(targets, checked)

    def _packer_for(self, dtype: torch.dtype) -> Any:
        """A coder; with an inner team, a copier to the image."""
        if dtype not in self._packers:
            shapes, device, orders = self._shapes, self._device, self._orders
            self._packers[dtype] = (
                Quantizer(self._image, shapes, dtype, device, orders)
                if self._route.inner is None
                else Copier(
                    self._image.layout, shapes, [dtype] * len(shapes), torch.float32, device,
                    orders=orders,
                )
            )  # fmt: skip
        return self._packers[dtype]

    def _feedback(self) -> tuple[list[Tensor | None] | None, Tensor | None]:
        """The residuals, and where to put what coding the sum leaves out."""
        if (residuals := self._residuals) is None:
            return None, None
        shards = self._route.shards if self.scatters else 1
        kept = residuals.open(self, self._image.layout, shards)
        if not any(self.present):  # A rank that has run out of batches hears of no skipped step.
            return None, None
        if not self._recodes:
            return [*kept, None], None
        errors = self._empty(self._image.row.coded)
        parts = [
            (self.params[index], start, errors[offset : offset + length])
            for index, start, length, offset in self._own
            if offset < len(errors)
        ]
        residuals.expect(self, parts, 1 / self._before)
        return [*kept, None], errors

    def _bytes(self, rows: int) -> Tensor:
        return self._image._replace(rows=rows).empty(self._device)


class CodedHalves(CodedReduce, SplitAllReduce):
    """The norms are those of the sum as it is coded, and so of what every rank decodes."""

    def _find_pieces(self) -> list[Piece]:
        assert self._sums is not None
        return [
            Piece(self.params[index], self._sums[offset : offset + length])
            for index, _, length, offset in self._own
        ]

    def _second(self, label: str) -> Reducing:
        rows = self._buffer()
        trailer = self._read_from(rows[self._place], None)
        return self._reading(self._route.all_gather(rows), trailer, label)


class _Share:
    """Codes rows of an image that lies in memory. Each segment counts as a tensor of its own."""

    def __init__(self, part: layout.Layout, like: QuantizedLayout, rows: int) -> None:
        self._segments = part.segments
        own = tuple(
            Segment(PADDING if index == PADDING else number, 0, length, offset)
            for number, (index, _, length, offset) in enumerate(part.segments)
        )
        self._image = QuantizedLayout(part._replace(segments=own), like.row, rows)
        self._lengths = [segment.length for segment in own]
        self._coder: Quantizer | None = None

    def encode(
        self, image: Tensor, rows: Tensor, scale: float, kept: Sequence[Tensor | None] | None
    ) -> None:
        if self._coder is None:
            shapes = [torch.Size([length]) for length in self._lengths]
            self._coder = Quantizer(self._image, shapes, torch.float32, image.device)
        residuals = kept and [
            None
            if index == PADDING or (own := kept[index]) is None
            else own[start : start + length]
            for index, start, length, _ in self._segments
        ]
        self._coder.encode(image.split_with_sizes(self._lengths), rows, scale, residuals)


class CodedGather(Gather):
    """After a step. See Note [Owed]."""

    def _split(self) -> list[Any]:
        return [_Changes(self.ranges, self._queue.session.routes.sharded)]


class _Changes:
    def __init__(self, ranges: list[Range], route: Route) -> None:
        self.route = route
        self.dtype, self.device = dtype, device = ranges[0].param.dtype, ranges[0].param.device
        self.params, spans = shard_spans(ranges, route.shards, blocks.VECTOR)
        self.label = label_of("gather", self.params)
        precompile_codes(dtype, device, add=True)
        exact = [blocks.is_exact(param.shape, route.shards) for param in self.params]
        one = blocks.dealt(spans, exact, 1)
        numels = [param.numel for param in self.params]
        own = [torch.Size([layout.shard_numel(numel, route.shards)]) for numel in numels]
        self.encoder = Quantizer(one, own, dtype, device)
        rows = layout.rank_major(one.layout, numels, route.shards, route.order)
        shapes = [param.shape for param in self.params]
        self.decoder = Quantizer(
            QuantizedLayout(rows, one.row, route.shards), shapes, dtype, device
        )
        self.like, self.empty = TensorGuard(self.params), not one.row.numel

    def work(self, session: Session, wholes: list[Tensor | None], purpose: str) -> Work:
        return _Catching(session, self, wholes, purpose)


class _Catching(Work):
    """The copies catch up with the shards."""

    def __init__(
        self, session: Session, changes: _Changes, wholes: list[Tensor | None], purpose: str
    ) -> None:
        image = changes.decoder.image
        nbytes = image.rows * image.row.nbytes
        super().__init__(session, f"{changes.label} {purpose}", changes.device, nbytes)
        self._changes: _Changes | None = changes
        self._wholes = wholes
        self._rows: Tensor | None = None

    def pack(self) -> Collective:
        changes = self._changes
        assert changes is not None
        with no_torch_function():
            self._rows = rows = changes.decoder.image.empty(self.device)
            pairs = list(zip(changes.params, self._wholes))
            shards = [param.shard if param.owed is None else None for param, _ in pairs]
            owed = [None if whole is None else param.owed for param, whole in pairs]
            place = changes.route.place
            changes.encoder.encode(shards, rows[place : place + 1], residuals=owed)
            self._checked = changes.like.check(self._wholes)
        return changes.route.all_gather(rows)

    def unpack(self) -> None:
        assert self._changes is not None
        assert self._rows is not None
        with no_torch_function():
            self._changes.decoder.decode(self._wholes, self._rows, True, self._checked)
        self._wholes.clear()  # Or the next step would take them for the program's own aliases.

    def drop_buffers(self) -> None:
        self._wholes, self._rows = [], None

    def release(self) -> None:
        self._changes = None
        self.drop_buffers()
