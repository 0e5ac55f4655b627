"""Decides how an optimizer's work may be divided: by elements, by parameters, or not at all.

One that is known or declared to be elementwise steps flat shards. Any other gets whole parameters,
by `owners`. Only if owners cannot serve it does one that merely looks elementwise get shards.
"""

import inspect
from collections.abc import Collection, Container, Mapping
from typing import Any, NoReturn

import torch

from ...errors import InputError
from ...optimizers import ELEMENTWISE, INDEPENDENT, own_class
from ...planning.placement import nearest
from . import partial_step, record
from .record import record_of
from .trials import Flaw, Trial

Optimizer = torch.optim.Optimizer

_WAYS = ("elementwise", "per-parameter")
_INCOMPLETE = "its constructor does not call that of torch's Optimizer, or its state is a property"
_COMMUNICATES = "it makes collectives of its own, which expect whole parameters on every rank"
_PER_PARAMETER = ("bitsandbytes.optim.", "torchao.optim.adam")  # The modules of their classes.
_SLACK = 0.02  # For a declared one, which may round otherwise when it batches other matrices.


def declare(
    optimizers: list[Optimizer], given: Mapping[Any, str] | None, taken: Container[Optimizer]
) -> None:
    """Forget what was known of them, unless they are `taken` by another model, and note `given`."""
    if not isinstance(given := {} if given is None else given, Mapping):
        raise InputError(f"declare: expected a dict by optimizer or by class, got {given!r}")
    keys = {each: (each, own_class(each)) for each in optimizers}
    for key, way in given.items():
        if not any(key in own for own in keys.values()):
            name = getattr(key, "__name__", type(key).__name__)
            raise InputError(f"declare: expected one of the optimizers or its class, got {name}")
        if way not in _WAYS:
            raise InputError(
                f'declare: expected "elementwise" or "per-parameter", got {way!r}'
                + nearest(way, _WAYS)
            )
    for optimizer, own in keys.items():
        if optimizer not in taken:
            record.forget(optimizer)
        if ways := [given[key] for key in own if key in given]:
            record.note(optimizer, declared=ways[0])


def check_parts(optimizer: Optimizer, ids: Container[int]) -> None:
    """If it is declared or well known, find out whether its step may be taken in parts."""
    kind = own_class(optimizer)
    known = kind.__module__.startswith(_PER_PARAMETER)
    if (known or record_of(optimizer).declared) and kind not in INDEPENDENT:
        record.note(optimizer, tried_in_parts=True, flaw_in_parts=_flaw_in_parts(optimizer, ids))


def _flaw_in_parts(optimizer: Optimizer, ids: Container[int]) -> str | None:
    if not partial_step.is_complete(optimizer):
        return _INCOMPLETE
    if not (trial := Trial(optimizer, ids)).examples:
        return None
    if trial.communicates():
        return _COMMUNICATES
    flaw = trial.in_parts()
    if flaw and flaw.shown and (coupled := trial.apart(_SLACK)) and coupled.shown:
        flaw = coupled
    return flaw.why if flaw and flaw.shown else None


def check(optimizer: Optimizer, sharded: Container[int]) -> None:
    """Refuse it unless the parameters with these ids can be sharded. Its record then says how."""
    kind, (way, decided, *_) = own_class(optimizer), record_of(optimizer)
    if not (trial := Trial(optimizer, sharded)).examples:
        return
    if kind in ELEMENTWISE or (kind in INDEPENDENT and way != "elementwise"):
        if decided is None:
            record.note(optimizer, has_owners=way == "per-parameter" or kind not in ELEMENTWISE)
        return
    if not partial_step.is_complete(optimizer):
        _refuse(optimizer, Flaw(_INCOMPLETE, True))
    tables = [value for key, value in vars(optimizer).items() if key != "state"]
    tables += [value for group in optimizer.param_groups for value in group.values()]
    keys = (key for table in tables if isinstance(table, (dict, set, frozenset)) for key in table)
    if any((key if type(key) is int else id(key)) in sharded for key in keys):
        _refuse(optimizer, Flaw("it looks parameters up by identity, which shards lack", True))

    if trial.communicates():
        _refuse(optimizer, Flaw(_COMMUNICATES, True))

    has_owners = way != "elementwise" if decided is None else decided
    flaw = _why_no_owners(optimizer, trial) if has_owners else trial.on_halves()
    if flaw and way is None and decided is None and not trial.on_halves():
        flaw, has_owners = None, False
    if flaw and (flaw.shown or way is None):
        _refuse(optimizer, flaw)
    record.note(optimizer, has_owners=has_owners)


