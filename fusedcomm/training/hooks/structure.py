"""Notices parameters that are replaced, added or swapped after fc.parallelize."""

import functools
import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ..params.param import Param
from ..params.twins import shown_as

_ADVICE = (
    "after fc.parallelize, so its gradient would not be averaged. Change the model before that, or "
    "call fc.release(model) first and fc.parallelize again afterwards."
)


class Structure:
    """A quick look at every module's parameters and children, and a close one if any differs."""

    def __init__(
        self,
        model: nn.Module,
        params: list[Param],
        is_local: Callable[[str], bool],
        fail: Callable[[str], None],
    ) -> None:
        self._model, self._params, self._is_local, self._fail = model, params, is_local, fail
        self._tensors = [param.parameter for param in params]
        with no_torch_function():
            self._bodies = list(map(_torch.identity, self._tensors))
        self._known = {id(shown_as(tensor)) for tensor in self._tensors}
        self._hooks: dict[int, Any] = {}
        self._look()

    def check(self) -> None:
        """Before a pass.

        A new parameter is no fault until it gets a gradient while it is still in the model: it may
        be unused, or be lent for one call by `torch.func.functional_call`.
        """
        if self._bodies != (bodies := list(map(_torch.identity, self._tensors))):
            swapped = (p for p, old, new in zip(self._params, self._bodies, bodies) if old != new)
            self._fail(f"the tensor of {next(swapped).name!r} was swapped for another {_ADVICE}")
        if self._ids() != self._seen:
            self._look()
        for _, stranger in self._strangers:  # A frozen one may yet be unfrozen.
            if stranger.requires_grad and stranger.is_leaf and id(stranger) not in self._hooks:
                hook = functools.partial(_trained, weakref.ref(self))
                self._hooks[id(stranger)] = stranger.register_post_accumulate_grad_hook(hook)

    def check_gradients(self) -> None:
        """After a backward that no call of the model came before."""
        self.check()
        for _, stranger in self._strangers:
            if stranger.grad is not None:
                self.trained(stranger)

    def trained(self, tensor: torch.Tensor) -> None:
        self.check()
        for name, stranger in self._strangers:
            if stranger is tensor:
                self._fail(f"{name!r} was replaced or added {_ADVICE}")

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _look(self) -> None:
        self.close()
        self.modules = list(self._model.named_modules())
        plain = [m for _, m in self.modules if not isinstance(m, torch.jit.ScriptModule)]
        self.unscripted = plain
        parts = _torch.own_parameters, _torch.own_modules
        self._views: list[Iterable[object]] = [part(m).values() for m in plain for part in parts]
        self._kept = [each for view in self._views for each in view]  # Or an id could be reused.
        self._seen = self._ids()
        # torch.func.functional_call puts plain tensors in, whose gradients are the caller's affair.
        self._strangers = [
            (name, each)
            for name, each in self._model.named_parameters()
            if id(each) not in self._known and isinstance(each, nn.Parameter)
            if each.numel() and not self._is_local(name)
        ]

    def _ids(self) -> list[int]:
        return list(map(id, chain.from_iterable(self._views)))


@_torch.never_compiled
def _trained(alive: "weakref.ref[Structure]", tensor: torch.Tensor) -> None:
    if (structure := alive()) is not None:
        with no_torch_function():
            structure.trained(tensor)
