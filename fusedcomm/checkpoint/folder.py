"""fc.save_checkpoint and fc.load_checkpoint: shards on disk, by torch.distributed.checkpoint.

A checkpoint is a folder that all ranks can reach:

    checkpoint.json   the format's version, and the name of the current save
    save-ID/          torch.distributed.checkpoint's files: each tensor flat, in row-major order
    save-ID/rest.pt   shapes, buffers, hyperparameters and other state that is not per element
    save-ID/local-RANK.pt   version 2 only: what that rank keeps for itself

A save fills a new subfolder, and only then replaces checkpoint.json. So one that is killed leaves
the save before it whole.
"""

import io
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..errors import FusedCommError, InputError
from ..runtime.variables import parse_path
from ..training.api import Optimizers
from ..training.parallel import Optimizer, Parallel
from ..training.params import Param, tensors_of
from ..training.shard_optimizer import is_per_element
from ..transport import shard_files
from . import state as whole

# A save has the lowest version that can hold it.
_FORMAT, _VERSIONS = "fusedcomm-checkpoint", (1, 2)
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
    parallel = whole.settled(model)
    optimizers, peers = whole.own_optimizers(parallel, optimizer), parallel.session.peers
    parallel.runner.joining.refuse("fc.save_checkpoint")
    parallel.replay.meet(f"fc.save_checkpoint with {_order_of(parallel, optimizers)}")
    flats = shard_files.Flats(peers, parallel.device)
    rest: dict[str, Any] = {"model": {}, "flat": {}, "optimizers": [], "extra": extra}
    local: dict[str, Any] = {"model": {}, "optimizers": []}
    params, own = {id(param.parameter): param for param in parallel.params}, _local_ids(parallel)
    weights = parallel.model.state_dict(keep_vars=True)
    rest["metadata"] = _torch.module_versions(weights)
    for name, value in weights.items():
        if id(value) in own or (param := params.get(id(value))) is None:
            (local if id(value) in own else rest)["model"][name] = whole.on_cpu(value)
        else:
            rest["flat"][name] = f"model/{param.name}", tuple(param.shape)
            tensor = value if whole.freed(value) is None or param.shard is None else param.shard
            flats.add(f"model/{param.name}", tensor.detach(), param.numel, tensor is not value)
    for index, each in enumerate(optimizers):
        shared, kept = _split_state(parallel, each, f"optimizer{index}", flats, own)
        rest["optimizers"].append(shared)
        local["optimizers"].append(kept)
    if parallel.replay.meet("the first file of a save", flag=bool(own)).flagged:
        rest["local_world"] = peers.world

    name = _on_first(parallel, "starting a save", lambda: _begin_save(folder, rest))
    if "local_world" in rest:
        file = folder / name / f"local-{peers.rank}.pt"
        _on_all(parallel, f"writing {folder / name}", lambda: _write(file, _serialized(local)))
    flats.save(folder / name)
    version = _VERSIONS["local_world" in rest]
    _on_first(parallel, "finishing a save", lambda: _commit(folder, name, version))


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None
) -> Any:
    """Load what `save_checkpoint` wrote in any mode and world size. Returns its `extra`.

    All ranks call it, and each reads only its own shards. If it raises, nothing has been loaded.
    """
    folder = Path(parse_path(path, "path"))
    parallel = whole.settled(model)
    optimizers = whole.own_optimizers(parallel, optimizer)
    parallel.runner.joining.refuse("fc.load_checkpoint")
    save = folder / _on_first(parallel, "starting a load", lambda: _current_save(folder))
    rest, peers = _read(save / _REST), parallel.session.peers
    if rest.get("local_world", peers.world) != peers.world:
        raise InputError(
            f"{save} has the local parameters of {rest['local_world']} ranks, and loads only on as "
            f"many, not on {peers.world}"
        )
    if "local_world" in rest:
        file = save / f"local-{peers.rank}.pt"
        local = _on_all(parallel, f"reading {save}", lambda: _read(file))
        rest["model"] |= local["model"]
        for shared, kept in zip(rest["optimizers"], local["optimizers"]):
            shared["state"] |= kept
    shapes = {name: getattr(value, "shape", None) for name, value in rest["model"].items()}
    whole.check_weights(parallel, shapes | {name: each[1] for name, each in rest["flat"].items()})
    saved = rest["optimizers"] if optimizers else []
    whole.check_optimizers(optimizers, saved)

    flats = shard_files.Flats(parallel.session.peers, parallel.device)
    weights = _torch.with_module_versions(rest["model"], rest["metadata"])
    shards: dict[Param, torch.Tensor] = {}
    current = parallel.model.state_dict(keep_vars=True)
    for name, (key, shape) in rest["flat"].items():
        param = whole.freed(current[name])
        dtype = current[name].dtype if param is None else param.master_dtype
        tensor = flats.expect(key, torch.Size(shape), dtype, sharded=param is not None)
        if param is None:
            weights[name] = tensor
        else:
            shards[param] = tensor
    states = [_join_state(parallel, each, own, flats) for each, own in zip(optimizers, saved)]
    flats.load(save)

    for each, own in zip(optimizers, states):
        whole.load_optimizer(each, own)
    for param, tensor in shards.items():
        assert param.shard is not None
        param.shard.data.copy_(tensor)
    whole.load_weights(parallel, weights)
    return rest["extra"]


