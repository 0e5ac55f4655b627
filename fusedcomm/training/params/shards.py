"""The shards of parameters: their memory, and moving values into and out of them.

A parameter of n elements has a 1-D shard of ceil(n / world) on each rank, in row-major order and
padded with zeros. No plan changes that, so plans can be swapped and state can be saved.

Placed as "parameters", a parameter's shards are the truth. Placed as "optimizer", its full copy is:
each step cuts the shards from it afresh, so edits to the weights are never lost.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ...buffers import layout
from ...buffers.copier import Copier, precompile
from ...buffers.overlap import overlapping_pairs
from ...codecs.deltas import Deltas
from ...errors import FusedCommError, InputError
from ...runtime.program_order import ProgramOrderQueue
from ...transport import alignment
from ...transport.collective import Collective
from ...transport.routes import Route
from ...trees import tensors_in
from . import gates, handover, unsharded
from .guard import TensorGuard
from .param import Param

_STALE = (
    'with shard="optimizer", the optimizer\'s groups hold copies of shards, which each step makes '
    "anew: read and edit weights through model.parameters(). An optimizer that moves the weights "
    'outside step() needs shard="none" or "parameters".'
)


class Sealed(nn.Parameter):
    """Between steps, a shard that is only a copy. An edit to it would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (gates.GET_DATA, gates.SET_DATA):  # No version counter sees through these.
            raise FusedCommError(_STALE)
        sealed = [each for each in tensors_in((args, kwargs or {})) if type(each) is cls]
        with no_torch_function():
            before = list(map(_torch.version, sealed))
            result = func(*args, **(kwargs or {}))
            if before != list(map(_torch.version, sealed)):
                raise FusedCommError(_STALE)
        return result


_torch.allow_foreach(Sealed)


class _Block(NamedTuple):
    """Copies of one dtype, as views of one buffer, so that a single launch cuts them all."""

    params: list[Param]
    flat: torch.Tensor
    cutter: Copier
    guard: TensorGuard
    addresses: list[int]  # Of the shards. A step that assigns to `.data` moves one out of `flat`.


