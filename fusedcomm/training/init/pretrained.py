"""Finds each of a model's tensors in safetensors files, as `from_pretrained` would.

The files may be of the whole model, or of one module in it. If that is a model of transformers, the
library renames and converts their tensors.
"""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import nn

from ... import _torch
from ...errors import InputError
from ...hf import adapters, conversion, models
from ...hf.conversion import Recipe
from ...names import base_name, named_tensors, plain
from ...optimizers import Optimizer
from .files import Stored, listed, read_headers
from .initializers import without_files

_OLD_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
_DEPTH = 3  # As for a base model, within a model with a head, within a module of the user's.
_COMPARED = 1 << 20  # Elements of two tied tensors that are in memory at once.


class Source(NamedTuple):
    """Gives the values of one of the model's tensors."""

    key: str
    load: Callable[[], torch.Tensor]

    def read(self, start: int, stop: int) -> torch.Tensor:
        """These of its elements, flat."""
        return self.load().reshape(-1)[start:stop]


class _Match(NamedTuple):
    """The files, taken to be those of one module."""

    prefix: str
    module: nn.Module
    recipes: list[Recipe]


class Pretrained:
    """Making it changes nothing, and raises if the files do not fit the model."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module, what: str = "init") -> None:
        self.path, self._model = Path(path).expanduser(), _torch.uncompiled(model)
        self._stored = {plain(key): each for key, each in read_headers(self.path, what).items()}
        self._own = own = named_tensors(self._model)
        self._names = {name: [name] for name in own}  # With PEFT, a file's name may be of several.
        for name in own:
            if (before := base_name(name)) != name:
                self._names.setdefault(before, []).append(name)
        self._match = match = max(self._matches(), key=self._count_found)
        self.sources: dict[str, Source] = {}
        """By the plain names in the model. Tied tensors may have one for each of their names."""
        extra, unused, misfits = self._assign()
        unused += self._assign_adapter(what, misfits)
        self.digest = xxhash.xxh3_64_hexdigest(
            repr(sorted(each[1:] for each in self._stored.values())).encode()
        )
        missing = self._missing()
        kinds = {"Missing": missing, "Extra": extra + unused * bool(missing), "Misshapen": misfits}
        if found := [f"{kind}: {listed(names)}." for kind, names in kinds.items() if names]:
            if any(match.prefix + name in missing for name in models.tied_copies(match.module)):
                found.append("On the meta device, call tie_weights() before making the optimizer.")
            raise InputError(f"{what}: {self.path} is for another model. {' '.join(found)}")
        self._apart = self._differing_ties()
        if not models.is_model(match.module):
            self.check_ties()
        if unused:
            message = f"fusedcomm: the model has no use for a part of {self.path}, and leaves out "
            warnings.warn(message + listed(unused), stacklevel=3)

    @property
    def stored_ids(self) -> set[int]:
        """Of the model's tensors that the files give."""
        own = named_tensors(self._model)
        return {id(own[name]) for name in self.sources}

    def check_ties(self) -> None:
        """Raise if the files have different values for tensors that the model ties."""
        for name, kept in self._apart.items():
            first, second = self.sources[kept].key, self.sources[name].key
            raise InputError(f"{first} and {second} differ, but the model ties them")

    def adapt(self, optimizers: list[Optimizer]) -> None:
        """Give a model of transformers the ties, dtypes and settings that loading it would."""
        prefix, module, _ = self._match
        if not models.is_model(module):
            return
        models.load_generation_config(module, self.path if self.path.is_dir() else self.path.parent)
        inside = {base_name(name).removeprefix(prefix): name for name in self.sources}
        for name in models.kept_in_float32(module, inside):
            if (tensor := self._own[inside[name]]).is_floating_point():
                tensor.data = tensor.data.float()
        for name in self._apart:
            _untie(self._model, name, optimizers)
            models.forget_tie(module, base_name(name).removeprefix(prefix))
        self._apart = {}

    def _matches(self) -> list[_Match]:
        """Of equally good ones the first counts: a conversion may keep a tensor's name."""
        blanks = {key: each.blank() for key, each in self._stored.items()}
        converted: list[_Match] = []
        as_stored: list[_Match] = []
        for prefix, module in _modules(self._model).items():
            if not (is_model := models.is_model(module)) and prefix.count(".") > _DEPTH:
                continue
            own = {n.removeprefix(prefix): n for n in self._names if n.startswith(prefix)}
            if is_model:
                converted.append(_Match(prefix, module, conversion.recipes(module, blanks, own)))
            elif not as_stored or not own.keys().isdisjoint(blanks):
                recipes = [Recipe(_renamed(key, own), [key], None) for key in blanks]
                as_stored.append(_Match(prefix, module, recipes))
        return converted + as_stored

    def _count_found(self, match: _Match) -> int:
        found = (each for each in match.recipes if match.prefix + each.name in self._names)
        return len({key for each in found for key in each.keys})

    def _assign(self) -> tuple[list[str], list[str], list[str]]:
        """Fill `sources`. Returns the keys that are extra, that are unused, and that do not fit."""
        prefix, module, recipes = self._match
        extra: list[str] = []
        unused: list[str] = []
        misfits: list[str] = []
        buffers = {plain(name) for name, _ in module.named_buffers(remove_duplicate=False)}
        for recipe in recipes:
            key, names = recipe.keys[0], self._names.get(prefix + recipe.name, [])
            for name in names:
                self.sources[name] = Source(key, functools.partial(_make, recipe, self._stored))
            if names and (problem := _misfit(recipe, self._stored, self._own[names[0]])):
                misfits.append(f"{key} ({problem})")
            if names or recipe.name in buffers:
                continue
            if not models.is_model(module):
                extra.append(key)
            elif not models.is_obsolete(module, recipe.name):
                (extra if _contradicts(module, recipe.name) else unused).append(key)
        return extra, unused, misfits

    def _assign_adapter(self, what: str, misfits: list[str]) -> list[str]:
        """Take PEFT's file too, if the folder has one. Returns it if the model has no adapter."""
        file = self.path / adapters.WEIGHTS
        if not file.is_file() or any(each.file == file for each in self._stored.values()):
            return []
        if not (wanted := adapters.file_keys(self._model)):
            return [file.name]
        names, stored = {id(each): n for n, each in self._own.items()}, read_headers(file, what)
        for key in sorted(stored.keys() | wanted.keys()):
            if key not in stored or key not in wanted:
                misfits.append(f"{key} (only in the {'file' if key in stored else 'model'})")
            elif problem := _misfit(Recipe(key, [key], None), stored, wanted[key]):
                misfits.append(f"{key} ({problem})")
            else:
                self.sources[names[id(wanted[key])]] = Source(key, stored[key].load)
        return []

    def _missing(self) -> list[str]:
        """In a model on the meta device, what has values is new on purpose, such as a head."""
        own = self._own
        known = {id(own[name]) for name in self.sources} | without_files(self._model)
        on_meta = any(each.is_meta for each in own.values())
        first = {id(each): name for name, each in reversed(own.items())}
        lacking = (name for name in reversed(first.values()) if id(own[name]) not in known)
        return [name for name in lacking if own[name].is_meta or not on_meta]

    def _differing_ties(self) -> dict[str, str]:
        """The names with other values than the first of their tensor, each with that one."""
        prefix, module, _ = self._match
        copies = {prefix + name for name in models.tied_copies(module)}
        first: dict[int, str] = {}
        apart = {}
        for name in sorted(self.sources, key=lambda each: base_name(each) in copies):
            kept = first.setdefault(id(tensor := self._own[name]), name)
            if not _are_equal(self.sources[kept], self.sources[name], tensor.numel()):
                apart[name] = kept
        return apart


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    """By the prefix of the plain names in each. A wrapper gives way to what it wraps."""
    return {(own := plain(name)) and f"{own}.": module for name, module in model.named_modules()}


