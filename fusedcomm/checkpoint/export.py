"""fc.save_safetensors: the weights in Hugging Face's layout, gathered one file at a time."""

import contextlib
import copy
import functools
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from .. import _torch
from ..names import SINGLE, named_tensors
from ..runtime.slow_io import here, on_first
from ..training.api import training_state
from ..training.state import TrainingState, freed
from ..units import parse_bytes
from . import publishing
from .state import begin_reading, whole_on_cpu
from .steps import check_no_abort

_FILE_BYTES = 2 << 30
_STAGING = ".fusedcomm-export"
_WHAT = "fc.save_safetensors"


def save_safetensors(
    model: nn.Module, folder: str | os.PathLike[str], *, file_bytes: int | str | None = None
) -> None:
    """Write the weights as `from_pretrained` and `init=` read them. All ranks call it.

    Rank 0 writes, and holds one file in host memory at a time. A tied tensor is stored once. A
    model of transformers also gets its config. The weights that the folder had are replaced,
    and stay loadable until the new ones are. Any other file in the way is an error.

    Args:
        file_bytes: The most in a file, unless one tensor is larger. By default 2 GiB, or a rank's
            share of the sharded weights if that is less.
    """
    training = training_state(model)
    begin_reading(training, _WHAT, together=True)
    module, folder = _torch.uncompiled(model), Path(folder).expanduser()
    tensors = _untied(module)
    files = here(training.queue, _WHAT, functools.partial(_deal, training, tensors, file_bytes))
    training.queue.barrier(f"{_WHAT} into {len(files)} files")
    staging, first = folder / f"{_STAGING}-{secrets.token_hex(4)}", training.session.peers.rank == 0
    try:
        on_first(
            training.queue, _WHAT, functools.partial(_prepare, module, tensors, files, staging)
        )
        for file, names in files.items():
            held = {name: whole_on_cpu(training, tensors[name], keep=first) for name in names}
            check_no_abort(training)
            on_first(training.queue, _WHAT, functools.partial(_write, held, staging / file))
            held.clear()
        nbytes = sum(map(_nbytes, tensors.values()))
        on_first(
            training.queue, _WHAT, functools.partial(publishing.publish, staging, files, nbytes)
        )
    finally:
        if first:
            shutil.rmtree(staging, ignore_errors=True)


def _untied(module: nn.Module) -> dict[str, torch.Tensor]:
    """Each tensor under its first plain name that transformers does not call a copy."""
    copies = getattr(module, "all_tied_weights_keys", None) or ()
    entries = sorted(named_tensors(module).items(), key=lambda item: item[0] in copies)
    names = {id(value): name for name, value in reversed(entries)}
    return {name: value for name, value in entries if names[id(value)] == name}


def _dtype(tensor: torch.Tensor) -> torch.dtype:
    return param.master_dtype if (param := freed(tensor)) else tensor.dtype


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * _dtype(tensor).itemsize


def _deal(
    training: TrainingState, tensors: dict[str, torch.Tensor], file_bytes: int | str | None
) -> dict[str, list[str]]:
    limit = _FILE_BYTES if file_bytes is None else parse_bytes(file_bytes, "file_bytes")
    if file_bytes is None and any(map(freed, tensors.values())):
        share = sum(map(_nbytes, tensors.values())) // training.session.routes.sharded.shards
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


def _prepare(
    module: nn.Module, tensors: dict[str, torch.Tensor], files: dict[str, list[str]], staging: Path
) -> None:
    """Make the staging folder, write the config into it, and see that nothing is in the way."""
    for killed in staging.parent.glob(f"{_STAGING}*"):
        shutil.rmtree(killed, ignore_errors=True)
    staging.mkdir(parents=True)
    _write_config(module, tensors, staging)
    publishing.check_replaceable(staging.parent, [*files, *os.listdir(staging)])


def _write(tensors: dict[str, torch.Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # As the umask has it.
    save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})
    with contextlib.suppress(OSError):  # Not every file system has modes.
        path.chmod(mode)  # The library makes it for its owner alone.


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
