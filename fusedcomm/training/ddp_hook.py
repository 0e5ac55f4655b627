"""fc.register_ddp_hook: our wire, for a model that stays under torch's DDP."""

import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..buffers import layout
from ..codecs import registry
from ..codecs.base import Codec, Ranges
from ..errors import FusedCommError, InputError
from ..runtime.handshake import decline
from ..runtime.program_order import ProgramOrderQueue
from ..runtime.session import Session
from ..runtime.variables import setting
from ..runtime.work import Work
from ..transport.collective import Collective
from ..transport.peers import Peers
from ..units import parse_timeout

Tensor = torch.Tensor
_WHAT = "call fc.register_ddp_hook"


def register_ddp_hook(
    ddp_model: DistributedDataParallel,
    *,
    wire_dtype: torch.dtype = torch.int8,
    timeout: float | str | timedelta | None = None,
) -> None:
    """Average the buckets of a DDP model over the int8 wire. All ranks call it, before training.

    Args:
        wire_dtype: torch.int8. For 16 bits, torch has hooks of its own.
        timeout: Seconds that any wait for other ranks may take. By default, the group's.
    """
    if not isinstance(ddp_model, DistributedDataParallel):
        raise InputError(
            f"ddp_model: expected a DistributedDataParallel, got {type(ddp_model).__name__}"
        )
    peers = Peers.of(ddp_model.process_group)
    try:
        if wire_dtype is None:
            raise InputError("wire_dtype: expected torch.int8, got None")
        codec = registry.find(wire_dtype)
        seconds = setting("timeout", timeout, parse_timeout)
        trained = {name: p for name, p in ddp_model.module.named_parameters() if p.requires_grad}
        for name, parameter in trained.items():
            if problem := codec.refusal("avg", parameter.dtype):
                raise InputError(f"parameter {name!r}: {problem}")
        for name, module in ddp_model.module.named_modules():
            if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and module.sparse:
                raise InputError(f"module {name!r}: sparse gradients are not supported")
    except InputError as error:
        decline(peers, error, _WHAT)
        raise
    for dtype, device in {(each.dtype, each.device) for each in trained.values()}:
        codec.precompile(dtype, device)
    session = Session(peers, seconds, [("timeout", str(seconds))], None, _WHAT)
    session.start(order := _Buckets(session, codec))
    try:
        ddp_model.register_comm_hook(order, _hook)
    except RuntimeError as error:
        session.close()
        raise InputError(f"ddp_model: expected one that has no hook yet: {error}") from error
    weakref.finalize(ddp_model, session.request_close).atexit = False


class _Buckets(ProgramOrderQueue):
    """DDP waits for futures, which have no deadline. So a session that stops ends them."""

    def __init__(self, session: Session, codec: Codec) -> None:
        super().__init__(session)
        self.codec = codec
        self.open: dict[_Average, torch.futures.Future[Any]] = {}

    def abandon(self) -> None:
        super().abandon()
        if self.session.failure is None and not self.session.engine.idle:
            return  # A peer has left. What it has answered finishes, and anything else fails.
        error = self.session.failure or self.session.stopped or FusedCommError("it is closed")
        for average in list(self.open):
            if (future := self.open.pop(average, None)) is not None:
                future.set_exception(error)


class _Average(Work):
    def __init__(self, order: _Buckets, bucket: dist.GradBucket) -> None:
        self._order, self._flat = order, bucket.buffer()
        self._tensors = bucket.gradients()
        label = f"the all-reduce of DDP's bucket {bucket.index()}"
        super().__init__(order.session, label, self._flat.device, self._flat.numel())

    def pack(self) -> Collective:
        peers, shapes = self._session.peers, tuple(tensor.shape for tensor in self._tensors)
        spans = tuple(layout.whole(shape.numel() for shape in shapes))
        ranges = Ranges(shapes, spans, self._flat.dtype, self.device, "avg")
        reducer = registry.flat_reducer(self._order.codec, ranges, peers.rank, peers.world)
        self._payload = reducer.start(self._tensors)
        return self._payload.collective

    def unpack(self) -> None:
        """A future of a GPU notes the stream on which it is completed."""
        self._payload.unpack(self._tensors, None)
        del self._payload
        if (future := self._order.open.pop(self, None)) is not None:
            future.set_result(self._flat)


def _hook(order: _Buckets, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    flat, session = bucket.buffer(), order.session
    future: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[flat.device] if flat.is_cuda else None
    )
    if session.peers.world == 1 or not flat.numel():
        future.set_result(flat)
        return future
    average = _Average(order, bucket)
    order.open[average] = future
    order.put(average)
    if bucket.is_last():
        session.end_step()
    # DDP would take an exception for the result, unless a callback raises it.
    return future.then(lambda done: done.wait())
