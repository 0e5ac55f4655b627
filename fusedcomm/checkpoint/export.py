"""fc.save_safetensors: the weights in Hugging Face's layout, gathered one file at a time."""

import contextlib
import functools
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from .. import _torch
from ..errors import InputError
from ..hf import adapters, conversion, models
from ..names import SINGLE, base_name, named_tensors
from ..runtime.slow_io import here, on_first
from ..training.api import training_state_around
from ..training.state import TrainingState, freed
from ..units import parse_bytes
from . import publishing
from .state import begin_reading, whole_on_cpu
from .steps import check_no_abort

_FILE_BYTES = 2 << 30
_STAGING = ".fusedcomm-export"
_WHAT = "fc.save_safetensors"
_Tensors = dict[str, torch.Tensor]


def save_safetensors(
    model: nn.Module, folder: str | os.PathLike[str], *, file_bytes: int | str | None = None
) -> None:
    """Write the weights as `from_pretrained` and `init=` read them. All ranks call it.

    Rank 0 writes, and holds one file in host memory at a time. A tied tensor is stored once. A
    model of transformers is written as by `save_pretrained`, and a PEFT adapter beside its base
    unless it is merged. `model` may be a part of the one that was parallelized. The weights that
    the folder had are replaced, and stay loadable until the new ones are. Any other file in the way
    is an error.

    Args:
        file_bytes: The most in a file, unless one tensor is larger. By default 2 GiB, or a rank's
            share of the sharded weights if that is less.
    """
    training = training_state_around(model)
    begin_reading(training, _WHAT, together=True)
    is_part = any(model is each for each in training.model.modules())
    module = _torch.uncompiled(model if is_part else training.model)
    folder, first = Path(folder).expanduser(), training.session.peers.rank == 0
    contents = here(training.queue, _WHAT, functools.partial(_Contents, module))
    parts = here(training.queue, _WHAT, functools.partial(_deal, training, contents, file_bytes))
    training.queue.barrier(f"{_WHAT} into {len(parts)} files")
    staging, keys = folder / f"{_STAGING}-{secrets.token_hex(4)}", dict[str, list[str]]()

    def write(file: str, tensors: _Tensors, convert: Callable[[_Tensors], _Tensors]) -> list[str]:
        held = {name: whole_on_cpu(training, each, keep=first) for name, each in tensors.items()}
        check_no_abort(training)
        written: list[str] = []
        on_first(
            training.queue, _WHAT, lambda: written.extend(_write(convert(held), staging / file))
        )
        return written

    try:
        on_first(training.queue, _WHAT, functools.partial(_prepare, contents, parts, staging))
        for file, tensors in parts.items():
            keys[file] = write(file, tensors, contents.to_stored)
        if contents.adapter:
            write(adapters.WEIGHTS, contents.adapter, dict)
        nbytes = sum(map(_nbytes, contents.tensors.values()))
        on_first(
            training.queue, _WHAT, functools.partial(publishing.publish, staging, keys, nbytes)
        )
    finally:
        if first:
            shutil.rmtree(staging, ignore_errors=True)


