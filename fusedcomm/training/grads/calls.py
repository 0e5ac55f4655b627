"""Recognises the calls on gradients that need no element: norms, and edits by a few numbers.

Clipping, GradScaler and the logging of norms are made of these alone.
"""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from ... import _torch
from ...buffers.edits import Edit

Tensor = torch.Tensor


class Norm(NamedTuple):
    tensors: Sequence[Tensor]
    order: float
    dtype: torch.dtype | None


def as_norm(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Norm | None:
    """None unless it asks for positive norms over whole tensors."""
    if (parse := _NORMS.get(func)) is None:
        return None
    try:
        tensors, order, dtype, other = parse(*args, **kwargs)
    except TypeError:
        return None
    if other or not isinstance(order, int | float) or not order > 0:
        return None
    return Norm(tensors, float(order), dtype)


def as_edit(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Tensor], Edit] | None:
    """The tensors that it edits, and how. None unless it is an `Edit`."""
    if (name := _EDITS.get(func)) is None or not args:
        return None
    tensors = [args[0]] if isinstance(args[0], Tensor) else args[0]
    if name == "unscale":
        return (tensors, Edit(name, (args[2],))) if len(args) == 3 else None
    keys = _KEYWORDS[name]
    if not kwargs.keys() <= set(keys[len(args) - 1 :]):
        return None
    numbers = [*args[1:], *map(kwargs.get, keys[len(args) - 1 :])]
    if name in ("mul", "div"):
        if type(factor := numbers[0]) is Tensor and factor.shape in ((), (1,)):
            plain = not (factor.is_complex() or factor.dtype == torch.bool or factor.requires_grad)
            return (tensors, Edit(name, (factor.reshape(()),))) if plain else None
        return (tensors, Edit(name, (_built_in(factor),))) if isinstance(factor, Real) else None
    if not all(number is None or isinstance(number, Real) for number in numbers):
        return None
    return tensors, Edit(name, tuple(map(_built_in, numbers)))


def _built_in(number: Any) -> float | None:
    """NumPy's numbers are neither ints nor floats."""
    return number if number is None or type(number) is int else float(number)


_Parsed = tuple[Sequence[Tensor], Any, Any, bool]  # The last: whether it asks for anything else.


def _norm(
    input: Tensor,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: Any = None,
    dtype: Any = None,
) -> _Parsed:
    order = 2 if p is None or (isinstance(p, str) and p == "fro") else p
    return [input], order, dtype, dim is not None or keepdim or out is not None


def _vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> _Parsed:
    return [x], ord, dtype, dim is not None or keepdim


def _linalg_norm(
    input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> _Parsed:
    of_a_matrix = ord is not None and input.dim() != 1
    return [input], 2 if ord is None else ord, dtype, of_a_matrix or dim is not None or keepdim


def _foreach_norm(tensors: Sequence[Tensor], ord: Any = 2, dtype: Any = None) -> _Parsed:
    return tensors, ord, dtype, False


_NORMS: dict[Any, Callable[..., _Parsed]] = {
    Tensor.norm: _norm,
    torch.norm: _norm,
    torch.linalg.vector_norm: _vector_norm,
    torch.linalg.norm: _linalg_norm,
    _torch.foreach_norm: _foreach_norm,
}
_KEYWORDS = {
    "mul": ("other",),
    "div": ("other",),
    "clamp": ("min", "max"),
    "clamp_min": ("min",),
    "clamp_max": ("max",),
    "nan_to_num": ("nan", "posinf", "neginf"),
    "zero": (),
}
_EDITS: dict[Any, str] = {
    **{getattr(Tensor, f"{name}_"): name for name in _KEYWORDS},
    **{foreach: name for name, foreach in _torch.FOREACH_EDITS.items()},
    Tensor.__imul__: "mul",
    Tensor.__itruediv__: "div",
    Tensor.clip_: "clamp",
    torch.clamp_: "clamp",
    torch.nan_to_num_: "nan_to_num",
    _torch.unscale_: "unscale",
}


def edits_elementwise(func: Any) -> bool:
    """With whatever arguments."""
    return func in _EDITS