def _renamed(key: str, own: dict[str, str]) -> str:
    for old, new in _OLD_ENDINGS.items():
        if key.endswith(old) and key not in own:
            return key.removesuffix(old) + new
    return key


def _make(recipe: Recipe, stored: dict[str, Stored]) -> torch.Tensor:
    if recipe.make is None:
        return stored[recipe.keys[0]].load()
    return recipe.make(lambda key: stored[key].load())


def _misfit(recipe: Recipe, stored: dict[str, Stored], tensor: torch.Tensor) -> str | None:
    first = stored[recipe.keys[0]]
    try:
        made = first.blank() if recipe.make is None else recipe.make(lambda k: stored[k].blank())
    except (RuntimeError, ValueError, KeyError) as error:
        return f"it cannot be converted to {recipe.name}: {error}"
    if made.shape != tensor.shape:
        return f"{tuple(made.shape)} in the file, {tuple(tensor.shape)} in the model"
    if made.is_floating_point() != tensor.is_floating_point():
        return f"{first.dtype} in the file, {tensor.dtype} in the model"
    return None


def _contradicts(model: nn.Module, name: str) -> bool:
    """Whether a tensor that the model lacks tells of another config, rather than of another head.

    That is one of a further layer, or one more of a layer that the model has: a bias, or a scale.
    """
    *path, _ = name.split(".")
    modules, prefix = _modules(model), ""
    for part in path:
        if (prefix := f"{prefix}{part}.") not in modules:
            return part.isdigit()
    return bool(path) and not any(True for _ in modules[prefix].children())


def _are_equal(one: Source, other: Source, numel: int) -> bool:
    for start in range(0, numel if one.key != other.key else 0, _COMPARED):
        first, second = (each.read(start, start + _COMPARED) for each in (one, other))
        if not torch.equal(first, second.to(first.dtype)):
            return False
    return True


def _untie(model: nn.Module, name: str, optimizers: list[Optimizer]) -> None:
    """Give this name a parameter of its own, in the groups that have the one that it shared."""
    path, _, key = name.rpartition(".")
    module = _modules(model)[path and f"{path}."]
    old = getattr(module, key)
    setattr(module, key, new := nn.Parameter(torch.empty_like(old), old.requires_grad))
    places = {id(each): at for at, each in enumerate(model.parameters())}
    for group in (group for each in optimizers for group in each.param_groups):
        if any(each is old for each in group["params"]):
            at = sum(places.get(id(each), -1) < places[id(new)] for each in group["params"])
            group["params"].insert(at, new)
            if "param_names" in group:
                group["param_names"].insert(at, name)
