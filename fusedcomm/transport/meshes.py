"""What we ask of torch's device meshes and DTensors."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from .. import _torch
from ..buffers.boxes import Box, runs_of
from .peers import Peers

__all__ = ["DTensor", "DeviceMesh"]

# By the default group that they were made under, and by their ranks.
_groups: "weakref.WeakKeyDictionary[object, dict[tuple[int, ...], Any]]"
_groups = weakref.WeakKeyDictionary()


def peers_among(ranks: Iterable[int]) -> Peers:
    """A group of these global ranks, which all call it."""
    members = tuple(sorted(ranks))
    if len(members) == dist.get_world_size():
        return Peers.of(None)
    known = _groups.setdefault(dist.group.WORLD, {})
    if members not in known:
        known[members] = dist.new_group(list(members), use_local_synchronization=True)
    return Peers.of(known[members])


def alone(mesh: DeviceMesh) -> DeviceMesh:
    """A dimension of one rank beside that mesh, whose ranks all call it."""
    return DeviceMesh(mesh.device_type, mesh.mesh.view(1, -1), mesh_dim_names=("dp", "rest"))["dp"]


def place_in(mesh: DeviceMesh) -> int:
    """This rank's number among those of the mesh."""
    return mesh.mesh.flatten().tolist().index(mesh.get_rank())


def peers_along(mesh: DeviceMesh) -> list[Peers]:
    """This rank's group in each dimension."""
    return list(map(Peers.of, mesh.get_all_groups()))


def split_dimensions(tensor: DTensor) -> list[int]:
    """The dimensions of its mesh along which the ranks hold different parts of it."""
    mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
    return [at for at, each in placements if _torch.is_shard(each) and mesh.size(at) > 1]


def unsupported_placement(tensor: DTensor) -> object:
    """One that neither cuts nor replicates it, if it has any."""
    others = (each for each in tensor.placements if not each.is_replicate())
    return next((each for each in others if not _torch.is_shard(each)), None)


def sharers(tensor: DTensor) -> list[int]:
    """The global ranks that have one whole of it between them, with this one."""
    split, own = split_dimensions(tensor), tensor.device_mesh.get_coordinate() or ()
    index = tuple(slice(None) if at in split else each for at, each in enumerate(own))
    return tensor.device_mesh.mesh[index].flatten().tolist()


def part_number(tensor: DTensor) -> int:
    """This rank's place among its `sharers`."""
    return sharers(tensor).index(tensor.device_mesh.get_rank())


def own_box(tensor: DTensor) -> Box:
    """What this rank has of it. It communicates nothing."""

    def indices(dim: int) -> torch.Tensor:
        shape = [-1 if at == dim else 1 for at in range(tensor.ndim)]
        every = torch.arange(tensor.size(dim), device="cpu")
        placements = [
            each if _torch.is_shard(each) and each.dim % tensor.ndim == dim else Replicate()  # type: ignore[attr-defined]
            for each in tensor.placements
        ]
        cut = distribute_tensor(
            every.view(shape), tensor.device_mesh, placements, src_data_rank=None
        )
        return cut.to_local().flatten().cpu()

    return tuple(runs_of(indices(dim)) for dim in range(tensor.ndim))


def cut_like(whole: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Values that all ranks have, as a DTensor if `tensor` is one. It communicates nothing."""
    if not isinstance(tensor, DTensor):
        return whole
    return distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)


def stacked(values: torch.Tensor, like: DTensor) -> torch.Tensor:
    """A row of `values` from each of its `sharers`, which all call it."""
    split, mesh = split_dimensions(like), like.device_mesh
    placements = [Shard(0) if at in split else Replicate() for at in range(mesh.ndim)]
    return DTensor.from_local(values.unsqueeze(0), mesh, placements).full_tensor()
