"""Whether a rank can save by itself once the ranks have stopped, and which step it has."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from ..errors import DeadlineError, FusedCommError, MismatchError
from ..training.api import parallel_of
from ..training.parallel import Optimizer, Parallel
from ..training.pending import neutral
from ..transport import streams
from . import alone, background, pointer, signals, steps, waiting
from .signals import Interruption
from .writing import Share

_asked: "weakref.WeakSet[Parallel]" = weakref.WeakSet()  # Their programs know what was dropped.
_parted: "weakref.WeakSet[Parallel]" = weakref.WeakSet()  # A stamp differed, after the failure.
_divided: "weakref.WeakSet[Parallel]" = weakref.WeakSet()  # A save has shown that ranks hold parts.
_known: dict[Path, set[str | None]] = {}  # The saves that this job may have left as current.


def dropped_steps(model: nn.Module) -> int:
    """1 if the last `optimizer.step()` that returned will never be taken, and otherwise 0.

    With `overlap_forward` a step returns before its gradients have arrived. If the ranks stop
    meanwhile, none of it is applied. This waits until that is decided, and launches nothing.
    """
    parallel = parallel_of(model)
    _settle(parallel, signals.interruption())
    if cause_of(parallel) is not None:
        _asked.add(parallel)
    return int(parallel.pending.undo.miscounted)


def cause_of(parallel: Parallel) -> FusedCommError | None:
    """Why the ranks have stopped, if they have."""
    return parallel.session.failure or parallel.session.stopped


def note_divided(parallel: Parallel, divided: bool) -> None:
    """What a save or a load has shown, and a rank without local tensors could not see by itself."""
    if divided:
        _divided.add(parallel)


def is_divided(parallel: Parallel, optimizers: list[Optimizer]) -> bool:
    """Whether other ranks hold a part of the model or of its optimizers' state."""
    shown = parallel in _divided and parallel.session.peers.world > 1
    return shown or steps.is_divided(parallel, optimizers)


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
    interrupted: Interruption | None,
) -> None:
    """All of the last whole step, if this rank has it and it can be trusted."""
    session, cause = parallel.session, re.sub(r"(?<![.?])\Z", ".", str(cause_of(parallel)))
    with neutral(parallel.device):
        unsettled = _settle(parallel, interrupted)
        steps.check_no_abort(parallel)
        if obstacle := _obstacle(parallel, optimizers, extra, folder) or unsettled:
            raise _kind(parallel)(f"{cause} This rank cannot save alone: {obstacle}.")
        share = Share(parallel, optimizers, extra, steps.ALONE, copied=False, residuals=False)
    background.join(background.under_way(parallel, folder))
    alone.save(parallel, share, folder)
    rank = session.ranks[session.peers.rank]
    waiting.log.warning("fusedcomm, rank %d: %s A survivor has saved to %s.", rank, cause, folder)


def _settle(parallel: Parallel, interrupted: Interruption | None) -> str | None:
    """Apply or drop what is pending. Returns why a signal's handler finds no whole step, if so."""
    with outliving(parallel):
        if interrupted is not None:
            return steps.obstacle(parallel, interrupted)
        if not parallel.pending.undo.stepping:
            parallel.synchronize()
    return None


def _obstacle(
    parallel: Parallel, optimizers: list[Optimizer], extra: object, folder: Path
) -> str | None:
    session, undo = parallel.session, parallel.pending.undo
    if _kind(parallel) is MismatchError:
        return "the ranks may have come to different weights"
    if parallel.has_shards or is_divided(parallel, optimizers):
        return "the other ranks hold a part of this model or its optimizer"
    if doubt := undo.in_doubt:
        return f"{doubt}, so its weights may not be those of a whole step"
    if undo.miscounted and extra is not None and parallel not in _asked:
        return (
            "its last step was dropped, so a count of steps in `extra` may be one too high. "
            "Subtract fc.dropped_steps(model), and save again"
        )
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
