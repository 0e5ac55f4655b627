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
    "InputError",
    "MismatchError",
    "flatten",
    "unflatten",
]

_HOMES = {
    "FusedBuffer": "buffers.fused",
    "flatten": "buffers.flatten",
    "unflatten": "buffers.flatten",
}

if TYPE_CHECKING:
    from .buffers.flatten import flatten, unflatten
    from .buffers.fused import FusedBuffer
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fusedcomm' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
