"""What one rank writes of a save, and how rank 0 joins the ranks' notes into the index."""

import heapq
import json
import os
from pathlib import Path
from typing import Any

import torch

from .. import _torch, jsonfile
from ..buffers import boxes
from ..buffers.layout import shard_numel
from ..errors import InputError, MismatchError
from ..names import plain
from ..optimizers import Optimizer, is_per_element, tensors_of
from ..training.state import Param, TrainingState, behind, freed
from ..transport.routes import Route
from . import steps
from .optimizers import describe, names_of
from .steps import Terms
from .storage import parts, pointer, subclasses, values


class Share:
    """This rank's tensors, on the host, and a note that describes them.

    It has its own shards, what is local to it, and the state of the parameters that it owns. What
    all ranks have alike is dealt out among them by parameter, and rank 0 takes the rest.
    """

    def __init__(
        self,
        training: TrainingState,
        optimizers: list[Optimizer],
        extra: object,
        terms: Terms,
        copied: bool,
        residuals: bool,
    ) -> None:
        """Unless `copied`, it shares memory with the model, and must be written before a step.

        `residuals` is whether those of error feedback can be read, and belong to the saved step.
        """
        session, alone = training.session, terms.alone
        self.rank, self.world = (0, 1) if alone else (session.peers.rank, session.peers.world)
        self._route = Route(0, 1) if alone else session.routes.sharded
        self._training, self._copied, self._terms = training, copied, terms
        self._params = {id(param.parameter): param for param in training.params}
        self._writers = _deal(training.params, self.world if terms.alike else 1)
        self._local = steps.local_ids(training)
        self._tensors: dict[str, torch.Tensor] = {}
        self._shards: list[object] = []
        self._note: dict[str, Any] = {"shared": [], "local": [], "own_state": []}
        weights = training.model.state_dict(keep_vars=True)
        self._add_weights(weights)
        groups = [self._add_optimizer(at, each) for at, each in enumerate(optimizers)]
        self._note["shards"] = parts.digest(json.dumps(sorted(map(str, self._shards))).encode())
        if residuals and training.keeps_residuals:
            named = {param.name: param for param in training.params}
            self._note["residuals"] = {
                residual_key(named[name]): self._encode(name, self._whole(f"residual/{name}", each))
                for name, each in training.residuals().items()
            }
        if self.rank == 0 or terms.has_local:  # Each rank then has its own modules and groups.
            modules = {plain(name): each for name, each in _torch.module_versions(weights).items()}
            self._note["layout"] = {
                "modules": self._encode("modules", modules),
                "groups": self._encode("groups", groups),
                "optimizers": [describe(training, each) for each in optimizers],
            }
        if self.rank == 0:
            self._note["extra"] = self._encode("extra", extra)
        steps.check_no_abort(training)

    def try_writing(self, save: Path) -> None:
        """Raise if this rank may not make a file in the save's folder."""
        (save / f"draft-{self.rank}").touch()

    def write(self, save: Path) -> None:
        """The note appears last, and all at once. It says that the tensors are on disk."""
        tensors, self._tensors = self._tensors, {}
        mode = (save / pointer.NAME).stat().st_mode
        self._note["file"] = parts.write(parts.file_of(save, self.rank), tensors, mode)
        text, draft = json.dumps(self._note).encode(), save / f"draft-{self.rank}"
        pointer.write_durably(draft, parts.digest(text).encode() + b"\n" + text)
        os.replace(draft, note_of(save, self.rank))

    def commit(self, save: Path) -> None:
        """On rank 0, once all have written. It opens each rank's file as a load would."""
        notes = [_take_note(save, rank) for rank in range(self.world)]
        for rank, note in enumerate(notes):
            parts.Part(parts.file_of(save, rank), note["file"])
            if note["shards"] != notes[0]["shards"]:
                raise MismatchError(f"rank {rank} has other shards of optimizer state than rank 0")
        has_local = self._terms.has_local or (self._terms.alone and bool(self._local))
        index = {
            "ranks": self._training.session.ranks,
            "files": [note["file"] for note in notes],
            "extra": notes[0]["extra"],
            "layouts": [note["layout"] for note in notes if "layout" in note],
            "shared": [entry for note in notes for entry in note["shared"]],
            "local": [note["local"] for note in notes] if has_local else None,
        }
        if self._terms.own_state:
            index["own_state"] = [note["own_state"] for note in notes]
        if self._route.copies > 1:
            index["shards"] = self._route.shards
        if "residuals" in notes[0]:
            index["residuals"] = [note["residuals"] for note in notes]
        data = json.dumps(index, separators=(",", ":")).encode()
        try:
            jsonfile.check_limits(data, pointer.MAX_INDEX_BYTES)
        except jsonfile.JsonError as error:
            raise InputError(
                f"{pointer.INDEX}, which holds `extra`, would not load: {error}"
            ) from None
        pointer.write_durably(save / pointer.INDEX, data)
        pointer.commit(save, parts.digest(data), self._terms.alone)
        pointer.sweep(save.parent)

    def _add_weights(self, weights: dict[str, Any]) -> None:
        nodes: dict[int, values.Node] = {}  # Tied weights are written once.
        for name, value in weights.items():
            value, key = behind(value), f"model/{plain(name)}"
            param = freed(value) or self._split(value)
            if param is None and not self._writes(value):
                continue
            if id(value) in nodes:
                pass
            elif param is not None and param.is_freed:
                nodes[id(value)] = self._shard(key, param.stepped, param)
            elif param is not None:
                nodes[id(value)] = self._part(key, value, param)
            elif isinstance(value, torch.Tensor):
                nodes[id(value)] = self._encode(key, self._whole(key, value))
            else:
                nodes[id(value)] = self._encode(key, value)
            if param is None or self.rank == 0:
                self._enter(value, {"weight": plain(name), "value": nodes[id(value)]})

    def _add_optimizer(self, at: int, optimizer: Optimizer) -> dict[str, Any]:
        """Returns what is not state, with any state that belongs to no parameter."""
        saved, members = self._training.own_state(optimizer)
        tensors, owners = list(tensors_of(optimizer)), self._training.state_owners(optimizer)
        names = [each[0] for each in names_of(self._training, optimizer)]
        loose = {key: own for key, own in saved["state"].items() if type(key) is not int}
        for number, own in saved["state"].items():
            if number in loose:
                continue
            tensor, name = tensors[number], names[number]
            param = members[number] or self._split(tensor)
            put = self._part if members[number] is None else self._shard
            flat, prefix = param is not None and param not in owners, f"optimizer{at}/{name}"
            dealt = self._terms.own_state and param is None and id(tensor) not in self._local
            dealt = dealt and steps.may_deal_state(optimizer)
            if param is None:
                mine = bool(own) if dealt else self._writes(tensor)
            else:
                mine = owners.get(param, 0) == self.rank
            if not (flat or mine) or (param in owners and not own):
                continue
            shape, state = tensor.shape if param is None else param.whole_shape, dict(own)
            for key, value in own.items():
                if param is not None and flat and is_per_element(key, value, tensor.shape):
                    state[key] = put(f"{prefix}/{key}", value, param)
                elif subclasses.is_wrapper(value) or (
                    not flat and is_per_element(key, value, shape)
                ):
                    state[key] = self._whole(f"{prefix}/{key}", value)
            if mine:
                entry = {"optimizer": at, "name": name, "shape": list(shape)}
                entry["value"] = self._encode(prefix, state)
                if dealt:
                    self._note["own_state"].append(entry | {"checksum": steps.checksum([own])})
                else:
                    self._enter(tensor, entry)
        return {**saved, "state": loose}

    def _split(self, value: object) -> Param | None:
        param = self._params.get(id(value))
        return param if param and param.split else None

    def _writes(self, value: object) -> bool:
        param = self._params.get(id(value))
        return id(value) in self._local or self._writers.get(param, 0) == self.rank

    def _enter(self, holder: object, entry: dict[str, Any]) -> None:
        self._note["local" if id(holder) in self._local else "shared"].append(entry)

    def _encode(self, key: str, value: object) -> values.Node:
        return values.encode(
            value,
            lambda tensor: self._put(f"{key}/#", tensor),
            lambda found: self._tensors[found["key"]].clone(),
        )

    def _whole(self, key: str, tensor: torch.Tensor) -> object:
        """Such that a load can read just a shard of it, if it is dense."""
        if subclasses.is_wrapper(tensor):  # It would be rebuilt as if on this rank's device.
            return subclasses.on_cpu(tensor)
        tensor = tensor.detach()
        return values.Described(flat=self._put(key, tensor)) if values.is_dense(tensor) else tensor

    def _shard(self, key: str, shard: torch.Tensor, param: Param) -> values.Described:
        if not values.is_dense(shard := shard.detach()):
            raise InputError(f"{key}: expected a dense shard, got {type(shard).__name__}")
        route = self._training.route_of(param) if param.split else self._route
        return self._run(key, shard, param, route)

    def _part(self, key: str, part: torch.Tensor, param: Param) -> values.Described:
        """Of a split parameter. Each replica writes a run of it, as if that were its shard."""
        assert param.replicas is not None
        route = Route(param.replicas.own, param.replicas.size)
        size = shard_numel(param.numel, route.shards)
        return self._run(key, part.detach().reshape(-1)[route.shard * size :][:size], param, route)

    def _run(self, key: str, own: torch.Tensor, param: Param, route: Route) -> values.Described:
        split, size = param.split, shard_numel(param.numel, route.shards)
        numel = param.numel if split is None else boxes.shape_of(split.box).numel()
        used = (
            max(numel - route.shard * size, 0) if route.counts else 0
        )  # The first copy writes it.
        found = self._put(key, own[:used]) | {"rank": None, "shape": list(param.whole_shape)}
        if split is not None:
            found["parts"] = [
                {"box": box, "ranks": ranks[: route.shards], "run": size}
                for box, ranks in zip(split.boxes, split.holders)
            ]
        self._shards.append(found)
        return values.Described(flat=found)

    def _put(self, key: str, tensor: torch.Tensor) -> dict[str, Any]:
        key = key.encode(errors="backslashreplace").decode()
        while key in self._tensors:
            key += str(len(self._tensors))
        host = tensor.detach().to("cpu", copy=self._copied, memory_format=torch.contiguous_format)
        self._tensors[key] = host.resolve_conj().resolve_neg().contiguous()
        dtype = parts.dtype_name(tensor.dtype)
        return {"key": key, "rank": self.rank, "dtype": dtype, "shape": list(tensor.shape)}


def residual_key(param: Param) -> str:
    """The residual of a part fits only the same part."""
    name = plain(param.name)
    return name if param.split is None else f"{name} {parts.digest(str(param.split.box).encode())}"


def note_of(save: Path, rank: int) -> Path:
    return save / f"note-{rank}"


def _take_note(save: Path, rank: int) -> Any:
    file = note_of(save, rank)
    try:
        check, _, text = file.read_bytes().partition(b"\n")
    except OSError as error:
        cause = parts.unreadable(file, error)
        raise InputError(f"what rank {rank} wrote does not reach rank 0: {cause}") from error
    if check != parts.digest(text).encode():
        raise parts.damaged(file, f"it is not what rank {rank} wrote")
    file.unlink()
    return json.loads(text)


def _deal(params: list[Param], world: int) -> dict[Param | None, int]:
    """The largest first, each to the rank that has least. Every rank comes to the same result."""
    loads, writers = [(0, rank) for rank in range(world)], dict[Param | None, int]()
    alike = (
        param for param in params if param.placement in ("none", "optimizer") and not param.split
    )
    for param in sorted(alike, key=lambda param: -param.numel):
        load, writers[param] = loads[0]
        heapq.heapreplace(loads, (load + param.numel, writers[param]))
    return writers
