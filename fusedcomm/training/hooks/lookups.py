"""Sees the lookups in embedding tables, and the heads that are tied to them. See Note [Rows]."""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ..attach import AfterEagerForward
from ..schedule.step import StepSchedule
from ..schedule.tables import Lookup, Table
from .autograd import AutogradHooks

_HOOK = "fusedcomm.rows"
_NEAREST_NODES = 12  # A module may scale or reshape its result, and autocast may cast its weight.
_Gradients = tuple[torch.Tensor | None, ...]


class Lookups:
    """Hooks the modules that hold a table, and the nodes by which their results lead to it."""

    def __init__(self, schedule: StepSchedule, autograd: AutogradHooks) -> None:
        self._schedule, self._tables, self._autograd = schedule, schedule.tables, autograd
        self._alive = weakref.ref(self)  # The collector cannot follow autograd's hooks.

    def attach(self, model: nn.Module) -> None:
        """The modules' hooks are taken off with all our others."""
        tables = {id(param.parameter): table for param, table in self._tables.all.items()}
        for module in model.modules() if tables else ():
            table = tables.get(id(_torch.own_parameters(module).get("weight")))
            if table is not None and isinstance(module, (nn.Embedding, nn.EmbeddingBag, nn.Linear)):
                hook = AfterEagerForward(functools.partial(self._after_forward, table), None)
                module.register_forward_hook(hook)
                summed = functools.partial(_summed, self._alive, weakref.ref(table))
                _torch.gradient_hooks(table.param.parameter)[_HOOK] = summed

    def detach(self) -> None:
        for param in self._tables.all:
            (_torch.gradient_hooks(param.parameter) or {}).pop(_HOOK, None)

    def follows(self, table: Table) -> bool:
        if self._schedule.recorder.recording:
            return not self._schedule.sharded
        return table.param in self._tables.planned

    def produced(self, table: Table, lookup: Lookup, gradient: torch.Tensor) -> None:
        with no_torch_function(), _torch.outside_modes():
            table.produced(lookup, gradient, self._schedule.recorder.recording)

    def takes_head(self, table: Table, gradient: torch.Tensor) -> bool:
        """Whether it has been sent, so that autograd must not pass it on."""
        with no_torch_function():
            plain = not (self._autograd.begun or torch.is_grad_enabled() or table.has_hooks())
            if not (
                plain and self.follows(table) and _torch.will_accumulate(table.param.parameter)
            ):
                return False
        table.offer_head(gradient)
        if not self._tables.planned.get(table.param):
            return False
        self._autograd.begin_backward()
        return table.withdraw_head() is None

    def _after_forward(self, table: Table, module: nn.Module, output: object) -> None:
        if not (isinstance(output, torch.Tensor) and self.follows(table)) or _torch.in_transform():
            return
        if self._autograd.begun and not isinstance(module, nn.Linear):
            return  # A recomputed lookup comes too late for the union.
        if (node := _torch.node_before(table.param.parameter, output, _NEAREST_NODES)) is None:
            return
        if isinstance(module, nn.Linear):
            if len(node.next_functions) == 1:
                node.register_hook(functools.partial(_head, self._alive, weakref.ref(table)))
        elif not _torch.has_saved_tensor_hooks() and (ids := _torch.looked_up(node)) is not None:
            table.lookups.add(lookup := Lookup(ids))
            node.register_hook(
                functools.partial(_produced, self._alive, weakref.ref(table), lookup)
            )


_Lookups = weakref.ref[Lookups]
_Table = weakref.ref[Table]


@_torch.never_compiled
def _produced(alive: _Lookups, table: _Table, lookup: Lookup, made: _Gradients, _: Any) -> None:
    if (lookups := alive()) and (own := table()) and made[0] is not None:
        lookups.produced(own, lookup, made[0])


@_torch.never_compiled
def _head(alive: _Lookups, table: _Table, made: _Gradients, _: Any) -> _Gradients | None:
    if (lookups := alive()) and (own := table()) and made[0] is not None:
        return (None,) if lookups.takes_head(own, made[0]) else None
    return None


@_torch.never_compiled
def _summed(alive: _Lookups, table: _Table, gradient: torch.Tensor | None) -> None:
    if (lookups := alive()) and (own := table()) and lookups.follows(own):
        with no_torch_function(), _torch.outside_modes():
            if _torch.will_accumulate(own.param.parameter):  # Not so under autograd.grad.
                own.summed(gradient)
