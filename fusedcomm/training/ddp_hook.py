"""fc.register_ddp_hook: our wire, for a model that stays under torch's DDP."""

import threading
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
from .comm.wires import WireDtype, asked_codecs

Tensor = torch.Tensor
_WHAT = "call fc.register_ddp_hook"


def register_ddp_hook(
    ddp_model: DistributedDataParallel,
    *,
    wire_dtype: WireDtype = torch.int8,
    timeout: float | str | timedelta | None = None,
) -> None:
    """Average the buckets of a DDP model over a narrow wire. All ranks call it, before training.

    Args:
        wire_dtype: torch.int8 or torch.int4, or a dict as for `fc.parallelize`, by the names
            within `ddp_model.module`. For 16 bits, torch has hooks of its own.
        timeout: Seconds that any wait for other ranks may take. By default, the group's.
    """
    if not isinstance(ddp_model, DistributedDataParallel):
        raise InputError(
            f"ddp_model: expected a DistributedDataParallel, got {type(ddp_model).__name__}"
        )
    peers = Peers.of(ddp_model.process_group)
    try:
        if wire_dtype is None:
            raise InputError("wire_dtype: expected torch.int8 or torch.int4, got None")
        codecs = asked_codecs(wire_dtype, ddp_model.module, casts=False)
        seconds = setting("timeout", timeout, parse_timeout)
        trained = {name: p for name, p in ddp_model.module.named_parameters() if p.requires_grad}
        for name, parameter in trained.items():
            if problem := codecs[name].refusal("avg", parameter.dtype):
                raise InputError(f"parameter {name!r}: {problem}")
        for name, module in ddp_model.module.named_modules():
            if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and module.sparse:
                raise InputError(
                    f"module {name!r}: the hook takes no sparse gradients, but fc.parallelize does"
                )
    except InputError as error:
        decline(peers, error, _WHAT)
        raise
    for codec, dtype, device in {(codecs[name], p.dtype, p.device) for name, p in trained.items()}:
        codec.precompile(dtype, device)
    terms = [("timeout", str(seconds))]
    terms += [(f"the wire_dtype of {name!r}", str(codecs[name].wire_dtype)) for name in trained]
    session = Session(peers, seconds, terms, None, _WHAT)
    # DDP's buckets keep what has been frozen since it was built.
    by_id = {id(p): codecs[name] for name, p in ddp_model.module.named_parameters()}
    session.start(order := _Buckets(session, by_id))
    try:
        ddp_model.register_comm_hook(order, _hook)
    except RuntimeError as error:
        session.close()
        raise InputError(f"ddp_model: expected one that has no hook yet: {error}") from error
    weakref.finalize(ddp_model, session.request_close).atexit = False


class _Buckets(ProgramOrderQueue):
    """DDP waits for futures, which have no deadline. So a session that stops ends them."""

    def __init__(self, session: Session, codecs: dict[int, Codec]) -> None:
        super().__init__(session)
        self.codecs = codecs  # By the id of each parameter.
        self._open: dict[_Average, torch.futures.Future[Any]] = {}
        self._guard = threading.Lock()  # Autograd's thread begins them, and ours end them.

    def begin(self, averages: list["_Average"], future: torch.futures.Future[Any]) -> None:
        with self._guard:
            self._open |= dict.fromkeys(averages, future)

    def end(self, average: "_Average") -> torch.futures.Future[Any] | None:
        """Returns its bucket's future, if that has waited for nothing else."""
        with self._guard:
            future = self._open.pop(average, None)
            return None if future in self._open.values() else future

    def abandon(self) -> None:
        super().abandon()
        if self.session.failure is None and not self.session.engine.idle:
            return  # A peer has left. What it has answered finishes, and anything else fails.
        error = self.session.failure or self.session.stopped or FusedCommError("it is closed")
        with self._guard:
            futures, self._open = set(self._open.values()), {}
        for future in futures:
            future.set_exception(error)


class _Average(Work):
    """The gradients of one bucket that have one codec."""

    def __init__(
        self, order: _Buckets, bucket: dist.GradBucket, codec: Codec, tensors: list[Tensor]
    ) -> None:
        self._order, self._flat, self._codec, self._tensors = order, bucket.buffer(), codec, tensors
        label = f"the all-reduce of DDP's bucket {bucket.index()}"
        super().__init__(order.session, label, self._flat.device, sum(map(torch.numel, tensors)))

    def pack(self) -> Collective:
        peers, shapes = self._session.peers, tuple(tensor.shape for tensor in self._tensors)
        spans = tuple(layout.whole(shape.numel() for shape in shapes))
        ranges = Ranges(shapes, spans, self._flat.dtype, self.device, "avg")
        reducer = registry.flat_reducer(self._codec, ranges, peers.rank, peers.world)
        self._payload = reducer.start(self._tensors)
        return self._payload.collective

    def unpack(self) -> None:
        """A future of a GPU notes the stream on which it is completed."""
        self._payload.unpack(self._tensors, None)
        del self._payload
        if (future := self._order.end(self)) is not None:
            future.set_result(self._flat)


def _hook(order: _Buckets, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    flat, session = bucket.buffer(), order.session
    groups: dict[Codec, list[Tensor]] = {}
    if session.peers.world > 1 and flat.numel():
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients()):
            groups.setdefault(order.codecs[id(parameter)], []).append(gradient)
    future: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[flat.device] if flat.is_cuda else None
    )
    if not groups:
        future.set_result(flat)
        return future
    averages = [_Average(order, bucket, *group) for group in groups.items()]
    order.begin(averages, future)
    for average in averages:
        order.put(average)
    if bucket.is_last():
        session.end_step()
    # DDP would take an exception for the result, unless a callback raises it.
    return future.then(lambda done: done.wait())
