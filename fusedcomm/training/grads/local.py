"""Makes torch's clipping and GradScaler count the local gradients of all ranks.

Note [Local gradients]
A local gradient is its rank's own, with its own norm. But in a norm that shared gradients are
clipped by, and in GradScaler's flag, those of all ranks count, or the ranks would step their shared
weights differently. A rank may have no local gradient, or no local parameter. So it is the shared
gradients, which every rank has, that bring us into those calls.

All ranks make a call that edits shared gradients, so in `clip_grad_norm_` and in an unscale they
exchange what each has found in its own. `get_total_norm` may be one rank's call alone, and reads
the table of `sharded_norms`. There a rank cannot see whether the others have listed gradients that
it lacks, and guesses. So in `clip_grads_with_norm_` all take the factor of the rank that lacks
least.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import _torch
from ...buffers.edits import Edit
from ...optimizers import tensors_of
from ...transport import streams
from ...transport.collective import Collective
from ..params.param import Param
from ..schedule.step import StepSchedule
from .calls import Norm
from .norms import measure
from .proxy import Source, WatchedGrad, behind, mark, own_norms, unmark
from .sharded_norms import ShardedNorms

Tensor = torch.Tensor


@dataclass
class _Call:
    """One of torch's calls, which may reach us once for each gradient or dtype."""

    key: object  # Its list of gradients, or GradScaler's flag.
    result: Any


