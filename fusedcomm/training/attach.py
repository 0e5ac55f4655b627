"""What fc.parallelize leaves on the user's model and optimizer.

A copy or a pickle of the model gets inert versions, and so is an ordinary model.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class Attached:
    """A callable that is left out of copies. `inert` says what it does in one."""

    def __init__(
        self, function: Callable[..., Any] | None, inert: Callable[..., Any] | None
    ) -> None:
        self.function = function
        self._inert = inert

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.function or self._inert
        return function(*args, **kwargs) if function else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Attached, (None, self._inert)


class BeforeForward(Attached):
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        # torch.compile traces this line, and leaves the function itself alone.
        if self.function is not None:
            self.function(torch.compiler.is_compiling())


def to_model(
    model: nn.Module,
    before: Callable[[bool], None],
    after: Callable[[], None],
    no_sync: Callable[[], Any],
    zero_grad: Callable[..., None],
) -> None:
    disable: Callable[..., Any] = torch.compiler.disable
    # Through nn.Module, since a scripted module's own methods refuse.
    nn.Module.register_forward_pre_hook(model, BeforeForward(disable(before), None), prepend=True)
    hook = Attached(disable(lambda *_: after()), None)
    nn.Module.register_forward_hook(model, hook, always_call=True)
    vars(model)["no_sync"] = Attached(no_sync, contextlib.nullcontext)
    own = functools.partial(type(model).zero_grad, model)
    vars(model)["zero_grad"] = Attached(functools.partial(zero_grad, own), own)


def wrap_method(optimizer: torch.optim.Optimizer, name: str, wrapper: Callable[..., Any]) -> None:
    """Route `optimizer.name(...)` to `wrapper(original, ...)`.

    It stays a bound method with the original's attributes, since LR schedulers wrap it in turn.
    """
    original = getattr(optimizer, name)
    eager = torch.compiler.disable(wrapper)

    @functools.wraps(getattr(type(optimizer), name))
    def method(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return eager(original, *args, **kwargs)

    if hasattr(original, "_wrapped_by_lr_sched"):
        vars(method)["_wrapped_by_lr_sched"] = True
    vars(optimizer)[name] = types.MethodType(method, optimizer)
