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
from ..runtime.variables import parse_path
from ..training.api import Optimizers, parallel_of
from ..training.parallel import Optimizer, Parallel
from . import (
    background,
    groups,
    handlers,
    pointer,
    reading,
    signals,
    steps,
    survivor,
    version1,
    waiting,
)
from . import state as whole
from .background import SaveHandle
from .loading import Load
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
    folder, parallel = Path(parse_path(path, "path")).absolute(), parallel_of(model)
    optimizers, interrupted = whole.own_optimizers(parallel, optimizer), signals.interruption()
    if interrupted is not None:
        with signals.postponed():
            if not handlers.save(parallel, optimizers, extra, folder, interrupted):
                survivor.save(parallel, optimizers, extra, folder, interrupted)
    elif (agreed := _meet_for_save(parallel, optimizers, folder, wait)) is None:
        with signals.postponed():
            survivor.save(parallel, optimizers, extra, folder, None)
    else:
        with signals.postponed():
            return _save_together(parallel, optimizers, extra, folder, agreed, wait)
    return None if wait else background.finished(parallel, folder)


def load_checkpoint(path: _Path, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Load what `save_checkpoint` wrote in any mode and world size. Returns its `extra`.

    All ranks call it, and each reads only its own shards. Nothing changes before every rank has
    read and verified all of those.
    """
    folder, parallel = Path(parse_path(path, "path")).absolute(), whole.settled(model)
    optimizers, peers = whole.own_optimizers(parallel, optimizer), parallel.session.peers
    parallel.runner.joining.refuse("fc.load_checkpoint")
    earlier = background.under_way(parallel, folder)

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

    found = pointer.Pointer(*waiting.on_first(parallel, "starting a load", find))
    saved = waiting.on_all(parallel, "opening a save", open_save)
    load = waiting.here(parallel, "fitting a save", lambda: Load(parallel, optimizers, saved))
    waiting.on_all(parallel, "reading a save", load.read)
    if saved.ahead:
        warnings.warn(f"fusedcomm: {folder} is from a survivor, and {_AHEAD}", stacklevel=2)
    with signals.postponed():
        load.apply()
    survivor.note_divided(parallel, saved.divided)
    groups.note_load(parallel, found.current, list(saved.ranks))
    survivor.remember(folder, found.current)
    return saved.extra


def _meet_for_save(
    parallel: Parallel, optimizers: list[Optimizer], folder: Path, wait: bool
) -> _Agreed | None:
    """None if a rank was lost before the save, whether or not this one had noticed."""
    if survivor.cause_of(parallel) is not None:
        return None
    parallel.runner.joining.refuse("fc.save_checkpoint")
    call = "fc.save_checkpoint" if wait else "fc.save_checkpoint(wait=False)"
    name = None if parallel.session.peers.rank else groups.new_name(parallel)
    with survivor.outliving(parallel):
        behind = bool(background.under_way(parallel, folder))
        answer = parallel.replay.meet(f"{call} with {len(optimizers)} optimizers", name, behind)
        whole.settled(parallel.model)
        own = steps.standing(parallel, optimizers, steps.obstacle(parallel, None))
        return _Agreed(answer.value, answer.flagged, whole.compare(parallel, call, own))
    return None


def _save_together(
    parallel: Parallel,
    optimizers: list[Optimizer],
    extra: object,
    folder: Path,
    agreed: _Agreed,
    wait: bool,
) -> SaveHandle | None:
    terms, save = agreed.terms, folder / agreed.name
    survivor.note_divided(parallel, terms.divided)
    if agreed.behind:
        earlier = background.under_way(parallel, folder)
        waiting.on_all(parallel, "the save before this one", lambda: background.join(earlier))
    copy = functools.partial(Share, parallel, optimizers, extra, terms, not wait, terms.alike)
    share = waiting.here(parallel, "copying for a save", copy)
    try:
        begin = functools.partial(pointer.begin, save, groups.inherited(parallel))
        survivor.remember(folder, waiting.on_first(parallel, "starting a save", begin), save.name)
        waiting.on_all(parallel, "finding a save's folder", lambda: pointer.check_visible(save))
        if not wait:
            return background.save_behind(parallel, share, save)
        waiting.on_all(parallel, "writing a save", lambda: share.write(save))
        waiting.on_first(parallel, "finishing a save", lambda: share.commit(save))
    except Exception:
        if parallel.session.peers.rank == 0:
            futures.wait([waiting.start(lambda: pointer.discard(save))], parallel.session.timeout)
        raise
    return None
