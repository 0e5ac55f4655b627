"""What `from_pretrained` and `save_pretrained` do to a model of transformers, but for its files."""

import contextlib
import copy
import re
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..errors import InputError
from ..names import base_name, plain

_INITIALIZED = "_is_hf_initialized"  # The library's initializers leave alone what has this.
_OLD_BUFFERS = ("rotary_emb.inv_freq", "position_ids")  # Computed now, but in older files.
_configured: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def is_model(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def outermost(module: nn.Module) -> list[nn.Module]:
    """The models of transformers in it that are no part of another."""
    if is_model(module):
        return [module]
    return list(dict.fromkeys(each for child in module.children() for each in outermost(child)))


def tied_copies(model: nn.Module) -> Collection[str]:
    """The names that its class ties to others. On the meta device, version 5.0 has not yet."""
    return getattr(model, "all_tied_weights_keys", None) or ()


def forget_tie(model: Any, name: str) -> None:
    model.all_tied_weights_keys.pop(name, None)


def kept_in_float32(model: Any, names: Iterable[str]) -> list[str]:
    """Those of its tensors that `from_pretrained` would not narrow to the model's dtype."""
    from transformers.core_model_loading import build_glob_alternation

    patterns = list(model._keep_in_fp32_modules_strict or ())
    if model.dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    if not patterns or model.dtype not in (torch.float16, torch.bfloat16):
        return []
    return list(filter(build_glob_alternation(patterns)[0].search, names))


def is_computed(model: Any, name: str) -> bool:
    """Whether its class fills this tensor by a formula, and so lets files lack it."""
    if name in (model._keys_to_ignore_on_save or ()):
        return True
    declared = any(re.search(each, name) for each in model._keys_to_ignore_on_load_missing or ())
    return declared and name in dict(model.named_buffers())


def is_obsolete(model: Any, name: str) -> bool:
    """Whether files may hold this tensor, which the model lacks, without a word being said."""
    declared = (getattr(m, "_keys_to_ignore_on_load_unexpected", None) for m in model.modules())
    patterns = {pattern for each in declared for pattern in each or ()}
    return name.endswith(_OLD_BUFFERS) or any(re.search(pattern, name) for pattern in patterns)


@contextlib.contextmanager
def sparing(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within it, the initializers of torch and of transformers leave these as they are."""
    from transformers.initialization import guard_torch_init_functions

    marked = [each for each in tensors if _INITIALIZED not in vars(each)]
    for each in marked:
        vars(each)[_INITIALIZED] = True
    try:
        with guard_torch_init_functions():
            yield
    finally:
        for each in marked:
            vars(each).pop(_INITIALIZED, None)


def initialize(model: Any, module: nn.Module) -> None:
    """Fill one of its modules as its class does."""
    model._init_weights(module)
    vars(module)[_INITIALIZED] = True


def constructed(model: Any, wanted: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By id, the values that its constructor gives these tensors.

    It builds the model again, and gives memory only to modules of their kinds.
    """
    ids, named = set(map(id, wanted)), [*model.named_parameters(), *model.named_buffers()]
    names = {base_name(plain(name)): id(each) for name, each in named if id(each) in ids}
    if not names:
        return {}
    holders = (m for m in model.modules() if not ids.isdisjoint(map(id, m.parameters(False))))
    kinds = {type(each) for each in holders}
    # A parametrization is computed from the weight that its module had before.
    parametrized = filter(parametrize.is_parametrized, model.modules())
    kinds |= set(map(parametrize.type_before_parametrizations, parametrized))

    def keep_few(module: nn.Module, _: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta or type(module) in kinds:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hooked: Any = nn.modules.module.register_module_parameter_registration_hook
    with hooked(keep_few), torch.device("cpu"):
        twin = type(model)(copy.deepcopy(model.config))
    again = dict([*twin.named_parameters(), *twin.named_buffers()])
    return {key: again[n] for n, key in names.items() if n in again and not again[n].is_meta}


def load_generation_config(model: Any, folder: Path) -> None:
    """Take the folder's, once. What the program has changed in the model's own stays."""
    from transformers import GenerationConfig

    file = folder / "generation_config.json"
    if model in _configured or not (model.can_generate() and file.is_file()):
        return
    try:
        loaded = GenerationConfig.from_pretrained(folder)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"init: expected a generation config in {file}: {error}") from None
    built = vars(GenerationConfig.from_model_config(model.config))
    for name, value in vars(model.generation_config).items():
        if not name.startswith("_") and value != built.get(name):
            setattr(loaded, name, value)
    model.generation_config = loaded
    _configured.add(model)


def save_configs(model: Any, dtype: torch.dtype, folder: Path) -> None:
    """`dtype` is that of the stored weights, which need not be the one that the model shows."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if each is not None:
            each.dtype = dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
