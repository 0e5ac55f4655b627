"""Makes a model's twins, puts them into its optimizers, and undoes both. See Note [Twins]."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ...errors import InputError
from ...optimizers import Optimizer, is_per_element, state_of, tensors_of
from ...transport.meshes import DTensor
from ...trees import substitute
from ..optim import rules
from ..optim.sharded import ForeignState
from ..params.parts import Split
from ..params.twins import Twin, behind, twin_of
from .dtensors import DTensorTwin
from .four_bit import FourBitTwin, is_four_bit


class Twins:
    """An optimizer's state dict has DTensors for their state, as it would without us."""

    def __init__(self, model: nn.Module, splits: Mapping[int, Split], may_shard: bool) -> None:
        """`splits` go by the ids of DTensors. With `may_shard`, any placement may yet change."""
        self._model, self._splits, self._may_shard = model, splits, may_shard
        self._twins: list[Twin] = []
        self._optimizers: list[Optimizer] = []
        self._hooks: list[Any] = []
        self._plain = False

    def make(self, name: str, parameter: nn.Parameter, placement: str) -> Twin | None:
        """Its twin, if it needs one."""
        if (twin := twin_of(parameter)) is not None:  # It is tied.
            return twin
        if isinstance(parameter, DTensor):
            if placement == "local":
                raise InputError(f'parameter {name!r}: a DTensor cannot be placed as "local"')
            twin = DTensorTwin(parameter, self._splits.get(id(parameter)))
        elif is_four_bit(parameter) and (placement == "parameters" or self._may_shard):
            owner = self._model.get_submodule(name.rpartition(".")[0])
            twin = FourBitTwin(parameter, owner)
        self._twins += [twin] if twin else []
        return twin

    def enter(self, optimizer: Optimizer) -> None:
        """Put the twins into its groups, in place of their facades."""
        if not self._twins:
            return
        self._optimizers.append(optimizer)
        state = state_of(optimizer)
        for group in optimizer.param_groups:
            for position, shown in enumerate(group["params"]):
                if (plain := behind(shown)) is not shown:
                    group["params"][position] = plain
                    if shown in state:
                        state[plain] = _as_local(plain, state.pop(shown))
        _check(optimizer)
        _guard(optimizer)
        if any(isinstance(twin, DTensorTwin) for twin in self._twins):
            self._hooks += [
                optimizer.register_state_dict_post_hook(self._saving),
                optimizer.register_load_state_dict_pre_hook(_loading, prepend=True),
                optimizer.register_load_state_dict_post_hook(_guard),
            ]

    @contextlib.contextmanager
    def plainly(self) -> Iterator[None]:
        """Within it, state dicts have the twins' own state."""
        self._plain = True
        try:
            yield
        finally:
            self._plain = False

    def close(self) -> None:
        """No twin has a shard any more."""
        while self._hooks:
            self._hooks.pop().remove()
        while self._optimizers:
            state = state_of(optimizer := self._optimizers.pop())
            for group in optimizer.param_groups:
                for position, plain in enumerate(group["params"]):
                    if (twin := twin_of(plain)) in self._twins and twin is not None:
                        group["params"][position] = twin.shown
                        if plain in state:
                            state[twin.shown] = _as_real(plain, state.pop(plain))
            if type(state) is ForeignState:
                vars(optimizer)["state"] = state.copy()
        while self._twins:
            self._twins.pop().restore()

    def _saving(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        if not self._plain:
            saved["state"] = _convert(optimizer, saved, _as_real)


def add_twins(
    optimizer: Optimizer, add: Callable[..., None], original: Callable[..., None], group: Any
) -> None:
    """For `add_param_group`. `add` is given the optimizer's own, and the group with the twins."""

    def checked(group: dict[str, Any]) -> None:
        original(group)
        try:
            _check(optimizer)
        except InputError:
            optimizer.param_groups.pop()
            raise

    given = group["params"]
    group["params"] = substitute(given if torch.is_tensor(given) else list(given), behind)
    add(checked, group)


def _check(optimizer: Optimizer) -> None:
    split = (each for each in tensors_of(optimizer) if (twin := twin_of(each)) and twin.split)
    rules.check_split(optimizer, set(map(id, split)))


def _guard(optimizer: Optimizer) -> None:
    holds = any(isinstance(twin_of(each), DTensorTwin) for each in tensors_of(optimizer))
    if holds and not isinstance(state := state_of(optimizer), ForeignState):
        vars(optimizer)["state"] = ForeignState(dict, state)


def _loading(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    return {**saved, "state": _convert(optimizer, saved, _as_local)}


def _convert(optimizer: Optimizer, saved: dict[str, Any], convert: Any) -> dict[Any, Any]:
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    held = dict(zip(numbers, tensors_of(optimizer)))
    return {n: convert(held[n], own) if n in held else own for n, own in saved["state"].items()}


def _as_local(held: torch.Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """From DTensors or whole tensors. `held` is what the optimizer steps."""
    if not isinstance(twin := twin_of(held), DTensorTwin):
        return state
    fits = functools.partial(is_per_element, shape=twin.shown.shape)
    return {key: twin.local(value) if fits(key, value) else value for key, value in state.items()}


def _as_real(held: torch.Tensor, state: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(twin := twin_of(held), DTensorTwin) or twin.parameter is not held:
        return state
    fits = functools.partial(is_per_element, shape=held.shape)
    return {key: twin.real(value) if fits(key, value) else value for key, value in state.items()}
