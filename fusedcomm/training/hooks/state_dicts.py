"""Hooks on `state_dict` and `load_state_dict`. Each function returns what takes them off again."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ..attach import Attached
from ..params.param import Param
from ..params.twins import parameters_of


def watch_state_dicts(model: nn.Module, params: list[Param]) -> Callable[[], None]:
    """Tell each parameter of its entries, which then wait for its deferred steps."""

    def hook(_: nn.Module, entries: dict[str, Any], *__: object) -> None:
        with no_torch_function():
            there = (p for p in params if p.hidden is None and p.placement in ("none", "optimizer"))
            by_address = {param.parameter.data_ptr(): param for param in there if param.gateable}
            for entry in entries.values():
                plain = type(entry) is torch.Tensor and entry.layout is torch.strided
                if plain and not entry.is_inference() and entry.data_ptr() in by_address:
                    by_address[entry.data_ptr()].note_entry(entry)

    inner = _torch.uncompiled(model)
    remove: Callable[[], None] = nn.Module.register_state_dict_post_hook(
        inner, Attached(hook, None)
    ).remove
    return remove


def watch_loads(
    model: nn.Module, params: list[Param], loaded: Callable[[list[Param]], None]
) -> list[Callable[[], None]]:
    """Call `loaded` with a module's own parameters, after each load into it."""
    by_id, handles = {id(param.parameter): param for param in params}, []
    for module in model.modules():
        if own := [by_id[id(p)] for p in parameters_of(module, False) if id(p) in by_id]:
            hook = Attached(functools.partial(lambda own, *_: loaded(own), own), None)
            handles.append(nn.Module.register_load_state_dict_post_hook(module, hook))
    return [handle.remove for handle in handles]
