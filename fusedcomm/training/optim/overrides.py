"""Keeps bitsandbytes' settings for single parameters with those parameters.

Its optimizers ask a `GlobalOptimManager` for them, by a parameter's identity or by its position in
the groups. A shard has another identity, and in a step over some of the parameters the positions
shift. So for each step the optimizer is given a manager that lists them by what it will see.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

Optimizer = torch.optim.Optimizer


def manager_of(optimizer: Optimizer) -> Any:
    """None unless it is one of bitsandbytes'."""
    manager = vars(optimizer).get("mng")
    return manager if hasattr(manager, "pid2config") else None


def listing(manager: Any, settings: dict[int, dict[str, Any]]) -> Any:
    """A manager that has just these settings, by the ids of tensors."""
    own = copy.copy(manager)
    own.pid2config, own.index2config, own.module_weight_config_triple = settings, {}, []
    return own


@contextlib.contextmanager
def translated(optimizer: Any, parameters: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Around a step. `parameters` are those that its shards replace, by the shards' ids."""
    manager, groups = optimizer.mng, optimizer.param_groups
    held = [group["params"] for group in groups]
    originals = [[parameters.get(id(each), each) for each in tensors] for tensors in held]
    if not optimizer.initialized:  # Its first step looks for those that were given by module.
        whole = object.__new__(type(optimizer))
        vars(whole).update(mng=manager, param_groups=[{"params": each} for each in originals])
        whole.check_overrides()
    settings = {
        id(tensor): manager.index2config.get((number, at), {})
        | manager.pid2config.get(id(originals[number][at]), {})
        for number, tensors in enumerate(held)
        for at, tensor in enumerate(tensors)
    }
    optimizer.mng = listing(manager, settings)
    try:
        yield
    finally:
        optimizer.mng = manager
