"""fc.ragged.scatter_hdf5: one rank reads a dataset, a shard at a time, and deals it out."""

import contextlib
import os
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from ..errors import FusedCommError, InputError
from ..transport.backends.uneven import HOST
from ..transport.collective import Finish
from ..transport.peers import Group
from . import forms
from .call import Call
from .collectives import Device, only, shard_rows
from .forms import Form

_NAMES_SHOWN = 10


def scatter_hdf5(
    path: str | os.PathLike[str] | None,
    keys: str | Iterable[str] | None,
    src: int = 0,
    *,
    group: Group = None,
    device: Device = None,
) -> torch.Tensor:
    """Return this rank's rows of the first of `keys` that the file has, split as by `scatter`.

    Only global rank `src` looks at `path` and `keys`, and needs h5py. It holds two shards at most.
    """
    with Call("fc.ragged.scatter_hdf5", group) as call, contextlib.ExitStack() as files:
        with call.checking():
            root, device = call.root(src, "src"), forms.checked_device(device)
            reader = _Reader(path, keys, files) if call.rank == root else None
        described, rows = call.agree(reader and (reader.form, reader.rows))[root]
        form, shards = Form(*described), shard_rows(rows, call.world)
        own = _deal(call, reader, shards) if reader else _receive(call, form, shards, root)
        # Reading may have failed part of the way. No rank returns until it knows.
        with call.checking():
            if reader and reader.failure:
                raise reader.failure
        call.agree()
    return own.to(device or HOST)


def _deal(call: Call, reader: "_Reader", shards: list[int]) -> torch.Tensor:
    """Read each shard while the one before it travels, and our own last."""
    starts, nothing = [0, *accumulate(shards)], only(0, [], call.world)
    finish: Finish | None = None
    for peer in _takers(shards, call.rank):
        shard = reader.read(starts[peer], shards[peer])
        if finish:
            finish()
        finish = call.start(only(peer, [shard], call.world), nothing, reader.form)
    own = reader.read(starts[call.rank], shards[call.rank])
    if finish:
        finish()
    return own


def _receive(call: Call, form: Form, shards: list[int], root: int) -> torch.Tensor:
    own = form.new(shards[call.rank], HOST)
    for peer in _takers(shards, root):  # NCCL needs every rank in every turn.
        receives = only(root, [own] if peer == call.rank else [], call.world)
        call.start(only(root, [], call.world), receives, form)()
    return own


def _takers(shards: list[int], root: int) -> list[int]:
    return [peer for peer, rows in enumerate(shards) if rows and peer != root]


class _Reader:
    """An open dataset. After a failure it gives zeros, so that the turns still run to their end."""

    def __init__(self, path: Any, keys: Any, files: contextlib.ExitStack) -> None:
        names = _checked_keys(keys)
        file = files.enter_context(_open(path))
        name, self._dataset = _find(file, names)
        self._label = f"dataset {name!r} of {file.filename!r}"
        shape, dtype = self._dataset.shape, self._dataset.dtype
        if not shape:
            raise InputError(f"{self._label}: expected rows to split, got no dimensions")
        try:
            native = torch.from_numpy(np.empty(0, dtype.base.newbyteorder("="))).dtype
        except TypeError:
            raise InputError(
                f"{self._label}: expected numbers that torch has, got {dtype}"
            ) from None
        self.form = Form(str(native), [*shape[1:], *dtype.shape], "cpu", False)
        self.rows: int = shape[0]
        self.failure: Exception | None = None

    def read(self, start: int, rows: int) -> torch.Tensor:
        shard = self.form.new(rows, HOST)
        if shard.numel() and not self.failure:
            try:
                self._fill(shard, start)
            except Exception as error:
                self.failure = InputError(
                    f"{self._label}: cannot read rows {start} to {start + rows - 1}: {error}"
                )
        return shard.zero_() if self.failure else shard

    def _fill(self, shard: torch.Tensor, start: int) -> None:
        """In the file's byte order, since HDF5 converts slowly and through a buffer."""
        h5py, dataset = _h5py(), self._dataset
        shape = (len(shard), *dataset.shape[1:])
        selection = dataset.id.get_space()
        selection.select_hyperslab((start,) + (0,) * (len(shape) - 1), shape)
        array, kind = shard.numpy(), h5py.h5t.py_create(dataset.dtype)
        dataset.id.read(h5py.h5s.create_simple(shape), selection, array, kind)
        if not dataset.dtype.base.isnative:
            array.byteswap(inplace=True)


def _h5py() -> Any:
    try:
        import h5py
    except ImportError as error:
        raise FusedCommError('scatter_hdf5 needs h5py: install "fusedcomm[hdf5]"') from error
    return h5py


def _checked_keys(keys: Any) -> list[str]:
    names = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if (
        isinstance(keys, (set, frozenset))
        or not names
        or not all(isinstance(n, str) for n in names)
    ):
        raise InputError(f"keys: expected a dataset's name, or a list of them, got {keys!r}")
    return names


def _open(path: Any) -> Any:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise InputError(f"path: expected the path of a file, got {path!r}")
    name = os.path.expanduser(os.fsdecode(path))
    try:
        return _h5py().File(name, "r")
    except FileNotFoundError:
        raise InputError(f"path: there is no file {name!r}") from None
    except OSError as error:
        raise InputError(f"path: cannot open {name!r} as an HDF5 file: {error}") from None


def _find(file: Any, names: list[str]) -> tuple[str, Any]:
    for name in names:
        if not name or name not in file:
            continue
        found = file.get(name)
        if isinstance(found, _h5py().Dataset):
            return name, found
        what = "a link that leads nowhere" if found is None else f"a {type(found).__name__.lower()}"
        raise InputError(f"keys: {name!r} in {file.filename!r} is {what}; {_contents(file)}")
    raise InputError(f"keys: {file.filename!r} has none of {names}; {_contents(file)}")


def _contents(file: Any) -> str:
    names: list[str] = []

    def note(name: str, found: Any) -> bool | None:
        if isinstance(found, _h5py().Dataset):
            names.append(name)
        return len(names) > _NAMES_SHOWN or None

    more = " and more" if file.visititems(note) else ""
    return f"its datasets are {names[:_NAMES_SHOWN]}{more}"
