"""Names of weights without what wrappers add to them, so that files fit a model in any wrapping."""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from . import _torch

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
"""What transformers calls a model's only file, and the index of several."""
_Rule = TypeVar("_Rule")
_DATA_PARALLEL = "module."
_ADDED = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")


def plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _torch.WRAPPED_AS)


def plain_keys(rules: Mapping[Any, _Rule]) -> dict[Any, _Rule]:
    """Rules by name, which then hold however the model is wrapped. Of two, the longer key wins."""
    ordered = sorted(rules, key=lambda key: len(str(key)))
    return {plain(key) if isinstance(key, str) else key: rules[key] for key in ordered}


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of its state dict themselves, by their plain names."""
    entries = _torch.uncompiled(model).state_dict(keep_vars=True).items()
    return {plain(name): value for name, value in entries if isinstance(value, torch.Tensor)}


def translate(stored: Collection[str], own: Collection[str]) -> dict[str, str]:
    """For each stored name, the model's name for the same thing, or itself if the model has none.

    DDP and DataParallel put "module." before every name. A model may have a part of that name
    too, so the prefix is only ignored if more names match then.
    """
    by_plain = {plain(name): name for name in own}

    def attempt(strip: str, add: str) -> dict[str, str]:
        changed = ((name, add + plain(name).removeprefix(strip)) for name in stored)
        return {name: by_plain[new] for name, new in changed if new in by_plain}

    if all(name in own for name in stored):
        return {name: name for name in stored}
    found = max(attempt("", ""), attempt(_DATA_PARALLEL, ""), attempt("", _DATA_PARALLEL), key=len)
    return {name: found.get(name, name) for name in stored}


def base_name(name: str) -> str:
    """What a tensor was called before PEFT wrapped or copied its module."""
    return _ADDED.sub("", name)
