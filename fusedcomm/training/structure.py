"""Notices parameters that are replaced, added or swapped after fc.parallelize."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import nn

from .. import _torch
from .._torch import unguarded
from .params import Param

_ADVICE = (
    "after fc.parallelize, so its gradient would not be averaged. Change the model before that, or "
    "call fc.release(model) first and fc.parallelize again afterwards."
)


class Structure:
    """A quick look at every module's parameters and children, and a close one if any differs."""

    def __init__(self, model: nn.Module, params: list[Param]) -> None:
        self._model, self._params = model, params
        self._tensors = [param.parameter for param in params]
        with unguarded():
            self._bodies = list(map(_torch.identity, self._tensors))
        self._known = set(map(id, self._tensors))
        self._look()

    def flaw(self) -> str | None:
        """Why the model cannot be trained as it now is; None if it can. Call it unguarded."""
        if self._bodies != (bodies := list(map(_torch.identity, self._tensors))):
            swapped = (p for p, old, new in zip(self._params, self._bodies, bodies) if old != new)
            return f"the tensor of {next(swapped).name!r} was swapped for another {_ADVICE}"
        if self._ids() != self._seen:
            self._look()
        for name, stranger in self._strangers:  # A frozen one may yet be unfrozen.
            if stranger.requires_grad and stranger.is_leaf:
                return f"{name!r} was replaced or added {_ADVICE}"
        return None

    def _look(self) -> None:
        self.modules = list(self._model.modules())
        plain = [m for m in self.modules if not isinstance(m, torch.jit.ScriptModule)]
        parts = _torch.own_parameters, _torch.own_modules
        self._views: list[Iterable[object]] = [part(m).values() for m in plain for part in parts]
        self._kept = [each for view in self._views for each in view]  # Or an id could be reused.
        self._seen = self._ids()
        # torch.func.functional_call puts plain tensors in, whose gradients are the caller's affair.
        self._strangers = [
            (name, each)
            for name, each in self._model.named_parameters()
            if id(each) not in self._known and isinstance(each, nn.Parameter) and each.numel()
        ]

    def _ids(self) -> list[int]:
        return list(map(id, chain.from_iterable(self._views)))
