"""shard="optimizer": gradients are reduce-scattered, shards are stepped, and weights are gathered.

Every rank keeps whole parameters, and they are the truth: each step cuts its shards from them
afresh, so edits to the weights are never lost.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..errors import FusedCommError
from ..planning.plan import Plan
from ..scheduler.ticket import Ticket
from ..transport import streams
from . import guard
from .gather import Gather
from .guard import unguarded
from .model_buffers import broadcast
from .reduction import Reduction, plain_buckets, ranges_of
from .sharded import Sharded, run_closure
from .slots import Slot
from .trainer import Optimizer

_STALE = (
    'with shard="optimizer", the optimizer\'s groups hold copies of shards, which each step makes '
    "anew: read and edit weights through model.parameters()"
)


class _Sealed(nn.Parameter):
    """An edit through `.data` would not even show in the version counter."""

    @property
    def data(self) -> torch.Tensor:
        raise FusedCommError(_STALE)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise FusedCommError(_STALE)


class ShardedState(Sharded):
    """A parameter is guarded while it is being gathered, and while its gradient lies in shards."""

    def set_up(self) -> None:
        broadcast(self.replay, [slot.parameter for slot in self.slots] + self.buffers.buffers())
        self.make_shards(self.trained)
        self.refresh_shards()
        self.shard_optimizers()
        self._seal_shards()
        self._sender = self.sender(None, self._send)
        self._gathers = [Gather(self.replay, r, self.device) for r in plain_buckets(self.trained)]
        self._arriving: dict[Slot, Ticket] = {}  # The last gather of each.
        self._lock = threading.RLock()
        self._home: object = None

    def adopt(self, plan: Plan) -> None:
        self._sender = self.sender(plan, self._send)
        named = {slot.name: slot for slot in self.slots}
        self._gathers = [
            Gather(self.replay, ranges_of(plan, operation, named), self.device)
            for operation in plan.operations
            if operation.kind == "gather"
        ]

    def begin_backward(self) -> None:
        self.synchronize()
        self._sender.begin()
        self._shards_in: dict[Slot, torch.Tensor] = {}

    def gradient_complete(self, slot: Slot) -> None:
        if self.syncing:
            self._sender.ready(slot)

    def gradient_changed(self, slot: Slot) -> None:
        if self.syncing and self._sender.has_sent(slot):
            self.refuse_partial(slot)

    def end_backward(self) -> None:
        if self.syncing:
            self._sender.flush(self._sender.held)
            self.buffers.send_snapshot()
            self._sender.flush()
            self.receive_gradients()
            self._update_guards(self.trained)

    def step(
        self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        loss = run_closure(args, kwargs)
        self.synchronize()
        with self._shards_exposed():
            self.refresh_shards()
            self.step_shards(optimizer, original)
        overlap = self.defers
        with unguarded():
            aliased = [slot for slot in self.trained if overlap and guard.has_alias(slot.parameter)]
        stepped = set(self.sharded_optimizers[optimizer].members())
        with self._lock:
            self._home = streams.current(self.device)
            for gather in self._gathers:
                wholes = {slot: slot.parameter for slot in gather.slots if slot in stepped}
                if ticket := gather.send(self.shards, wholes, agreed=True):
                    self._arriving.update(dict.fromkeys(gather.slots, ticket))
            self._update_guards(self.trained)
        if aliased:
            name = repr(aliased[0].name)
            self.lose_overlap(f"{name} has an alias, such as .data or a kept state_dict()")
        self._await(aliased if overlap else self.trained)
        return loss

    def zero_grad(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        super().zero_grad(original, *args, **kwargs)
        self._update_guards(self.trained)

    def synchronize(self) -> None:
        self._await(list(self._arriving))

    def call(self, slots: list[Slot], func: Any, args: Any, kwargs: Any) -> Any:
        self._await(slots)
        return guard.call_plainly(func, args, kwargs)

    @contextmanager
    def _shards_exposed(self) -> Iterator[None]:
        """Between steps a shard is a stale copy, and an edit to it would be lost."""
        for slot, shard in self.shards.items():
            if shard._version != self._versions[slot]:
                self._seal_shards()
                raise FusedCommError(_STALE)
            shard.__class__ = nn.Parameter
        try:
            yield
        finally:
            self._seal_shards()

    def _seal_shards(self) -> None:
        self._versions = {slot: shard._version for slot, shard in self.shards.items()}
        for shard in self.shards.values():
            shard.__class__ = _Sealed

    def _send(self, reduction: Reduction) -> None:
        sender = self._sender
        if reduction.ticket is not None:
            # A transfer holds its buffers until a GPU has run it, so the host stays within a step.
            reduction.ticket.wait_complete()
        self.scatter(
            reduction,
            lambda slot: sender.reductions[sender.positions[slot][-1]] is reduction,
            self._shards_in,
        )

    def _await(self, slots: list[Slot]) -> None:
        with self._lock:
            # Gathers finish in order, so a parameter's last one is behind its others.
            for ticket in dict.fromkeys(self._arriving.get(slot) for slot in slots):
                if ticket is not None:
                    ticket.wait()
            if (
                streams.current(self.device) == self._home
            ):  # Another stream vouches only for itself.
                for slot in slots:
                    self._arriving.pop(slot, None)
            self._update_guards(slots)

    def _update_guards(self, slots: list[Slot]) -> None:
        with self._lock:
            for slot in slots:
                if slot in self._arriving or self.shards[slot].grad is not None:
                    guard.post(self, slot)
                else:
                    guard.lift(slot)
