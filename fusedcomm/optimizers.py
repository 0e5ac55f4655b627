"""Reads torch's optimizers: their class, groups, state and hyperparameters."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

Optimizer = torch.optim.Optimizer

ELEMENTWISE = frozenset(
    getattr(torch.optim, name)
    for name in "SGD ASGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop".split()  # noqa: SIM905
)
"""Those that update each element from its own gradient and state. Subclasses may not."""
INDEPENDENT = ELEMENTWISE | {torch.optim.Adafactor, torch.optim.Muon, torch.optim.SparseAdam}
"""Those that update each parameter from its own gradient and state."""
OWN_CLASS = "_fusedcomm_own"
"""On a class that replaces an optimizer's for a while: the class that it replaces."""
# State of torch's optimizers that is one number per parameter, whatever the parameter's shape.
_SCALARS = ("step", "eta", "mu", "mu_product")


def own_class(optimizer: Optimizer) -> type[Optimizer]:
    own: type[Optimizer] = vars(type(optimizer)).get(OWN_CLASS, type(optimizer))
    return own


def state_of(optimizer: Optimizer) -> dict[Any, Any]:
    """Without finishing a deferred step. A wrapper may have it as a property."""
    state: dict[Any, Any] = object.__getattribute__(optimizer, "state")
    return state


def tensors_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """In the order that numbers them in a state dict."""
    return chain.from_iterable([group["params"] for group in optimizer.param_groups])


def numbers_of(group: dict[str, Any], on_device: bool = False) -> dict[str, Any]:
    """An optimizer's hyperparameters. Those on a GPU only if asked: reading them would wait."""
    numbers: dict[str, Any] = {}
    for key, value in group.items():
        if key == "params":
            continue
        if isinstance(value, torch.Tensor):
            if value.numel() == 1 and (on_device or value.is_cpu):
                numbers[key] = value.item()
        elif isinstance(value, (int, float)):
            numbers[key] = float(value) if isinstance(value, float) else value
        elif isinstance(value, (tuple, list)) and all(isinstance(v, (int, float)) for v in value):
            numbers[key] = list(value)
    return numbers


def writes_gradients(optimizer: Optimizer) -> bool:
    """Whether its step may write them, as far as can be told before it is taken."""
    return (
        own_class(optimizer) not in INDEPENDENT
        or getattr(optimizer, "grad_scale", None) is not None  # GradScaler's, if it is fused.
        or any(group.get("nesterov") for group in optimizer.param_groups)
    )


def is_per_element(key: str, value: object, shape: torch.Size) -> bool:
    """Whether this entry of a parameter's state has a value for each of its elements."""
    return (
        isinstance(value, torch.Tensor)
        and value.shape == shape
        and (bool(shape) or key not in _SCALARS)
    )


def set_numbers(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    """Give each group the hyperparameters that `numbers_of` has read on another rank."""
    for group, numbers in zip(optimizer.param_groups, settings):
        for key, value in numbers.items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].fill_(value)
            else:
                group[key] = tuple(value) if isinstance(group.get(key), tuple) else value
