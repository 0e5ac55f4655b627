"""The base of codecs whose codes a backend cannot add. A subclass supplies only the format.

Note [Codes]
Each rank is sent its own row of codes from every rank, and adds them in fp32. For an all-reduce it
encodes the sum again, and the rows are gathered. A value is rounded twice, however many ranks there
are, and all ranks decode the same bytes. On a route with two levels, the fp32 image itself is
reduced within a node, and only the share that crosses to other nodes is encoded.

See Note [Images] for the layout of a row, and Note [Deltas] for the gathers.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Protocol

import torch

from ..buffers import layout
from ..buffers.checks import Checked
from ..buffers.copier import Copier
from ..buffers.layout import Order, Span
from ..kernels.table import PADDING, Segment
from ..transport.collective import Collective, Sequel
from ..transport.routes import Route
from . import images
from .base import Codec, Gatherer, Payload, Ranges, Reducer, Tensors
from .cast import EXACT
from .feedback import Feedback
from .images import QuantizedLayout, RowT

Tensor = torch.Tensor
# Biases and norms' weights are sensitive, and few. A longer 1-D tensor is some flat buffer.
_LONGEST_EXACT = 1 << 16
_FEWEST_BLOCKS = 4


class Encoder(Protocol):
    """Moves tensors of fixed shapes and one dtype to and from the rows of one layout."""

    def encode(
        self,
        tensors: Tensors,
        buffer: Tensor,
        scale: float = 1.0,
        residuals: Tensors | None = None,
        checked: Checked | None = None,
    ) -> None:
        """A residual is added to its tensor's blocks, and then holds what their codes leave out.

        It is flat, in fp32, and counted as its tensor is.
        """

    def decode(
        self, tensors: Tensors, buffer: Tensor, add: bool = False, checked: Checked | None = None
    ) -> None:
        """With `add`, blocks are added to the tensors. Exact values replace theirs in any case."""


class QuantizingCodec(Codec, Generic[RowT]):
    """Routes, split all-reduces, error feedback and deltas, for any format of blocks."""

    block: int
    """The values that are coded together. No two tensors share a block."""
    resolution: float
    """The distance between two codes, as a share of their block's largest value."""

    @abstractmethod
    def row(self, blocks: int, exact: int) -> RowT:
        """The format of a row with that many blocks and exact values."""

    @abstractmethod
    def encoder(
        self,
        image: QuantizedLayout[RowT],
        shapes: Sequence[torch.Size],
        dtype: torch.dtype,
        device: torch.device,
        orders: Sequence[Order | None] | None = None,
    ) -> Encoder: ...

    @abstractmethod
    def recode(
        self,
        row: RowT,
        received: Tensor,
        own: Tensor | None = None,
        sums: Tensor | None = None,
        errors: Tensor | None = None,
    ) -> None:
        """Decode the rows of `received`, add them in fp32 and in order, and encode into `own`.

        `sums` gets the image of `own`, or without that the sum itself. `errors` gets what the
        blocks of `own` leave out.
        """

    @abstractmethod
    def precompile(self, dtype: torch.dtype, device: torch.device, add: bool = False) -> None:
        """With `add`, also the kernels that take residuals, and those that add."""

    def is_exact(self, shape: Sequence[int], shards: int = 1) -> bool:
        """Whether a tensor travels in fp32, as does one whose shards fill under half a block."""
        numel = torch.Size(shape).numel()
        if numel < max(_FEWEST_BLOCKS * self.block, shards * self.block // 2):
            return True
        return len(shape) < 2 and numel <= _LONGEST_EXACT

    def lay_out(
        self, spans: Sequence[Span], exact: Sequence[bool], rows: int, trailer: int = 0
    ) -> QuantizedLayout[RowT]:
        """`images.dealt`, in this format."""
        return images.dealt(spans, exact, rows, trailer, self.block, self.row)

    def refusal(self, op: str, dtype: torch.dtype) -> str | None:
        if op not in ("sum", "avg"):
            return f'expected op "sum" or "avg" with wire_dtype={self.wire_dtype}, got "{op}"'
        if dtype not in self.dtypes:
            *others, last = reversed(self.spec.dtypes)
            expected = f"{', '.join(others)} or {last}" if others else last
            return f"expected {expected} with wire_dtype={self.wire_dtype}, got {dtype}"
        return None

    def rehearsal(self, route: Route, rows: Tensor) -> Collective:
        width = math.ceil(rows.shape[1] * (self.spec.width or 1))
        codes = torch.zeros(len(rows), width, dtype=torch.uint8, device=rows.device)
        share = route.share(codes)
        across = route.exchange(share, torch.empty_like(share), lambda: route.all_gather(codes))
        return across if route.inner is None else route.within(rows, lambda: across)

    def alignment(self, dtype: torch.dtype, device: torch.device) -> int:
        return images.VECTOR

    def reducer(self, ranges: Ranges, route: Route, feedback: bool = False) -> Reducer:
        if route.world == 1:
            return EXACT.reducer(ranges, route)
        return QuantizedReducer(self, ranges, route, feedback)

    def gatherer(self, ranges: Ranges, route: Route) -> Gatherer:
        return DeltaGatherer(self, ranges, route)


class QuantizedReducer(Reducer):
    """See Note [Codes]. The trailer is exact, and in every row."""

    def __init__(
        self, codec: QuantizingCodec[Any], ranges: Ranges, route: Route, feedback: bool
    ) -> None:
        self._codec, self._ranges, self._route = codec, ranges, route
        self._scale = 1 / route.world if ranges.op == "avg" else 1.0
        count, scatters, device = len(ranges.shapes), ranges.shards is not None, ranges.device
        shards = route.shards if scatters else 1
        shapes, orders = [*ranges.shapes], [*(ranges.orders or [None] * count)]
        # Ranks that lend their own shards agree only on the sizes, so those count as 1-D.
        by_size = scatters and not ranges.persistent
        self._exact = [codec.is_exact([s.numel()] if by_size else s, shards) for s in shapes]
        self.trailer_rows = route.world
        if ranges.trailer:
            shapes, orders = [*shapes, torch.Size([route.world, ranges.trailer])], [*orders, None]
        # The image of one shard. Each of its rows is one rank's to add up.
        part = codec.lay_out(ranges.spans, self._exact, route.world // shards, ranges.trailer)
        numels = [shape.numel() for shape in shapes]
        whole = layout.rank_major(part.layout, numels, shards, route.order if scatters else None)
        self._image = image = QuantizedLayout(whole, part.row, route.world)
        self.nbytes = route.world * part.row.nbytes
        self._recodes = part.rows > 1
        self._place = route.place
        if scatters and route.outer is not None and route.copies > 1:
            self._place = route.place * part.rows + route.outer.own
        own = image.one(self._place).segments
        self._own = [segment for segment in own if 0 <= segment.tensor < count]
        self._trailer_at = next((each.offset for each in own if each.tensor == count), 0)
        self._encoders: dict[torch.dtype, Encoder] = {}
        self._packers: dict[torch.dtype, Copier] = {}
        for dtype in {ranges.dtype, ranges.result_dtype}:
            codec.precompile(dtype, device, feedback)
            if route.inner is None:
                self._encoders[dtype] = codec.encoder(image, shapes, dtype, device, orders)
            else:
                dtypes = [dtype] * len(shapes)
                self._packers[dtype] = Copier(
                    whole, shapes, dtypes, torch.float32, device, orders=orders
                )
        if route.inner is not None:
            codec.precompile(torch.float32, device, feedback)
            self._share = _Share(codec, image, route.inner.own, route.inner.size, device)
        lean, targets = part.layout.without(count), ranges.shards or ranges.shapes
        if not self._recodes:
            dtypes = [ranges.result_dtype] * count
            self._unpacker = Copier(lean, targets, dtypes, torch.float32, device)
        elif scatters or ranges.trailer or route.inner is not None:
            self._decoder = codec.encoder(
                part._replace(layout=lean), targets, ranges.result_dtype, device, ranges.orders
            )
        else:
            self._decoder = self._encoders[ranges.dtype]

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
        ranges, route, row = self._ranges, self._route, self._image.row
        residuals, errors = self._feed_back(feedback, sources)
        count = route.world if route.outer is None else route.outer.size
        then: Sequel | None = None
        sums = self._sums if ranges.split else None
        if ranges.shards is None:
            result = self._buffer if ranges.persistent else self._codes(route.world)
            rows = route.share(result)
            then = None if first_half else functools.partial(route.all_gather, result)
        else:
            result = rows = self._codes(count)
        own = rows[self._place % count] if self._recodes else None
        if own is None:
            result = sums = ranges.empty((row.numel,), torch.float32)
        elif ranges.shards is not None:  # The replicas of this shard have each added a part.
            then = functools.partial(Collective, "all_gather", own, rows, among=route.outer)
        received = self._codes(count)

        def add() -> Collective | None:
            self._codec.recode(row, received, own, sums, errors)
            return then() if then else None

        collective = across = route.exchange(rows, received, add)
        dtype = ranges.result_dtype if widened else ranges.dtype
        if route.inner is None:
            self._encoders[dtype].encode(sources, rows, self._scale, residuals, checked)
        else:
            image = ranges.empty((self._image.layout.numel,), torch.float32)
            self._packers[dtype].pack(sources, image, checked=checked)

            def encode() -> Collective:
                self._share.encode(route.share(image), rows, self._scale, residuals)
                return across

            collective = route.within(image, encode)
        return self._payload(collective, result, own)

    def own_pieces(self) -> list[tuple[int, Tensor, float]]:
        """They hold the sum as it is encoded, and so what every rank will decode."""
        return [(index, self._sums[at : at + length], 1.0) for index, _, length, at in self._own]

    def second_half(self) -> Payload:
        rows = self._buffer
        return self._payload(self._route.all_gather(rows), rows, rows[self._place])

    @functools.cached_property
    def _buffer(self) -> Tensor:
        return self._codes(self._route.world)

    @functools.cached_property
    def _sums(self) -> Tensor:
        return self._ranges.empty((self._image.row.numel,), torch.float32)

    def _codes(self, rows: int) -> Tensor:
        return self._ranges.empty((rows, self._image.row.nbytes), torch.uint8)

    def _payload(self, collective: Collective, result: Tensor, own: Tensor | None) -> Payload:
        """The result is rows of codes, of which this rank has made `own`, or else a sum in fp32."""
        row, trailer = self._image.row, None
        if width := self._ranges.trailer:
            exact = result[row.coded :] if own is None else row.exact_values(own)
            trailer = exact[self._trailer_at - row.coded :][:width]
        return Payload(collective, functools.partial(self._unpack, result), trailer)

    def _unpack(self, result: Tensor, targets: Tensors, checked: Checked | None) -> None:
        if self._recodes:
            self._decoder.decode(targets, result, checked=checked)
        else:
            self._unpacker.unpack(targets, result, checked=checked)

    def _feed_back(
        self, feedback: Feedback | None, sources: Tensors
    ) -> tuple[Tensors | None, Tensor | None]:
        """The sources' residuals, and where to put what encoding the sum leaves out."""
        if feedback is None:
            return None, None
        residuals = feedback.open(self._image.layout, self._exact)
        # A rank that has run out of batches hears of no skipped step, so it adds nothing.
        if all(source is None for source in sources[: len(residuals)]):
            return None, None
        residuals += [None] * (len(sources) - len(residuals))
        if not self._recodes:
            return residuals, None
        errors = self._ranges.empty((self._image.row.coded,), torch.float32)
        coded = (segment for segment in self._own if segment.offset < len(errors))
        parts = [(index, start, errors[at : at + length]) for index, start, length, at in coded]
        feedback.expect(parts, 1 / self._scale)
        return residuals, errors


class _Share:
    """Encodes one of `parts` equal shares of an image, which lies in memory in fp32.

    Each of its segments counts as a tensor of its own.
    """

    def __init__(
        self,
        codec: QuantizingCodec[Any],
        image: QuantizedLayout[Any],
        number: int,
        parts: int,
        device: torch.device,
    ) -> None:
        numel = image.layout.numel // parts
        share = image.layout.window(number * numel, (number + 1) * numel)
        self._segments = share.segments
        own = tuple(
            Segment(PADDING if index == PADDING else position, 0, length, offset)
            for position, (index, _, length, offset) in enumerate(share.segments)
        )
        self._lengths = [segment.length for segment in own]
        rows = QuantizedLayout(share._replace(segments=own), image.row, image.rows // parts)
        shapes = [torch.Size([length]) for length in self._lengths]
        self._encoder = codec.encoder(rows, shapes, torch.float32, device)

    def encode(self, share: Tensor, rows: Tensor, scale: float, residuals: Tensors | None) -> None:
        parts = residuals and [
            None if index == PADDING or (own := residuals[index]) is None else own[at : at + length]
            for index, at, length, _ in self._segments
        ]
        self._encoder.encode(share.split_with_sizes(self._lengths), rows, scale, parts)


class DeltaGatherer(Gatherer):
    """Adds each shard's encoded delta to the targets. A shard without one is sent exactly."""

    def __init__(self, codec: QuantizingCodec[Any], ranges: Ranges, route: Route) -> None:
        assert ranges.shards is not None
        self._route, self._device = route, ranges.device
        codec.precompile(ranges.dtype, ranges.device, add=True)
        self._exact = [codec.is_exact(shape, route.shards) for shape in ranges.shapes]
        one = codec.lay_out(ranges.spans, self._exact, 1)
        numels = [shape.numel() for shape in ranges.shapes]
        whole = layout.rank_major(one.layout, numels, route.shards, route.order)
        self._image = QuantizedLayout(whole, one.row, route.shards)
        self._encoder = codec.encoder(one, ranges.shards, ranges.dtype, ranges.device)
        self._decoder = codec.encoder(self._image, ranges.shapes, ranges.dtype, ranges.device)
        self.nbytes = route.shards * one.row.nbytes

    def start(
        self,
        shards: Tensors,
        targets: Tensors,
        *,
        checked: Checked | None = None,
        copied: bool = False,
        deltas: Tensors | None = None,
    ) -> Payload:
        assert deltas is not None and [each is None for each in deltas] == self._exact
        rows, place = self._image.empty(self._device), self._route.place
        exact = [shard if delta is None else None for shard, delta in zip(shards, deltas)]
        sent = [None if target is None else delta for target, delta in zip(targets, deltas)]
        self._encoder.encode(exact, rows[place : place + 1], residuals=sent)

        def unpack(targets: Tensors, checked: Checked | None) -> None:
            self._decoder.decode(targets, rows, True, checked)

        return Payload(self._route.all_gather(rows), unpack)
