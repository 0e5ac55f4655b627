"""Fused buffers, Triton pack/unpack and scheduled collectives for PyTorch.

The names in `__all__` are the public interface. They load on first use, so that the command line
and `fusedcomm.planning` start without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import DeadlineError, FusedCommError, InputError, MismatchError

__version__ = "0.1.0"

__all__ = [
    "DeadlineError",
    "FusedBuffer",
    "FusedCommError",
    "Handle",
    "InputError",
    "MismatchError",
    "Scheduler",
    "all_reduce",
    "average_gradients",
    "broadcast",
    "flatten",
    "init",
    "unflatten",
]

_HOMES = {
    "FusedBuffer": "buffers.fused",
    "Handle": "scheduler.handle",
    "Scheduler": "scheduler.scheduler",
    "all_reduce": "transport.fused",
    "average_gradients": "transport.fused",
    "broadcast": "transport.fused",
    "init": "transport.launch",
    "flatten": "buffers.flatten",
    "unflatten": "buffers.flatten",
}

if TYPE_CHECKING:
    from .buffers.flatten import flatten, unflatten
    from .buffers.fused import FusedBuffer
    from .scheduler.handle import Handle
    from .scheduler.scheduler import Scheduler
    from .transport.fused import all_reduce, average_gradients, broadcast
    from .transport.launch import init
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fusedcomm' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
