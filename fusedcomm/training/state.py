"""fc.state_dict and fc.load_state_dict: whole state, in torch's own formats, in every mode."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from . import guard
from .api import Optimizers, as_optimizers, trainer_of
from .shard_optimizer import is_per_element
from .sharded import Sharded
from .sharded_parameters import ShardedParameters
from .slots import Slot
from .trainer import Optimizer, Trainer


def state_dict(model: nn.Module, optimizer: Optimizers = None) -> dict[str, Any]:
    """`{"model": ..., "optimizer": ...}` as plain torch would give them, copied to the CPU.

    With shards it is a collective: every rank calls it, and every rank gets the whole.
    """
    trainer = settled(model, "fc.state_dict")
    weights = trainer.model.state_dict(keep_vars=True)
    copies: dict[int, Any] = {}  # Tied weights stay tied.
    for name, value in weights.items():
        if id(value) not in copies:
            slot = freed_slot(trainer, value)
            whole = value
            if slot is not None and isinstance(trainer, Sharded):
                whole = _joined(trainer, slot, trainer.shards[slot])
            copies[id(value)] = on_cpu(whole)
        weights[name] = copies[id(value)]
    state: dict[str, Any] = {"model": weights}
    if optimizer is not None:
        states = [_optimizer_state(trainer, each) for each in own_optimizers(trainer, optimizer)]
        state["optimizer"] = states if isinstance(optimizer, (list, tuple)) else states[0]
    return state


def load_state_dict(model: nn.Module, optimizer: Optimizers, state: Mapping[str, Any]) -> None:
    """Load what `fc.state_dict` or plain torch saved, from any mode and world size.

    Every rank calls it with the same state. A state that does not fit raises before any is loaded.
    """
    trainer = trainer_of(model)
    optimizers = own_optimizers(trainer, optimizer)
    for key in ("model", "optimizer")[: 1 + bool(optimizers)]:
        if not isinstance(state, Mapping) or key not in state:
            raise InputError(f"state: expected a dict with {key!r}, as fc.state_dict returns")
    trainer.synchronize()
    weights = state["model"]
    check_weights(trainer, {name: getattr(value, "shape", None) for name, value in weights.items()})
    saved = state["optimizer"] if optimizers else []
    saved = [saved] if isinstance(saved, Mapping) else saved
    check_optimizers(optimizers, saved)
    for each, own in zip(optimizers, saved):
        # torch would keep the state's own tensors, and go on to train in them.
        load_optimizer(each, copy.deepcopy(own))
    load_weights(trainer, weights)


def settled(model: nn.Module, call: str) -> Trainer:
    """The model's trainer, with nothing pending and with rank 0's buffers."""
    trainer = trainer_of(model)
    trainer.synchronize()
    trainer.buffers.take_snapshot()
    if isinstance(trainer, Sharded):
        trainer.replay.meet(call)
    return trainer


def freed_slot(trainer: Trainer, value: object) -> Slot | None:
    """The slot, if this is a parameter whose values are only in shards."""
    if not isinstance(trainer, ShardedParameters) or not isinstance(value, torch.Tensor):
        return None
    entry = guard.slot_of(value)
    return entry[1] if entry else None


def on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


def own_optimizers(trainer: Trainer, given: Optimizers) -> list[Optimizer]:
    optimizers = as_optimizers(given)
    if isinstance(trainer, Sharded) and any(each not in trainer.optimizers for each in optimizers):
        raise InputError("optimizer: expected one that was given to fc.parallelize with this model")
    return optimizers


def own_state(trainer: Trainer, optimizer: Optimizer) -> dict[str, Any]:
    if isinstance(trainer, Sharded):
        return trainer.sharded_optimizers[optimizer].own_state_dict()
    return optimizer.state_dict()


def check_weights(trainer: Trainer, shapes: Mapping[str, Any]) -> None:
    own = trainer.model.state_dict(keep_vars=True)
    missing, unknown = [n for n in own if n not in shapes], [n for n in shapes if n not in own]
    if missing or unknown:
        raise InputError(
            f"the state is for another model: it lacks {missing[:5]}, and has {unknown[:5]} besides"
        )
    for name, value in own.items():
        if isinstance(value, torch.Tensor) and tuple(value.shape) != tuple(shapes[name] or ()):
            raise InputError(
                f"the state is for another model: {name!r} has shape {tuple(value.shape)} here, "
                f"but {tuple(shapes[name] or ())} there"
            )


def check_optimizers(optimizers: list[Optimizer], saved: Any) -> None:
    ours = [[len(group["params"]) for group in each.param_groups] for each in optimizers]
    theirs = [[len(group["params"]) for group in each["param_groups"]] for each in saved]
    if ours != theirs:
        raise InputError(
            f"the state is for other optimizers: their groups have {theirs} parameters, not {ours}"
        )


def load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch keeps the strides of what it loads, but its fused steps need the parameter's."""
    optimizer.load_state_dict(saved)
    state = optimizer.state
    with guard.unguarded():
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            for key, value in state.get(parameter, {}).items():
                if (
                    is_per_element(key, value, parameter.shape)
                    and value.stride() != parameter.stride()
                ):
                    state[parameter][key] = _laid_out(value, parameter)


def _laid_out(value: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    with guard.unguarded():
        return torch.empty_like(like, dtype=value.dtype, device=value.device).copy_(value)


def _joined(trainer: Sharded, slot: Slot, shard: torch.Tensor) -> torch.Tensor:
    """Weights and their state must be laid out alike, or a fused step mixes the elements up."""
    like = trainer.wholes.empty(slot) if isinstance(trainer, ShardedParameters) else slot.parameter
    return _laid_out(trainer.join(shard, slot.shape), like)


def load_weights(trainer: Trainer, weights: Mapping[str, Any]) -> None:
    """Freed parameters that `weights` lacks keep their shards."""
    rest = copy.copy(weights) if isinstance(weights, dict) else dict(weights)
    for name, value in trainer.model.state_dict(keep_vars=True).items():
        slot = freed_slot(trainer, value)
        if slot is not None and isinstance(trainer, Sharded) and name in rest:
            trainer.shards[slot].data.copy_(trainer.cut(rest.pop(name)))
    trainer.model.load_state_dict(rest, strict=False)
    trainer.buffers.discard()


def _optimizer_state(trainer: Trainer, optimizer: Optimizer) -> dict[str, Any]:
    saved = own_state(trainer, optimizer)
    members = (
        trainer.sharded_optimizers[optimizer].members() if isinstance(trainer, Sharded) else []
    )
    state: dict[Any, Any] = {}
    for number in sorted(saved["state"]):
        state[number] = own = dict(saved["state"][number])
        slot = members[number] if members else None
        for key, value in own.items():
            if (
                slot is not None
                and isinstance(trainer, Sharded)
                and is_per_element(key, value, trainer.shards[slot].shape)
            ):
                value = _joined(trainer, slot, value)
            own[key] = on_cpu(value)
    rest = copy.deepcopy({key: value for key, value in saved.items() if key != "state"})
    return {"state": state, **rest}
