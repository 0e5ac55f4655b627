"""A plan's operations: each packs ranges of parameters, launches a collective, and unpacks.

Note [Lines]
NCCL and the kernel use wide accesses only on aligned memory. So on a device with streams, every
range starts on a 128-byte line in its buffer and in its shard, and every row is whole lines long.
On the host, where a gap costs a call of its own, only the rows of a reduction are padded.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._torch import no_torch_function
from ...buffers import checks, layout, pages
from ...buffers.copier import Copier, precompile
from ...buffers.placement import LOW_ADDRESS
from ...buffers.staging import Staging
from ...errors import FusedCommError
from ...kernels.table import FLOATS
from ...runtime.program_order import ProgramOrderQueue
from ...runtime.session import Session
from ...runtime.work import FlatWork, Work
from ...transport import alignment, streams
from ...transport.collective import Collective, scales
from ...transport.routes import Route
from ..grads.proxy import real
from ..params.param import Param

# On the CPU, a transfer of their own costs less than copying this many bytes in and out.
_ALONE_BYTES = 1 << 20
_SMALLEST_BUCKET_BYTES, _LARGEST_BUCKET_BYTES, _BUCKETS = 1 << 20, 32 << 20, 16


class Range(NamedTuple):
    param: Param
    start: int
    stop: int


def plain_buckets(params: Sequence[Param]) -> list[list[Range]]:
    """Where no plan says better: whole parameters, last first, by dtype and placement."""
    share = sum(param.nbytes for param in params) // _BUCKETS
    most = min(max(share, _SMALLEST_BUCKET_BYTES), _LARGEST_BUCKET_BYTES)
    buckets: list[list[Range]] = []
    filling: dict[object, tuple[list[Range], int]] = {}
    for param in reversed(params):
        kind = param.dtype, param.master_dtype, param.placement
        bucket, nbytes = filling.get(kind, ([], most))
        if nbytes + param.nbytes > most:
            bucket, nbytes = [], 0
            buckets.append(bucket)
        bucket.append(Range(param, 0, param.numel))
        filling[kind] = bucket, nbytes + param.nbytes
    return buckets


def reduced_dtype(param: Param, wire_dtype: torch.dtype | None) -> torch.dtype:
    """In which its gradient travels. Only with `param_dtype` may that be wider than it is."""
    if wire_dtype not in FLOATS or param.dtype not in FLOATS:
        return param.dtype
    assert wire_dtype is not None
    narrower = wire_dtype.itemsize < param.dtype.itemsize
    return wire_dtype if narrower or param.narrowed else param.dtype


class Reduce:
    """Averages ranges of gradients, always from a packed copy, by all-reduce or reduce-scatter.

    Until backward ends, autograd may still be reading the memory of a gradient that it has handed
    over, so that is never written in place. After the gradients comes a trailer. It has a flag per
    parameter, whether this rank has a gradient, and then `extra` elements for a stamp. A flag that
    sums to zero leaves `.grad` None, as DDP does.
    """

    halved = False  # See Note [Halves].
    at_once = False  # Whether `send` launches both halves.

    def __init__(
        self,
        queue: ProgramOrderQueue,
        ranges: list[Range],
        wire_dtype: torch.dtype | None,
        extra: int = 0,
    ) -> None:
        first, routes = ranges[0].param, queue.session.routes
        self.ranges, self.extra = ranges, extra
        self.scatters = first.placement != "none"
        self.params = list(dict.fromkeys(each.param for each in ranges))
        self._queue, self._device = queue, first.device
        self._route = routes.sharded if self.scatters else routes.replicated
        self._dtype = reduced_dtype(first, wire_dtype)
        self._label = label_of("reduce-scatter" if self.scatters else "all-reduce", self.params)
        count = len(self.params)
        self._lay_out()
        self._sources, self._targets = TensorGuard(self.params), TensorGuard(self.params)
        self._shard_strides = ((1,),) * count

        self.work: Reducing | None = None
        self.views: list[torch.Tensor | None] = [None] * count
        """The averages that lie whole and ready in an all-reduce's buffer, until the next send."""
        self._result: torch.Tensor | None = None
        self._sent_on: object = None  # The stream that allocated a reduce-scatter's memory.
        self.present = [True] * count

    def _lay_out(self) -> None:
        first, route, count, dtype = self.params[0], self._route, len(self.params), self._dtype
        self._rows = rows = route.shards if self.scatters else 1
        _, self._before, self._after = scales("avg", dtype, route.world)
        align = alignment.line_numel(dtype, self._device)
        _, spans = shard_spans(self.ranges, rows, align)
        self._trailer = self._new_trailer(rows)
        row = layout.in_order([*spans, (count, 0, count + self.extra)], align)
        self._trailer_at = slice(row.segments[-1].offset, row.numel)
        divided = not self.scatters and (self.halved or route.inner is not None)
        self._row = row = alignment.filled(row, dtype, route.world if divided else 1)
        shapes = [param.shape for param in self.params]
        orders = [None if self.scatters else param.order for param in self.params]
        numels = [*(param.numel for param in self.params), self._trailer.numel()]
        whole = layout.rank_major(row, numels, rows, route.order if self.scatters else None)
        self._packers: dict[torch.dtype, Any] = {}
        # With `param_dtype`, a sum under no_sync is wide, and so is what fc.gathered has held.
        for source in {first.dtype, first.master_dtype}:
            precompile([source], dtype, self._device)
            self._packers[source] = Copier(
                whole, [*shapes, self._trailer.shape], [source] * (count + 1), dtype, self._device,
                keep_views=not self.scatters, orders=[*orders, None],
            )  # fmt: skip
        if self.scatters:
            shapes = [torch.Size([layout.shard_numel(numel, rows)]) for numel in numels[:count]]
        self._unpacker = Copier(
            row.without(count), shapes, [first.master_dtype] * count, dtype, self._device,
            keep_views=not self.scatters, orders=orders,
        )  # fmt: skip

    def _new_trailer(self, rows: int) -> torch.Tensor:
        size = rows, len(self.params) + self.extra
        with torch.inference_mode(False):
            return torch.ones(size, dtype=self.params[0].dtype, device=self._device)

    def send(
        self,
        gradients: Sequence[torch.Tensor | None],
        stamp: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        """Pack on the current stream, behind every stream that produced a gradient, and launch.

        `stamp` fills the `extra` columns of the trailer.
        """
        device, count = self._device, len(self.params)
        sources = [*gradients, self._trailer]
        first = self.params[0]
        master = first.master_dtype
        wide = first.narrowed and any(g is not None and g.dtype == master for g in gradients)
        checked = None if wide else self._sources.check(sources)
        self._sent_on = here = streams.current(device)
        others = set() if here is None else {param.stream for param in self.params} - {here, None}
        if others:
            streams.wait(device, [streams.record(device, stream) for stream in others])
        present = [gradient is not None for gradient in gradients]
        if present != self.present:
            self.present = present
            self._trailer[:, :count] = streams.upload(torch.tensor(present, device="cpu"), device)
        if stamp is not None:
            stamp(self._trailer[:, count:])
        if wide:
            sources = [None if each is None else each.to(master) for each in sources]
        self.work = self._pack(sources, master if wide else first.dtype, checked)
        for stream in others:  # They own the gradients' memory, which the caller may now free.
            with streams.on(device, stream):
                streams.wait(device, self.work.ready)
        self._queue.put(self.work)

    @property
    def complete(self) -> bool:
        return self.work is not None and self.work.complete

    def free_staging(self) -> None:
        """The stream that packed a reduce-scatter waits for it, and may then reuse its input."""
        assert self.work is not None
        with streams.on(self._device, self._sent_on):
            self.work.wait()
        self.work.release()

    def arrived(self) -> list[bool]:
        """Wait. Returns for each parameter whether any rank had a gradient."""
        assert self.work is not None
        self.work.wait()
        if all(self.present):
            return self.present
        # Only if this rank lacks one does the host wait for a GPU, and only for this transfer.
        return [bool(flag) for flag in self.work.read_trailer()[: len(self.params)]]

    def unpack(self, targets: list[torch.Tensor | None]) -> None:
        """After `arrived`. For a reduce-scatter, the targets are shards."""
        assert self._result is not None
        present = [each for each in targets if each is not None]
        if present:
            if self.scatters:
                checked = _located(present, self._shard_strides)
            else:  # These are the program's own tensors.
                checked = self._targets.check(targets)
            self._unpack(targets, checked)
        if self.scatters:
            # Hooks run on the forward pass's stream, but backward ends on its caller's.
            if self._sent_on != streams.current(self._device):
                unpacked = streams.record(self._device)
                with streams.on(self._device, self._sent_on):
                    streams.wait(self._device, [unpacked])
            self._result = None

    def _pack(
        self, sources: list[torch.Tensor | None], dtype: torch.dtype, checked: checks.Checked | None
    ) -> "Reducing":
        if self.scatters:
            self._result = own = self._empty(self._row.numel)
            flat = self._empty(self._rows * self._row.numel)
            collective = self._route.reduce_scatter(own, flat.view(self._rows, -1))
        else:
            flat = own = self._buffer()
            collective = self._route.all_reduce(flat)
        self._packers[dtype].pack(sources, flat, self._before, checked=checked)
        return self._first(collective, own[self._trailer_at])

    def _unpack(self, targets: list[torch.Tensor | None], checked: checks.Checked | None) -> None:
        assert self._result is not None
        self._unpacker.unpack(targets, self._result, self._after, None, checked)

    def _first(self, collective: Collective, trailer: torch.Tensor) -> "Reducing":
        return self._reading(collective, trailer, self._label)

    def _reading(self, collective: Collective, trailer: torch.Tensor, label: str) -> "Reducing":
        """A ticket for the collective that completes the trailer."""
        wanted = self.extra or not all(self.present)
        return Reducing(self._queue.session, collective, label, trailer if wanted else None)

    def _buffer(self) -> torch.Tensor:
        """An all-reduce keeps its own."""
        if self._result is None:
            self._result = self._empty(self._row.numel)
            as_is = self._dtype == self.params[0].dtype and self._after == 1.0
            for index, _, length, offset in self._row.segments if as_is else ():
                if 0 <= index < len(self.params) and length == (param := self.params[index]).numel:
                    order = param.order or tuple(range(len(param.shape)))
                    stored = [param.shape[dim] for dim in order]
                    view = self._result[offset : offset + length].view(stored)
                    self.views[index] = view.permute([*map(order.index, range(len(order)))])
        return self._result

    def _empty(self, numel: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return pages.empty((numel,), self._dtype, self._device)


class Reducing(FlatWork):
    """The trailer, if one is given, is copied to the host behind the collective."""

    def __init__(
        self, session: Session, collective: Collective, label: str, trailer: torch.Tensor | None
    ) -> None:
        super().__init__(session, collective, label)
        self._trailer = trailer

    def unpack(self) -> None:
        if self._trailer is not None:
            self._trailer = streams.download(self._trailer)

    def read_trailer(self) -> list[float]:
        self.wait_complete()
        assert self._trailer is not None
        return self._trailer.tolist()


class TensorGuard:
    """Checks that tensors are like their parameters, in one call unless something has changed."""

    def __init__(self, params: list[Param]) -> None:
        self._params = params
        self._matches: Callable[..., bool] | None = None
        self._strides: checks.Strides | None = None

    def check(self, tensors: list[torch.Tensor | None]) -> checks.Checked | None:
        """Any beyond the parameters' own are trusted. Returns None unless all are there."""
        present = [each for each in tensors if each is not None]
        whole = len(present) == len(tensors)
        if not (whole and self._matches is not None and self._matches(*present)):
            for at, (param, tensor) in enumerate(zip(self._params, tensors)):
                if tensor is not None:
                    tensors[at] = tensor = real(tensor)
                    check_unchanged(param, tensor)
            present = [each for each in tensors if each is not None]
            if not whole:
                return None
            self._matches, self._strides = checks.guard(present), checks.strides_of(present)
        addresses = list(map(torch.Tensor.data_ptr, present))
        return checks.Checked(self._strides, addresses) if min(addresses) >= LOW_ADDRESS else None


def _located(present: list[Any], strides: checks.Strides) -> checks.Checked | None:
    """For tensors that we have made ourselves, with those strides. None unless all are there."""
    if len(present) < len(strides):
        return None
    return checks.Checked(strides, list(map(torch.Tensor.data_ptr, present)))


def check_unchanged(param: Param, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> None:
    """`tensor` is the parameter, or its gradient."""
    if tensor.layout is not torch.strided:
        raise FusedCommError(f"the gradient of {param.name!r} is sparse, which is not supported")
    expected = dtype or param.dtype, param.device, param.shape
    if (tensor.dtype, tensor.device, tensor.shape) != expected:
        raise FusedCommError(
            f"{param.name!r} has changed its dtype, device or shape. Move, cast and resize the "
            "model before fc.parallelize, or after fc.release."
        )


class Gather:
    """Ranges of shards go out, and whole parameters are filled in.

    It is one transfer on a GPU. On the CPU each large parameter goes alone, straight into place.
    """

    def __init__(self, queue: ProgramOrderQueue, ranges: list[Range]) -> None:
        self.ranges = ranges
        self.params = list(dict.fromkeys(each.param for each in ranges))
        self._queue = queue
        self._buckets = [bucket for bucket in self._split() if not bucket.empty]

    def _split(self) -> list[Any]:
        route = self._queue.session.routes.sharded
        on_host = streams.runtime(self.params[0].device) is None
        groups: dict[Param | torch.dtype, list[Range]] = {self.params[0].master_dtype: []}
        for each in self.ranges:
            param = each.param
            in_place = each.stop - each.start == param.numel and not param.numel % route.shards
            alone = on_host and in_place and param.nbytes >= _ALONE_BYTES
            groups.setdefault(param if alone else param.master_dtype, []).append(each)
        return [_Bucket(group, route) for group in groups.values() if group]

    def send(
        self, wholes: Mapping[Param, torch.Tensor], purpose: str, only: set[Param] | None = None
    ) -> Work | None:
        """Fills the wholes that are given. Returns the last ticket, or None if nothing is sent.

        The wholes belong to the current stream, which must wait for the ticket before it frees
        one. A transfer that has none of `only` is left out, so all ranks must give the same.
        """
        work, session = None, self._queue.session
        for bucket in self._buckets:
            if only is None or not only.isdisjoint(bucket.params):
                work = bucket.work(session, list(map(wholes.get, bucket.params)), purpose)
                self._queue.put(work)
                if session.engine.backend(bucket.device).on_stream:
                    work.drop_buffers()
        return work


class _Bucket:
    def __init__(self, ranges: list[Range], route: Route) -> None:
        self.route, world = route, route.shards
        self.dtype, self.device = dtype, device = ranges[0].param.dtype, ranges[0].param.device
        align = alignment.line_numel(dtype, device)
        self.params, spans = shard_spans(ranges, world, align)
        self.label = label_of("gather", self.params)
        master = self.params[0].master_dtype
        for each in (dtype, master):
            precompile([each], dtype, device)
        row = layout.in_order(spans, align)
        row = row if align == 1 else alignment.filled(row, dtype)
        numels = [param.numel for param in self.params]
        own = [torch.Size([layout.shard_numel(numel, world)]) for numel in numels]
        traits = [dtype] * len(numels), dtype, device
        self.packer = Copier(row, own, [master] * len(own), dtype, device)
        self.shard_strides = ((1,),) * len(own)
        self.strides = tuple(param.strides for param in self.params)
        self.like = TensorGuard(self.params) if self.params[0].placement == "optimizer" else None
        shapes = [param.shape for param in self.params]
        self.unpacker = Copier(layout.rank_major(row, numels, world, route.order), shapes, *traits)
        self.empty = not row.numel

    def work(self, session: Session, wholes: list[torch.Tensor | None], purpose: str) -> Work:
        return _Gathering(session, self, wholes, purpose)


class _Gathering(Work):
    def __init__(
        self, session: Session, bucket: _Bucket, wholes: list[torch.Tensor | None], purpose: str
    ) -> None:
        nbytes = bucket.unpacker.layout.numel * bucket.dtype.itemsize
        super().__init__(session, f"{bucket.label} {purpose}", bucket.device, nbytes)
        self._bucket: _Bucket | None = bucket
        self._wholes = wholes
        self._rows: Staging | None = None

    def pack(self) -> Collective:
        bucket, session = self._bucket, self._session
        assert bucket is not None
        with no_torch_function():
            # With gloo on a GPU, a view would be held until the next step, and seem an alias.
            copied = streams.runtime(self.device) is not None and not (
                session.engine.backend(self.device).on_stream
            )
            self._rows = Staging(self._wholes, bucket.unpacker, bucket.dtype, self.device, copied)
            rows = self._rows.flat.view(bucket.route.shards, -1)
            own = rows[bucket.route.place]
            shards = [param.shard for param in bucket.params]
            bucket.packer.pack(shards, own, checked=_located(shards, bucket.shard_strides))
            if bucket.like is None:
                present = [whole for whole in self._wholes if whole is not None]
                self._checked = _located(present, bucket.strides)
            else:  # These are the program's own tensors.
                self._checked = bucket.like.check(self._wholes)
        return bucket.route.all_gather(rows)

    def unpack(self) -> None:
        assert self._rows is not None
        with no_torch_function():
            self._rows.drain(checked=self._checked)
        self._wholes.clear()  # Or the next step would take them for the program's own aliases.

    def drop_buffers(self) -> None:
        """Staging is the side stream's own. Through the bucket, we keep parameters and shards."""
        self._wholes, self._rows = [], None

    def release(self) -> None:
        # The threads keep the last ticket, and the bucket would keep the whole model alive.
        self._bucket = None
        self.drop_buffers()


def shard_spans(
    ranges: list[Range], world: int, align: int
) -> tuple[list[Param], list[layout.Span]]:
    """The parameters, each once, and their ranges within one of `world` shards."""
    index = {param: at for at, param in enumerate(dict.fromkeys(each.param for each in ranges))}

    def cut(param: Param, element: int) -> int:
        rounded = -(-layout.shard_numel(element, world) // align) * align
        return min(rounded, layout.shard_numel(param.numel, world))

    spans = [(index[param], cut(param, start), cut(param, stop)) for param, start, stop in ranges]
    return list(index), spans


def label_of(verb: str, params: list[Param]) -> str:
    others = f" and {len(params) - 1} more" if len(params) > 1 else ""
    return f"the {verb} of {params[0].name!r}{others}"