class _Contents:
    """What an export of this module holds, and under which names."""

    def __init__(self, module: Any) -> None:
        self.adapter = adapters.file_keys(module)  # It gets a file of its own, beside its base.
        self._module, base = module, adapters.base_of(module) if self.adapter else module
        # With an adapter among them, the model's config would load none of these names.
        intact = bool(self.adapter) or not any(True for _ in adapters.layers(base))
        if self.adapter and _is_merged(base):
            self.adapter, named = {}, _base_tensors(base, copies=True)
        else:
            named = _base_tensors(base, copies=False) if self.adapter else named_tensors(base)
        self._model = base if models.is_model(base) and intact else None
        copies = models.tied_copies(base)
        entries = sorted(named.items(), key=lambda item: item[0] in copies)
        first = {id(each): name for name, each in reversed(entries)}
        self.tensors = {name: each for name, each in entries if first[id(each)] == name}

    def groups(self) -> list[list[str]]:
        """Of names that have to be in one file."""
        if self._model is None:
            return [[name] for name in self.tensors]
        return conversion.groups(self._model, self.tensors)

    def to_stored(self, tensors: _Tensors) -> _Tensors:
        return tensors if self._model is None else conversion.to_stored(self._model, tensors)

    def save_configs(self, folder: Path) -> None:
        if self.adapter:
            adapters.save_config(self._module, folder, base=folder.parent)
        if self._model is not None:
            sizes: Counter[torch.dtype] = Counter()  # Some modules may be kept wider.
            for each in filter(torch.is_floating_point, self.tensors.values()):
                sizes[_dtype(each)] += each.numel()
            models.save_configs(self._model, sizes.most_common(1)[0][0], folder)


def _is_merged(model: nn.Module) -> bool:
    """Whether the base weights have the adapter in them, so that its file would add it twice."""
    merged = {bool(layer.merged) for layer in adapters.layers(model)}
    if len(merged) > 1:
        raise InputError(
            f"{_WHAT}: the adapter is merged into only some layers. Call merge_adapter() or "
            "unmerge_adapter() first"
        )
    return all(merged)


def _base_tensors(model: nn.Module, copies: bool) -> _Tensors:
    """By their names before PEFT. With `copies`, those that it trains in place of the originals."""
    added = adapters.added_ids(model)
    own = [item for item in named_tensors(model).items() if id(item[1]) not in added]
    own.sort(key=lambda item: adapters.is_copy(item[0]) == copies)  # The last of a name counts.
    return {base_name(name): each for name, each in own}


def _dtype(tensor: torch.Tensor) -> torch.dtype:
    return param.master_dtype if (param := freed(tensor)) else tensor.dtype


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * _dtype(tensor).itemsize


def _deal(
    training: TrainingState, contents: _Contents, file_bytes: int | str | None
) -> dict[str, _Tensors]:
    """The tensors of each file."""
    tensors = contents.tensors
    limit = _FILE_BYTES if file_bytes is None else parse_bytes(file_bytes, "file_bytes")
    if file_bytes is None and any(map(freed, tensors.values())):
        share = sum(map(_nbytes, tensors.values())) // training.session.routes.sharded.shards
        limit = min(limit, share)
    parts: list[_Tensors] = [{}]
    size = 0
    for names in contents.groups():
        nbytes = sum(_nbytes(tensors[name]) for name in names)
        if parts[-1] and size + nbytes > limit:
            parts.append({})
            size = 0
        parts[-1] |= {name: tensors[name] for name in names}
        size += nbytes
    if len(parts) == 1:
        return {SINGLE: parts[0]}
    return {f"model-{n:05}-of-{len(parts):05}.safetensors": p for n, p in enumerate(parts, 1)}


def _prepare(contents: _Contents, files: Iterable[str], staging: Path) -> None:
    """Make the staging folder, write the configs into it, and see that nothing is in the way."""
    for killed in staging.parent.glob(f"{_STAGING}*"):
        shutil.rmtree(killed, ignore_errors=True)
    staging.mkdir(parents=True)
    contents.save_configs(staging)
    publishing.check_replaceable(staging.parent, [*files, *os.listdir(staging)])
    if not contents.adapter and (old := staging.parent / adapters.CONFIG).exists():
        raise InputError(
            f"{old} is in the way: from_pretrained would put that adapter on these weights. Move "
            "it, or export to another folder"
        )


def _write(tensors: _Tensors, path: Path) -> list[str]:
    path.touch()
    mode = path.stat().st_mode  # As the umask has it.
    save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"format": "pt"})
    with contextlib.suppress(OSError):  # Not every file system has modes.
        path.chmod(mode)  # The library makes it for its owner alone.
    return list(tensors)
