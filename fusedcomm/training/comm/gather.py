"""The all-gather of one bucket of weights."""

from collections.abc import Mapping

import torch

from ..._torch import no_torch_function
from ...codecs.base import Codec, Unpack
from ...codecs.cast import EXACT
from ...codecs.deltas import Deltas
from ...runtime.program_order import ProgramOrderQueue
from ...runtime.session import Session
from ...runtime.work import Work
from ...transport import streams
from ...transport.collective import Collective
from ...transport.routes import Route
from ..params.guard import TensorGuard
from ..params.param import Param
from . import buckets
from .buckets import Range

# On the CPU, a transfer of their own costs less than copying this many bytes in and out.
_ALONE_BYTES = 1 << 20


class Gather:
    """Sends ranges of shards, and fills in unsharded parameters.

    It is one transfer on a GPU. On the CPU each large exact one goes alone, straight into place.
    """

    def __init__(
        self,
        queue: ProgramOrderQueue,
        ranges: list[Range],
        codec: Codec = EXACT,
        deltas: Deltas | None = None,
    ) -> None:
        """A quantizing codec needs the `deltas`."""
        self.ranges, self.params, self._queue = ranges, buckets.members(ranges), queue
        route, first = queue.session.routes.sharded, self.params[0]
        may_go_alone = codec is EXACT and streams.runtime(first.device) is None
        parts = []
        for alike in buckets.apart(ranges):
            replicas = alike[0].param.replicas
            own = route if replicas is None else route.restricted(replicas)
            groups: dict[Param | None, list[Range]] = {None: []}
            for each in alike:
                param = each.param
                in_place = each.stop - each.start == param.numel and not param.numel % own.shards
                alone = may_go_alone and in_place and param.nbytes >= _ALONE_BYTES
                groups.setdefault(param if alone else None, []).append(each)
            parts += [_Part(group, codec, own, deltas) for group in groups.values() if group]
        self.parts = [part for part in parts if part.gatherer.nbytes]

    def send(
        self, targets: Mapping[Param, torch.Tensor], purpose: str, only: set[Param] | None = None
    ) -> Work | None:
        """Fill the targets that are given. Returns the last work, or None if nothing is sent.

        The targets belong to the current stream, which must wait for the work before it frees one.
        A transfer that has none of `only` is left out, so all ranks must give the same.
        """
        work, session = None, self._queue.session
        for part in self.parts:
            if only is None or not only.isdisjoint(part.params):
                work = _GatherWork(session, part, list(map(targets.get, part.params)), purpose)
                self._queue.put(work)
                if session.engine.backend(work.device).on_stream:
                    work.drop_buffers()
        return work


class _Part:
    """The ranges of one transfer."""

    def __init__(
        self, ranges: list[Range], codec: Codec, route: Route, deltas: Deltas | None
    ) -> None:
        self.params = params = buckets.members(ranges)
        self.label = buckets.label_of("gather", params)
        self.gatherer = codec.gatherer(buckets.describe(ranges, codec, route.shards), route)
        self.deltas = deltas if codec.spec.quantizes else None
        self.shard_strides = ((1,),) * len(params)
        self.strides = tuple(param.strides for param in params)
        # With this placement, the targets are the program's own tensors.
        self.guard = TensorGuard(params) if params[0].placement == "optimizer" else None


class _GatherWork(Work):
    def __init__(
        self, session: Session, part: _Part, targets: list[torch.Tensor | None], purpose: str
    ) -> None:
        device = part.params[0].device
        super().__init__(session, f"{part.label} {purpose}", device, part.gatherer.nbytes)
        self._part: _Part | None = part
        self._targets = targets
        self._unpack: Unpack | None = None

    def pack(self) -> Collective:
        part, targets = self._part, self._targets
        assert part is not None
        # With gloo on a GPU, a view would be held until the next step, and seem an alias.
        on_stream = self._session.engine.backend(self.device).on_stream
        copied = streams.runtime(self.device) is not None and not on_stream
        with no_torch_function():
            shards = [param.shard for param in part.params]
            payload = part.gatherer.start(
                shards,
                targets,
                checked=buckets.located(shards, part.shard_strides),
                copied=copied,
                deltas=None if part.deltas is None else list(map(part.deltas.get, part.params)),
            )
            guard, self._unpack = part.guard, payload.unpack
            self._checked = (
                guard.check(targets) if guard else buckets.located(targets, part.strides)
            )
        return payload.collective

    def unpack(self) -> None:
        assert self._unpack is not None
        with no_torch_function():
            self._unpack(self._targets, self._checked)
        self._targets.clear()  # Or the next step would take them for the program's own aliases.

    def drop_buffers(self) -> None:
        """The rows are the side stream's own. Through the part, we keep parameters and shards."""
        self._targets, self._unpack = [], None

    def release(self) -> None:
        # The threads keep the last work, and the part would keep the whole model alive.
        self._part = None
        self.drop_buffers()
