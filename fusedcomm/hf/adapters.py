"""PEFT's adapters: the names that they change, their first values, and their own files."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._torch import no_torch_function
from ..names import named_tensors
from .models import is_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WRAPPED = "base_model.model."  # Before each key of `WEIGHTS`, whether or not a PeftModel wrote it.
# The ways to initialize LoRA that take its product out of the base weights.
_TAKEN_FROM_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def layers(model: nn.Module) -> Iterator[Any]:
    """The modules that PEFT has put around others, to adapt them."""
    if (library := sys.modules.get("peft.tuners.tuners_utils")) is not None:
        yield from (each for each in model.modules() if isinstance(each, library.BaseTunerLayer))


def tuners(model: nn.Module) -> Iterator[Any]:
    """The modules that manage those layers, and can take them out again."""
    if (library := sys.modules.get("peft.tuners.tuners_utils")) is not None:
        yield from (each for each in model.modules() if isinstance(each, library.BaseTuner))


def is_copy(name: str) -> bool:
    """Whether PEFT trains and runs this tensor in place of the one that it was copied from."""
    return "modules_to_save" in name.split(".")


def new_lora_weights(
    model: nn.Module,
) -> dict[nn.Module, tuple[list[nn.Module], Callable[[], None]]]:
    """By layer, the LoRA weights that need no base weights to start from, and what fills them."""
    settings: dict[nn.Module, dict[str, Any]] = {}  # Those of the innermost model around each.
    for module in model.modules():
        if configs := _configs(module):
            settings |= dict.fromkeys(layers(module), configs)
    found: dict[nn.Module, tuple[list[nn.Module], Callable[[], None]]] = {}
    for layer, configs in settings.items():
        names = getattr(layer, "lora_alpha", ())
        ways = {name: getattr(configs.get(name), "init_lora_weights", None) for name in names}
        if ways and all(way in (True, False, "gaussian") for way in ways.values()):
            kinds = "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"
            parts = [layer.get_submodule(kind) for kind in kinds]
            found[layer] = parts, functools.partial(_reset_lora, layer, ways)
    return found


def _configs(module: nn.Module) -> dict[str, Any]:
    """By adapter. A module of the user's may have anything under that name."""
    configs = vars(module).get("peft_config")
    return configs if isinstance(configs, dict) else {}


def _reset_lora(layer: Any, ways: dict[str, Any]) -> None:
    for name, way in ways.items():
        layer.reset_lora_parameters(name, way)


def base_of(model: Any) -> Any:
    """The model that has the adapted layers. With `add_adapter` of transformers, that is itself."""
    library = sys.modules.get("peft")
    return model.get_base_model() if library and isinstance(model, library.PeftModel) else model


def added_ids(model: nn.Module) -> set[int]:
    """Of the tensors that the adapted layers have besides those of their base."""

    def ids(module: nn.Module) -> set[int]:
        return set(map(id, (*module.parameters(), *module.buffers())))

    return {each for layer in layers(model) for each in ids(layer) - ids(layer.get_base_layer())}


def save_config(model: Any, folder: Path, base: Path) -> None:
    """Of its one adapter. `base` is the folder that will have the base weights as they are now."""
    (config,) = map(copy.deepcopy, model.peft_config.values())
    if str(getattr(config, "init_lora_weights", "")).lower().startswith(_TAKEN_FROM_BASE):
        # Or loading would take it out a second time.
        config.init_lora_weights, config.base_model_name_or_path = True, None
    # Transformers 5.0 loads the base from there, whatever lies beside the adapter.
    config.base_model_name_or_path = config.base_model_name_or_path or str(base.resolve())
    config.save_pretrained(folder)


def file_keys(model: Any) -> dict[str, torch.Tensor]:
    """The tensors of its adapter by their keys in `WEIGHTS`.

    Empty unless it is a model with one adapter, whose file holds its tensors as they are.
    """
    library = sys.modules.get("peft")
    if library is None:
        return {}
    wraps = isinstance(model, library.PeftModel)
    configs = model.peft_config if wraps else _configs(model) if is_model(model) else {}
    if len(configs) != 1 or not any(True for _ in layers(model)):  # A prompt has no layers.
        return {}
    own = named_tensors(model)
    blanks = {name: torch.empty(each.shape, device="meta") for name, each in own.items()}
    by_blank = {id(blanks[name]): each for name, each in own.items()}
    with no_torch_function():  # It calls `state_dict` for the names, which is no use of weights.
        saved = library.get_peft_model_state_dict(
            model, dict(blanks), next(iter(configs)), save_embedding_layers=False
        )
    prefix = "" if wraps else _WRAPPED
    found = {prefix + k: by_blank[id(each)] for k, each in saved.items() if id(each) in by_blank}
    return found if len(found) == len(saved) else {}
