"""Tells the saves of one job's process groups apart, so that none replaces another's.

A save's name begins with a digest of its job and one of its group's ranks. So a save that is still
being written shows whose it is, and the folder needs no lock.
"""

import secrets
import weakref

import torch.distributed as dist

from ..training.state import TrainingState
from .board import Board
from .storage import parts, pointer

_jobs: "weakref.WeakKeyDictionary[object, str]" = weakref.WeakKeyDictionary()  # By default group.
_inherited: "weakref.WeakKeyDictionary[TrainingState, str]" = weakref.WeakKeyDictionary()


def new_name(training: TrainingState) -> str:
    """For a save of this model."""
    return pointer.new_name(_job(), parts.digest(str(training.session.ranks).encode()))


def note_load(training: TrainingState, name: str, ranks: list[int]) -> None:
    """A group that resumes from a save of some of its own ranks has taken their work over."""
    if not set(ranks).isdisjoint(training.session.ranks):
        _inherited[training] = name


def inherited(training: TrainingState) -> str | None:
    """The name of another group's save that this one may replace."""
    return _inherited.get(training)


def _job() -> str:
    """The same on all ranks. torchrun keeps its store when it restarts a job with other ranks."""
    own = secrets.token_hex(8)
    if not (dist.is_available() and dist.is_initialized()):
        return own
    if (world := dist.group.WORLD) not in _jobs:
        _jobs[world] = Board(world, "job").post(str(dist.get_world_size()), own)
    return _jobs[world]
