"""fc.save_safetensors: the weights in Hugging Face's layout, gathered one file at a time."""

import copy
import functools
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from .. import _torch
from ..training.parallel import Parallel
from ..training.pretrained import INDEX, SINGLE
from ..units import parse_bytes
from .state import freed, settled, whole_on_cpu
from .waiting import here, on_first

_FILE_BYTES = 2 << 30
_STAGING = ".fusedcomm-export"
_PART = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
_WHAT = "fc.save_safetensors"


def save_safetensors(
    model: nn.Module, folder: str | os.PathLike[str], *, file_bytes: int | str | None = None
) -> None:
    """Write the weights as `from_pretrained` and `init=` read them. All ranks call it.

    Rank 0 writes, and holds one file in host memory at a time. A tied tensor is stored once. A
    model of transformers also gets its config. The weights that the folder had are replaced.

    Args:
        file_bytes: The most in a file, unless one tensor is larger. By default 2 GiB, or a rank's
            share of the sharded weights if that is less.
    """
    parallel = settled(model)
    parallel.runner.joining.refuse(_WHAT)
    module, folder = _torch.uncompiled(model), Path(folder).expanduser()
    tensors = _untied(module)
    files = here(parallel, _WHAT, functools.partial(_deal, parallel, tensors, file_bytes))
    parallel.replay.meet(f"{_WHAT} into {len(files)} files")
    staging, first = folder / _STAGING, parallel.session.peers.rank == 0
    try:
        on_first(parallel, _WHAT, functools.partial(_make_empty, staging))
        for file, names in files.items():
            held = {name: whole_on_cpu(parallel, tensors[name], keep=first) for name in names}
            on_first(parallel, _WHAT, functools.partial(_write, held, staging / file))
            held.clear()
        on_first(parallel, _WHAT, functools.partial(_publish, module, tensors, files, staging))
    finally:
        if first:
            shutil.rmtree(staging, ignore_errors=True)


def _untied(module: nn.Module) -> dict[str, torch.Tensor]:
    """Each tensor under its first name that transformers does not call a copy."""
    copies = getattr(module, "all_tied_weights_keys", None) or ()
    entries = sorted(module.state_dict(keep_vars=True).items(), key=lambda item: item[0] in copies)
    names = {id(value): name for name, value in reversed(entries)}
    return {n: v for n, v in entries if isinstance(v, torch.Tensor) and names[id(v)] == n}


def _dtype(tensor: torch.Tensor) -> torch.dtype:
    return param.master_dtype if (param := freed(tensor)) else tensor.dtype


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * _dtype(tensor).itemsize


def _deal(
    parallel: Parallel, tensors: dict[str, torch.Tensor], file_bytes: int | str | None
) -> dict[str, list[str]]:
    limit = _FILE_BYTES if file_bytes is None else parse_bytes(file_bytes, "file_bytes")
    if file_bytes is None and any(map(freed, tensors.values())):
        share = sum(map(_nbytes, tensors.values())) // parallel.session.routes.sharded.shards
        limit = min(limit, share)
    parts: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if parts[-1] and size + _nbytes(tensor) > limit:
            parts.append([])
            size = 0
        parts[-1].append(name)
        size += _nbytes(tensor)
    if len(parts) == 1:
        return {SINGLE: parts[0]}
    return {f"model-{n:05}-of-{len(parts):05}.safetensors": p for n, p in enumerate(parts, 1)}


def _make_empty(staging: Path) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)


def _write(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _publish(
    module: nn.Module, tensors: dict[str, torch.Tensor], files: dict[str, list[str]], staging: Path
) -> None:
    """The old index goes first and the new one comes last, so a mix of two exports never loads."""
    _write_config(module, tensors, staging)
    if SINGLE not in files:
        index = {
            "metadata": {"total_size": sum(map(_nbytes, tensors.values()))},
            "weight_map": {name: file for file, names in files.items() for name in names},
        }
        (staging / INDEX).write_text(json.dumps(index, indent=2))
    folder = staging.parent
    (folder / INDEX).unlink(missing_ok=True)
    for old in list(folder.iterdir()):
        if old.name not in files and (old.name == SINGLE or _PART.fullmatch(old.name)):
            old.unlink()
    for new in sorted(staging.iterdir(), key=lambda each: each.name == INDEX):
        new.replace(folder / new.name)


def _write_config(module: nn.Module, tensors: dict[str, torch.Tensor], staging: Path) -> None:
    config: Any = getattr(module, "config", None)
    # PEFT passes on the config of its base, which would load none of these names.
    if not (hasattr(type(module), "config_class") and hasattr(config, "save_pretrained")):
        return
    config = copy.deepcopy(config)
    config.architectures = [type(module).__name__]
    config.dtype = next(_dtype(each) for each in tensors.values() if each.is_floating_point())
    config.save_pretrained(staging)
    if (generation := getattr(module, "generation_config", None)) is not None:
        generation.save_pretrained(staging)
