"""Makes a `Param` for each of a model's parameters, and refuses those that cannot be trained."""

import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from ... import _torch
from ...buffers import checks
from ...errors import InputError
from ...kernels.table import FLOATS
from ...names import plain, plain_keys
from ...planning.placement import resolve
from . import handover
from .gates import Gated
from .param import Param
from .twins import Twin

MakeTwin = Callable[[str, nn.Parameter, str], Twin | None]
"""Given a parameter with its name and placement, it returns its twin, if it needs one."""


def collect(
    model: nn.Module,
    shard: Mapping[str, str],
    meta_allowed: bool,
    make_twin: MakeTwin,
) -> tuple[list[Param], Callable[[str], bool]]:
    """The parameters that have elements, in registration order, and a test of a name for "local".

    Local ones come last: ranks may have different ones, and know the others by their index.
    `meta_allowed` takes a model on the meta device even if `shard` replicates all its weights.
    """
    shard = plain_keys(shard)
    names: dict[object, list[str]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if shard.get(plain(prefix)) == "local":  # On this rank it may be empty.
            names[prefix] = [prefix]
        for own in (_torch.own_parameters(module), _torch.own_buffers(module)):
            for key, tensor in own.items():
                name = f"{prefix}.{key}" if prefix else key
                names.setdefault(name if tensor is None else id(tensor), []).append(name)
    placements = dict(zip(names, resolve(shard, [list(map(plain, own)) for own in names.values()])))
    ignored = set(_torch.ignored_by_ddp(model))
    placements |= {key: "local" for key, own in names.items() if not ignored.isdisjoint(own)}
    known = {name: placements[key] for key, own in names.items() for name in own}
    rules = {"": "none", **shard, **plain_keys(dict.fromkeys(ignored, "local") | known)}

    @functools.cache
    def is_local(name: str) -> bool:
        """Also for what the model gets later."""
        name = plain(name)
        return rules[name] == "local" if name in rules else is_local(name.rpartition(".")[0])

    meta_allowed = meta_allowed or "parameters" in placements.values()

    tables = [each for each in model.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))]
    sparse = {id(_torch.own_parameters(each).get("weight")) for each in tables if each.sparse}
    params: dict[int, Param] = {}
    for number, (prefix, module) in enumerate(model.named_modules()):
        for name, each, placement in _own(module, prefix, placements, make_twin):
            if id(each) in sparse and placement != "local":
                placement = "none"  # An optimizer that takes its gradient needs whole rows.
            if problem := flaw(each, placement, meta_allowed):
                raise InputError(f"parameter {name!r}: {problem}")
            if each.numel() and id(each) not in params:
                kept = handover.peek(each)
                strides = kept.strides if kept else torch.empty_like(each, device="meta").stride()
                params[id(each)] = Param(
                    name, each, len(params), number, each.shape, each.numel(),
                    each.dtype, each.device, strides, placement, each.requires_grad,
                    gateable=type(each) is nn.Parameter, master_dtype=each.dtype,
                )  # fmt: skip
    for table in tables:  # Of several that share a weight, the one that does more counts.
        for param in filter(None, map(params.get, map(id, table.parameters(recurse=False)))):
            param.table = param.table if param.sparse or param.renormed else table
    found = sorted(params.values(), key=lambda param: param.placement == "local")
    for index, param in enumerate(found):
        param.index = index
    if not any(param.trainable for param in found):
        raise InputError("expected a model with a parameter that requires a gradient, got none")
    placed = [param for param in found if param.device.type != "meta"]
    for param in placed:
        if param.device != placed[0].device:
            raise InputError(
                f"parameter {param.name!r}: expected device {placed[0].device}, like "
                f"{placed[0].name!r}, got {param.device}"
            )
    return found, is_local


def _own(
    module: nn.Module, prefix: str, placements: Mapping[object, str], make_twin: MakeTwin
) -> Iterator[tuple[str, nn.Parameter, str]]:
    """What is trained or sharded for the module's own parameters, with names and placements."""
    for name, parameter in module.named_parameters(prefix, recurse=False):
        placement = placements[id(parameter)]
        if (twin := make_twin(name, parameter, placement)) is None:
            yield name, parameter, placement
            continue
        yield name, twin.parameter, placement
        for ending, companion in twin.companions.items():
            yield f"{name}.{ending}", companion, placement


def flaw(parameter: nn.Parameter, placement: str, meta_allowed: bool = False) -> str | None:
    """Why it cannot be placed so; None if it can."""
    if nn.parameter.is_lazy(parameter):
        return "expected a shape; run a lazy module once before fc.parallelize"
    if parameter.is_meta and not meta_allowed:
        return (
            'expected data; only shard="parameters" or init=folder takes a model on the meta device'
        )
    if placement == "local":
        return None
    if handover.has_memory(parameter) and (problem := checks.flaw(parameter, written=True)):
        return problem
    sharded = placement == "parameters" or (placement == "optimizer" and parameter.requires_grad)
    if sharded and type(parameter) not in (nn.Parameter, Gated):
        return f"expected an nn.Parameter to shard, got a {type(parameter).__name__}"
    if not parameter.requires_grad:
        return None
    if parameter.dtype not in FLOATS and not parameter.is_complex():
        return f"expected a float of 16 bits or more to train, got {parameter.dtype}"
    if getattr(parameter, "grad_dtype", parameter.dtype) != parameter.dtype:
        return f"expected a grad_dtype of {parameter.dtype}, got {parameter.grad_dtype}"
    return None
