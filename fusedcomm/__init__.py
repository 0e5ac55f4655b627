"""Fused buffers, Triton pack/unpack and scheduled collectives for PyTorch.

The names in `__all__` are the public interface. They load on first use, so that the command line
and `fusedcomm.planning` start without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import DeadlineError, FusedCommError, InputError, MismatchError

__version__ = "0.1.0"

__all__ = [
    "DeadlineError", "FusedBuffer", "FusedCommError", "Handle", "InputError", "MismatchError",
    "Plan", "Profile", "SaveHandle", "Scheduler", "all_reduce", "average_gradients", "barrier",
    "broadcast", "clip_grad_norm_", "dropped_steps", "flatten", "gathered", "init", "join",
    "load_checkpoint", "load_state_dict", "parallelize", "plan_of", "print_once", "profile_of",
    "ragged", "register_ddp_hook", "release", "report", "save_checkpoint", "save_safetensors",
    "state_dict", "synchronize", "unflatten",
]  # fmt: skip

_MODULES = {
    "buffers.flatten": ("flatten", "unflatten"),
    "buffers.fused": ("FusedBuffer",),
    "planning.plan": ("Plan",),
    "planning.profile": ("Profile",),
    "ragged.everyone": ("barrier", "print_once"),
    "scheduler.handle": ("Handle",),
    "scheduler.scheduler": ("Scheduler",),
    "training.api": (
        "clip_grad_norm_",
        "gathered",
        "join",
        "parallelize",
        "plan_of",
        "profile_of",
        "release",
        "synchronize",
    ),
    "training.ddp_hook": ("register_ddp_hook",),
    "training.report": ("report",),
    "checkpoint.background": ("SaveHandle",),
    "checkpoint.export": ("save_safetensors",),
    "checkpoint.folder": ("load_checkpoint", "save_checkpoint"),
    "checkpoint.state": ("load_state_dict", "state_dict"),
    "checkpoint.survivor": ("dropped_steps",),
    "collectives.blocking": ("all_reduce", "average_gradients", "broadcast"),
    "transport.launch.init": ("init",),
}

if TYPE_CHECKING:
    from . import ragged
    from .buffers.flatten import flatten, unflatten
    from .buffers.fused import FusedBuffer
    from .checkpoint.background import SaveHandle
    from .checkpoint.export import save_safetensors
    from .checkpoint.folder import load_checkpoint, save_checkpoint
    from .checkpoint.state import load_state_dict, state_dict
    from .checkpoint.survivor import dropped_steps
    from .collectives.blocking import all_reduce, average_gradients, broadcast
    from .planning.plan import Plan
    from .planning.profile import Profile
    from .ragged.everyone import barrier, print_once
    from .scheduler.handle import Handle
    from .scheduler.scheduler import Scheduler
    from .training.api import (
        clip_grad_norm_,
        gathered,
        join,
        parallelize,
        plan_of,
        profile_of,
        release,
        synchronize,
    )
    from .training.ddp_hook import register_ddp_hook
    from .training.report import report
    from .transport.launch.init import init
else:

    def __getattr__(name: str) -> object:
        if name == "ragged":
            return import_module(".ragged", __name__)
        for module, names in _MODULES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f".{module}", __name__), name)
                return value
        raise AttributeError(f"module 'fusedcomm' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
