"""fc.save_checkpoint and fc.load_checkpoint. A checkpoint is a folder that all ranks can reach:

    checkpoint.json               the format's version, and the name of the current save
    save-ID/index.json            every value that is no tensor, and where each tensor lies
    save-ID/rank-N.safetensors    the tensors that rank N wrote

A save fills a new subfolder, and only then replaces checkpoint.json. So one that is killed leaves
the save before it whole.
"""

import functools
import os
import warnings
from concurrent import futures
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

from torch import nn

from ..errors import InputError
from ..optimizers import Optimizer
from ..runtime import slow_io
from ..runtime.variables import parse_path
from ..training.api import Optimizers, training_state
from ..training.state import TrainingState
from . import background, groups, handlers, signals, steps, survivor
from . import state as whole
from .background import SaveHandle
from .loading import Load
from .storage import pointer, reading, version1
from .writing import Share

_Path = str | os.PathLike[str]
_AHEAD = "its last step was dropped, so a count of steps in `extra` may be one too high"


class _Agreed(NamedTuple):
    """What the ranks have settled before they save."""

    name: str
    behind: bool  # Whether an earlier save is still under way on some rank.
    terms: steps.Terms


@overload
def save_checkpoint(
    path: _Path, model: nn.Module, optimizer: Optimizers = None, *, extra: Any = None,
    wait: Literal[False],
) -> SaveHandle: ...  # fmt: skip
@overload
def save_checkpoint(
    path: _Path, model: nn.Module, optimizer: Optimizers = None, *, extra: Any = None,
    wait: bool = True,
) -> SaveHandle | None: ...  # fmt: skip
def save_checkpoint(
    path: _Path,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    wait: bool = True,
) -> SaveHandle | None:
    """Write each rank's shards under the folder `path`, without gathering them. All ranks call it.

    Once a rank is lost, each survivor of a model without shards may call it by itself. See
    `dropped_steps` for the step that it then saves. From a signal's handler it saves a whole step
    before it returns, or raises within seconds.

    Args:
        extra: Rank 0's own state, such as a step count or an LR scheduler's `state_dict()`. It
            may hold tensors and plain Python values.
        wait: If false, return a handle once the shards are copied, and write them meanwhile. An
            error reaches the handle, or else fails the process when it exits.
    """
    folder, training = Path(parse_path(path, "path")).absolute(), training_state(model)
    optimizers, interrupted = whole.own_optimizers(training, optimizer), signals.interruption()
    if interrupted is not None:
        with signals.postponed():
            if not handlers.save(training, optimizers, extra, folder, interrupted):
                survivor.save(training, optimizers, extra, folder, interrupted)
    elif (agreed := _meet_for_save(training, optimizers, folder, wait)) is None:
        with signals.postponed():
            survivor.save(training, optimizers, extra, folder, None)
    else:
        with signals.postponed():
            return _save_together(training, optimizers, extra, folder, agreed, wait)
    return None if wait else background.finished(training, folder)


def load_checkpoint(path: _Path, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Load what `save_checkpoint` wrote in any mode and world size. Returns its `extra`.

    All ranks call it, and each reads only its own shards. Nothing changes before every rank has
    read and verified all of those.
    """
    folder, training = Path(parse_path(path, "path")).absolute(), training_state(model)
    training.verify()
    optimizers, peers = whole.own_optimizers(training, optimizer), training.session.peers
    training.refuse_in_join("fc.load_checkpoint")
    earlier = background.under_way(training, folder)

    def find() -> pointer.Pointer:
        background.join(earlier)
        if (found := pointer.read(folder)) is None:
            raise InputError(f"there is no checkpoint in {folder}: it has no {pointer.NAME}")
        return found

    def open_save() -> reading.Saved:
        save = folder / found.current
        if found.version == 1:
            return version1.open_save(save)
        return reading.open_save(save, found.index_digest, peers.rank, peers.world)

    found = pointer.Pointer(*slow_io.on_first(training.queue, "starting a load", find))
    saved = slow_io.on_all(training.queue, "opening a save", open_save)
    load = slow_io.here(training.queue, "fitting a save", lambda: Load(training, optimizers, saved))
    slow_io.on_all(training.queue, "reading a save", load.read)
    if saved.ahead:
        warnings.warn(f"fusedcomm: {folder} is from a survivor, and {_AHEAD}", stacklevel=2)
    with signals.postponed():
        load.apply()
    survivor.note_divided(training, saved.divided)
    groups.note_load(training, found.current, list(saved.ranks))
    survivor.remember(folder, found.current)
    return saved.extra


def _meet_for_save(
    training: TrainingState, optimizers: list[Optimizer], folder: Path, wait: bool
) -> _Agreed | None:
    """None if a rank was lost before the save, whether or not this one had noticed."""
    if survivor.cause_of(training) is not None:
        return None
    training.refuse_in_join("fc.save_checkpoint")
    call = "fc.save_checkpoint" if wait else "fc.save_checkpoint(wait=False)"
    name = None if training.session.peers.rank else groups.new_name(training)
    with survivor.outliving(training):
        behind = bool(background.under_way(training, folder))
        answer = training.queue.barrier(f"{call} with {len(optimizers)} optimizers", name, behind)
        training.verify()
        own = steps.standing(training, optimizers, steps.obstacle(training, None))
        return _Agreed(answer.value, answer.flagged, whole.compare(training, call, own))
    return None


def _save_together(
    training: TrainingState,
    optimizers: list[Optimizer],
    extra: object,
    folder: Path,
    agreed: _Agreed,
    wait: bool,
) -> SaveHandle | None:
    terms, save = agreed.terms, folder / agreed.name
    survivor.note_divided(training, terms.divided)
    if agreed.behind:
        earlier = background.under_way(training, folder)
        slow_io.on_all(training.queue, "the save before this one", lambda: background.join(earlier))
    copy = functools.partial(Share, training, optimizers, extra, terms, not wait, terms.alike)
    share = slow_io.here(training.queue, "copying for a save", copy)
    try:
        begin = functools.partial(pointer.begin, save, groups.inherited(training))
        survivor.remember(
            folder, slow_io.on_first(training.queue, "starting a save", begin), save.name
        )
        slow_io.on_all(
            training.queue, "finding a save's folder", lambda: pointer.check_visible(save)
        )
        if not wait:
            return background.save_behind(training, share, save)
        slow_io.on_all(training.queue, "writing a save", lambda: share.write(save))
        slow_io.on_first(training.queue, "finishing a save", lambda: share.commit(save))
    except Exception:
        if training.session.peers.rank == 0:
            futures.wait([slow_io.start(lambda: pointer.discard(save))], training.session.timeout)
        raise
    return None
