"""Error feedback: what the codes have left out of a gradient is added to the next one.

A residual is flat, in fp32, and counted as its parameter's reduction counts. It is the unsent part
of a gradient, and shares that gradient's fate: it is clipped with it, and dropped if no step takes
it. A transfer may still be writing it by then, so such edits wait for the next one to be sent.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch

from .. import _torch
from ..buffers.edits import ZERO, Edit, apply_in_turn
from ..buffers.layout import Layout, Order, shaped

Tensor = torch.Tensor


class Weight(Protocol):
    """What a residual is kept for."""

    name: str
    shape: torch.Size
    device: torch.device

    @property
    def reduced_order(self) -> Order | None:
        """In which its reduction counts its elements."""


_Part = tuple[Weight, int, Tensor]  # Values for its residual, from that element on.


class Feedback:
    """One reduction's access to the residuals of its weights."""

    def __init__(self, residuals: "Residuals", params: Sequence[Weight]) -> None:
        self.params = params
        self.wait: Callable[[], None] | None = None
        self._residuals = residuals

    def open(self, image: Layout, exact: Sequence[bool]) -> list[Tensor | None]:
        """The residuals, up to date where the image has them. Exact tensors have none."""
        return self._residuals.open(self, image, exact)

    def expect(self, parts: Sequence[tuple[int, int, Tensor]], scale: float) -> None:
        """The collective will leave in `parts` what encoding the sum has lost, over `scale`.

        Each is a weight's index, an element of it, and the values from there on.
        """
        named = [(self.params[index], start, values) for index, start, values in parts]
        self._residuals.expect(self, named, scale)

    def launched(self, wait: Callable[[], None]) -> None:
        """`wait` returns once the current stream is behind that collective."""
        self.wait = wait


class Residuals:
    """This rank's residuals, with the edits that they have yet to follow."""

    def __init__(self, resolution: float) -> None:
        """`resolution` is the codec's: the most that it rounds off, as a share of a block."""
        self.unstepped: set[Weight] = set()  # Those whose gradient awaits an optimizer's step.
        self._resolution = resolution
        self._kept: dict[Weight, tuple[Tensor, Order | None]] = {}
        self._edits: dict[Weight, list[Edit]] = {}
        self._closed: set[Weight] = set()  # Those that no longer belong to the present gradient.
        self._scalings: dict[Weight, list[Edit]] = {}  # Those that only the gradient has had.
        self._errors: dict[Feedback, tuple[Sequence[_Part], float]] = {}
        self._discounted: set[Feedback] = set()  # In this backward.

    def open(
        self, operation: Feedback, image: Layout, exact: Sequence[bool]
    ) -> list[Tensor | None]:
        self._add_errors(operation)
        params = operation.params
        kept = [None if plain else self._of(param) for param, plain in zip(params, exact)]
        if self._edits:
            self._discounted.add(operation)
            self._discount(
                (params[index], own[start : start + length])
                for index, start, length, _ in image.segments
                if 0 <= index < len(params) and (own := kept[index]) is not None
            )
        return kept

    def expect(self, operation: Feedback, parts: Sequence[_Part], scale: float) -> None:
        self._errors[operation] = parts, scale

    def await_step(self, params: Iterable[Weight]) -> None:
        """A backward has sent new gradients, and optimizers that we know hold these."""
        self._closed, self._scalings, self.unstepped = set(), {}, set(params)

    def stepped(self, params: Sequence[Weight], skipped: Tensor | None) -> None:
        """`skipped` is GradScaler's flag for a fused step, which may lie on the device."""
        if skipped is not None:
            self._note(params, [Edit("mul", (skipped.eq(0).float().view(()),))])
        self._closed.update(params)
        self.unstepped.difference_update(params)

    def dropped(self, params: Iterable[Weight]) -> None:
        """Their gradients are gone, or rewritten in a way that a residual cannot follow."""
        self.discard(self.unstepped.intersection(params))

    def discard(self, params: Iterable[Weight]) -> None:
        for param in params:
            self._edits[param] = [ZERO]
            self.unstepped.discard(param)

    def follow(self, params: Sequence[Weight], edit: Edit) -> None:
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
            most = max((abs(n) for n in edit.numbers if n is not None), default=0.0)
            most *= self._resolution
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

    def flush(self) -> None:
        """Bring every residual up to date. Call it between passes."""
        for operation in list(self._errors):
            self._add_errors(operation)
        self._discount((param, own) for param, (own, _) in self._kept.items())
        self._edits.clear()
        self._discounted.clear()

    def by_name(self) -> dict[str, Tensor]:
        """Views in the shapes of their parameters, to save.

        A checkpoint has no gradients, so the residuals of those that await a step are left out.
        """
        self.flush()
        return {
            param.name: self._shaped(param) for param in self._kept if param not in self.unstepped
        }

    def load(self, values: Iterable[tuple[Weight, Tensor]]) -> None:
        """Replace all. What then happens to the gradients of before the load leaves them alone."""
        self.flush()
        self._kept.clear()
        self._closed, self.unstepped = set(), set()
        for param, value in values:
            self._closed.add(param)
            self._of(param)
            self._shaped(param).copy_(value)

    def _of(self, param: Weight) -> Tensor:
        """A parameter that is placed anew may be counted otherwise, and then starts afresh."""
        order = param.reduced_order
        if param not in self._kept or self._kept[param][1] != order:
            with torch.inference_mode(False):
                zeros = torch.zeros(param.shape.numel(), dtype=torch.float32, device=param.device)
            self._kept[param] = zeros, order
        return self._kept[param][0]

    def _shaped(self, param: Weight) -> Tensor:
        flat, order = self._kept[param]
        return shaped(flat, param.shape, order)

    def _add_errors(self, operation: Feedback) -> None:
        parts, scale = self._errors.pop(operation, ((), 1.0))
        if parts and operation.wait is not None:
            operation.wait()
            targets = [self._kept[param][0][at : at + len(part)] for param, at, part in parts]
            _torch.foreach_add_(targets, [part for _, _, part in parts], alpha=scale)

    def _note(self, params: Iterable[Weight], edits: list[Edit]) -> None:
        for param in params:
            if param not in self._closed:
                self._edits.setdefault(param, []).extend(edits)

    def _discount(self, parts: Iterable[tuple[Weight, Tensor]]) -> None:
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
