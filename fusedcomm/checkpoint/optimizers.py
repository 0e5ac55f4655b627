"""What a checkpoint says about an optimizer: its class, and the names of each group's parameters.

torch numbers state by position. Here it goes by name, so it finds its parameter in any order.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from ..errors import InputError
from ..names import plain, translate
from ..optimizers import INDEPENDENT, Optimizer, own_class, tensors_of
from ..training.state import TrainingState, behind

_T = TypeVar("_T")
_ANOTHER = "the checkpoint is for another optimizer"
_SCRIPTS = ("__main__", "__mp_main__")


def names_of(training: TrainingState, optimizer: Optimizer) -> list[list[str]]:
    """By number, each parameter's plain names, sorted. A tied one has several.

    One that is not the model's is named by its place among such, as "#0".
    """
    known = defaultdict(list)
    for name, parameter in training.model.named_parameters(remove_duplicate=False):
        known[id(behind(parameter))].append(plain(name))
    for param in training.params:
        if param.shard is not None:
            known[id(param.shard)] = known[id(param.parameter)]
    others = (f"#{number}" for number in itertools.count())
    return [sorted(known.get(id(each)) or [next(others)]) for each in tensors_of(optimizer)]


def describe(training: TrainingState, optimizer: Optimizer) -> dict[str, Any]:
    names = (each[0] for each in names_of(training, optimizer))
    groups = [[next(names) for _ in group["params"]] for group in optimizer.param_groups]
    return {"class": _class_of(optimizer), "groups": groups}


def renumber(
    training: TrainingState,
    optimizer: Optimizer,
    described: Mapping[str, Any],
    saved: dict[str, Any],
    states: Mapping[Any, _T],
) -> tuple[dict[str, Any], dict[int, _T]]:
    """A saved state dict and its states by name, in this optimizer's order, if they fit it."""
    _check_class(described["class"], _class_of(optimizer))
    names = names_of(training, optimizer)
    numbers = {name: number for number, own in enumerate(names) for name in own}
    stored = [name for group in described["groups"] for name in group]
    own_names = translate([*stored, *states], numbers)
    if unknown := [name for name, own in own_names.items() if own not in numbers]:
        raise InputError(f"{_ANOTHER}: it steps {unknown[:5]}, and this one does not")
    found = [{numbers[own_names[name]] for name in group} for group in described["groups"]]
    unused, counter, groups = dict(enumerate(found)), itertools.count(), []
    for position, group in enumerate(optimizer.param_groups):
        members = [next(counter) for _ in group["params"]]
        wanted = {numbers[names[number][0]] for number in members}
        if (match := next((at for at, each in unused.items() if each == wanted), None)) is None:
            odd = min((wanted ^ each for each in found), key=len, default=wanted)
            listed = sorted(names[number][0] for number in odd)[:5]
            raise InputError(
                f"{_ANOTHER}: group {position} and the nearest there differ in {listed}"
            )
        del unused[match]
        settings = {k: v for k, v in saved["param_groups"][match].items() if k != "param_names"}
        groups.append(settings | {"params": members})
    if unused:
        raise InputError(f"{_ANOTHER}: it has {len(found)} groups, not {len(groups)}")
    by_number = {numbers[own_names[name]]: state for name, state in states.items()}
    return {**saved, "param_groups": groups}, by_number


def check_settings(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """For a state that names no class. torch would load it, and fail in the next step."""
    if (kind := own_class(optimizer)) not in INDEPENDENT:
        return
    trial, groups = object.__new__(kind), [{**each, "params": []} for each in saved["param_groups"]]
    # This adds the settings that older releases of torch lacked.
    trial.__setstate__({"defaults": dict(optimizer.defaults), "state": {}, "param_groups": groups})
    for group in groups:
        absent = (key for key in optimizer.defaults if key not in group)
        if needed := [
            key for key in absent if not isinstance(optimizer.defaults[key], bool | None)
        ]:
            raise InputError(
                f"the state is for another optimizer: it lacks the {needed} of {kind.__name__}"
            )


def _class_of(optimizer: Optimizer) -> str:
    """With its package, as "torch.AdamW". A framework's wrapper stands for what it wraps."""
    kind = own_class(optimizer)
    package = kind.__module__.partition(".")[0]
    inner = getattr(optimizer, "optimizer", None)
    if package in ("accelerate", "lightning") and isinstance(inner, Optimizer):
        return _class_of(inner)
    return kind.__name__ if package in _SCRIPTS else f"{package}.{kind.__name__}"


def _check_class(saved: str, own: str) -> None:
    """A class that a script has defined may since have moved into a package."""
    if saved != own and saved != own.partition(".")[2] and own != saved.partition(".")[2]:
        raise InputError(
            f"{_ANOTHER}: {saved}, not {own}. To load only the weights, leave the optimizer out"
        )