def check_split(optimizer: Optimizer, split: Collection[int]) -> None:
    """Refuse it unless it can step the parts of split parameters, which have these ids."""
    kind, way = own_class(optimizer), record_of(optimizer).declared
    if not split or (kind in ELEMENTWISE and way != "per-parameter"):
        return
    flaw: Flaw | None = Flaw("it works on whole parameters", True)
    if way != "per-parameter" and kind not in INDEPENDENT:
        complete = partial_step.is_complete(optimizer)
        flaw = Trial(optimizer, split).on_halves() if complete else Flaw(_INCOMPLETE, True)
    if flaw and (flaw.shown or way is None):
        raise InputError(
            f"{kind.__name__} cannot step a DTensor that is split over a mesh, since {flaw.why}. "
            "Give those parameters to an elementwise optimizer, such as AdamW."
        )
    record.note(optimizer, has_owners=False)


def check_flat(optimizer: Optimizer, parameters: Mapping[int, torch.Tensor]) -> None:
    """Before it leaves its owners for a state in flat shards. The keys are the shards' ids."""
    groups = [
        {**group, "params": [parameters[id(e)] for e in group["params"] if id(e) in parameters]}
        for group in optimizer.param_groups
    ]
    whole = partial_step.copy_over(optimizer, groups, None)
    if flaw := Trial(whole, set(map(id, parameters.values()))).on_halves():
        raise InputError(f"this optimizer state is in flat shards, but {flaw.why}")


def describe(optimizers: list[Optimizer]) -> list[tuple[str, str]]:
    """What must be the same on every rank, since it decides which transfers a step makes."""
    ways = [
        own_class(each).__name__ + ", declared" * bool(record_of(each).declared)
        for each in optimizers
        if record_of(each).has_owners
    ]
    return [("the optimizers with owners", str(ways))]


def mode_switches(optimizer: Optimizer) -> list[str]:
    """Its `train` and `eval`, if it has such and they may move the weights."""
    kind = own_class(optimizer)
    names = [name for name in ("train", "eval") if inspect.isfunction(getattr(kind, name, None))]
    return names if names and _outside_step(kind) else []


def _why_no_owners(optimizer: Optimizer, trial: Trial) -> Flaw | None:
    if any(isinstance(each, Optimizer) for each in vars(optimizer).values()):
        return Flaw("it is not elementwise, and wraps another optimizer", True)
    if flaw := trial.apart(_SLACK if record_of(optimizer).declared else 0.0):
        return flaw
    if method := _outside_step(own_class(optimizer)):
        return Flaw(f"its {method}() may need whole parameters and state outside step()", False)
    return None


def _outside_step(kind: type[Optimizer]) -> str | None:
    """A method for the program to call that walks the state, as a schedule-free `eval` does."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    names = {
        name: set(inspect.unwrap(method).__code__.co_names)
        for name, method in methods
        if inspect.isfunction(inspect.unwrap(method))
    }
    inner = set(dir(Optimizer)).union(*names.values())
    entries = (name for name in names if name not in inner and not name.startswith("_"))
    for entry in entries:
        reached = names[entry].union(*(names.get(callee, ()) for callee in names[entry]))
        if {"state", "param_groups"} <= reached:
            return entry
    return None


def _refuse(optimizer: Optimizer, flaw: Flaw) -> NoReturn:
    name, way = own_class(optimizer).__name__, record_of(optimizer).declared
    advice = 'Use shard="none" for its parameters.'
    if flaw.why == _INCOMPLETE:
        advice += " If it only passes calls on, give fc.parallelize the optimizer that it wraps."
    elif flaw.why == _COMMUNICATES:
        advice += " Or take its single-device version, whose work fusedcomm deals out."
    elif way == "elementwise":
        advice = 'It was declared "elementwise": leave that out, and it may get whole parameters.'
    elif not flaw.shown:
        advice += (
            " If it does treat each on its own, and only in step(), pass "
            f'declare={{{name}: "per-parameter"}}.'
        )
    raise InputError(f"{name} cannot be sharded, since {flaw.why}. {advice}")
