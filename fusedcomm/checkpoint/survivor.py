"""Whether a rank can save by itself once the ranks have stopped, and which step it has."""

import contextlib
import logging
import re
import sys
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from ..errors import DeadlineError, FusedCommError, MismatchError
from ..training.api import parallel_of
from ..training.parallel import Optimizer, Parallel
from ..transport import streams
from . import background, pointer
from .writing import Share, local_ids

AHEAD = (
    "The last optimizer.step() before the ranks stopped was dropped, so a count of steps in "
    "`extra` may be one too high. Subtract fc.dropped_steps(model) when saving."
)
_log = logging.getLogger("fusedcomm")
_asked: "weakref.WeakSet[Parallel]" = weakref.WeakSet()  # Their programs know what was dropped.
_parted: "weakref.WeakSet[Parallel]" = weakref.WeakSet()  # A stamp differed, after the failure.
_known: dict[Path, set[str | None]] = {}  # The saves that this job may have left as current.


def dropped_steps(model: nn.Module) -> int:
    """1 if the last `optimizer.step()` that returned will never be taken, and otherwise 0.

    With `overlap_forward` a step returns before its gradients have arrived. If the ranks stop
    meanwhile, none of it is applied. This waits until that is decided, and launches nothing.
    """
    parallel = parallel_of(model)
    with outliving(parallel):
        parallel.synchronize()
    if cause_of(parallel) is not None:
        _asked.add(parallel)
    return int(parallel.pending.undo.miscounted)


def cause_of(parallel: Parallel) -> FusedCommError | None:
    """Why the ranks have stopped, if they have."""
    return parallel.session.failure or parallel.session.stopped


def is_told(parallel: Parallel) -> bool:
    """Whether the program is dealing with an error. Otherwise it is making a routine save."""
    return parallel.session.reported or sys.exception() is not None


@contextlib.contextmanager
def outliving(parallel: Parallel) -> Iterator[None]:
    """Swallows the error that says that the ranks have stopped."""
    try:
        yield
    except FusedCommError as error:
        if cause_of(parallel) is None:
            raise
        if isinstance(error, MismatchError):
            _parted.add(parallel)


def remember(folder: Path, *names: str | None) -> None:
    _known[folder] = set(names)


def save(
    parallel: Parallel,
    optimizers: list[Optimizer],
    extra: object,
    folder: Path,
    earlier: list[background.SaveHandle],
    told: bool,
) -> None:
    """All of the last whole step, if this rank has it and it can be trusted."""
    session, undo = parallel.session, parallel.pending.undo
    if not undo.stepping:  # A signal's handler may be calling from inside a step.
        with outliving(parallel):  # What was pending is then applied, or dropped.
            parallel.synchronize()
    ahead = undo.dropped and extra is not None and parallel not in _asked
    obstacle = _obstacle(parallel, folder)
    if ahead and not told:  # The program has had no chance to correct its count.
        obstacle = obstacle or "its last step was dropped. See fc.dropped_steps, and save again"
    cause = re.sub(r"(?<![.?])\Z", ".", str(cause_of(parallel)))
    if obstacle is not None:
        raise _kind(parallel)(f"{cause} This rank cannot save alone: {obstacle}.")
    share = Share(parallel, optimizers, extra, copied=False, alone=True, ahead=ahead)
    with contextlib.suppress(FusedCommError):  # It is logged, and must not cost this save too.
        background.settle(earlier)
    background.save_alone(parallel, share, folder)
    rank = session.ranks[session.peers.rank]
    _log.warning("fusedcomm, rank %d: %s A survivor has saved to %s.", rank, cause, folder)
    if ahead:
        warnings.warn(f"fusedcomm: {AHEAD}", stacklevel=3)


def _obstacle(parallel: Parallel, folder: Path) -> str | None:
    session = parallel.session
    if _kind(parallel) is MismatchError:
        return "the ranks may have come to different weights"
    if parallel.has_shards or (session.peers.world > 1 and local_ids(parallel)):
        return "the other ranks hold a part of this model or its optimizer"
    if doubt := parallel.pending.undo.in_doubt:
        return f"{doubt}, so its weights may not be those of a whole step"
    if not streams.Moment(parallel.device).wait(session.timeout):
        return "the device is still waiting for a peer"
    # A rank that was frozen may wake up long after the job has gone on without it.
    now = pointer.peek(folder)
    if now and not now.alone and now.current not in _known.get(folder, {now.current}):
        return f"another job has saved to {folder} since"
    return None


def _kind(parallel: Parallel) -> type[FusedCommError]:
    cause = cause_of(parallel)
    if isinstance(cause, MismatchError) or parallel in _parted:
        return MismatchError
    return DeadlineError if isinstance(cause, DeadlineError) else FusedCommError
