"""Gives all ranks a value that only one has, such as an optimizer's state of unknown shapes."""

import io
from typing import Any

import torch

from ...errors import InputError
from ...runtime.program_order import ProgramOrderQueue
from ..schedule.model_buffers import broadcast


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
