"""Gradients that lie in shards: receiving and zeroing them, and what the program sees of them."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...buffers.edits import ZERO, Edit
from ...errors import FusedCommError
from ...transport import alignment
from ..comm.reduce import Reduce
from ..params.param import Param
from ..schedule.step import StepSchedule
from .calls import edits_elementwise
from .proxy import GradProxy, Locals, Source, WatchedGrad, mark, own
from .sharded_norms import ShardedNorms


class ShardedGrads:
    """Owns the shards of gradients, and is their source. Call it under `no_torch_function`."""

    def __init__(self, schedule: StepSchedule) -> None:
        self.gradients: dict[Param, torch.Tensor] = {}  # Each is its shard's `.grad`.
        self.all_norms = ShardedNorms(schedule, self.gradients)
        self.local: Locals | None = None
        self._schedule, self._params = schedule, schedule.params
        schedule.join.register(self.zero, self._replay_edit)
        self._self: weakref.ref[Source] = weakref.ref(self)

    def count_local(self, local: Locals) -> None:
        self.local = local

    def receive(self, sent: list[tuple[Reduce, int]]) -> None:
        """Wait for the reduce-scatters, and add them to the gradients."""
        self.follow_shards()
        turns: dict[int, dict[Param, torch.Tensor]] = defaultdict(dict)
        for operation, turn in sent:
            incoming, used = turns[turn], operation.arrived()
            new = [p for p, some in zip(operation.params, used) if some and p not in incoming]
            incoming.update(zip(new, self._allocate(new)))
            operation.unpack(
                [incoming[p] if some else None for p, some in zip(operation.params, used)]
            )
        gradients = self.gradients
        for incoming in turns.values():
            if added := [param for param in incoming if param in gradients]:
                _torch.foreach_add_([gradients[p] for p in added], [incoming.pop(p) for p in added])
            self.adopt(incoming)

    def adopt(self, gradients: dict[Param, torch.Tensor]) -> None:
        """Make these the gradients of their parameters' shards."""
        for param, gradient in gradients.items():
            param.stepped.grad = self.gradients[param] = mark(gradient, self._self, param.index)
            param.shard_grad(True)

    def follow_shards(self) -> None:
        """The program may have dropped a gradient through an optimizer's groups."""
        with no_torch_function():
            dropped = [
                p for p, g in self.gradients.items() if p.shard is None or p.shard.grad is not g
            ]
        for param in dropped:
            self._forget(param)
        self._drop_residuals(dropped)

    def zero(self, params: Iterable[Param], set_to_none: bool) -> None:
        """Zero their shards' gradients, and drop the unsharded ones that wait under no_sync."""
        zeroed, params = [], list(params)
        self._schedule.join.defer(self.zero, params, set_to_none)
        self._drop_residuals(params)
        for param in params:
            assert param.shard is not None
            param.parameter.grad = None
            if set_to_none:
                param.shard.grad = None
                self._forget(param)
            elif param.shard.grad is not None and param in self.gradients:
                zeroed.append(param)
        if zeroed:
            ZERO.apply([self.gradients[param] for param in zeroed])
            self.all_norms.table.follow(zeroed, ZERO)

    def proxy(self, param: Param) -> torch.Tensor | None:
        """What the parameter shows as its `.grad`."""
        if param.shard is None or (gradient := param.shard.grad) is None:
            return param.parameter.grad
        return GradProxy.of(param, self._self, gradient)

    @contextmanager
    def stepping(self, plain: bool) -> Iterator[None]:
        """Within it, an optimizer may read and write them: if `plain`, as ordinary tensors."""
        with no_torch_function():
            self.follow_shards()
            gradients = dict(self.gradients)
            versions = list(map(_torch.version, gradients.values()))
        for gradient in gradients.values() if plain else ():
            gradient.__class__ = torch.Tensor
        try:
            yield
        finally:
            for gradient in gradients.values() if plain else ():
                gradient.__class__ = WatchedGrad
            with no_torch_function():
                if versions != list(map(_torch.version, gradients.values())):
                    self.all_norms.table.follow(list(gradients), None)

    def follow_fused(self, optimizer: torch.optim.Optimizer, in_place: bool) -> None:
        """After a step. Under GradScaler a fused one unscales the gradients, and counts no write.

        Unless `in_place`, it has done so to copies.
        """
        if not isinstance(scale := getattr(optimizer, "grad_scale", None), torch.Tensor):
            return
        fused = {id(e) for g in optimizer.param_groups if g.get("fused") for e in g["params"]}
        if params := [param for param in self.gradients if id(param.shard) in fused]:
            skipped = torch.as_tensor(getattr(optimizer, "found_inf", 0), device=scale.device) != 0
            edit = Edit("div", (torch.where(skipped, 1.0, scale).reshape(()),))
            if not in_place:
                edit.apply([self.gradients[param] for param in params])
            self.all_norms.table.follow(params, edit)

    def change(self, params: list[Param], edit: Edit) -> None:
        """Edit their gradients. Every rank must, or the shards would no longer fit together."""
        numbers = [number for number in edit.numbers if not isinstance(number, torch.Tensor)]
        self._schedule.consistency.note(
            f"{edit.name} {numbers} {[param.index for param in params]}"
        )
        if (join := self._schedule.join).active and join.someone:
            plain = [n.item() if isinstance(n, torch.Tensor) else n for n in edit.numbers]
            name = "mul" if edit.name == "unscale" else edit.name
            join.record("an edit", self._replay_edit, params, name, plain)
        edit.apply([self.gradients[param] for param in params])
        self.all_norms.table.follow(params, edit := edit.kept())
        if self._schedule.residuals is not None:
            self._schedule.residuals.follow(params, edit)

    # As a source.

    def norms(
        self, gradients: list[WatchedGrad], order: float, dtype: torch.dtype
    ) -> list[torch.Tensor | None]:
        return list(self.all_norms.read(self._current(gradients), order).to(dtype).unbind())

    def non_finite(self, gradients: list[WatchedGrad]) -> torch.Tensor:
        return ~self.all_norms.read(self._current(gradients), 2.0).isfinite().all()

    def edit(self, gradients: list[WatchedGrad], edit: Edit) -> None:
        if edit != ZERO:
            return self.change(self._current(gradients), edit)
        named = ((self._params[each.number], own(each)) for each in gradients)
        self.zero([p for p, shard in named if self.gradients.get(p) is shard], set_to_none=False)

    def whole(self, gradient: WatchedGrad, func: Any) -> torch.Tensor:
        param = self._params[gradient.number]
        if type(gradient) is not GradProxy and edits_elementwise(func):
            self._schedule.join.refuse(f"{_name(func)} on a sharded gradient", ask=False)
            self.all_norms.table.follow([param], None)
            self._drop_residuals([param])
            return gradient
        raise FusedCommError(
            f"{_name(func)} cannot read the gradient of {param.name!r}, which is sharded across "
            "the ranks. It can be zeroed, scaled or clamped, and asked for its norm, as by "
            "torch's clipping. Pass every optimizer to fc.parallelize."
        )

    def _replay_edit(self, params: list[Param], name: str, numbers: list[Any]) -> None:
        self.change(params, Edit(name, tuple(numbers)))

    def _current(self, gradients: list[WatchedGrad]) -> list[Param]:
        params = [self._params[gradient.number] for gradient in gradients]
        for param, gradient in zip(params, gradients):
            if self.gradients.get(param) is not own(gradient):
                raise FusedCommError(
                    f"this sharded gradient of {param.name!r} has been dropped, as by zero_grad()"
                )
            if param.parameter.grad is not None:
                raise FusedCommError(
                    f"the gradient of {param.name!r} has not been reduced: run the last backward "
                    "outside no_sync()"
                )
        return params

    def _forget(self, param: Param) -> None:
        if self.gradients.pop(param, None) is not None:
            param.shard_grad(False)

    def _drop_residuals(self, params: list[Param]) -> None:
        if params and self._schedule.residuals is not None:
            self._schedule.residuals.dropped(params)

    def _allocate(self, params: list[Param]) -> list[torch.Tensor]:
        """Memory for gradients of one dtype, as views of one buffer, which is quicker."""
        if not params:
            return []
        dtype, device = params[0].master_dtype, params[0].device
        sizes = [param.stepped.numel() for param in params]
        align = alignment.line_numel(dtype, device)
        if align > 1:
            sizes = [each for size in sizes for each in (size, -size % align)]
        pieces = torch.empty(sum(sizes), dtype=dtype, device=device).split_with_sizes(sizes)
        return list(pieces[:: 1 + (align > 1)])


def _name(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return str(func.__self__.__name__ if name in ("__get__", "__set__") else name)