class Shards:
    """Owns the shards of one model. Call it under `no_torch_function`."""

    def __init__(
        self, queue: ProgramOrderQueue, device: torch.device, has_delta: Callable[[Param], bool]
    ) -> None:
        """`has_delta` tells whose new weights travel as a change. See Note [Deltas]."""
        self.queue, self._device, self._has_delta = queue, device, has_delta
        self._route = queue.session.routes.sharded
        self.ids: set[int] = set()
        self.deltas = Deltas()
        self._blocks: list[_Block] = []
        self._copies: list[nn.Parameter] = []
        self._versions: list[int] = []

    def add(self, params: list[Param]) -> None:
        """Give them shards. One that has a shard keeps that object, since optimizers hold it."""
        copied: dict[tuple[torch.dtype, Route], list[Param]] = defaultdict(list)
        for param in params:
            dtype = param.master_dtype
            precompile([dtype], dtype, self._device)
            if param.placement == "optimizer":
                copied[param.dtype, self.route(param)].append(param)
            elif (kept := handover.take(param.parameter)) is not None:
                self._give(param, kept.shard)
                param.stepped.grad = kept.gradient
            elif param.parameter.is_meta:
                self._give(param, torch.zeros(self._size(param), dtype=dtype, device=self._device))
            else:
                self._give(param, self.cut(param, param.parameter))
        for (dtype, route), members in copied.items():
            sizes = list(map(self._size, members))
            row = layout.in_order(layout.whole(sizes), alignment.line_numel(dtype, self._device))
            flat = torch.zeros(row.numel, dtype=dtype, device=self._device)
            for index, _, length, offset in row.segments:
                if index >= 0:
                    self._give(param := members[index], flat[offset : offset + length])
                    if self._has_delta(param):
                        self.deltas.track(param, param.stepped)
            rows = layout.rank_major(row, [param.numel for param in members], route.shards)
            own = rows.window(route.shard * row.numel, (route.shard + 1) * row.numel)
            shapes, dtypes = [param.shape for param in members], [dtype] * len(members)
            cutter = Copier(own, shapes, dtypes, dtype, self._device, keep_views=True)
            self._blocks.append(
                _Block(members, flat, cutter, TensorGuard(members), _addresses(members))
            )
            self._copies += [param.shard for param in members if param.shard is not None]
        self._refresh()
        self._seal()

    def remove(self, param: Param) -> None:
        self.ids.discard(id(param.shard))
        self.deltas.forget(param)
        param.shard = None

    def forget_copies(self) -> None:
        """They share their memory, so those that stay must be added anew."""
        for block in self._blocks:
            for param in block.params:
                self.deltas.forget(param)
        self._blocks, self._copies, self._versions = [], [], []

    def reconnect(self, queue: ProgramOrderQueue) -> None:
        """Gather through another queue, after the first has stopped."""
        self.queue = queue

    def check_unedited(self) -> None:
        """An edit through an alias, such as `detach()`, shows only here."""
        if self._versions != list(map(_torch.version, self._copies)):
            self._seal()
            raise FusedCommError(_STALE)

    @contextmanager
    def current(self, unsealed: bool) -> Iterator[None]:
        """Within it, the copies have the weights, and may be stepped."""
        with no_torch_function():
            self.check_unedited()
            self._refresh()
        for shard in self._copies if unsealed else ():
            shard.__class__ = nn.Parameter
        try:
            with self.deltas.stepping():
                yield
        finally:
            self._seal(classes=unsealed)

    def route(self, param: Param) -> Route:
        """It says how many shards the parameter has, and which is this rank's."""
        replicas = param.replicas
        return self._route if replicas is None else self._route.restricted(replicas)

    def cut(self, param: Param, whole: torch.Tensor) -> torch.Tensor:
        """This rank's shard of a tensor that is shaped like it, as a copy on our device."""
        size, place = self._size(param), self.route(param).shard
        own = whole.detach().reshape(-1)[place * size : (place + 1) * size]
        shard = torch.zeros(size, dtype=whole.dtype, device=self._device)
        shard[: len(own)] = own
        return shard

    def fill(self, param: Param, whole: torch.Tensor) -> None:
        """Set its shard from all its weights."""
        param.stepped.data.copy_(self.cut(param, whole))

    def unshard(self, param: Param, shard: torch.Tensor | None = None) -> torch.Tensor:
        """All-gather its weights, or its gradient or state from a `shard`. Call it after a barrier.

        All three are laid out alike, or a fused step would mix the elements up.
        """
        own = (param.stepped if shard is None else shard).detach().contiguous()
        rows = own.new_empty((route := self.route(param)).shards, len(own))
        collective = Collective("all_gather", own, rows, among=route.among)
        self.queue.start(collective, f"the gather of the whole of {param.name!r}")()
        whole = unsharded.empty(param, own.dtype)
        return whole.copy_(rows.view(-1)[: param.numel].view(param.shape))

    def _size(self, param: Param) -> int:
        return layout.shard_numel(param.numel, self.route(param).shards)

    def _give(self, param: Param, memory: torch.Tensor) -> None:
        if param.shard is not None:
            param.shard.data = memory
            return
        param.shard = nn.Parameter(memory, param.trainable)
        self.ids.add(id(param.shard))
        # Some optimizers read attributes.
        vars(param.shard).update({k: v for k, v in vars(param.parameter).items() if k != gates.KEY})

    def _refresh(self) -> None:
        for params, flat, cutter, guard, addresses in self._blocks:
            tensors: list[torch.Tensor | None] = [param.parameter for param in params]
            checked = guard.check(tensors)
            if checked is not None and len(set(checked.addresses)) < len(params):
                check_apart(params)
            if addresses == _addresses(params):
                cutter.pack(tensors, flat, checked=checked)
                continue
            for param in params:
                param.stepped.detach().copy_(self.cut(param, param.parameter))

    def _seal(self, classes: bool = True) -> None:
        with no_torch_function():
            self._versions = list(map(_torch.version, self._copies))
        for shard in self._copies if classes else ():
            shard.__class__ = Sealed


def _addresses(params: list[Param]) -> list[int]:
    return [param.shard.data_ptr() for param in params if param.shard is not None]


def check_apart(sharded: list[Param], others: Sequence[Param] = ()) -> None:
    """Each has shards of its own, so a tie by their memory alone would be lost."""
    real = [param for param in (*sharded, *others) if handover.has_memory(param.parameter)]
    for pair in overlapping_pairs([param.parameter for param in real]):
        first, second = (real[index] for index in pair)
        if first in sharded or second in sharded:
            raise InputError(
                f"parameters {first.name!r} and {second.name!r} share memory; to shard them, tie "
                "them by assigning the same Parameter"
            )
