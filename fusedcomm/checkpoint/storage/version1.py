"""Reads saves of version 1, which torch.distributed.checkpoint wrote.

    rest.pt     shapes, buffers, hyperparameters and other state that is not per element
    .metadata   a pickle that says where each piece of each flat tensor lies
    *.distcp    the pieces, each an archive of torch.save

They have no digests of ours, but each archive has a CRC of every entry, which torch does not check.
"""

import functools
import io
import pickle
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...errors import InputError
from .parts import damaged, unreadable
from .reading import Flat, Saved, State


class _Piece(NamedTuple):
    start: int
    stop: int
    file: Path
    offset: int
    length: int


class _Record:
    """Stands for every class and function that the pickle names, so that none of them runs."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Inert(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return _Record


def open_save(save: Path) -> Saved:
    rest, metadata = _archive(save / "rest.pt"), save / ".metadata"
    if not isinstance(rest, dict):
        raise damaged(save / "rest.pt", "it is another file of the save")
    listed = _list_pieces(metadata)

    def flat(key: str, shape: tuple[int, ...]) -> Flat:
        dtype, pieces = listed.get(key, (torch.uint8, []))
        starts, stops = [piece.start for piece in pieces], [piece.stop for piece in pieces]
        if [*starts, torch.Size(shape).numel()] != [0, *stops]:
            raise damaged(metadata, f"it does not list all of {key!r}")
        return Flat(torch.Size(shape), dtype, functools.partial(_fill, pieces))

    weights = rest["model"] | {name: flat(*each) for name, each in rest["flat"].items()}
    states = []
    for saved in rest["optimizers"]:
        state, saved["state"], shapes = saved["state"], {}, {}
        for number, key, name, shape, _ in saved.pop("flat"):
            state[number][key], shapes[number] = flat(name, shape), shape
        states.append({at: State(shapes.get(at), own.copy) for at, own in state.items()})
    return Saved(weights, set(), rest["metadata"], rest["optimizers"], states, rest["extra"])


def _list_pieces(file: Path) -> dict[str, tuple[torch.dtype, list[_Piece]]]:
    try:
        metadata = _Inert(io.BytesIO(file.read_bytes())).load().state
        tensors, pieces = metadata["state_dict_metadata"], defaultdict(list)
        for index, place in metadata["storage_data"].items():
            key, start, at = index.state["fqn"], _number(index.state["offset"]), place.state
            chunk = tensors[key].state["chunks"][index.state["index"]].state
            if size := _number(chunk["sizes"]):
                where = file.with_name(at["relative_path"]), at["offset"], at["length"]
                pieces[key].append(_Piece(start, start + size, *where))
        return {
            key: (each.state["properties"].state[0], sorted(pieces[key]))
            for key, each in tensors.items()
        }
    except OSError as error:
        raise unreadable(file, error) from error
    except Exception as error:
        raise damaged(file, repr(error)) from error


def _number(size: _Record) -> int:
    """The one in a torch.Size."""
    return int(size.arguments[0][0])


def _fill(pieces: list[_Piece], start: int, out: torch.Tensor) -> None:
    for piece in pieces:
        first, last = max(piece.start, start), min(piece.stop, start + len(out))
        if first < last:
            tensor = _archive(piece.file, piece.offset, piece.length)
            found = torch.is_tensor(tensor) and (tensor.shape, tensor.dtype)
            if found != ((piece.stop - piece.start,), out.dtype):
                raise damaged(piece.file, "it does not have the tensors that .metadata lists")
            out[first - start : last - start] = tensor[first - piece.start : last - piece.start]


def _archive(file: Path, offset: int = 0, length: int = -1) -> Any:
    try:
        with open(file, "rb") as stream:
            stream.seek(offset)
            data = io.BytesIO(stream.read(length))
    except OSError as error:
        raise unreadable(file, error) from error
    try:
        with zipfile.ZipFile(data) as archive:
            # A program can tell torch to leave the CRCs out, and then they are all zero.
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None:
                raise zipfile.BadZipFile("its bytes have changed")
        data.seek(0)
        return torch.load(data, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{file} cannot be loaded: {error}") from error
    except Exception as error:
        raise damaged(file, error) from error
