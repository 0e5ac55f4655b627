"""Runs one step of the user's optimizer in parts, each at some later time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import optimizer as torch_optimizer

from .guard import substitute

Optimizer = torch.optim.Optimizer

ELEMENTWISE = frozenset(
    getattr(torch.optim, name)
    for name in "SGD ASGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop".split()  # noqa: SIM905
)
"""Those that update each element from its own gradient and state. Subclasses may not."""
_INDEPENDENT = ELEMENTWISE | {torch.optim.Adafactor, torch.optim.Muon}
_READS_STATE = frozenset(
    ("state", "state_dict", "load_state_dict", "add_param_group", "__reduce_ex__", "__getstate__")
)
_KEY = "_fusedcomm_finish"


def why_whole(
    optimizer: Optimizer, original: Callable[..., Any], has_arguments: bool
) -> str | None:
    """Why this step cannot be taken in parts; None if it can. `original` is its `step`."""
    kind = _own_class(optimizer)
    if kind not in _INDEPENDENT:
        return f"{kind.__name__} is not known to treat each parameter on its own"
    if has_arguments:
        return "step() was given a closure"
    if getattr(original, "__func__", getattr(original, "__wrapped__", None)) is not kind.step:
        return "optimizer.step has been replaced"
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or torch_optimizer._global_optimizer_pre_hooks
        or torch_optimizer._global_optimizer_post_hooks
    ):
        return "the optimizer has step hooks"
    if hasattr(optimizer, "grad_scale") or hasattr(optimizer, "found_inf"):
        return "GradScaler needs every gradient before the step"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    return None


def stand_in(
    optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Any, Any]
) -> Optimizer:
    """An optimizer like this one, over other parameters."""
    other = object.__new__(_own_class(optimizer))
    own = {
        k: v for k, v in vars(optimizer).items() if not hasattr(type(other), k) or not callable(v)
    }
    vars(other).update(own, param_groups=groups, state=defaultdict(dict, state))
    return other


class Step:
    """A call of `step()`, with the hyperparameters as they were then."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._state = dict(vars(optimizer)["state"])  # The program may reset it before we step.
        # An LR scheduler changes a tensor learning rate in place.
        self._groups = [
            {key: substitute(value, torch.clone) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]

    def apply(self, members: Iterable[tuple[torch.Tensor, int]]) -> None:
        """Step these parameters, each given with the number of its group. Call it unguarded."""
        kept = vars(self.optimizer)["state"]
        chosen: dict[int, list[torch.Tensor]] = defaultdict(list)
        state = {}
        for parameter, group in members:
            if parameter.grad is not None:
                # The optimizer's foreach path needs the exact type, and the guard must stay up
                # for other threads. So it steps an alias.
                alias = parameter.detach()
                alias.grad = parameter.grad
                state[alias] = self._state.get(parameter) or kept[parameter]
                chosen[group].append(alias)
        if chosen:
            groups = [{**self._groups[group], "params": each} for group, each in chosen.items()]
            stand_in(self.optimizer, groups, state).step()
        for parameter, _ in members:
            if kept.get(parameter) == {}:  # As plain SGD leaves it.
                del kept[parameter]


def guard_state(optimizer: Optimizer, finish: Callable[[], None]) -> None:
    """Until `release_state`, anything that reads or replaces its state calls `finish` first."""
    vars(optimizer)[_KEY] = finish
    optimizer.__class__ = _watched(_own_class(optimizer))  # type: ignore[arg-type]


def release_state(optimizer: Optimizer) -> None:
    optimizer.__class__ = _own_class(optimizer)
    vars(optimizer).pop(_KEY, None)


def _own_class(optimizer: Optimizer) -> type[Optimizer]:
    own: type[Optimizer] = vars(type(optimizer)).get("_fusedcomm_own", type(optimizer))
    return own


@functools.cache
def _watched(kind: Any) -> type[Optimizer]:
    def get(self: Optimizer, name: str) -> Any:
        if name in _READS_STATE and (finish := vars(self).get(_KEY)):
            finish()
        return object.__getattribute__(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": get, "_fusedcomm_own": kind})
