"""Elementwise edits of gradients that a few numbers describe, so that they can be made later."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch

Tensor = torch.Tensor


class Edit(NamedTuple):
    """What is done to each element of some gradients. `numbers` may be tensors of no dimension."""

    name: str
    numbers: tuple[Any, ...] = ()

    def apply(self, gradients: list[Tensor]) -> None:
        """With the operators that the program called, and so with its bits."""
        if self.name == "unscale":  # Its flag has been raised from the norms.
            _torch.unscale_(gradients, torch.zeros_like(self.numbers[0]), self.numbers[0])
        elif self.name == "nan_to_num":
            for gradient in gradients:
                gradient.nan_to_num_(*self.numbers)
        elif self.name == "clamp":
            for name, bound in zip(("clamp_min", "clamp_max"), self.numbers):
                if bound is not None:
                    _torch.FOREACH_EDITS[name](gradients, bound)
        else:
            _torch.FOREACH_EDITS[self.name](gradients, *self.numbers)

    @property
    def scales(self) -> bool:
        """Whether each norm afterwards follows from that before."""
        return self.name in ("mul", "div", "unscale", "zero")

    def rescale(self, norms: Tensor) -> Tensor:
        if self.name == "zero":
            return torch.zeros_like(norms)
        factor = abs(self.numbers[0])
        return norms.div(factor) if self.name == "div" else norms.mul(factor)

    def kept(self) -> "Edit":
        """For later, when the program may have changed the tensors that it gave."""
        numbers = [n.detach().clone() if isinstance(n, Tensor) else n for n in self.numbers]
        return Edit(self.name, tuple(numbers))


ZERO = Edit("zero")


def apply_in_turn(noted: Sequence[tuple[Tensor, Sequence[Edit]]]) -> None:
    """Give each tensor its edits in their order, with one call for those that share an edit."""
    for turn in range(max((len(edits) for _, edits in noted), default=0)):
        alike: dict[int, tuple[Edit, list[Tensor]]] = {}
        for tensor, edits in noted:
            if turn < len(edits):
                alike.setdefault(id(edits[turn]), (edits[turn], []))[1].append(tensor)
        for edit, tensors in alike.values():
            edit.apply(tensors)
