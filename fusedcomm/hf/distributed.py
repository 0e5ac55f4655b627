"""Takes over the data-parallel dimensions of a model that transformers has distributed.

transformers declares those by wrapping the model in FSDP2 as it loads it. That is undone here, and
its tensor and expert parallelism stay.
"""

from typing import Any

import torch
from torch import nn

from .. import _torch
from ..errors import InputError
from ..optimizers import Optimizer


def is_distributed(model: object) -> bool:
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


def data_mesh(model: nn.Module) -> Any:
    """The mesh of those dimensions, or None for any other model."""
    inner: Any = next(filter(is_distributed, model.modules()), None)
    return None if inner is None else inner._mesh_manager.get_mesh(("dp_replicate", "fsdp"))


def take_over(model: nn.Module, optimizers: list[Optimizer]) -> Any:
    """Returns its `data_mesh`. All ranks call it."""
    inner: Any = next(filter(is_distributed, model.modules()), None)
    if inner is None:
        return None
    config = inner.config.distributed_config
    if config.pp_size > 1 or config.fsdp_cpu_offload or config.fsdp_mixed_precision:
        raise InputError(
            "expected a DistributedConfig without pp_size, fsdp_cpu_offload and "
            "fsdp_mixed_precision. In place of the last, pass param_dtype."
        )
    if wrapped := [each for each in model.modules() if _torch.is_fully_sharded(each)]:
        _unwrap(model, wrapped, optimizers)
    return data_mesh(inner)


def _unwrap(model: nn.Module, wrapped: list[Any], optimizers: list[Optimizer]) -> None:
    if any(optimizer.state for optimizer in optimizers):
        raise InputError(
            "optimizer: its state is in FSDP2's shards. Load the state after fc.parallelize"
        )
    tables = list(map(_torch.own_parameters, model.modules()))
    places = [
        (table, key, old) for table in tables for key, old in table.items() if old is not None
    ]
    for module in wrapped:
        module.unshard()
    new: dict[int, nn.Parameter] = {}
    for table, key, old in places:
        if table[key] is not old and id(old) not in new:
            with torch.no_grad():  # FSDP2 would free the memory of its own.
                new[id(old)] = nn.Parameter(table[key].clone(), old.requires_grad)
    for table, key, old in places:
        table[key] = new.get(id(old), old)
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["params"][:] = [new.get(id(each), each) for each in group["params"]]
    for module in model.modules():
        _torch.strip_fsdp(module)
