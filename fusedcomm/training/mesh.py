"""Works out from `mesh=` and a model's DTensors which ranks train it, and who has which part.

See Note [Meshes].
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _torch
from .._torch import no_torch_function
from ..buffers import bits, boxes
from ..errors import InputError
from ..runtime.handshake import agree
from ..runtime.program_order import ProgramOrderQueue
from ..transport import meshes, routes
from ..transport.backends.select import gather_json
from ..transport.collective import Subgroup
from ..transport.control.detector import detector_of
from ..transport.meshes import DeviceMesh, DTensor
from ..transport.peers import Group, Peers, name_ranks
from .params.handover import has_memory
from .params.param import Param
from .params.parts import Split

_log = logging.getLogger("fusedcomm")
_WHAT = "lay out the mesh"
_FENCED = (
    "fusedcomm: the mesh's other collectives wait for each of ours, which keeps NCCL safe. To let "
    "them overlap, launch with NCCL_LAUNCH_ORDER_IMPLICIT=1."
)


class Mesh(NamedTuple):
    """Without DTensors, it is just a group."""

    peers: Peers
    shard_ranks: int | None = None  # From a mesh of two dimensions.
    splits: Mapping[int, Split] = {}  # By the id of each DTensor that is split.
    batches: tuple[int, ...] = ()  # For each rank, its place along the data-parallel dimensions.
    beside: tuple[Peers, ...] = ()  # The program's own groups.


def survey(model: object, mesh: object, group: Group, timeout: float | None) -> Mesh:
    """With DTensors, all ranks of the whole mesh call it, and wait for each other."""
    tensors = _dtensors(model) if isinstance(model, nn.Module) else {}
    if mesh is None and not tensors:
        return Mesh(Peers.of(group))
    table, along = _data_parallel(mesh, group, next(iter(tensors), ""))
    if not tensors:
        peers = along[0] if len(along) == 1 else meshes.peers_among(table.flatten().tolist())
        places = [table.flatten().tolist().index(rank) for rank in peers.global_ranks()]
        return Mesh(peers, _shard_ranks(table, places))
    ranks = {rank for each in tensors.values() for rank in each.device_mesh.mesh.flatten().tolist()}
    for peers in along:
        ranks.update(*_exchange(peers, [], sorted(ranks), timeout))
    peers = meshes.peers_among(ranks)
    kinds: dict[object, str] = {}  # Tensors of a kind are split alike.
    firsts = {
        n: kinds.setdefault((t.shape, t.device_mesh, t.placements), n) for n, t in tensors.items()
    }
    split = [name for name in kinds.values() if meshes.split_dimensions(tensors[name])]
    terms = [("the shape of mesh", str(tuple(table.shape)))]
    terms += [(f"parameter {name!r}", _describe(each)) for name, each in tensors.items()]
    batch = table.flatten().tolist().index(peers.global_ranks()[peers.rank])
    own = [batch, {name: _position(tensors[name]) for name in split}]
    batches, positions = zip(*_exchange(peers, terms, own, timeout))
    found = {
        n: _split(n, tensors[n], peers, batches, [each[n] for each in positions]) for n in split
    }
    for name, first in firsts.items():
        if first in found and found[first].batches > 1:
            _check_experts(name, tensors)
    theirs = [each for t in tensors.values() for each in meshes.peers_along(t.device_mesh)]
    beside = tuple(p for p in dict.fromkeys(theirs + along) if p.world > 1 and p != peers)
    if peers.has_nccl() and not (peers.rank or routes.is_order_implicit()):
        _log.warning(_FENCED)
    splits = {id(tensors[name]): found[first] for name, first in firsts.items() if first in found}
    return Mesh(peers, _shard_ranks(table, list(batches)), splits, batches, beside)


def check_replicated(queue: ProgramOrderQueue, mesh: Mesh, params: list[Param]) -> None:
    """Before rank 0's weights replace those of plain parameters that were meant to differ.

    Such a one is the same on the ranks that have the same parts, and not the same on all.
    """
    if not mesh.splits:
        return
    with no_torch_function():
        plain = [p for p in params if p.twin is None and has_memory(p.parameter)]
        own = [int(bits.checksum(param.parameter)) for param in plain]
    sums = queue.barrier("comparing plain parameters", own, gather=True).value
    batches = mesh.batches
    columns = list(zip(*routes.grouped(batches)))  # Each has one rank of every batch.
    for param, values in zip(plain, zip(*sums)):
        if len(set(values)) > 1 and all(len({values[r] for r in own}) == 1 for own in columns):
            raise InputError(
                f"parameter {param.name!r} differs between ranks that have the same batch. A plain "
                "parameter is replicated over the whole mesh: seed those ranks alike, or if it is "
                "each one's part of a tensor, make it a DTensor."
            )


def _dtensors(model: nn.Module) -> dict[str, Any]:
    """Its DTensor parameters. It refuses those that we cannot train."""
    for name, module in model.named_modules():
        if _torch.is_fully_sharded(module):
            raise InputError(
                f"{name or 'the model'!r} is under fully_shard, whose place fc.parallelize takes. "
                'Leave that out, and pass its mesh with shard="parameters".'
            )
    tensors: dict[str, Any] = {n: p for n, p in model.named_parameters() if isinstance(p, DTensor)}
    for name, tensor in tensors.items():
        if (placement := meshes.unsupported_placement(tensor)) is not None:
            raise InputError(
                f"parameter {name!r}: expected Shard or Replicate as placements, got {placement!r}"
            )
        if tensor.device_mesh.get_coordinate() is None:
            raise InputError(f"parameter {name!r}: this rank is not in its mesh")
    saved = model.state_dict(keep_vars=True) if tensors else {}
    for name, buffer in model.named_buffers():
        if isinstance(buffer, DTensor) and name in saved:
            raise InputError(f"buffer {name!r}: expected a DTensor only with persistent=False")
    return tensors


def _data_parallel(mesh: object, group: Group, name: str) -> tuple[torch.Tensor, list[Peers]]:
    """Its global ranks, and this rank's group in each dimension. `name` is that of a DTensor."""
    if mesh is None and group is None:
        raise InputError(
            f"parameter {name!r} is a DTensor: expected mesh=, with the dimensions along which the "
            'ranks have different batches, as in mesh=mesh["dp"]'
        )
    if mesh is None:
        return torch.tensor((peers := Peers.of(group)).global_ranks(), device="cpu"), [peers]
    if group is not None:
        raise InputError("expected mesh or group, got both")
    if not isinstance(mesh, DeviceMesh):
        raise InputError(f"mesh: expected a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim > 2:
        raise InputError(
            f"mesh: expected one dimension, or two as (replicate, shard), got {mesh.ndim}. Pass "
            'only the data-parallel ones, as in mesh["dp"]'
        )
    if mesh.get_coordinate() is None:
        raise InputError("mesh: this rank is not in it")
    return mesh.mesh, meshes.peers_along(mesh)


def _exchange(
    peers: Peers, terms: list[tuple[str, str]], value: object, timeout: float | None
) -> list[Any]:
    if peers.world == 1:
        return [value]
    agree(peers, terms, timeout or peers.timeout(), _WHAT)
    with detector_of(peers).call(f"set-up, to {_WHAT}"):
        return gather_json(peers, value)


def _describe(tensor: DTensor) -> str:
    mesh = tensor.device_mesh
    return f"{tuple(tensor.shape)}, as {tensor.placements} on a mesh of {tuple(mesh.shape)}"


def _position(tensor: DTensor) -> list[object]:
    """The number of this rank's part, and its box."""
    return [meshes.part_number(tensor), meshes.own_box(tensor)]


def _split(
    name: str, tensor: DTensor, peers: Peers, batches: tuple[int, ...], positions: list[Any]
) -> Split:
    numbers = [number for number, _ in positions]
    holders = tuple(
        tuple(rank for rank, each in enumerate(numbers) if each == number)
        for number in range(max(numbers) + 1)
    )
    found = tuple(boxes.from_json(positions[ranks[0]][1]) for ranks in holders)
    own, names = numbers[peers.rank], peers.global_ranks()
    expected, local = boxes.shape_of(found[own]), _torch.local_tensor(tensor).shape
    if local != expected:
        raise InputError(
            f"parameter {name!r}: expected a local shape of {tuple(expected)}, as torch would cut "
            f"{_describe(tensor)}, got {tuple(local)}"
        )
    summed = len({batches[names.index(rank)] for rank in meshes.sharers(tensor)})
    replicas = Subgroup(holders[own], holders[own].index(peers.rank))
    return Split(tensor.shape, found, holders, own, replicas, summed)


def _check_experts(name: str, tensors: Mapping[str, DTensor]) -> None:
    """Only a stack of experts, to which the batches' tokens travel, may be split across those."""
    tensor, module = tensors[name], name.rpartition(".")[0]
    beside = (each for other, each in tensors.items() if other.rpartition(".")[0] == module)
    stacked = any(each.ndim > 2 and len(each) == len(tensor) for each in beside)
    if not (stacked and any(placement.is_shard(0) for placement in tensor.placements)):
        raise InputError(
            f"mesh: it does not fit parameter {name!r}, which is split over "
            f"{name_ranks(meshes.sharers(tensor))}. Those would have different batches, which only "
            'a stack of experts allows. Pass only the data-parallel dimensions, as in mesh["dp"]'
        )


def _shard_ranks(table: torch.Tensor, batches: list[int]) -> int | None:
    """How many ranks of the whole mesh have one replica of the model between them."""
    if table.ndim == 1 or len(table) == 1:
        return None
    copies = [batch // table.size(1) for batch in batches]
    if copies != sorted(copies):
        raise InputError(
            "mesh: expected (replicate, shard), with the ranks of each replica in a row, got "
            f"{table.tolist()}"
        )
    return len(batches) // len(table)
