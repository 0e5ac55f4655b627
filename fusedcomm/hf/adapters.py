"""PEFT's adapters: the names that they change, their first values, and their own files."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._torch import no_torch_function
from ..names import named_tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ADDED = re.compile(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.")


def layers(model: nn.Module) -> Iterator[Any]:
    """The modules that PEFT has put around others, to adapt them."""
    if (library := sys.modules.get("peft.tuners.tuners_utils")) is not None:
        yield from (each for each in model.modules() if isinstance(each, library.BaseTunerLayer))


def tuners(model: nn.Module) -> Iterator[Any]:
    """The modules that manage those layers, and can take them out again."""
    if (library := sys.modules.get("peft.tuners.tuners_utils")) is not None:
        yield from (each for each in model.modules() if isinstance(each, library.BaseTuner))


def base_name(name: str) -> str:
    """What a tensor was called before PEFT wrapped or copied its module."""
    return _ADDED.sub("", name)


def new_lora_weights(
    model: nn.Module,
) -> dict[nn.Module, tuple[list[nn.Module], Callable[[], None]]]:
    """By layer, the LoRA weights that need no base weights to start from, and what fills them."""
    settings: dict[str, Any] = {}
    for module in model.modules():
        settings |= vars(module).get("peft_config") or {}
    found: dict[nn.Module, tuple[list[nn.Module], Callable[[], None]]] = {}
    for layer in layers(model):
        ways = {name: settings[name].init_lora_weights for name in getattr(layer, "lora_alpha", ())}
        if ways and all(way in (True, False, "gaussian") for way in ways.values()):
            parts = [layer.lora_A, layer.lora_B, layer.lora_embedding_A, layer.lora_embedding_B]
            found[layer] = parts, functools.partial(_reset_lora, layer, ways)
    return found


def _reset_lora(layer: Any, ways: dict[str, Any]) -> None:
    for name, way in ways.items():
        layer.reset_lora_parameters(name, way)


def file_keys(model: Any) -> dict[str, torch.Tensor]:
    """The tensors of its adapter by their keys in `WEIGHTS`.

    Empty unless it is a PeftModel with one adapter, whose file holds its tensors as they are.
    """
    library = sys.modules.get("peft")
    if library is None or not isinstance(model, library.PeftModel) or len(model.peft_config) != 1:
        return {}
    if model.active_peft_config.is_prompt_learning:
        return {}
    own = named_tensors(model)
    blanks = {name: torch.empty(each.shape, device="meta") for name, each in own.items()}
    by_blank = {id(blanks[name]): each for name, each in own.items()}
    with no_torch_function():  # It calls `state_dict` for the names, which is no use of weights.
        saved = library.get_peft_model_state_dict(
            model, dict(blanks), model.active_adapter, save_embedding_layers=False
        )
    found = {key: by_blank[id(each)] for key, each in saved.items() if id(each) in by_blank}
    return found if len(found) == len(saved) else {}
