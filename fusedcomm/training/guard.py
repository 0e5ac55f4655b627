"""Sees every use of a parameter that is not ready to be used.

Forward hooks would miss reads: nn.MultiheadAttention never calls its `out_proj`, and users read
weights anywhere. So such a parameter's class is swapped for `Guarded` until it is ready.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from .slots import Slot

unguarded = torch._C.DisableTorchFunctionSubclass
"""A context in which our own code reaches guarded parameters as they are."""

_KEY = "_fusedcomm_guard"
_GET_GRAD, _SET_GRAD = torch.Tensor.grad.__get__, torch.Tensor.grad.__set__  # type: ignore[union-attr]


def accessors(properties: str, methods: str) -> frozenset[Any]:
    """Tensor's properties and methods of those names, as `__torch_function__` is given them."""
    descriptors = [getattr(torch.Tensor, name) for name in properties.split()]
    return frozenset(
        [each.__get__ for each in descriptors]
        + [each.__set__ for each in descriptors]
        + [getattr(torch.Tensor, name) for name in methods.split()]
    )


PASSIVE = accessors(
    "shape dtype device layout ndim itemsize nbytes requires_grad is_leaf grad_fn retains_grad "
    "is_cuda is_cpu is_meta is_sparse is_quantized is_nested is_mkldnn _backward_hooks "
    "_post_accumulate_grad_hooks",
    "size dim ndimension numel nelement element_size is_floating_point is_complex get_device "
    "requires_grad_ register_hook register_post_accumulate_grad_hook __len__ __hash__",
) | {torch.numel, torch.is_floating_point, torch.is_complex}
"""What says nothing about a tensor's values."""


class Keeper(Protocol):
    def call(self, slots: list[Slot], func: Any, args: Any, kwargs: Any) -> Any:
        """Stands in for `func(*args, **kwargs)`, whose arguments include these parameters."""

    def get_grad(self, slot: Slot) -> torch.Tensor | None: ...

    def set_grad(self, slot: Slot, value: torch.Tensor | None) -> None: ...


class Guarded(nn.Parameter):
    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Another thread may lift a guard at any moment, so each entry is read just once.
        entries = [] if func in PASSIVE else list(_entries((args, kwargs)))
        if not entries:
            return call_plainly(func, args, kwargs)
        keeper, slot = entries[0]
        if func == _GET_GRAD:
            return keeper.get_grad(slot)
        if func == _SET_GRAD:
            return keeper.set_grad(slot, args[1])
        slots = list(dict.fromkeys(each for owner, each in entries if owner is keeper))
        if any(owner is not keeper for owner, _ in entries):
            func = _then_others(func)
        return keeper.call(slots, func, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        if id(self) not in memo:
            memo[id(self)] = nn.Parameter(self.data.clone(), self.requires_grad)
        copy: nn.Parameter = memo[id(self)]
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = nn.Parameter(self.data, self.requires_grad)
        vars(plain).update({key: value for key, value in vars(self).items() if key != _KEY})
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.data, self.requires_grad))


def post(keeper: Keeper, slot: Slot) -> None:
    """Only for a parameter whose class is nn.Parameter itself, or is guarded already."""
    vars(slot.parameter)[_KEY] = keeper, slot
    slot.parameter.__class__ = Guarded


def lift(slot: Slot) -> None:
    if type(slot.parameter) is Guarded:
        slot.parameter.__class__ = nn.Parameter  # type: ignore[assignment]
        vars(slot.parameter).pop(_KEY, None)


def slot_of(tensor: torch.Tensor) -> tuple[Keeper, Slot] | None:
    entry: tuple[Keeper, Slot] | None = vars(tensor).get(_KEY) if type(tensor) is Guarded else None
    return entry


def can_guard(slot: Slot) -> bool:
    return type(slot.parameter) in (nn.Parameter, Guarded)


def call_plainly(func: Any, args: Any, kwargs: Any) -> Any:
    """Run a call whose parameters are ready, though some may still be guarded."""
    kinds = set() if func in PASSIVE else {type(each) for each in tensors_in((args, kwargs))}
    if kinds <= {torch.Tensor, nn.Parameter, Guarded} and (Guarded in kinds or func in PASSIVE):
        with unguarded():
            return func(*args, **kwargs)
    if Guarded in kinds:  # Another tensor subclass is there, and must get its turn.
        with unguarded():
            args, kwargs = substitute(
                (args, kwargs), lambda each: each.view_as(each) if type(each) is Guarded else each
            )
    return func(*args, **kwargs)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, (list, tuple, dict)):
            yield from tensors_in(item)


def substitute(value: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(substitute(item, replace) for item in value)
    if type(value) is dict:
        return {key: substitute(item, replace) for key, item in value.items()}
    return value


def has_alias(tensor: torch.Tensor) -> bool:
    """Whether another tensor has its memory, and so could read it unseen."""
    # The two that are always there: the tensor, and the storage object made to ask.
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def has_other_hooks(parameter: torch.Tensor) -> bool:
    """Whether the program has post-accumulate hooks of its own on it, beside ours."""
    return len(parameter._post_accumulate_grad_hooks or ()) > 1


def grad_is_held(parameter: torch.Tensor) -> bool:
    """Whether the program has kept hold of the parameter's gradient."""
    if has_other_hooks(parameter):
        return True
    if parameter.grad is None:
        return False
    return _references(parameter) > _UNHELD or has_alias(parameter.grad)


def _references(parameter: torch.Tensor) -> int:
    return sys.getrefcount(parameter.grad)


def _count_unheld() -> int:
    parameter = torch.zeros(1, device="cpu")
    parameter.grad = torch.zeros(1, device="cpu")
    return _references(parameter)


_UNHELD = _count_unheld()


def _entries(value: Any) -> Iterator[tuple[Keeper, Slot]]:
    return filter(None, map(slot_of, tensors_in(value)))


def _then_others(func: Any) -> Any:
    """One call may use the parameters of two models: each keeper has its turn."""

    def call(*args: Any, **kwargs: Any) -> Any:
        for keeper, slot in list(_entries((args, kwargs))):
            keeper.call([slot], lambda: None, (), {})
        return func(*args, **kwargs)

    return call
