"""Decides what fills each module of a model on the meta device: torch, transformers or PEFT."""

import contextlib
from collections.abc import Callable, Iterator, Set

import torch
from torch import nn

from ... import _torch
from ...hf import adapters, models
from ...names import plain
from ...transport import meshes


class Initializer:
    """An `init` that fills a module as its constructor would have, had it had memory."""

    def __init__(self, model: nn.Module, stored: Set[int] | None = None) -> None:
        """Make it while the model is on the meta device.

        `stored` has the ids of the tensors that files give. With it, only the rest is filled.
        """
        self._owners: dict[nn.Module, nn.Module] = {}  # The innermost model of transformers.
        self._model = model
        self._copies: set[tuple[nn.Module, str]] = set()  # Tied, and filled under another name.
        for owner in filter(models.is_model, model.modules()):
            self._owners |= dict.fromkeys(owner.modules(), owner)
            self._copies.update(_tied_copies(owner))
        self._adapters = adapters.new_lora_weights(model)
        for parts, _ in self._adapters.values():
            for module in (each for part in parts for each in part.modules()):
                self._owners.pop(module, None)
        self._spared: set[int] = set()
        self._due = self._holding = set(model.modules())
        if stored is not None:
            blank = {id(each) for each in _tensors(model) if each.is_meta} - stored
            self._spared = set(map(id, model.parameters())) - blank
            # A class of transformers may fill a tensor when it is shown any module around it.
            self._due = {m for m in self._due if not blank.isdisjoint(map(id, _tensors(m)))}
            self._holding = {
                m for m in self._due if not blank.isdisjoint(map(id, _tensors(m, recurse=False)))
            }

    def __call__(self, module: nn.Module) -> None:
        if module not in self._due:
            return
        owner = self._owners.get(module)
        spared = [each for each in module.parameters() if id(each) in self._spared]
        with contextlib.nullcontext() if owner is None else models.sparing(spared), self._untied():
            if module in self._holding:
                _reset(module)
            if module in self._adapters:
                self._adapters[module][1]()
            elif owner is not None:
                models.initialize(owner, module)

    def mend(self, blank: list[torch.Tensor]) -> Callable[[nn.Module], None]:
        """An `init` for what a class of transformers leaves to its constructor."""
        values: dict[int, torch.Tensor] = {}
        for owner in models.outermost(self._model):
            values |= models.constructed(owner, blank)

        def fill(module: nn.Module) -> None:
            for each in _tensors(module, recurse=False):
                if id(each) in values:
                    each.copy_(meshes.cut_like(values.pop(id(each)), each))

        return fill

    @contextlib.contextmanager
    def _untied(self) -> Iterator[None]:
        """transformers fills a model before it ties it, so that a copy's values are dropped."""
        places = [(_torch.own_parameters(module), key) for module, key in self._copies]
        tied = [own[key] for own, key in places]
        for (own, key), each in zip(places, tied):
            own[key] = nn.Parameter(torch.empty(each.shape, dtype=each.dtype, device="meta"))
        try:
            yield
        finally:
            for (own, key), each in zip(places, tied):
                own[key] = each


def without_files(model: nn.Module) -> set[int]:
    """The ids of the tensors that no file need have: new adapters, and what a formula gives."""
    lora = adapters.new_lora_weights(model).values()
    found = {id(each) for parts, _ in lora for part in parts for each in part.parameters()}
    for owner in filter(models.is_model, model.modules()):
        named = owner.state_dict(keep_vars=True).items()
        found |= {id(each) for name, each in named if models.is_computed(owner, plain(name))}
    return found


def _reset(module: nn.Module) -> None:
    reset = getattr(module, "reset_parameters", None) or _torch.private_reset(module)
    if callable(reset):
        reset()


def _tensors(module: nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


def _tied_copies(owner: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The module and key of each parameter that another module holds as its own."""
    copies = models.tied_copies(owner)
    named = dict(owner.named_parameters(remove_duplicate=False))
    holders = {name: owner.get_submodule(name.rpartition(".")[0]) for name in named}
    originals = {id(each): holders[name] for name, each in named.items() if name not in copies}
    for name in named.keys() & copies:
        if originals.get(id(named[name]), holders[name]) is not holders[name]:
            yield holders[name], name.rpartition(".")[2]
