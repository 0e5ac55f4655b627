"""fc.state_dict and fc.load_state_dict: whole state, in torch's own formats, in every mode."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._torch import module_versions, no_torch_function, with_module_versions
from ..errors import FusedCommError, InputError
from ..names import translate
from ..optimizers import Optimizer, is_per_element, tensors_of
from ..training.api import Optimizers, as_optimizers, training_state
from ..training.state import Param, TrainingState
from . import signals, steps
from .optimizers import check_settings
from .storage import subclasses, values
from .storage.subclasses import on_cpu


def state_dict(model: nn.Module, optimizer: Optimizers = None) -> dict[str, Any]:
    """`{"model": ..., "optimizer": ...}` as plain torch would give them, copied to the CPU.

    With shards it is a collective: every rank calls it, and every rank gets the whole.
    """
    training = training_state(model)
    optimizers = own_optimizers(training, optimizer)
    begin_reading(training, f"fc.state_dict with {len(optimizers)} optimizers", is_spread(training))
    state: dict[str, Any] = {"model": whole_weights(training, training.model)}
    if optimizer is not None:
        states = [whole_optimizer_state(training, each) for each in optimizers]
        state["optimizer"] = states if isinstance(optimizer, (list, tuple)) else states[0]
    return state


def load_state_dict(model: nn.Module, optimizer: Optimizers, state: Mapping[str, Any]) -> None:
    """Load what `fc.state_dict` or plain torch saved, from any mode and world size.

    Every rank calls it with the same state. A state that does not fit raises before any is loaded.
    """
    training = training_state(model)
    optimizers = own_optimizers(training, optimizer)
    for key in ("model", "optimizer") if optimizers else ("model",):
        if not isinstance(state, Mapping) or key not in state:
            raise InputError(f"state: expected a dict with {key!r}, as fc.state_dict returns")
    training.synchronize()
    weights = fit_weights(training, state["model"], module_versions(state["model"]))
    saved = state["optimizer"] if optimizers else []
    saved = [saved] if isinstance(saved, Mapping) else saved
    check_optimizers(optimizers, saved)
    for each, own in zip(optimizers, saved):
        # torch would keep the state's own tensors, and go on to train in them.
        load_optimizer(each, subclasses.cloned(own))
    load_weights(training, weights, {})
    end_doubt(training, optimizers)


def begin_reading(training: TrainingState, subject: str, together: bool) -> None:
    """Flush, and raise unless there is a whole step. If `together`, on all ranks alike."""
    interrupted, session = signals.interruption(), training.session
    obstacle = steps.obstacle(training, interrupted)
    nested = interrupted is not None and interrupted.ours  # Then it cannot wait for anything.
    if nested and together:
        obstacle = obstacle or "the signal came inside fusedcomm. Use fc.save_checkpoint there"
    if interrupted is None or not (nested or obstacle):
        training.verify()
        obstacle = obstacle or (training.progress.doubt if session.failure else None)
    steps.check_no_abort(training)
    if together and not nested:
        training.refuse_in_join(subject)
        compare(training, subject, steps.Standing(obstacle, training.step_label))
    elif obstacle is not None:
        raise FusedCommError(f"{subject}: this rank has no whole step: {obstacle}")


def compare(training: TrainingState, subject: str, own: steps.Standing) -> steps.Terms:
    """Raise on all ranks unless their parts make one step. See Note [One step]."""
    answer = training.queue.barrier(subject, own, gather=True)
    standings = dict(zip(training.session.ranks, (steps.Standing(*each) for each in answer.value)))
    terms = steps.terms_of(standings.values())
    if (error := steps.refusal(standings, is_spread(training) or terms.has_local)) is not None:
        raise type(error)(f"{subject}: {error}")
    return terms


def is_spread(training: TrainingState) -> bool:
    """Whether whole state takes a collective."""
    return training.has_shards or training.has_splits


def end_doubt(training: TrainingState, loaded: list[Optimizer]) -> None:
    """After a load of the weights. With every optimizer's state, no half step is left."""
    if all(each in loaded for each in training.optimizers):
        training.clear_doubt()


