"""Error feedback: what the codes have left out of a gradient is added to the next one.

A residual is flat, in fp32, and counted as its parameter's reduction counts. A transfer may still
be writing it when the program skips a step, so the next one to be sent does any discarding.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from .. import _torch
from ..buffers import images
from ..buffers.layout import Layout
from .params import Param

if TYPE_CHECKING:
    from .ops import Reduce

Tensor = torch.Tensor
_Part = tuple[Param, int, Tensor]  # Values for its residual, from that element on.


class Residuals:
    """Call it unguarded."""

    def __init__(self) -> None:
        self._kept: dict[Param, tuple[Tensor, tuple[int, ...]]] = {}  # With its order.
        self._factors: dict[Param, Tensor | float] = {}
        self._errors: dict[Reduce, tuple[Sequence[_Part], float]] = {}
        self._discounted: set[Reduce] = set()  # In this backward.

    def open(self, operation: "Reduce", image: Layout, shards: int) -> list[Tensor | None]:
        """Those of its parameters, up to date where the image has them. Exact ones have none."""
        self._add_errors(operation)
        params = operation.params
        kept = [None if images.is_exact(p.shape, shards) else self._of(p) for p in params]
        if self._factors:
            self._discounted.add(operation)
            self._discount(
                (params[index], own[start : start + length])
                for index, start, length, _ in image.segments
                if 0 <= index < len(params) and (own := kept[index]) is not None
            )
        return kept

    def expect(self, operation: "Reduce", parts: Sequence[_Part], scale: float) -> None:
        """Once it has arrived, `parts` have what coding the sum has left out, over `scale`."""
        self._errors[operation] = parts, scale

    def discard(self, params: Iterable[Param], unless: Tensor | None = None) -> None:
        """Their gradients were never applied. `unless` is a flag that may lie on the device."""
        self._factors |= dict.fromkeys(params, 0.0 if unless is None else unless)

    def end_backward(self) -> None:
        """Off the plan it may have left some out, and no transfer is writing those."""
        if self._factors:
            sent = {param for operation in self._discounted for param in operation.params}
            rest = [(param, own) for param, (own, _) in self._kept.items() if param not in sent]
            for operation, (parts, _) in self._errors.items():
                if operation not in self._discounted:
                    rest += [(param, part) for param, _, part in parts]
            self._discount(rest)
        self._factors.clear()
        self._discounted.clear()

    def settle(self) -> None:
        """Between passes."""
        for operation in list(self._errors):
            self._add_errors(operation)
        self._discount((param, own) for param, (own, _) in self._kept.items())
        self._factors.clear()
        self._discounted.clear()

    def by_name(self) -> dict[str, Tensor]:
        """Views in the shapes of their parameters."""
        self.settle()
        return {param.name: self._shaped(param) for param in self._kept}

    def load(self, values: dict[Param, Tensor]) -> None:
        self.settle()
        self._kept.clear()
        for param, value in values.items():
            self._of(param)
            self._shaped(param).copy_(value)

    def _of(self, param: Param) -> Tensor:
        """A parameter that is placed anew may be counted otherwise, and then starts afresh."""
        order = (param.placement == "none" and param.order) or tuple(range(len(param.shape)))
        if param not in self._kept or self._kept[param][1] != order:
            with torch.inference_mode(False):
                zeros = torch.zeros(param.numel, dtype=torch.float32, device=param.device)
            self._kept[param] = zeros, order
        return self._kept[param][0]

    def _shaped(self, param: Param) -> Tensor:
        flat, order = self._kept[param]
        stored = flat.view([param.shape[dim] for dim in order])
        return stored.permute([*map(order.index, range(len(order)))])

    def _add_errors(self, operation: "Reduce") -> None:
        parts, scale = self._errors.pop(operation, ((), 1.0))
        if parts and operation.ticket is not None:
            operation.ticket.wait()
            targets = [self._kept[param][0][at : at + len(part)] for param, at, part in parts]
            _torch.foreach_add_(targets, [part for _, _, part in parts], alpha=scale)

    def _discount(self, parts: Iterable[tuple[Param, Tensor]]) -> None:
        alike: dict[int, tuple[Tensor | float, list[Tensor]]] = {}
        for param, part in parts:
            if (factor := self._factors.get(param)) is not None:
                alike.setdefault(id(factor), (factor, []))[1].append(part)
        for factor, tensors in alike.values():
            _torch.foreach_mul_(tensors, factor)
