"""The user's own model, named as package.module:function."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from itertools import accumulate

import torch
from torch import nn

from ..errors import InputError
from ..planning.cost.rows import Vocabulary
from ..planning.profile import Link, Parameter, Profile
from ..training import api
from .train import Contender, Workload

Loss = Callable[[nn.Module], torch.Tensor]

_MOST_STEPS_TO_PROFILE = 12


def load(name: str, device: torch.device) -> tuple[nn.Module, Loss | None]:
    """The function returns a model, or a model and `loss(model)`. It may take `device`."""
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:  # As under `python -m`.
        sys.path.insert(0, os.getcwd())
    torch.manual_seed(0)
    try:
        function = getattr(importlib.import_module(module), attribute)
        wants_device = "device" in inspect.signature(function).parameters
        made = function(device=device) if wants_device else function()
    except Exception as error:
        raise InputError(f"--model {name!r}: {type(error).__name__}: {error}") from error
    model, loss = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module) or not (loss is None or callable(loss)):
        raise InputError(
            f"--model {name!r}: expected it to return an nn.Module, or that and a function from "
            f"it to a loss, got {type(made).__name__}"
        )
    if not any(p.requires_grad and p.numel() for p in model.parameters()):
        raise InputError(f"--model {name!r}: the model has no parameter to train")
    return model, loss


def workload(name: str, model: nn.Module, loss: Loss | None, device: torch.device) -> Workload:
    """Tries one pass first, so that a fault of the user's code is not blamed on a wrapper."""
    if loss is None:
        raise InputError(f"--model {name!r}: to train it, return (model, loss) from the function")
    try:
        loss(model.to(device)).backward()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"--model {name!r}: loss(model).backward() raised {cause}") from error
    model.zero_grad()
    return Workload(model, loss, _blocks)


def small(scale: int, device: torch.device) -> Workload:
    """A model for a run that must be over in a moment."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(3)))
    batch = torch.randn(16 * scale, 256, device=device)
    return Workload(model.to(device), lambda m: m(batch).square().mean(), _blocks)


def record_profile(workload: Workload) -> Profile:
    contender = Contender("fc none", workload)
    for _ in range(_MOST_STEPS_TO_PROFILE):
        contender.step()
        if (profile := api.profile_of(contender.model)) is not None:
            contender.finish()
            return profile
    raise InputError(f"the model gave no profile in {_MOST_STEPS_TO_PROFILE} steps")


def estimate_profile(model: nn.Module, compute_seconds: float) -> Profile:
    """For a model that cannot be run: compute is shared among its parameters by their size."""
    named = list(model.named_parameters())
    before = [0, *accumulate(p.numel() for _, p in named)]
    forward = compute_seconds / 3
    parameters = []
    for (name, p), done in zip(named, before):
        needed, dtype = forward * (done / before[-1]), str(p.dtype).removeprefix("torch.")
        times = needed, 2 * (forward - needed)
        parameters.append(
            Parameter(name, p.numel(), dtype, p.itemsize, *times, trainable=p.requires_grad)
        )
    return Profile(tuple(parameters), forward, 2 * forward, 0.0, 1, {"all_reduce": Link(0.0, 1.0)})


def vocabulary(model: nn.Module) -> Vocabulary | None:
    """Its largest embedding table, if it has any."""
    tables = [each.weight for each in model.modules() if isinstance(each, nn.Embedding)]
    if (table := max(tables, key=torch.numel, default=None)) is None:
        return None
    name = next(name for name, p in model.named_parameters() if p is table)
    tied = any(isinstance(each, nn.Linear) and each.weight is table for each in model.modules())
    return Vocabulary(name, len(table), tied)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists and sequences, which is where repeated layers are."""
    listed = isinstance(model, nn.ModuleList | nn.Sequential)
    for child in model.children():
        if not listed or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _blocks(child)
        elif next(child.parameters(), None) is not None:
            yield child
