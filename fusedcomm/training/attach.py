"""What fc.parallelize leaves on the user's model and optimizer, and takes off again.

A copy or a pickle of the model gets inert versions, and so is an ordinary model. Pickles name
`Attached` and this module, so both must stay.
"""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..transport.peers import Peers
from ..trees import tensors_in

SYNC_FLAG = "require_backward_grad_sync"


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
            self.function(args[0], torch.compiler.is_compiling())


class AfterEagerForward(Attached):
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """Its function is given the module and the output. torch.compile sees nothing here."""
        if self.function is not None and not torch.compiler.is_compiling():
            self.function(args[0], args[2])


def to_model(model: nn.Module, no_sync: Callable[[], Any], zero_grad: Callable[..., None]) -> None:
    own = functools.partial(type(model).zero_grad, model)
    vars(model)["no_sync"] = Attached(no_sync, contextlib.nullcontext)
    vars(model)["zero_grad"] = Attached(functools.partial(zero_grad, own), own)
    vars(model)[SYNC_FLAG] = True


def around_forward(
    module: nn.Module, before: Callable[..., None], after: Callable[..., None], root: bool
) -> None:
    """Both are given the module, and `before` also whether it is being compiled."""
    # Through nn.Module, since a scripted module's own methods refuse.
    hook = BeforeForward(before, None)
    nn.Module.register_forward_pre_hook(module, hook, prepend=True)
    nn.Module.register_forward_hook(
        module, Attached(after, watch_copy if root else None), always_call=True
    )


def unhook(model: nn.Module) -> None:
    """Also clears a copy of the hooks that it has inherited."""
    for module in model.modules():
        _torch.remove_forward_hooks(module, Attached)


def detach(model: nn.Module) -> None:
    unhook(model)
    for module in model.modules():
        if isinstance(vars(module).get("no_sync"), Attached):
            for name in ("no_sync", "zero_grad", SYNC_FLAG):
                vars(module).pop(name, None)


def watch_copy(model: nn.Module, _: object, output: object) -> None:
    """A copy may serve as a teacher, an average or inside DDP. Trained as it is, it drifts."""
    if torch.compiler.is_compiling() or not (model.training and torch.is_grad_enabled()):
        return
    if Peers.of(None).world == 1 or _torch.averaged_by_running_ddp():
        return
    if any(parameter.requires_grad for parameter in model.parameters()):
        for tensor in tensors_in([output]):
            if tensor.grad_fn is not None:
                tensor.register_hook(_warn_of_copy)


def _warn_of_copy(_: torch.Tensor) -> None:
    warnings.warn(
        "fusedcomm: this model is a copy of a parallelized one, and its gradients are not "
        "averaged. To train it, pass it to fc.parallelize.",
        stacklevel=2,
    )


def override(owner: object, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Route `owner.name(...)` to `wrapper(original, ...)`, until the result is called."""
    before = vars(owner).get(name)
    # A pickle of a bound method would look it up by its name, and so find this one.
    own = before or getattr(owner, name)
    if isinstance(own, types.MethodType) and before is None:
        own = functools.partial(own.__func__, own.__self__)
    vars(owner)[name] = attached = Attached(functools.partial(wrapper, own), own)

    def undo() -> None:
        attached.function = None  # Something else may have wrapped ours since.
        if vars(owner).get(name) is attached:
            del vars(owner)[name]
            vars(owner).update({} if before is None else {name: before})

    return undo


def wrap_method(
    optimizer: torch.optim.Optimizer, name: str, wrapper: Callable[..., Any]
) -> Callable[[], None]:
    """Route `optimizer.name(...)` to `wrapper(original, ...)`, until the result is called.

    It stays a bound method with the original's attributes, since LR schedulers wrap it in turn.
    """
    original, shadowed = getattr(optimizer, name), name in vars(optimizer)
    route = [functools.partial(torch.compiler.disable(wrapper), original)]

    @functools.wraps(getattr(type(optimizer), name))
    def method(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return route[0](*args, **kwargs)

    def unwrap() -> None:
        # Something else may have wrapped ours since, and goes on calling it.
        route[0] = vars(method)["released_to"] = original
        if vars(optimizer).get(name) is bound:
            del vars(optimizer)[name]
            vars(optimizer).update({name: original} if shadowed else {})

    _torch.keep_scheduler_mark(original, method)
    vars(optimizer)[name] = bound = types.MethodType(method, optimizer)
    return unwrap
