"""Has transformers convert between a model's tensors and those of its files, a few at a time.

Many families are stored under other names than their modules have, or cut otherwise: a file has one
matrix for each expert, and the model one tensor for all. The library converts a whole state dict at
once. Here it first converts tensors on the meta device, which shows what depends on what.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..trees import substitute, tensors_in
from .models import is_model

Tensor = torch.Tensor
_Member = tuple[str, str]  # A key of the files, and the converter's pattern that it matches.


class Recipe(NamedTuple):
    """How to get one tensor of the model from the files."""

    name: str
    keys: list[str]
    make: Callable[[Callable[[str], Tensor]], Tensor] | None
    """Takes a function that reads a key. None if the one key only needs its new name."""


def recipes(model: Any, stored: Mapping[str, Tensor], own: Mapping[str, object]) -> list[Recipe]:
    """For all that is `stored`, given on the meta device. A name need not be one of `own`."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    prefix, names = model.base_model_prefix, dict(own)
    found: list[Recipe] = []
    groups: dict[str, list[_Member]] = defaultdict(list)
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, names)
        if name not in own and key in own:  # The file has the module's own name for it.
            name, pattern = key, None
        if pattern is None or name not in own:
            found.append(Recipe(name, [key], None))
        else:
            groups[name].append((key, pattern))
    for first, members in groups.items():
        convert = functools.partial(_convert, model, by_pattern[members[0][1]], first, members)
        try:
            targets = list(convert(stored.__getitem__))
        except (RuntimeError, ValueError, KeyError):  # Making it raises again, for the caller.
            targets = [first]
        keys = [key for key, _ in members]
        found += [Recipe(name, keys, functools.partial(_pick, convert, name)) for name in targets]
    return found


def _convert(
    model: Any, converter: Any, first: str, members: list[_Member], read: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern in members:
        converter.add_tensor(first, key, pattern, functools.partial(read, key))
    made = converter.convert(first, model=model, config=model.config)
    made = made[0] if isinstance(made, tuple) else made  # Version 5.0 also returns its errors.
    return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _pick(convert: Callable[..., dict[str, Tensor]], name: str, read: object) -> Tensor:
    return convert(read)[name]


def converts(model: Any) -> bool:
    """Whether it is a model of transformers whose files may differ from its state dict."""
    if not is_model(model):
        return False
    from transformers.conversion_mapping import get_model_conversion_mapping

    return bool(get_model_conversion_mapping(model, add_legacy=False))


def to_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What `save_pretrained` would write for these, which must be whole `groups`."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, dict(tensors)))


def groups(model: Any, tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of these tensors, in the smallest groups that `to_stored` can take."""
    traced: dict[str, Tensor] = {name: _Traced.of(each, name) for name, each in tensors.items()}
    group_of = {name: frozenset([name]) for name in tensors}
    for result in to_stored(model, traced).values():
        joined = frozenset().union(*(group_of[name] for name in getattr(result, "origins", ())))
        group_of |= dict.fromkeys(joined, joined)
    return [sorted(group) for group in dict.fromkeys(group_of.values())]


class _Traced(Tensor):
    """A tensor on the meta device that knows from which others it was computed."""

    origins: frozenset[str] = frozenset()

    @classmethod
    def of(cls, like: Tensor, name: str) -> "_Traced":
        traced = torch.empty(like.shape, dtype=like.dtype, device="meta").as_subclass(cls)
        traced.origins = frozenset([name])
        return traced

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = (each for each in tensors_in((args, kwargs or {})) if isinstance(each, cls))
        origins = frozenset().union(*(each.origins for each in inputs))

        def mark(result: Tensor) -> Tensor:
            vars(result)["origins"] = origins
            return result

        return substitute(super().__torch_function__(func, types, args, kwargs), mark)  # type: ignore[no-untyped-call]
