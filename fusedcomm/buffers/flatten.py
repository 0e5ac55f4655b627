"""Drop-ins for torch's `_flatten_dense_tensors` and `_unflatten_dense_tensors`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import _torch
from ..errors import InputError
from ..kernels.table import FLOATS
from . import checks, layout, path
from .checks import Checked, Strides, Tensors
from .copier import Copier
from .placement import LOW_ADDRESS, check_not_freed

_LAYOUTS_KEPT = 64


class _Known(NamedTuple):
    tensor_count: int
    matches: Callable[..., bool]
    strides: Strides | None
    copier: Copier
    dtype: torch.dtype


# Newest first, and replaced whole, so that threads need no lock.
_known: list[_Known] = []


def flatten(tensors: Tensors) -> torch.Tensor:
    """Join the tensors into one 1-D tensor, each in row-major order.

    As in torch, mixed dtypes are promoted, gradients flow through, and a single contiguous tensor
    comes back as a view of itself. On a GPU it takes one launch, unless autograd is recording.
    """
    items, keys = checks.as_list(tensors)
    if not items:
        raise InputError("expected at least one tensor, got none")
    if _kernel_may_run(items) and (known := _find(items)):
        addresses = list(map(torch.Tensor.data_ptr, items))
        if min(addresses) < LOW_ADDRESS:
            check_not_freed(items, keys, addresses)
        flat = torch.empty(known.copier.layout.numel, dtype=known.dtype, device=items[0].device)
        known.copier.pack(items, flat, checked=Checked(known.strides, addresses))
        return flat
    try:
        result: torch.Tensor = _torch.flatten_dense(items)
    except (RuntimeError, TypeError):
        checks.check_each(items, keys, written=False)
        checks.check_one_device(items, keys, items[0].device)
        raise
    return result


def unflatten(flat: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    """Views of `flat` in the shapes of `tensors`. As in torch, `flat` may be longer than they."""
    items, keys = checks.as_list(tensors)
    if not isinstance(flat, torch.Tensor) or flat.dim() != 1:
        came = f"shape {tuple(flat.shape)}" if isinstance(flat, torch.Tensor) else repr(flat)
        raise InputError(f"flat: expected a 1-D tensor, got {came}")
    try:
        numels = list(map(torch.Tensor.numel, items))
    except TypeError:
        checks.check_each(items, keys, written=False)
        raise
    if flat.numel() < sum(numels):
        raise InputError(f"flat: expected at least {sum(numels)} elements, got {flat.numel()}")
    views = _torch.unflatten_dense(flat, items)
    if 0 not in numels:
        return tuple(views)
    # torch gives an empty tensor the shape (0,), which then cannot be copied back into it.
    return tuple(
        view if view.numel() else view.view(like.shape) for view, like in zip(views, items)
    )


def _kernel_may_run(items: list[torch.Tensor]) -> bool:
    first = items[0]
    if len(items) == 1 or not isinstance(first, torch.Tensor) or torch.compiler.is_compiling():
        return False
    if not path.uses_triton(first.device) or _torch.in_transform():
        return False
    # Whatever records torch's operators would miss the kernel.
    if _torch.in_forward_ad() or _torch.count_modes():
        return False
    if torch.jit.is_tracing():
        return False
    return not (torch.is_grad_enabled() and any(getattr(t, "requires_grad", True) for t in items))


def _find(items: list[torch.Tensor]) -> _Known | None:
    """The copier for these tensors, or None if they are a job for torch."""
    global _known
    for known in _known:
        if known.tensor_count == len(items) and known.matches(*items):
            return known
    if any(checks.flaw(t, written=False) or t.device != items[0].device for t in items):
        return None
    if any(type(tensor) not in checks.PLAIN for tensor in items):  # torch keeps their class.
        return None
    dtypes = {tensor.dtype for tensor in items}
    if len(dtypes) > 1 and not dtypes <= set(FLOATS):
        return None
    dtype = functools.reduce(torch.promote_types, dtypes)
    copier = Copier.of(layout.in_order(layout.whole(t.numel() for t in items)), items, dtype)
    known = _Known(len(items), checks.guard(items), checks.strides_of(items), copier, dtype)
    _known = [known, *_known[: _LAYOUTS_KEPT - 1]]
    return known
