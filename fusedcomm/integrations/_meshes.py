"""What a framework's DDP code lacks on a mesh: shared batches, and whole tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..hf import distributed
from ..transport import meshes
from ..transport.meshes import DeviceMesh, DTensor
from ..transport.peers import Peers
from ..trees import substitute


def has_dtensors(model: nn.Module) -> bool:
    return any(isinstance(each, DTensor) for each in model.parameters())


def sampler_keywords(options: Mapping[str, Any], model: nn.Module | None) -> dict[str, int] | None:
    """For a DistributedSampler, so that the ranks which share a model get the same batch.

    None where there is no mesh, and every rank has its own.
    """
    mesh, group = options.get("mesh"), options.get("group")
    if mesh is None and model is not None:
        if group is None:
            mesh = distributed.data_mesh(model)
        elif has_dtensors(model):
            return {"num_replicas": (peers := Peers.of(group)).world, "rank": peers.rank}
    if not isinstance(mesh, DeviceMesh) or mesh.get_coordinate() is None:
        return None  # If one was passed, fc.parallelize says what is wrong with it.
    return {"num_replicas": mesh.size(), "rank": meshes.place_in(mesh)}


def whole(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a model or an optimizer that is not parallelized. All ranks call it."""

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.full_tensor().cpu() if isinstance(tensor, DTensor) else tensor

    state.update(substitute(dict(state), gather))
    return state


def cut_for(model: nn.Module, weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """Whole weights, as a model that is not parallelized can load them into its DTensors."""
    own = {
        n: p for n, p in model.named_parameters(remove_duplicate=False) if isinstance(p, DTensor)
    }
    cut = {name: meshes.cut_like(weights[name], own[name]) for name in own if name in weights}
    return {**weights, **cut} if cut else weights