def whole_on_cpu(training: TrainingState, value: Any, keep: bool = True) -> Any:
    """An entry of a state dict. A rank that does not `keep` it only helps to gather it."""
    if (param := training.indirect(value)) is not None:
        value = training.whole(param)
        return value.cpu() if keep else None
    return on_cpu(value) if keep else None


def whole_weights(training: TrainingState, module: nn.Module, keep: bool = True) -> dict[str, Any]:
    """Call it after a barrier. Tied weights stay tied."""
    weights = module.state_dict(keep_vars=True)
    distinct = {id(value): value for value in weights.values()}
    copies = {key: whole_on_cpu(training, value, keep) for key, value in distinct.items()}
    steps.check_no_abort(training)
    for name, value in weights.items():
        weights[name] = copies[id(value)]
    return weights


def own_optimizers(training: TrainingState, given: Optimizers) -> list[Optimizer]:
    optimizers = as_optimizers(given)
    if is_spread(training) and any(each not in training.optimizers for each in optimizers):
        raise InputError("optimizer: expected one that was given to fc.parallelize with this model")
    return optimizers


def fit_weights(
    training: TrainingState, weights: Mapping[str, Any], versions: Mapping[str, Any]
) -> dict[str, Any]:
    """A state dict under the model's own names, with its wrappers'. Raises unless it fits."""
    own = training.model.state_dict(keep_vars=True)
    names, modules = translate(weights, own), translate(versions, module_versions(own))
    shapes = {names[name]: getattr(value, "shape", None) for name, value in weights.items()}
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
    return with_module_versions(
        {names[name]: value for name, value in weights.items()},
        {modules[name]: value for name, value in versions.items()},
    )


def check_optimizers(optimizers: list[Optimizer], saved: Any) -> None:
    ours = [[len(group["params"]) for group in each.param_groups] for each in optimizers]
    theirs = [[len(group["params"]) for group in each["param_groups"]] for each in saved]
    if ours != theirs:
        raise InputError(
            f"the state is for other optimizers: their groups have {theirs} parameters, not {ours}"
        )
    for optimizer, own in zip(optimizers, saved):
        check_settings(optimizer, own)


def load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch keeps the strides of what it loads, but its fused steps need the parameter's."""
    optimizer.load_state_dict(saved)
    state = optimizer.state
    with no_torch_function():
        for tensor in tensors_of(optimizer):
            for key, value in state.get(tensor, {}).items():
                dense = is_per_element(key, value, tensor.shape) and values.is_dense(value)
                if dense and value.stride() != tensor.stride():
                    like = torch.empty_like(tensor, dtype=value.dtype, device=value.device)
                    state[tensor][key] = like.copy_(value)


def load_weights(
    training: TrainingState, weights: Mapping[str, Any], residuals: dict[Param, torch.Tensor]
) -> None:
    """Parameters that `weights` lacks keep their values."""
    rest = copy.copy(weights) if isinstance(weights, dict) else dict(weights)
    for name, value in training.model.state_dict(keep_vars=True).items():
        if (param := training.indirect(value)) is not None and name in rest:
            training.fill(param, rest.pop(name))
    training.model.load_state_dict(rest, strict=False)
    training.weights_replaced(residuals.items())


def whole_optimizer_state(
    training: TrainingState, optimizer: Optimizer, keep: bool = True
) -> dict[str, Any]:
    """Call it after a barrier."""
    saved, members = training.own_state(optimizer)
    state: dict[Any, Any] = {}
    held = [p or training.indirect(each) for p, each in zip(members, tensors_of(optimizer))]
    # In the model's order: the ranks may have given the optimizer its parameters in different ones.
    for number in sorted(saved["state"], key=lambda at: getattr(held[at], "index", -1)):
        own, param = saved["state"][number], members[number]
        if param is not None:
            own = training.unshard_state(optimizer, param, own)
        if (twinned := held[number]) is not None and (twin := twinned.twin) is not None:
            parts = [key for key in sorted(own) if is_per_element(key, own[key], twinned.shape)]
            own = own | {key: twin.whole(own[key]) for key in parts}
        if keep and (own or param is None):
            state[number] = {key: on_cpu(value) for key, value in own.items()}
    rest = subclasses.cloned({key: value for key, value in saved.items() if key != "state"})
    steps.check_no_abort(training)
    return {"state": dict(sorted(state.items())), **rest}
