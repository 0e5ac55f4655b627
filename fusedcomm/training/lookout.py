"""Finds out, in the first steps, whether the guard sees the model use its parameters.

Scripted functions, torch.func transforms and C++ extensions get past it. A parameter that receives
a gradient though no use of it was seen has been read that way, and must never be left pending.
"""

from typing import Any

import torch
from torch import nn

from . import guard
from .guard import unguarded
from .slots import Slot


class Lookout:
    def __init__(self) -> None:
        self._posted: list[Slot] = []

    def post(self, slots: list[Slot]) -> None:
        for slot in slots:
            if type(slot.parameter) is nn.Parameter:
                guard.post(self, slot)
                self._posted.append(slot)

    def withdraw(self) -> set[Slot]:
        """Returns those of which it saw no use."""
        posted, self._posted = self._posted, []
        unseen = {slot for slot in posted if guard.slot_of(slot.parameter) == (self, slot)}
        for slot in unseen:
            guard.lift(slot)
        return unseen

    def call(self, slots: list[Slot], func: Any, args: Any, kwargs: Any) -> Any:
        for slot in slots:
            guard.lift(slot)
        return guard.call_plainly(func, args, kwargs)

    def get_grad(self, slot: Slot) -> torch.Tensor | None:
        with unguarded():
            return slot.parameter.grad

    def set_grad(self, slot: Slot, value: torch.Tensor | None) -> None:
        with unguarded():
            slot.parameter.grad = value
