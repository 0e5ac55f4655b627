"""Reads what this rank needs of a save into new memory, and only then puts it in place."""

from typing import Any

import torch

from .. import _torch
from ..errors import InputError
from ..names import plain, translate
from ..optimizers import Optimizer, tensors_of
from ..training.state import Param, TrainingState
from . import state as whole
from .optimizers import renumber
from .storage.reading import Flat, Saved, State
from .writing import residual_key


class Load:
    """Making it checks that the save fits. `read` alone may run on another thread."""

    def __init__(self, training: TrainingState, optimizers: list[Optimizer], saved: Saved) -> None:
        self._training, self._optimizers, self._saved = training, optimizers, saved
        route = training.session.routes.sharded
        self._rank = route.shard
        self._stored = whole.fit_weights(training, saved.weights, saved.modules)
        self._groups, states = _fit_optimizers(training, optimizers, saved)
        local = {plain(name) for name in self._stored if training.is_local(name)}
        local |= {plain(param.name) for param in training.params if param.placement == "local"}
        own = translate(saved.local, self._stored).values()
        if route.world > 1 and (names := [name for name in own if plain(name) not in local]):
            raise InputError(f'each rank has saved its own {min(names)!r}: place it as "local"')
        current = training.model.state_dict(keep_vars=True)
        self._indirect = {name: training.indirect(value) for name, value in current.items()}
        self._ids = {name: id(value) for name, value in current.items()}
        self._wanted = [self._choose(*each) for each in zip(optimizers, states)]
        self._weights: dict[str, Any] = {}
        self._shards: dict[Param, torch.Tensor] = {}
        self._states: list[dict[int, Any]] = []
        self._residuals: dict[Param, torch.Tensor] = {}

    def read(self) -> None:
        tied: dict[int, torch.Tensor] = {}
        for name, own in self._ids.items():
            value, param = self._stored[name], self._indirect[name]
            if not isinstance(value, Flat):
                self._weights[name] = value
            elif param is None:
                self._weights[name] = tied[own] = tied[own] if own in tied else value.whole()
            elif param not in self._shards:
                self._shards[param] = self._read(value, param, param.is_freed)
        for wanted in self._wanted:
            self._states.append({number: self._state(*each) for number, each in wanted.items()})
        kept, factor = self._saved.residuals
        params = self._training.params if self._training.keeps_residuals else []
        keys = {param: residual_key(param) for param in params}
        stored = translate({name for each in kept for name in each}, set(keys.values()))
        kept = [{stored[name]: flat for name, flat in each.items()} for each in kept]
        for param, key in keys.items():
            if found := [each[key].whole() for each in kept if key in each]:
                self._residuals[param] = sum(found[1:], found[0]) * factor

    def apply(self) -> None:
        training = self._training
        for optimizer, groups, state in zip(self._optimizers, self._groups, self._states):
            own = {**groups, "state": state | groups["state"]}
            whole.load_optimizer(optimizer, training.as_own_state(optimizer, own))
        for param, tensor in self._shards.items():
            (param.stepped if param.is_freed else param.parameter).data.copy_(tensor)
        weights = _torch.with_module_versions(self._weights, _torch.module_versions(self._stored))
        whole.load_weights(training, weights, self._residuals)
        whole.end_doubt(training, self._optimizers)

    def _choose(
        self, optimizer: Optimizer, states: dict[int, State]
    ) -> dict[int, tuple[State, Param | None, bool]]:
        """The states that this rank keeps, whose they are, and whether it keeps only a shard."""
        members, tensors = self._training.own_state(optimizer)[1], [*tensors_of(optimizer)]
        owners, chosen = self._training.state_owners(optimizer), {}
        for number, state in sorted(states.items()):
            param = members[number] or self._training.indirect(tensors[number])
            shape = tuple(tensors[number].shape if param is None else param.whole_shape)
            if state.shape not in (None, shape):
                raise InputError(
                    f"the checkpoint is for another optimizer: its parameter {number} has shape "
                    f"{state.shape}, not {shape}"
                )
            if param is None or owners.get(param, self._rank) == self._rank:
                chosen[number] = state, param, members[number] is not None and param not in owners
        return chosen

    def _state(self, state: State, param: Param | None, cut: bool) -> dict[Any, Any]:
        own = state.read()
        for key, value in own.items():
            if isinstance(value, Flat):
                own[key] = value.whole() if param is None else self._read(value, param, cut)
        return own

    def _read(self, value: Flat, param: Param, cut: bool) -> torch.Tensor:
        """This rank's part of a tensor with the parameter's shape, or its shard of that part."""
        if param.split is not None:
            value = value.part(param.split.box, param.shape)
        route = self._training.route_of(param)
        return value.shard(route.shard, route.shards) if cut else value.whole()


def _fit_optimizers(
    training: TrainingState, optimizers: list[Optimizer], saved: Saved
) -> tuple[list[dict[str, Any]], list[dict[int, State]]]:
    """Their saved groups and states, by the numbers that these optimizers give their parameters."""
    if not optimizers:
        return [], []
    if saved.described is None or len(saved.described) != len(optimizers):
        whole.check_optimizers(optimizers, saved.groups)
        return saved.groups, saved.states
    fitted = [
        renumber(training, *each)
        for each in zip(optimizers, saved.described, saved.groups, saved.states)
    ]
    return [groups for groups, _ in fitted], [states for _, states in fitted]
