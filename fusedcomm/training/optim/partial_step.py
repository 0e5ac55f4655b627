"""Runs one step of the user's optimizer in parts, each at some later time."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch

from ... import _torch
from ...optimizers import INDEPENDENT, OWN_CLASS, own_class, state_of, writes_gradients
from ...trees import substitute
from .record import record_of

Optimizer = torch.optim.Optimizer

_READS_STATE = frozenset(
    ("state", "state_dict", "load_state_dict", "add_param_group", "__reduce_ex__", "__getstate__")
)
_KEY = "_fusedcomm_finish"


def why_not_in_parts(
    optimizer: Optimizer, original: Callable[..., Any], has_arguments: bool
) -> str | None:
    """Why this step cannot be taken in parts; None if it can. `original` is its `step`."""
    if reason := why_undivided(optimizer, original):
        return reason
    if has_arguments:
        return "step() was given a closure"
    if _torch.has_step_hooks(optimizer) or _torch.has_global_step_hooks():
        return "the optimizer has step hooks"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    return None


def why_undivided(optimizer: Optimizer, original: Callable[..., Any]) -> str | None:
    """Those reasons of `why_not_in_parts` that hold for every step, and on every rank."""
    kind, record = own_class(optimizer), record_of(optimizer)
    if kind not in INDEPENDENT and not record.tried_in_parts:
        return (
            f"{kind.__name__} is not known to treat each parameter on its own. If it does, pass "
            f'declare={{{kind.__name__}: "per-parameter"}}'
        )
    if flaw := record.flaw_in_parts:
        return f"{kind.__name__} cannot be stepped in parts: {flaw}"
    if not _is_own_step(original, kind):
        return "optimizer.step has been replaced"
    return None


def _is_own_step(step: Any, kind: type[Optimizer]) -> bool:
    """An LR scheduler's wrapper is harmless, and so is one of ours that has been released."""
    inner = getattr(step, "__func__", getattr(step, "__wrapped__", None))
    released = getattr(inner, "released_to", None)
    return inner is kind.step or (released is not None and _is_own_step(released, kind))


def is_complete(optimizer: Optimizer) -> bool:
    """Whether it has the state and hooks of `Optimizer.__init__`, which many wrappers skip."""
    try:
        optimizer.register_load_state_dict_post_hook(print).remove()
    except AttributeError:
        return False
    return "state" in vars(optimizer)


def copy_over(
    optimizer: Optimizer, groups: list[dict[str, Any]], state: dict[Any, Any] | None
) -> Optimizer:
    """An optimizer like this one, over other parameters."""
    other = object.__new__(own_class(optimizer))
    own = {
        k: v for k, v in vars(optimizer).items() if not hasattr(type(other), k) or not callable(v)
    }
    own.pop(_KEY, None)
    vars(other).update(
        own, param_groups=groups, state=defaultdict(dict) if state is None else state
    )
    return other


@contextlib.contextmanager
def without(optimizer: Optimizer, ids: Container[int] | None) -> Iterator[None]:
    """Within it, its groups lack the tensors with these ids, or all."""
    kept = [(group["params"], list(group["params"])) for group in optimizer.param_groups]
    for tensors, every in kept:
        tensors[:] = () if ids is None else [each for each in every if id(each) not in ids]
    try:
        yield
    finally:
        for tensors, every in kept:
            tensors[:] = every


class Step:
    """A call of `step()`, with the hyperparameters as they were then.

    Some optimizers count their steps in their groups or attributes. Each part starts from a copy
    of those, and with `counts` the real ones advance at once, by a step over no parameters.
    """

    def __init__(self, optimizer: Optimizer, counts: bool = True) -> None:
        # The program may replace the state before we step, and a scheduler edits a tensor rate.
        self.settings = groups = [_settings(group) for group in optimizer.param_groups]
        self._then = copy_over(optimizer, groups, state_of(optimizer))
        self._foreign = type(self._then) not in INDEPENDENT
        self.state = self._then.state
        self.writes_gradients = writes_gradients(optimizer)
        if counts and self._foreign:
            with without(optimizer, None):
                type(self._then).step(optimizer)

    def apply(self, members: Mapping[int, list[torch.Tensor]]) -> None:
        """Step these parameters, given by the number of their group. The gates must be open."""
        if not members:
            return
        then = self._then
        if self._foreign:  # It may know a group by its number.
            every = enumerate(then.param_groups)
            groups = [{**_settings(own), "params": members.get(at, [])} for at, own in every]
        else:
            groups = [{**then.param_groups[at], "params": each} for at, each in members.items()]
        copy_over(then, groups, then.state).step()


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: substitute(value, torch.clone) for key, value in group.items() if key != "params"}


def guard_state(optimizer: Optimizer, finish: Callable[[], None]) -> None:
    """Until `release_state`, anything that reads or replaces its state calls `finish` first."""
    vars(optimizer)[_KEY] = finish
    optimizer.__class__ = _watched(own_class(optimizer))  # type: ignore[arg-type]


def release_state(optimizer: Optimizer) -> None:
    optimizer.__class__ = own_class(optimizer)
    vars(optimizer).pop(_KEY, None)


@functools.cache
def _watched(kind: Any) -> type[Optimizer]:
    def get(self: Optimizer, name: str) -> Any:
        if name in _READS_STATE and (finish := vars(self).get(_KEY)):
            finish()
        return object.__getattribute__(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": get, OWN_CLASS: kind})
