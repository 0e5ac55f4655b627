"""Gives all ranks what one has: tensors, or a value such as an optimizer's state."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ...collectives.buckets import broadcast_buckets, plan_buckets
from ...errors import InputError
from ...runtime.program_order import ProgramOrderQueue
from ...transport.collective import Collective
from ..params.param import Param


def broadcast(queue: ProgramOrderQueue, tensors: list[torch.Tensor], source: int = 0) -> None:
    """Overwrite them in place. Autograd is not told: BatchNorm never reads what it has saved."""
    peers = queue.session.peers
    if peers.world > 1:
        tensors = [tensor.data for tensor in tensors]
        buckets = plan_buckets(tuple((each.shape, each.dtype, each.device) for each in tensors))
        backends = {bucket.ranges.device: queue for bucket in buckets}
        broadcast_buckets(buckets, tensors, backends, source, peers.rank == source)


def broadcast_weights(
    queue: ProgramOrderQueue,
    params: Iterable[Param],
    held: Mapping[Param, torch.Tensor] | None = None,
) -> None:
    """From the first rank that has each, or the same part of it. `held` stand in for parameters."""
    tensors = {param: param.parameter if held is None else held[param] for param in params}
    broadcast(queue, [tensor for param, tensor in tensors.items() if param.replicas is None])
    for param, tensor in tensors.items():
        if (replicas := param.replicas) is not None and replicas.size > 1:
            # A subgroup has no broadcast, but bytes that are added to zeros stay as they are.
            own = tensor.detach().view(-1).view(torch.uint8)
            octets = torch.zeros_like(own) if replicas.own else own.clone()
            collective = Collective("all_reduce", octets, among=replicas)
            queue.start(collective, f"the broadcast of {param.name!r}")()
            own.data.copy_(octets)


def share(
    queue: ProgramOrderQueue, device: torch.device, value: Any, source: int, what: str
) -> Any:
    """Rank `source`'s value. Tensors on that rank's device arrive on `device`."""
    file, own = io.BytesIO(), queue.session.peers.rank == source
    note: tuple[int, str] | str | None = None  # Its size and device, or why it cannot be sent.
    if own:
        try:
            torch.save(value, file)
            note = file.tell(), str(device)
            file.seek(0)
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
                note = f"it holds a {unsafe[0]}; allow it by torch.serialization.add_safe_globals"
        except Exception as error:
            note = str(error)
    if isinstance(answer := queue.barrier(f"sharing {what}", note).value, str):
        raise InputError(f"{what} cannot be sent to the other ranks: {answer}")
    size, origin = answer
    data = bytearray(file.getbuffer() if own else size)
    on_device = torch.frombuffer(data, dtype=torch.uint8).to(device)
    broadcast(queue, [on_device], source)
    if own:
        return value
    place = {origin: str(device)}  # Not a function: torch gives those no tensor subclass.
    return torch.load(io.BytesIO(on_device.cpu().numpy().data), place, weights_only=True)
