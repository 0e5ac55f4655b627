"""Whether a rank can save by itself once the ranks have stopped, and which step it has."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from .._torch import neutral
from ..errors import DeadlineError, FusedCommError, MismatchError
from ..optimizers import Optimizer
from ..runtime import slow_io
from ..training.api import training_state
from ..training.state import TrainingState
from ..transport import streams
from . import alone, background, signals, steps
from .signals import Interruption
from .storage import pointer
from .writing import Share

_States = weakref.WeakSet[TrainingState]
_asked = _States()  # Their programs know what was dropped.
_parted = _States()  # A fingerprint differed, after the failure.
_divided = _States()  # A save has shown that ranks hold parts.
_known: dict[Path, set[str | None]] = {}  # The saves that this job may have left as current.


def dropped_steps(model: nn.Module) -> int:
    """1 if the last `optimizer.step()` that returned will never be taken, and otherwise 0.

    With `overlap_forward` a step returns before its gradients have arrived. If the ranks stop
    meanwhile, none of it is applied. This waits until that is decided, and launches nothing.
    """
    training = training_state(model)
    _flush(training, signals.interruption())
    if cause_of(training) is not None:
        _asked.add(training)
    return int(training.progress.miscounted)


def cause_of(training: TrainingState) -> FusedCommError | None:
    """Why the ranks have stopped, if they have."""
    return training.session.failure or training.session.stopped


def note_divided(training: TrainingState, divided: bool) -> None:
    """What a save or a load has shown, and a rank without local tensors could not see by itself."""
    if divided:
        _divided.add(training)


def is_divided(training: TrainingState, optimizers: list[Optimizer]) -> bool:
    """Whether other ranks hold a part of the model or of its optimizers' state."""
    shown = training in _divided and training.session.peers.world > 1
    return shown or steps.is_divided(training, optimizers)


@contextlib.contextmanager
def outliving(training: TrainingState) -> Iterator[None]:
    """Swallows the error that says that the ranks have stopped."""
    try:
        yield
    except FusedCommError as error:
        if cause_of(training) is None:
            raise
        if isinstance(error, MismatchError):
            _parted.add(training)


def remember(folder: Path, *names: str | None) -> None:
    _known[folder] = set(names)


def save(
    training: TrainingState,
    optimizers: list[Optimizer],
    extra: object,
    folder: Path,
    interrupted: Interruption | None,
) -> None:
    """All of the last whole step, if this rank has it and it can be trusted."""
    session, cause = training.session, re.sub(r"(?<![.?])\Z", ".", str(cause_of(training)))
    with neutral(training.device):
        unfinished = _flush(training, interrupted)
        steps.check_no_abort(training)
        if obstacle := _obstacle(training, optimizers, extra, folder) or unfinished:
            raise _kind(training)(f"{cause} This rank cannot save alone: {obstacle}.")
        share = Share(training, optimizers, extra, steps.ALONE, copied=False, residuals=False)
    background.join(background.under_way(training, folder))
    alone.save(training, share, folder)
    rank = session.rank
    slow_io.log.warning("fusedcomm, rank %d: %s A survivor has saved to %s.", rank, cause, folder)


def _flush(training: TrainingState, interrupted: Interruption | None) -> str | None:
    """Apply or drop what is deferred. Returns why a signal's handler finds no whole step, if so."""
    with outliving(training):
        if interrupted is not None:
            return steps.obstacle(training, interrupted)
        if not training.progress.stepping:
            training.synchronize()
    return None


def _obstacle(
    training: TrainingState, optimizers: list[Optimizer], extra: object, folder: Path
) -> str | None:
    session, progress = training.session, training.progress
    if _kind(training) is MismatchError:
        return "the ranks may have come to different weights"
    if training.has_shards or is_divided(training, optimizers):
        return "the other ranks hold a part of this model or its optimizer"
    if doubt := progress.doubt:
        return f"{doubt}, so its weights may not be those of a whole step"
    if progress.miscounted and extra is not None and training not in _asked:
        return (
            "its last step was dropped, so a count of steps in `extra` may be one too high. "
            "Subtract fc.dropped_steps(model), and save again"
        )
    if not streams.Moment(training.device).wait(session.timeout):
        return "the device is still waiting for a peer"
    # A rank that was frozen may wake up long after the job has gone on without it.
    now = pointer.peek(folder)
    if now and not now.alone and now.current not in _known.get(folder, {now.current}):
        return f"another job has saved to {folder} since"
    return None


def _kind(training: TrainingState) -> type[FusedCommError]:
    cause = cause_of(training)
    if isinstance(cause, MismatchError) or training in _parted:
        return MismatchError
    return DeadlineError if isinstance(cause, DeadlineError) else FusedCommError