def _local_ids(parallel: Parallel) -> set[int]:
    named = (*parallel.model.named_parameters(), *parallel.model.named_buffers())
    return {id(tensor) for name, tensor in named if parallel.is_local(name)}


def _order_of(parallel: Parallel, optimizers: list[Optimizer]) -> str:
    """State is saved by its number, so every rank must number the parameters alike."""
    names = {
        id(param.parameter if param.shard is None else param.shard): param.name
        for param in parallel.params
        if param.placement != "local"
    }
    order = [[names.get(id(each)) for each in tensors_of(optimizer)] for optimizer in optimizers]
    return f"the optimizer's parameters in the order {zlib.crc32(ascii(order).encode()):08x}"


def _split_state(
    parallel: Parallel, optimizer: Optimizer, prefix: str, flats: shard_files.Flats, local: set[int]
) -> tuple[dict[str, Any], dict[int, Any]]:
    """Hand what is per element to `flats`.

    Returns the rest, with a note of where that went, and the state of local parameters.
    """
    (saved, members), tensors = whole.own_state(parallel, optimizer), list(tensors_of(optimizer))
    state: dict[int, Any] = {}
    kept: dict[int, Any] = {}
    flat, sharded = [], parallel.stepper.sharded.get(optimizer)
    for number, own in sorted(saved["state"].items()):
        tensor, param = tensors[number], members[number]
        if sharded is not None and param is not None and param in sharded.owners:
            own, tensor, param = sharded.whole_state(param, own), param.parameter, None
        shape, is_local = tensor.shape if param is None else param.shape, id(tensor) in local
        rest = (kept if is_local else state)[number] = {}
        for key, value in own.items():
            if is_per_element(key, value, tensor.shape) and shape.numel() and not is_local:
                name = f"{prefix}/{number}/{key}"
                flats.add(name, value, shape.numel(), sharded=param is not None)
                flat.append((number, key, name, tuple(shape), value.dtype))
            else:
                rest[key] = whole.on_cpu(value)
    return {**saved, "state": state, "flat": flat}, kept


def _join_state(
    parallel: Parallel, optimizer: Optimizer, saved: dict[str, Any], flats: shard_files.Flats
) -> dict[str, Any]:
    """A state dict whose tensors `flats.load` will fill."""
    members, tensors = whole.own_state(parallel, optimizer)[1], list(tensors_of(optimizer))
    sharded = parallel.stepper.sharded.get(optimizer)
    owned = sharded is not None and bool(sharded.owners)
    for number, key, name, shape, dtype in saved.pop("flat"):
        param = members[number]
        own = tuple(tensors[number].shape if param is None else param.shape)
        if own != tuple(shape):
            raise InputError(
                f"the checkpoint is for another optimizer: its parameter {number} has shape "
                f"{tuple(shape)}, not {own}"
            )
        saved["state"][number][key] = flats.expect(
            name, torch.Size(shape), dtype, param is not None and not owned
        )
    return saved if sharded is None else sharded.as_own(saved)


def _on_all(parallel: Parallel, subject: str, action: Callable[[], Any]) -> Any:
    """Run it on every rank. If it fails on one, all raise."""
    result = problem = None
    try:
        result = action()
    except (OSError, FusedCommError) as error:
        problem = str(error)
    if (problem := parallel.replay.meet("a rank's own file", problem).value) is not None:
        raise InputError(f"{subject} failed: {problem}")
    return result


def _on_first(parallel: Parallel, subject: str, action: Callable[[], str]) -> str:
    """Run it on rank 0. Every rank gets its result, or its error."""
    outcome = None
    if parallel.session.peers.rank == 0:
        try:
            outcome = [action(), None]
        except (OSError, FusedCommError) as error:
            outcome = [None, str(error)]
    result, problem = parallel.replay.meet(subject, outcome).value
    if problem is not None:
        raise InputError(f"{subject} failed: {problem}")
    return str(result)


def _begin_save(folder: Path, rest: dict[str, Any]) -> str:
    if (folder / _POINTER).exists():
        _current_save(folder)  # Never replace what we cannot read.
    data, name = _serialized(rest), f"save-{uuid.uuid4().hex}"
    (folder / name).mkdir(parents=True)
    _write(folder / name / _REST, data)
    return name


def _serialized(value: object) -> bytes:
    data = io.BytesIO()
    try:
        torch.save(value, data)
        torch.load(io.BytesIO(data.getvalue()), weights_only=True)
    except Exception as error:
        raise InputError(
            "expected only tensors and plain Python values in `extra`, the model's extra state "
            f"and the optimizer's groups, since nothing else can be loaded safely: {error}"
        ) from error
    return data.getvalue()


def _read(file: Path) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{file} is missing or damaged: {error}") from error


def _commit(folder: Path, name: str, version: int) -> str:
    pointer = {"format": _FORMAT, "version": version, "current": name}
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
    if pointer.get("version") not in _VERSIONS:
        raise InputError(
            f"{file} has version {pointer.get('version')!r}, and this fusedcomm reads up to "
            f"{_VERSIONS[-1]}; upgrade it"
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
