"""Error feedback: what the codes have left out of a gradient is added to the next one.

A residual is flat, in fp32, and counted as its parameter's reduction counts. It is the unsent part
of a gradient, and shares that gradient's fate: it is clipped with it, and dropped if no step takes
it. A transfer may still be writing it by then, so such edits wait for the next one to be sent.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from .. import _torch
from ..buffers.layout import Layout
from ..training.grads.calls import ZERO, Edit, apply_in_turn
from ..training.params.param import Param
from .int8 import blocks

if TYPE_CHECKING:
    from ..training.comm.reduce import Reduce

Tensor = torch.Tensor
_Part = tuple[Param, int, Tensor]  # Values for its residual, from that element on.
_CODES = 127  # A block's largest element is this many of its steps.


class Residuals:
    """This rank's residuals, with the edits that they have yet to follow. Call it unguarded."""

    def __init__(self) -> None:
        self._kept: dict[Param, tuple[Tensor, tuple[int, ...]]] = {}  # With its order.
        self._edits: dict[Param, list[Edit]] = {}
        self._closed: set[Param] = set()  # Those that no longer belong to the present gradient.
        self._scalings: dict[Param, list[Edit]] = {}  # Those that only the gradient has had.
        self.unstepped: set[Param] = set()  # Those whose gradient awaits an optimizer's step.
        self._errors: dict[Reduce, tuple[Sequence[_Part], float]] = {}
        self._discounted: set[Reduce] = set()  # In this backward.

    def open(self, operation: "Reduce", image: Layout, shards: int) -> list[Tensor | None]:
        """Those of its parameters, up to date where the image has them. Exact ones have none."""
        self._add_errors(operation)
        params = operation.params
        kept = [None if blocks.is_exact(p.shape, shards) else self._of(p) for p in params]
        if self._edits:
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

    def await_step(self, params: Iterable[Param]) -> None:
        """A backward has sent new gradients, and optimizers that we know hold these."""
        self._closed, self._scalings, self.unstepped = set(), {}, set(params)

    def stepped(self, params: Sequence[Param], skipped: Tensor | None) -> None:
        """`skipped` is GradScaler's flag for a fused step, which may lie on the device."""
        if skipped is not None:
            self._note(params, [Edit("mul", (skipped.eq(0).float().view(()),))])
        self._closed.update(params)
        self.unstepped.difference_update(params)

    def dropped(self, params: Iterable[Param]) -> None:
        """Their gradients are gone, or rewritten in a way that a residual cannot follow."""
        self.discard(self.unstepped.intersection(params))

    def discard(self, params: Iterable[Param]) -> None:
        for param in params:
            self._edits[param] = [ZERO]
            self.unstepped.discard(param)

    def follow(self, params: Sequence[Param], edit: Edit) -> None:
        """The program has edited their gradients. Nothing may change `edit`'s numbers later.

        The next gradient comes scaled for GradScaler again, and before any division by a count.
        So those edits are no reason to shrink what is added to it.
        """
        if edit.name == "zero":
            self.dropped(params)
        elif edit.name == "unscale" or (edit.name == "div" and _is_count(edit.numbers[0])):
            scaling = Edit("div" if edit.name == "div" else "mul", edit.numbers)
            for param in params:
                self._scalings.setdefault(param, []).append(scaling)
        elif edit.name.startswith("clamp") and params:
            # No more is left than rounding would take from a gradient within these bounds.
            most = max((abs(n) for n in edit.numbers if n is not None), default=0.0) / _CODES
            there = self._scalings.get(params[0], [])
            back = [Edit("mul" if name == "div" else "div", numbers) for name, numbers in there]
            self._note(params, [*there, Edit("clamp", (-most, most)), *back])
        elif edit.name in ("mul", "div"):
            factor = _shrinking(edit)
            if isinstance(factor, Tensor) or factor != 1.0:
                self._note(params, [Edit("mul", (factor,))])

    def end_backward(self) -> None:
        """Off the plan it may have left some out, and no transfer is writing those."""
        if self._edits:
            sent = {param for operation in self._discounted for param in operation.params}
            rest = [(param, own) for param, (own, _) in self._kept.items() if param not in sent]
            for operation, (parts, _) in self._errors.items():
                if operation not in self._discounted:
                    rest += [(param, part) for param, _, part in parts]
            self._discount(rest)
        self._edits.clear()
        self._discounted.clear()

    def settle(self) -> None:
        """Between passes."""
        for operation in list(self._errors):
            self._add_errors(operation)
        self._discount((param, own) for param, (own, _) in self._kept.items())
        self._edits.clear()
        self._discounted.clear()

    def by_name(self) -> dict[str, Tensor]:
        """Views in the shapes of their parameters, to save.

        A checkpoint has no gradients, so the residuals of those that await a step are left out.
        """
        self.settle()
        return {
            param.name: self._shaped(param) for param in self._kept if param not in self.unstepped
        }

    def load(self, values: dict[Param, Tensor]) -> None:
        """Replace all. What then happens to the gradients of before the load leaves them alone."""
        self.settle()
        self._kept.clear()
        self._closed, self.unstepped = set(values), set()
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
        if parts and operation.work is not None:
            operation.work.wait()
            targets = [self._kept[param][0][at : at + len(part)] for param, at, part in parts]
            _torch.foreach_add_(targets, [part for _, _, part in parts], alpha=scale)

    def _note(self, params: Iterable[Param], edits: list[Edit]) -> None:
        for param in params:
            if param not in self._closed:
                self._edits.setdefault(param, []).extend(edits)

    def _discount(self, parts: Iterable[tuple[Param, Tensor]]) -> None:
        apply_in_turn([(part, self._edits[param]) for param, part in parts if param in self._edits])


def _shrinking(edit: Edit) -> Tensor | float:
    """Its factor, at most 1. A norm that is not finite gives a NaN, which must not stay."""
    given = edit.numbers[0]
    number = (
        given.float() if isinstance(given, Tensor) else torch.tensor(float(given), device="cpu")
    )
    factor = (number.reciprocal() if edit.name == "div" else number).nan_to_num(0.0).clamp(-1, 1)
    return factor.item() if factor.is_cpu else factor


def _is_count(number: Tensor | float) -> bool:
    return not number.is_floating_point() if isinstance(number, Tensor) else type(number) is int
