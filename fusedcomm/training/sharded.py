"""What both sharded modes share: the shards, their gradients, the step on them, and clipping.

A parameter of n elements has a 1-D shard of ceil(n / world) on each rank, in row-major order and
padded with zeros. No plan changes that, so plans can be swapped and state can be saved.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..buffers import layout
from ..buffers.copier import Copier, precompile
from ..errors import FusedCommError
from ..transport.collective import Collective
from . import attach
from .guard import unguarded
from .reduction import Reduction
from .shard_grad import AbsentGrad, ShardGrad
from .shard_optimizer import ShardedOptimizer
from .slots import Slot
from .trainer import Optimizer, Trainer


class Sharded(Trainer):
    collectives = ("reduce_scatter", "all_gather")

    def make_shards(self, slots: list[Slot]) -> None:
        """Allocate them, as views of one buffer per dtype."""
        rank, world = self.session.peers.rank, self.session.peers.world
        self.shards: dict[Slot, nn.Parameter] = {}
        self._cutters: list[tuple[list[Slot], Copier, torch.Tensor]] = []
        for dtype in dict.fromkeys(slot.dtype for slot in slots):
            members = [slot for slot in slots if slot.dtype == dtype]
            numels = [slot.numel for slot in members]
            sizes = [layout.shard_numel(numel, world) for numel in numels]
            part = layout.in_order(layout.whole(sizes), layout.alignment(dtype.itemsize))
            flat = torch.zeros(part.numel, dtype=dtype, device=self.device)
            for index, _, length, offset in part.segments:
                if index >= 0:
                    view = flat[offset : offset + length]
                    slot = members[index]
                    self.shards[slot] = shard = nn.Parameter(view, slot.trainable)
                    vars(shard).update(vars(slot.parameter))  # Some optimizers read attributes.
            row = layout.rank_major(part, numels, world)
            row = row.window(rank * part.numel, (rank + 1) * part.numel)
            shapes, dtypes = [slot.shape for slot in members], [dtype] * len(members)
            copier = Copier(row, shapes, dtypes, dtype, self.device, keep_views=True)
            self._cutters.append((members, copier, flat))
            precompile([dtype], dtype, self.device)
        self._taken: dict[Slot, torch.Tensor | None] = {}
        self._sent: list[tuple[Reduction, dict[Slot, torch.Tensor]]] = []
        self._clips = False
        self._squares: torch.Tensor | None = None  # Of this rank's gradients, if still known.

    def shard_optimizers(self) -> None:
        place = [self.session.peers.rank, self.session.peers.world]
        self.sharded_optimizers = {}
        for optimizer in self.optimizers:
            sharded = ShardedOptimizer(optimizer, self.shards, self.cut, place)
            self.sharded_optimizers[optimizer] = sharded
            attach.wrap_method(optimizer, "add_param_group", functools.partial(_add_group, sharded))

    def refresh_shards(self) -> None:
        """From the whole parameters, in one launch per dtype."""
        with unguarded():
            for members, copier, flat in self._cutters:
                copier.pack([slot.parameter for slot in members], flat)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's shard of any tensor, as a copy on our device."""
        rank, world = self.session.peers.rank, self.session.peers.world
        size = layout.shard_numel(whole.numel(), world)
        own = whole.detach().reshape(-1)[rank * size : (rank + 1) * size]
        shard = torch.zeros(size, dtype=whole.dtype, device=self.device)
        shard[: len(own)] = own
        return shard

    def join(self, shard: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """The whole of which every rank gives its shard. The ranks must have met."""
        rows = shard.new_empty(self.session.peers.world, len(shard))
        self.replay.start(Collective("all_gather", shard.detach().contiguous(), rows))()
        return rows.view(-1)[: shape.numel()].view(shape)

    def scatter(
        self,
        reduction: Reduction,
        finishes: Callable[[Slot], bool],
        incoming: dict[Slot, torch.Tensor],
    ) -> None:
        """Send it. Its gradients leave their parameters, and are freed once they are all packed.

        `incoming` collects the shards of one pass over the gradients.
        """
        for slot in reduction.slots:
            if slot not in self._taken:
                self._taken[slot], slot.parameter.grad = self.gradient_of(slot), None
        reduction.send([self._taken[slot] for slot in reduction.slots])
        for slot in filter(finishes, reduction.slots):
            del self._taken[slot]
        self._sent.append((reduction, incoming))

    def receive_gradients(self) -> None:
        """Wait for all that was sent, and add it to the shards' gradients."""
        sent, self._sent = self._sent, []
        if not sent:
            return
        passes = list({id(incoming): incoming for _, incoming in sent}.values())
        fresh = len(passes) == 1 and all(shard.grad is None for shard in self.shards.values())
        measured = self._clips and fresh
        stats = torch.zeros(len(sent), 2, dtype=torch.float64, device=self.device)
        for (reduction, incoming), row in zip(sent, stats):
            target = functools.partial(self._incoming, incoming)
            reduction.receive(target, row if measured else None)
        self._squares = stats[:, 0].sum() if measured else None
        for incoming in passes:
            earlier = [(self.shards[slot].grad, new) for slot, new in incoming.items()]
            if added := [pair for pair in earlier if pair[0] is not None]:
                torch._foreach_add_(*map(list, zip(*added)))
            for slot, gradient in incoming.items():
                if self.shards[slot].grad is None:
                    gradient.__class__ = ShardGrad
                    vars(gradient)["owner"] = weakref.ref(self)
                    self.shards[slot].grad = gradient
            incoming.clear()  # Or `zero_grad` would not free them.

    def step_shards(self, optimizer: Optimizer, original: Callable[..., Any]) -> None:
        self.sharded_optimizers[optimizer].check_step()
        with unguarded():
            for slot in self.trained:
                gradient = slot.parameter.grad
                if gradient is not None:
                    raise FusedCommError(
                        f"the gradient of {slot.name!r} has not been reduced: run the last "
                        "backward before step() outside no_sync()"
                    )
        with self.plain_gradients(), self.timed_step():
            original()

    def zero_grad(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self.gradients_edited()
        # An optimizer knows only shards, but under no_sync gradients wait on the parameters.
        optimizer = getattr(original, "__self__", None)
        if optimizer in self.sharded_optimizers:
            with unguarded():
                for slot in filter(None, self.sharded_optimizers[optimizer].members()):
                    slot.parameter.grad = None

    def get_grad(self, slot: Slot) -> torch.Tensor | None:
        with unguarded():
            if self.shards[slot].grad is None:
                return slot.parameter.grad
        absent = torch.full((), math.nan, dtype=slot.dtype, device=self.device).expand(slot.shape)
        absent.__class__ = AbsentGrad
        vars(absent).update(name_=slot.name, clear=functools.partial(self._clear, slot))
        return absent

    def set_grad(self, slot: Slot, value: torch.Tensor | None) -> None:
        with unguarded():
            if value is not None and self.shards[slot].grad is not None:
                raise FusedCommError(f"the gradient of {slot.name!r} is sharded, and cannot be set")
            slot.parameter.grad = value
            self.shards[slot].grad = None
        self.gradients_edited()

    def gradients_edited(self) -> None:
        self._squares = None

    def share_non_finite(self, found: torch.Tensor) -> None:
        self.replay.start(Collective("all_reduce", found.view(-1), op="max"))()

    def gradient_norm(self, order: float) -> tuple[torch.Tensor, list[torch.Tensor]]:
        if order <= 0:
            raise FusedCommError(f"norm_type: expected a positive number with shards, got {order}")
        self._clips = True
        clipped: list[torch.Tensor] = [s for s in self.shards.values() if s.grad is not None]
        infinite = math.isinf(order)
        with self.plain_gradients() as gradients:
            if order == 2 and self._squares is not None:
                own = self._squares
            else:
                own = _local_norm(gradients, order, self.device)
                own = own if infinite else own**order
        # A gather, since NCCL's max would drop a NaN.
        everyone = self.join(own.view(1), torch.Size([self.session.peers.world]))
        norm = everyone.max() if infinite else everyone.sum() ** (1 / order)
        wide = any(each.dtype in (torch.float64, torch.complex128) for each in clipped)
        return norm.to(torch.float64 if wide else torch.float32), clipped

    @contextmanager
    def plain_gradients(self) -> Iterator[list[torch.Tensor]]:
        gradients = [each.grad for each in self.shards.values() if type(each.grad) is ShardGrad]
        for gradient in gradients:
            gradient.__class__ = torch.Tensor  # type: ignore[assignment]
        try:
            yield list(gradients)
        finally:
            for gradient in gradients:
                gradient.__class__ = ShardGrad
            self.gradients_edited()

    def _incoming(self, incoming: dict[Slot, torch.Tensor], slot: Slot) -> torch.Tensor:
        if slot not in incoming:
            incoming[slot] = torch.empty_like(self.shards[slot])
        return incoming[slot]

    def _clear(self, slot: Slot) -> None:
        with unguarded():
            slot.parameter.grad = None
            if (gradient := self.shards[slot].grad) is not None:
                gradient.zero_()
        self.gradients_edited()


def run_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure runs before the step, not inside it: its passes need the gradients guarded."""
    closure = args[0] if args else kwargs.get("closure")
    if len(args) > 1 or kwargs.keys() - {"closure"}:
        raise FusedCommError("with shards, step() takes no argument but a closure")
    with torch.enable_grad():
        return None if closure is None else closure()


def _local_norm(
    gradients: Iterable[torch.Tensor], order: float, device: torch.device
) -> torch.Tensor:
    wide = (each.float() if each.dtype.itemsize == 2 else each for each in gradients)
    return torch.nn.utils.get_total_norm(list(wide), order).to(device, torch.float64)


def _add_group(sharded: ShardedOptimizer, original: Callable[..., None], group: Any) -> None:
    original(group)
    sharded.convert()
