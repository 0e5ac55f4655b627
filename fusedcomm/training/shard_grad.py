"""Gradients as a sharded model shows them. Whatever would be wrong on a shard raises."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .. import _torch
from .._torch import unguarded
from ..errors import FusedCommError
from .gates import PASSIVE, accessors, tensors_in

_ADVICE = (
    "Clip with fc.clip_grad_norm_(model, max_norm), which also returns the norm, and pass every "
    "optimizer to fc.parallelize."
)
_CLEARING = accessors("", "zero_ detach_") | {_torch.foreach_zero_}
_ELEMENTWISE = _torch.FOREACH_ELEMENTWISE | accessors(
    "", "mul_ div_ __imul__ __itruediv__ clamp_ clamp_min_ clamp_max_ nan_to_num_"
)


class Owner(Protocol):
    def gradients_edited(self, how: str) -> None: ...

    def share_non_finite(self, found: torch.Tensor) -> None: ...


class ShardGrad(torch.Tensor):
    """The `.grad` of a shard in the optimizer's groups."""

    owner: "weakref.ref[Owner]"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        unscales = func is _torch.unscale_
        if not (unscales or func in PASSIVE or func in _CLEARING or func in _ELEMENTWISE):
            raise FusedCommError(
                f"{_name(func)} on a sharded gradient would see only this rank's part. {_ADVICE}"
            )
        with unguarded():
            result = func(*args, **kwargs)
        if func not in PASSIVE:
            shards = (each for each in tensors_in((args, kwargs)) if isinstance(each, ShardGrad))
            for owner in dict.fromkeys(each.owner() for each in shards):
                if owner is not None:
                    owner.gradients_edited(_name(func))
                    if unscales:  # Or GradScaler would skip the step on some ranks only.
                        owner.share_non_finite(args[1])
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of a shard, {self.numel()} elements>"


class AbsentGrad(torch.Tensor):
    """The `.grad` of a parameter whose gradient lies in shards. It can only be zeroed."""

    name_: str
    clear: Callable[[], None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in PASSIVE:
            with unguarded():
                return func(*args, **kwargs)
        absent = [each for each in tensors_in((args, kwargs)) if isinstance(each, AbsentGrad)]
        if func not in _CLEARING:
            raise FusedCommError(
                f"{_name(func)} cannot read the gradient of {absent[0].name_!r}, which is sharded "
                f"across the ranks. {_ADVICE}"
            )
        for each in absent if func is not torch.Tensor.detach_ else ():
            each.clear()
        return args[0]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of {self.name_!r}>"


def _name(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return str(func.__self__.__name__ if name in ("__get__", "__set__") else name)
