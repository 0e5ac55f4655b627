"""fc.save_checkpoint and fc.load_checkpoint. A checkpoint is a folder that all ranks can reach:

    checkpoint.json               the format's version, and the name of the current save
    save-ID/index.json            every value that is no tensor, and where each tensor lies
    save-ID/rank-N.safetensors    the tensors that rank N wrote

A save fills a new subfolder, and only then replaces checkpoint.json. So one that is killed leaves
the save before it whole.
"""

import os
import warnings
import zlib
from concurrent import futures
from pathlib import Path
from typing import Any, Literal, overload

from torch import nn

from ..errors import InputError
from ..runtime.replay import Answer
from ..runtime.variables import parse_path
from ..training.api import Optimizers, parallel_of
from ..training.parallel import Optimizer, Parallel
from ..training.params import tensors_of
from . import background, pointer, reading, survivor, version1, waiting
from . import state as whole
from .background import SaveHandle
from .loading import Load
from .writing import Share

_Path = str | os.PathLike[str]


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
    `dropped_steps` for the step that it then saves.

    Args:
        extra: Rank 0's own state, such as a step count or an LR scheduler's `state_dict()`. It
            may hold tensors and plain Python values.
        wait: If false, return a handle once the shards are copied, and write them meanwhile. An
            error reaches the handle, or else the next save.
    """
    folder, parallel = Path(parse_path(path, "path")).absolute(), parallel_of(model)
    optimizers = whole.own_optimizers(parallel, optimizer)
    earlier = background.unsettled(parallel, folder)
    told = survivor.is_told(parallel)
    if (answer := _meet_for_save(parallel, optimizers, wait, bool(earlier))) is None:
        survivor.save(parallel, optimizers, extra, folder, earlier, told)
        return None if wait else background.finished(parallel, folder)
    if answer.flagged:
        waiting.on_all(parallel, "the save before this one", lambda: background.settle(earlier))
    share = waiting.here(
        parallel, "copying for a save", lambda: Share(parallel, optimizers, extra, copied=not wait)
    )
    save = folder / answer.value
    try:
        current = waiting.on_first(parallel, "starting a save", lambda: pointer.begin(save))
        survivor.remember(folder, current, save.name)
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


def load_checkpoint(path: _Path, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Load what `save_checkpoint` wrote in any mode and world size. Returns its `extra`.

    All ranks call it, and each reads only its own shards. Nothing changes before every rank has
    read and verified all of those.
    """
    folder, parallel = Path(parse_path(path, "path")).absolute(), whole.settled(model)
    optimizers, peers = whole.own_optimizers(parallel, optimizer), parallel.session.peers
    parallel.runner.joining.refuse("fc.load_checkpoint")
    earlier = background.unsettled(parallel, folder)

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
        warnings.warn(f"fusedcomm: {folder} is from a survivor. {survivor.AHEAD}", stacklevel=2)
    load.apply()
    survivor.remember(folder, found.current)
    return saved.extra


def _meet_for_save(
    parallel: Parallel, optimizers: list[Optimizer], wait: bool, unsettled: bool
) -> Answer | None:
    """None if a rank was lost before the save, whether or not this one had noticed."""
    if survivor.cause_of(parallel) is not None:
        return None
    parallel.runner.joining.refuse("fc.save_checkpoint")
    call = "fc.save_checkpoint" if wait else "fc.save_checkpoint(wait=False)"
    name = None if parallel.session.peers.rank else pointer.new_name()
    with survivor.outliving(parallel):
        whole.settled(parallel.model)
        subject = f"{call} with {_order_of(parallel, optimizers)}"
        return parallel.replay.meet(subject, name, unsettled)
    return None


def _order_of(parallel: Parallel, optimizers: list[Optimizer]) -> str:
    """State is saved by its number, so every rank must number the parameters alike."""
    names = {
        id(param.parameter if param.shard is None else param.shard): param.name
        for param in parallel.params
        if param.placement != "local"
    }
    order = [[names.get(id(each)) for each in tensors_of(optimizer)] for optimizer in optimizers]
    return f"the optimizer's parameters in the order {zlib.crc32(ascii(order).encode()):08x}"