class LocalGrads:
    """The source of local gradients. See Note [Local gradients]."""

    def __init__(
        self,
        schedule: StepSchedule,
        optimizers: list[torch.optim.Optimizer],
        norms: ShardedNorms,
        link_is_busy: Callable[[], bool],
    ) -> None:
        """`link_is_busy` tells, alike on all ranks, whether averages may travel past the step."""
        self._schedule, self._params, self._optimizers = schedule, schedule.params, optimizers
        self._norms, self._link_is_busy = norms, link_is_busy
        self._device = schedule.params[0].device
        self._watched: dict[Param, Tensor] = {}
        self._idle = False  # Whether an optimizer of local parameters may have nothing to unscale.
        self._unscaled = False  # Whether the table has followed GradScaler since backward.
        self._call: _Call | None = None
        self._self: weakref.ref[Source] = weakref.ref(self)

    @property
    def local(self) -> "LocalGrads":
        return self

    def watch(self) -> None:
        """After a backward that has sent the table."""
        self.unwatch()
        for param in self._norms.versions:
            self._watch(param)
        having = {id(param.parameter) for param in self._watched}
        apart = [each for each in self._optimizers if not self._steps_shared(each)]
        self._idle = not having or any(having.isdisjoint(map(id, tensors_of(o))) for o in apart)
        self._unscaled = False

    def unwatch(self, only: Iterable[Tensor] | None = None) -> None:
        """The local gradients of `only` those parameters, or else all, are plain tensors again."""
        self._call = None
        if self._watched:
            ids = None if only is None else set(map(id, only))
            for param in [p for p in self._watched if ids is None or id(p.parameter) in ids]:
                unmark(self._watched.pop(param))

    # Calls with any of the model's gradients.

    def total_norm(self, asked: Norm) -> dict[int, Tensor]:
        """Inside torch's total of shared gradients: norms for some positions of `asked`.

        The ranks' lists differ in length, and sums of them in their last bits. So the first
        position is given the model's total, and all others zero.
        """
        listed = _torch.in_total_norm()
        if self._call is None or self._call.key is not listed:
            if not self._split(listed)[0]:
                return {}
            self._watch_replacements()
            shared, local = self._split(listed)
            self._call = _Call(listed, self._total(shared, local, asked))
        total = self._call.result
        self._call.result = zero = torch.zeros_like(total)
        ours = [at for at, each in enumerate(asked.tensors) if self._is_ours(each)]
        return dict.fromkeys(ours, zero) | {ours[0]: total}

    def find_non_finite(self, gradients: Sequence[Tensor], found: Tensor) -> None:
        """Raise GradScaler's flag for the local gradients of other ranks."""
        if self._call is not None and self._call.key is found:
            return
        self._watch_replacements()
        first = self._params[next(each.number for each in gradients if self._is_ours(each))]  # type: ignore[attr-defined]
        held = id(first.stepped)
        optimizer = next((o for o in self._optimizers if held in map(id, tensors_of(o))), None)
        flag = ~self._norms.table.read(self._norms.columns, 2.0).isfinite().all()
        if first.placement != "local" or (optimizer and self._steps_shared(optimizer)):
            # Every rank must back its scale off, also one that has nothing else to unscale.
            ids = set(map(id, tensors_of(optimizer))) if optimizer else None
            own = [
                gradient.coalesce().values() if gradient.is_sparse else gradient
                for param in self._norms.column_of
                if (gradient := param.parameter.grad) is not None
                if ids is None or id(param.parameter) in ids or self._is_written(param)
            ]
            rows = self._exchange(self._norm(own, 2.0), self._idle, "GradScaler's flag")
            flag = ~rows[:, 0].isfinite().all() | (flag & rows[:, 1].any())
        found.masked_fill_(flag, 1.0)
        self._call = _Call(found, None)

    def agree_on(self, edit: Edit) -> Edit:
        """Before each edit. Returns the one to make, which the table then follows if it can."""
        table, columns = self._norms.table, self._norms.columns
        if edit.name == "unscale":  # A rank with nothing to unscale for an optimizer sees no call.
            table.follow(() if self._unscaled else columns, edit.kept())
            self._unscaled = True
        elif not (listed := _torch.in_clipping()):
            table.follow(
                columns, None
            )  # Also for a shared one, or the ranks would not all come to the barrier.
        elif self._call is not None and self._call.key is listed:
            edit = self._call.result
        else:
            shared, local = self._split(listed)
            if shared and not _torch.clipped_parameters():
                factor = edit.numbers[0]
                rows = self._exchange(factor, len(self._watched), "the factor of a clip")
                edit = Edit("mul", (rows[:, 0].take(rows[:, 1].argmax()).to(factor.dtype),))
            if shared and self._has_all(shared, local):
                table.follow(columns, edit.kept())
            elif local:
                table.follow(columns, None)
            self._call = _Call(listed, edit)
        return edit

    # As a source.

    def norms(
        self, gradients: list[WatchedGrad], order: float, dtype: torch.dtype
    ) -> list[Tensor | None]:
        return [None] * len(gradients)

    def non_finite(self, gradients: list[WatchedGrad]) -> None:
        return None

    def edit(self, gradients: list[WatchedGrad], edit: Edit) -> None:
        params = [self._params[gradient.number] for gradient in gradients]
        unwritten = [p for p in params if p in self._watched and not self._is_written(p)]
        edit.apply(list(gradients))
        self._norms.note_versions({p: _torch.version(self._watched[p]) for p in unwritten})

    def whole(self, gradient: WatchedGrad, func: Any) -> Tensor:
        return gradient

    def _watch(self, param: Param) -> None:
        if type(gradient := param.parameter.grad) is Tensor and not gradient.is_sparse:
            self._watched[param] = mark(gradient, self._self, param.index)

    def _watch_replacements(self) -> None:
        """The program may have set a `.grad` anew, as by `p.grad = p.grad / 8`."""
        for param in [p for p, old in self._watched.items() if p.parameter.grad is not old]:
            unmark(self._watched.pop(param))
            self._norms.note_versions({param: None})
            self._watch(param)

    def _total(self, shared: list[WatchedGrad], local: list[WatchedGrad], asked: Norm) -> Tensor:
        shared = sorted(shared, key=lambda gradient: gradient.number)
        norms = torch.stack(own_norms(Norm(shared, asked.order, asked.dtype)))
        if _torch.clipped_parameters() and not _torch.clips_to_infinity():
            rest = self._by_rank(local, asked.order)
        else:
            rest = self._read_table(shared, local, asked.order)
        dtype = asked.dtype or torch.promote_types(norms.dtype, self._norms.local_dtype)
        total: Tensor = torch.linalg.vector_norm(torch.cat([norms.double(), rest]), asked.order)
        return total.to(dtype.to_real())

    def _read_table(
        self, shared: list[WatchedGrad], local: list[WatchedGrad], order: float
    ) -> Tensor:
        norms = self._norms
        listed = {self._params[gradient.number] for gradient in local}
        wanted = {norms.column_of[param] for param in listed}
        if self._has_all(shared, local):
            wanted = set(norms.columns)
        elif any(norms.column_of[param] in wanted for param in self._watched.keys() - listed):
            self._schedule.queue.barrier("a norm of some local gradients, which all must ask for")
            return self._by_rank(local, order)
        if not wanted:
            return torch.zeros(1, dtype=torch.float64, device=self._device)
        if any(map(self._is_written, listed)):
            norms.table.follow(norms.columns, None)
        return norms.read([column for column in norms.columns if column in wanted], order)

    def _by_rank(self, local: Sequence[Tensor], order: float) -> Tensor:
        return self._exchange(self._norm(local, order), 0, "the norm of the local gradients")[:, 0]

    def _norm(self, gradients: Sequence[Tensor], order: float) -> Tensor:
        norms = [torch.zeros(1, dtype=torch.float64, device=self._device)]
        for dtype in dict.fromkeys(each.dtype for each in gradients):
            if alike := [each for each in gradients if each.dtype == dtype and each.numel()]:
                norms.append(measure(alike, order))
        norm: Tensor = torch.linalg.vector_norm(torch.cat(norms), order)
        return norm

    def _exchange(self, value: Tensor, number: int, subject: str) -> Tensor:
        """A row of the two from each rank that is still training.

        A collective would queue behind the averages, and end their overlap. Nor would a rank that
        has run out of batches launch it. A barrier has neither fault, but the host waits for it.
        """
        queue, join = self._schedule.queue, self._schedule.join
        if self._link_is_busy() or (join.active and join.someone):
            given = queue.barrier(subject, [value.item(), float(number)], gather=True).value
            rows = torch.tensor(list(filter(None, given)), dtype=torch.float64, device="cpu")
            return streams.upload(rows, self._device)
        own = torch.full((2,), number, dtype=torch.float64, device=self._device)
        own[0] = value
        rows = own.new_empty(queue.session.peers.world, 2)
        queue.start(Collective("all_gather", own, rows), subject)()
        return rows

    def _has_all(self, shared: list[WatchedGrad], local: list[WatchedGrad]) -> bool:
        """Whether a call seems to have all ranks' local gradients, by what it has of ours."""
        if self._watched:
            return {each.number for each in local} >= {param.index for param in self._watched}
        listed = {gradient.number for gradient in shared}
        others = (param for param in self._schedule.averaged if param.index not in listed)
        return all(param.handler.get_grad(param) is None for param in others)

    def _split(self, tensors: Sequence[Any]) -> tuple[list[WatchedGrad], list[WatchedGrad]]:
        """The model's shared gradients among them, and its local ones."""
        ours: list[Any] = list(filter(self._is_ours, map(behind, tensors)))
        local = [each for each in ours if each.source() is self]
        return [each for each in ours if each.source() is not self], local

    def _is_ours(self, tensor: Tensor) -> bool:
        source = tensor.source() if isinstance(tensor, WatchedGrad) else None
        return source is not None and source.local is self

    def _is_written(self, param: Param) -> bool:
        """Whether the table may be wrong about its gradient."""
        gradient = param.parameter.grad
        return gradient is None or self._norms.versions.get(param) != _torch.version(gradient)

    def _steps_shared(self, optimizer: torch.optim.Optimizer) -> bool:
        shared = {id(p.stepped) for p in self._schedule.averaged}
        return not shared.isdisjoint(map(id, tensors_of(optimizer)))
