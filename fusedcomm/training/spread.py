"""The norms of gradients that are spread over the ranks: sharded ones, and local ones.

They are sent after every backward, since one rank alone may ask for them, at any step. Those that
the table lacks, as after a clamp, need a meeting of all ranks.

This is also the source of local gradients: see Note [Gradients]. Each is its rank's own, with its
own norm. But where it is clipped together with shared ones, and in GradScaler's flag, those of all
ranks count, or the ranks would step their shared weights differently. The table follows only those
edits of local gradients that every rank is known to make alike. A rank that has no local gradient
at all sees none of these calls, and so cannot count the others': the stamp reports that.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import _torch
from .agreement import CLIPS_LOCAL, LACKS_LOCAL
from .grad_calls import Edit
from .gradients import Gradient, Source, mark, own, unmark
from .norms import Norms, Piece
from .params import Param
from .runner import Runner

Tensor = torch.Tensor


class Spread:
    """Call it unguarded."""

    def __init__(self, runner: Runner, params: list[Param], shards: Mapping[Param, Tensor]) -> None:
        self.table = Norms(runner.replay, params)
        self._runner, self._params, self._shards = runner, params, shards
        self._locals = [param for param in params if param.placement == "local"]
        self._watched: dict[Param, Tensor] = {}
        self._versions: dict[Param, int] = {}
        self._absent: list[Param] = []  # The local ones that had no gradient here, as last sent.
        self._summed = False  # Whether they have been in one norm with shared ones since.
        self._self: weakref.ref[Source] = weakref.ref(self)

    @property
    def params(self) -> list[Param]:
        return [p for p in self._params if p.shard is not None or p.placement == "local"]

    def send(self, orders: Iterable[float] = (), label: str = "the norms of the shards") -> None:
        """All ranks call it. An order that has once been asked for is sent from then on."""
        self.unwatch()
        counts = self._runner.replay.session.routes.sharded.counts
        pieces = [Piece(param, gradient) for param, gradient in self._shards.items() if counts]
        for param in () if self._runner.joining.listening else self._locals:
            if (gradient := param.parameter.grad) is not None and not gradient.is_sparse:
                pieces.append(Piece(param, gradient))
                if type(gradient) is Tensor:
                    self._versions[param] = _torch.version(gradient)
                    self._watched[param] = mark(gradient, self._self, param.index)
        self._absent = [param for param in self._locals if param.parameter.grad is None]
        self._summed = False
        if self._locals and not self._watched and not self._runner.joining.listening:
            self._runner.signal(LACKS_LOCAL)
        self.table.send([pieces], self._params, {*self.table.orders, *orders}, label)

    def refresh(self, order: float, label: str) -> None:
        self._runner.joining.announce("norms", order, label, always=True)
        self.send([order], label)

    def read(self, params: Sequence[Param], order: float) -> Tensor:
        watched = self._watched
        written = any(
            p in watched and _torch.version(watched[p]) != self._versions[p] for p in params
        )
        if written or not all(self.table.knows(param, order) for param in params):
            subject = f"the {order:g}-norm of sharded or local gradients, which all must ask for"
            self._runner.replay.meet(subject)
            self.refresh(order, subject)
        return self.table.read(params, order)

    def unwatch(self, only: Iterable[Tensor] | None = None) -> None:
        """The local gradients of `only` those parameters, or else all, are plain tensors again."""
        if self._watched:
            ids = None if only is None else set(map(id, only))
            for param in [p for p in self._watched if ids is None or id(p.parameter) in ids]:
                unmark(self._watched.pop(param))

    # As a source.

    def norms(
        self, gradients: list[Gradient], order: float, dtype: torch.dtype
    ) -> list[Tensor | None]:
        summed = _torch.in_total_norm()
        ours = [each for each in summed if self._is_watched(each)]
        if len(ours) == len(summed) or not all(map(self._is_watched, gradients)):
            return [None] * len(gradients)
        params = [self._params[gradient.number] for gradient in gradients]
        absent = self._absent if gradients[0] is ours[0] else []
        if absent and (clipped := set(map(id, _torch.clipped_parameters()))):
            absent = [param for param in absent if id(param.parameter) in clipped]
        norms = self.read([*params, *absent], order)
        self._summed = True
        if absent:  # Other ranks may have them, and must come to the same total.
            norms[0] = torch.linalg.vector_norm(torch.cat([norms[:1], norms[len(params) :]]), order)
        return list(norms[: len(params)].to(dtype).unbind())

    def non_finite(self, gradients: list[Gradient]) -> Tensor | None:
        if not all(map(self._is_watched, gradients)):
            return None
        params = [self._params[gradient.number] for gradient in gradients]
        return ~self.read([*params, *self._absent], 2.0).isfinite().all()

    def edit(self, gradients: list[Gradient], edit: Edit) -> None:
        params = [self._params[each.number] for each in gradients if self._is_watched(each)]
        unwritten = [p for p in params if _torch.version(self._watched[p]) == self._versions[p]]
        edit.apply(list(gradients))
        with_shared = not all(map(self._is_watched, _torch.in_clipping()))
        if with_shared and self._summed:
            self._runner.signal(CLIPS_LOCAL)
        each_once = len(params) == len(set(params)) == len(self._watched)
        if each_once and (with_shared or edit.name == "unscale"):
            self.table.follow([*params, *self._absent], edit.kept())
        elif params and self.table.knows(params[0], 2.0):
            self.table.follow(self._locals, None)
        self._versions.update((p, _torch.version(self._watched[p])) for p in unwritten)

    def whole(self, gradient: Gradient, func: Any) -> Tensor:
        return gradient

    def _is_watched(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, Gradient) or tensor.source() is not self:
            return False
        return self._watched.get(self._params[tensor.number]) is own(tensor)
