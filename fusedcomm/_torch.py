"""Every private name of torch that the package relies on.

torch may change these in any release. `tests/test_torch_contract.py` holds each to what is said
here, and finds any that is used elsewhere.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as _optimizer
from torch.utils import _python_dispatch

Tensor = torch.Tensor
_NOTHING = contextlib.nullcontext()

# Tensors.

version: Callable[[Tensor], int] = attrgetter("_version")
"""Counts the writes in place to a tensor and its views, but for those through `.data`."""
identity: Callable[[Tensor], int] = attrgetter("_cdata")
"""Changes when `swap_tensors` gives a tensor another body, and with it other hooks."""
base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
PASSIVE_PROPERTIES = "_version _cdata _backward_hooks _post_accumulate_grad_hooks"

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_zero_ = torch._foreach_zero_
FOREACH_ELEMENTWISE = frozenset(
    (torch._foreach_mul_, torch._foreach_div_, torch._foreach_clamp_min_, torch._foreach_clamp_max_)
)
unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
"""GradScaler's pass over the gradients. Its second argument is the flag that it raises."""


def has_alias(tensor: Tensor) -> bool:
    """Whether another tensor has its memory."""
    # The two that are always there: the tensor, and the storage object made to ask.
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


# Dispatch.

unguarded = torch._C.DisableTorchFunctionSubclass
"""A context in which no subclass's `__torch_function__` is called."""
outside_transforms = torch._C._DisableFuncTorch
DispatchMode = _python_dispatch.TorchDispatchMode
count_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def outside_modes() -> AbstractContextManager[object]:
    """Hide a block from the program's dispatch modes, which may count or cache operators."""
    return _python_dispatch._disable_current_modes() if count_modes() else _NOTHING


# Autograd.

accumulation_hooks: Callable[[Tensor], dict[Any, Any] | None] = attrgetter(
    "_post_accumulate_grad_hooks"
)
gradient_hooks: Callable[[Tensor], dict[Any, Any]] = attrgetter("_backward_hooks")
"""Both dicts are live: autograd calls what they hold at the time, in the order it was put in."""
running_node: Callable[[], Any] = torch._C._current_autograd_node


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def call_after_backward(callback: Callable[[], None]) -> None:
    """When the innermost running backward ends well, on the stream that it was called on."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


# Modules.

own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
NormLayer = nn.modules.batchnorm._NormBase


def remove_forward_hooks(module: nn.Module, kind: type) -> None:
    """Those that are instances of `kind`."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def calls_under_way(module: nn.Module) -> int:
    """On this thread's stack. Ctrl-C ends a call without running even an `always_call` hook."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    calls = (frame for frame in frames if frame.f_code is nn.Module._call_impl.__code__)
    return sum(frame.f_locals["self"] is module for frame in calls)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else the one given."""
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


def is_compiled(module: nn.Module) -> bool:
    """Whether its forward pass runs as a graph, be it scripted or compiled."""
    if isinstance(module, torch.jit.ScriptModule):
        return True
    return uncompiled(module) is not module or module._compiled_call_impl is not None


def ignored_by_ddp(model: nn.Module) -> Sequence[str]:
    return list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def averaged_by_running_ddp() -> Sequence[Tensor]:
    """The parameters of the DDP module whose forward pass is under way, if any is."""
    ddp = nn.parallel.DistributedDataParallel._active_ddp_module
    return () if ddp is None else ddp._module_parameters


# Optimizers.


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_global_step_hooks() -> bool:
    return bool(_optimizer._global_optimizer_pre_hooks or _optimizer._global_optimizer_post_hooks)


def allow_foreach(kind: type[Tensor]) -> None:
    """Optimizers take their foreach path only for types that they have been told of."""
    _optimizer._foreach_supported_types.append(kind)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """An LR scheduler warns if it has seen no step."""
    vars(optimizer)["_opt_called"] = True


def keep_scheduler_mark(step: object, replacement: object) -> None:
    """An LR scheduler also warns if the `step` that it wrapped is gone."""
    if hasattr(step, "_wrapped_by_lr_sched"):
        vars(replacement)["_wrapped_by_lr_sched"] = True


def asked_by_torch_state_dict() -> bool:
    """Whether our caller was called by torch's `get_state_dict` or `set_state_dict`.

    Both begin by asking whether an optimizer's state is empty.
    """
    return bool(sys._getframe(2).f_globals["__name__"] == "torch.distributed.checkpoint.state_dict")
