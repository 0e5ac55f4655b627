"""Lets a program keep a `state_dict()` while steps are deferred.

Its entries share their memory with the weights, or with an optimizer's state. So while a parameter
is hidden, its entries are too, and a use of one first waits for that parameter, as its own would.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ... import _torch
from ..._torch import no_torch_function
from ...trees import tensors_in
from .gates import PASSIVE

Tensor = torch.Tensor
_KEY = "_fusedcomm_ready"


class Awaited(Tensor):
    """The class of an entry while it is hidden."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in PASSIVE:
            with no_torch_function():
                return func(*args, **kwargs)
        for entry in tensors_in((args, kwargs)):
            if (ready := vars(entry).get(_KEY)) is not None:
                ready()
        return func(*args, **kwargs)


_torch.keep_out_of_graphs(Awaited)


class Entries:
    """Those of one parameter that the program still has. Call it under `no_torch_function`."""

    def __init__(self) -> None:
        self._kept: list[weakref.ref[Tensor]] = []
        self._hidden: list[tuple[Tensor, Tensor]] = []  # Each with its memory.

    def add(self, entry: Tensor) -> None:
        others = [each for each in self.alive() if each is not entry]
        self._kept = list(map(weakref.ref, [*others, entry]))

    def alive(self) -> list[Tensor]:
        return [entry for reference in self._kept if (entry := reference()) is not None]

    def aliases_of(self, tensor: Tensor) -> int:
        return sum(e is not tensor and e.data_ptr() == tensor.data_ptr() for e in self.alive())

    def hide(self, ready: Callable[[], None], hollow: Callable[[Tensor], Tensor]) -> None:
        for entry in self.alive():
            self._hidden.append((entry, entry.detach()))
            entry.data, vars(entry)[_KEY], entry.__class__ = hollow(entry), ready, Awaited

    def show(self) -> None:
        while self._hidden:
            entry, memory = self._hidden.pop()
            entry.data, entry.__class__ = memory, Tensor
            del vars(entry)[_KEY]
