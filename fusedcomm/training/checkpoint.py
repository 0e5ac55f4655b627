"""fc.save_checkpoint and fc.load_checkpoint: shards on disk, by torch.distributed.checkpoint.

A checkpoint is a folder that all ranks can reach:

    checkpoint.json   the format's version, and the name of the current save
    save-ID/          torch.distributed.checkpoint's files: each tensor flat, in row-major order
    save-ID/rest.pt   shapes, buffers, hyperparameters and other state that is not per element

A save fills a new subfolder, and only then replaces checkpoint.json. So one that is killed leaves
the save before it whole.
"""

import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import FusedCommError, InputError
from ..scheduler.settings import parse_path
from ..transport import shard_files
from . import state as whole
from .api import Optimizers
from .shard_optimizer import is_per_element
from .sharded import Sharded
from .slots import Slot
from .trainer import Optimizer, Trainer

_FORMAT, _VERSION = "fusedcomm-checkpoint", 1
_POINTER, _REST = "checkpoint.json", "rest.pt"
_SAVE = re.compile(r"save-[0-9a-f]{32}")


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
) -> None:
    """Write each rank's shards under the folder `path`, without gathering them. All ranks call it.

    `extra` is rank 0's own state, such as a step count or an LR scheduler's `state_dict()`. It may
    hold tensors and plain Python values.
    """
    folder = Path(parse_path(path, "path"))
    trainer = whole.settled(model, "fc.save_checkpoint")
    flats = shard_files.Flats(trainer.session.peers, trainer.device)
    rest: dict[str, Any] = {"model": {}, "flat": {}, "optimizers": [], "extra": extra}
    slots = {id(slot.parameter): slot for slot in trainer.slots}
    weights = trainer.model.state_dict(keep_vars=True)
    rest["metadata"] = dict(getattr(weights, "_metadata", {}))
    for name, value in weights.items():
        if (slot := slots.get(id(value))) is None:
            rest["model"][name] = whole.on_cpu(value)
        else:
            rest["flat"][name] = f"model/{slot.name}", tuple(slot.shape)
            freed = isinstance(trainer, Sharded) and whole.freed_slot(trainer, value)
            tensor = trainer.shards[slot] if isinstance(trainer, Sharded) and freed else value
            flats.add(f"model/{slot.name}", tensor.detach(), slot.numel, sharded=bool(freed))
    for index, each in enumerate(whole.own_optimizers(trainer, optimizer)):
        rest["optimizers"].append(_split_state(trainer, each, f"optimizer{index}", flats))

    name = _on_first(trainer, "starting a save", lambda: _begin_save(folder, rest))
    flats.save(folder / name)
    _on_first(trainer, "finishing a save", lambda: _commit(folder, name))


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None
) -> Any:
    """Load what `save_checkpoint` wrote in any mode and world size. Returns its `extra`.

    All ranks call it, and each reads only its own shards. If it raises, nothing has been loaded.
    """
    folder = Path(parse_path(path, "path"))
    trainer = whole.settled(model, "fc.load_checkpoint")
    optimizers = whole.own_optimizers(trainer, optimizer)
    save = folder / _on_first(trainer, "starting a load", lambda: _current_save(folder))
    try:
        rest = torch.load(save / _REST, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{save / _REST} is missing or damaged: {error}") from error
    shapes = {name: getattr(value, "shape", None) for name, value in rest["model"].items()}
    whole.check_weights(trainer, shapes | {name: each[1] for name, each in rest["flat"].items()})
    saved = rest["optimizers"] if optimizers else []
    whole.check_optimizers(optimizers, saved)

    flats = shard_files.Flats(trainer.session.peers, trainer.device)
    weights = _Weights(rest["model"])
    shards: dict[Slot, torch.Tensor] = {}
    weights._metadata = rest["metadata"]
    current = trainer.model.state_dict(keep_vars=True)
    for name, (key, shape) in rest["flat"].items():
        slot = whole.freed_slot(trainer, current[name])
        tensor = flats.expect(key, torch.Size(shape), current[name].dtype, sharded=slot is not None)
        if slot is None:
            weights[name] = tensor
        else:
            shards[slot] = tensor
    states = [_join_state(trainer, each, own, flats) for each, own in zip(optimizers, saved)]
    flats.load(save)

    for each, own in zip(optimizers, states):
        whole.load_optimizer(each, own)
    if isinstance(trainer, Sharded):
        for slot, tensor in shards.items():
            trainer.shards[slot].data.copy_(tensor)
    whole.load_weights(trainer, weights)
    return rest["extra"]


class _Weights(dict[Any, Any]):
    """A state dict, with the versions of its modules."""

    _metadata: dict[str, Any]


def _members(trainer: Trainer, optimizer: Optimizer) -> list[tuple[torch.Tensor, Slot | None]]:
    """Each parameter of the optimizer, and its slot if it is a shard."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if isinstance(trainer, Sharded):
        return list(zip(parameters, trainer.sharded_optimizers[optimizer].members()))
    return [(parameter, None) for parameter in parameters]


def _split_state(
    trainer: Trainer, optimizer: Optimizer, prefix: str, flats: shard_files.Flats
) -> dict[str, Any]:
    """Hand what is per element to `flats`, and return the rest with a note of where that went."""
    saved = whole.own_state(trainer, optimizer)
    members = _members(trainer, optimizer)
    state: dict[int, Any] = {}
    flat = []
    for number, own in saved["state"].items():
        parameter, slot = members[number]
        shape = parameter.shape if slot is None else slot.shape
        state[number] = {}
        for key, value in own.items():
            if is_per_element(key, value, parameter.shape) and shape.numel():
                name = f"{prefix}/{number}/{key}"
                flats.add(name, value, shape.numel(), sharded=slot is not None)
                flat.append((number, key, name, tuple(shape), value.dtype))
            else:
                state[number][key] = whole.on_cpu(value)
    return {**saved, "state": state, "flat": flat}


def _join_state(
    trainer: Trainer, optimizer: Optimizer, saved: dict[str, Any], flats: shard_files.Flats
) -> dict[str, Any]:
    """A state dict whose tensors `flats.load` will fill."""
    members = _members(trainer, optimizer)
    for number, key, name, shape, dtype in saved.pop("flat"):
        parameter, slot = members[number]
        own = tuple(parameter.shape if slot is None else slot.shape)
        if own != tuple(shape):
            raise InputError(
                f"the checkpoint is for another optimizer: its parameter {number} has shape "
                f"{tuple(shape)}, not {own}"
            )
        saved["state"][number][key] = flats.expect(name, torch.Size(shape), dtype, slot is not None)
    if isinstance(trainer, Sharded):
        return trainer.sharded_optimizers[optimizer].as_own(saved)
    return saved


def _on_first(trainer: Trainer, subject: str, action: Callable[[], str]) -> str:
    """Run it on rank 0. Every rank gets its result, or its error."""
    outcome = None
    if trainer.session.peers.rank == 0:
        try:
            outcome = [action(), None]
        except (OSError, FusedCommError) as error:
            outcome = [None, str(error)]
    (result, problem), _ = trainer.replay.meet(subject, outcome)
    if problem is not None:
        raise InputError(f"{subject} failed: {problem}")
    return str(result)


def _begin_save(folder: Path, rest: dict[str, Any]) -> str:
    if (folder / _POINTER).exists():
        _current_save(folder)  # Never replace what we cannot read.
    data = io.BytesIO()
    try:
        torch.save(rest, data)
        torch.load(io.BytesIO(data.getvalue()), weights_only=True)
    except Exception as error:
        raise InputError(
            "expected only tensors and plain Python values in `extra`, the model's extra state "
            f"and the optimizer's groups, since nothing else can be loaded safely: {error}"
        ) from error
    name = f"save-{uuid.uuid4().hex}"
    (folder / name).mkdir(parents=True)
    _write(folder / name / _REST, data.getvalue())
    return name


def _commit(folder: Path, name: str) -> str:
    pointer = {"format": _FORMAT, "version": _VERSION, "current": name}
    _write(folder / name / _POINTER, json.dumps(pointer).encode())
    _sync_folder(folder / name)
    os.replace(folder / name / _POINTER, folder / _POINTER)
    _sync_folder(folder)
    for other in folder.iterdir():
        if other.name != name and _SAVE.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)
    return name


def _current_save(folder: Path) -> str:
    file = folder / _POINTER
    try:
        pointer = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise InputError(f"there is no checkpoint in {folder}: it has no {_POINTER}") from None
    except ValueError as error:
        raise InputError(f"{file} is damaged: {error}") from None
    if not isinstance(pointer, dict) or pointer.get("format") != _FORMAT:
        raise InputError(f"{file} is not from fc.save_checkpoint")
    if pointer.get("version") != _VERSION:
        raise InputError(
            f"{file} has version {pointer.get('version')!r}, and this fusedcomm reads {_VERSION}; "
            "upgrade it"
        )
    if not _SAVE.fullmatch(name := str(pointer.get("current"))):
        raise InputError(f"{file} is damaged: {name!r} is not the name of a save")
    return name


def _write(file: Path, data: bytes) -> None:
    with open(file, "wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
