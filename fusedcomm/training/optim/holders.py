"""Finds out whether the program can reach an optimizer's state while its step is deferred."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ... import _torch
from ...optimizers import Optimizer, state_of
from ...trees import substitute, tensors_in
from ..params.param import Param
from .partial_step import is_complete


class StateHolders:
    """Tells whether the program holds a part of an optimizer's state, and so could reach it unseen.

    Tensors that were given to `load_state_dict` do not count: torch trains in those, and programs
    keep the loaded checkpoint around without a thought.
    """

    def __init__(self, optimizer: Optimizer, params: Mapping[int, Param]) -> None:
        """`params` are those whose step may be deferred, by the ids of their parameters."""
        self._params = params
        self._reached = True  # Whether the program may have been at the state since the last look.
        self._hooks: list[RemovableHandle] = []
        if is_complete(optimizer):  # The step of no other is ever deferred.
            self._note_loaded(optimizer)
            self._hooks.append(optimizer.register_load_state_dict_post_hook(self._note_loaded))
            self._hooks.append(optimizer.register_state_dict_post_hook(self._hand_out))

    def note_reached(self) -> None:
        self._reached = True

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def any(self, optimizer: Optimizer) -> bool:
        """Whether the program holds any. Call it with no step deferred."""
        # What it keeps beside its state is constant, as the tables of an 8-bit optimizer are.
        beside = [v for key, v in vars(optimizer).items() if key not in ("state", "param_groups")]
        ignored = self._loaded.union(map(id, tensors_in(beside)))
        counts = _references(vars(optimizer), ignored)
        if any(held > free for held, free in zip(counts, _UNHELD)):
            return True
        if not self._reached:  # Looking for aliases is too slow for every step.
            return False
        state, self._reached = vars(optimizer)["state"], False
        for key, own in state.items():
            param = self._params.get(id(key))
            for value in own.values():
                # A view always has an alias, and some optimizers keep views of their temporaries.
                if param is not None and _is_plain(value) and id(value) not in ignored:
                    self._reached |= _torch.base(value) is None and param.is_aliased(value)
        held = self._reached
        # The program may take a view of an entry at any time.
        self._reached |= any(p.entries and p.entries.alive() for p in self._params.values())
        return held

    def _hand_out(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Put aliases that wait for a deferred step in place of the state's own tensors."""
        owners = {id(own): self._params.get(id(key)) for key, own in state_of(optimizer).items()}
        for number, own in saved.get("state", {}).items():
            param = owners.get(id(own))
            if param is not None and all(each is None or _is_plain(each) for each in own.values()):
                saved["state"][number] = entries = substitute(dict(own), torch.Tensor.detach)
                for entry in tensors_in(entries):
                    param.note_entry(entry)

    def _note_loaded(self, optimizer: Optimizer) -> None:
        owns = (own for own in vars(optimizer)["state"].values() if isinstance(own, dict))
        self._loaded = {id(value) for own in owns for value in own.values()}


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided


def _references(attributes: dict[str, Any], ignored: set[int]) -> tuple[int, int, int]:
    """The most to the state itself, to a parameter's dict in it, and to a tensor in such a dict."""
    owns = attributes["state"].values()
    to_tensors = [
        sys.getrefcount(value)
        for own in owns
        for value in own.values()
        if type(value) is torch.Tensor and id(value) not in ignored
    ]
    to_dicts = max(map(sys.getrefcount, owns), default=0)
    return sys.getrefcount(attributes["state"]), to_dicts, max(to_tensors, default=0)


_UNHELD = _references({"state": {0: {"step": torch.zeros((), device="cpu")}}}, set())
