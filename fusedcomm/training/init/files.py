"""Reads a folder of safetensors files: their headers, and ranges of one tensor."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ... import jsonfile
from ...errors import InputError
from ...names import INDEX, SINGLE

_LISTED = 20  # Names of one kind in an error.


class Stored(NamedTuple):
    """One tensor in a file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def load(self) -> torch.Tensor:
        """The file stays mapped only while the result lives, and is read as that is."""
        with safe_open(self.file, "pt") as opened:
            tensor: torch.Tensor = opened.get_tensor(self.key)
        return tensor

    def blank(self) -> torch.Tensor:
        """On the meta device. Its dtype tells only whether the tensor is of floats."""
        dtype = torch.float32 if self.dtype.startswith(("F", "BF")) else torch.int64
        return torch.empty(self.shape, dtype=dtype, device="meta")


def _files(path: Path, what: str) -> dict[Path, set[str]]:
    """With the keys that the index gives each."""
    if path.is_dir():
        for pattern in (SINGLE, INDEX, "*.safetensors.index.json", "*.safetensors"):
            if found := sorted(path.glob(pattern)):
                break
        if len(found) != 1:
            names = listed(sorted(each.name for each in found or path.iterdir())) or "nothing"
            raise InputError(
                f"{what}: expected one .safetensors file or one index in {path}, found {names}"
            )
        path = found[0]
    elif not path.exists():
        raise InputError(
            f"{what}: there is no {path}. For a model of the Hugging Face Hub, pass the folder "
            "that huggingface_hub.snapshot_download returns."
        )
    if path.suffix.lower() != ".json":
        return {path: set()}
    files: dict[Path, set[str]] = {}
    for key, name in read_index(path, what).items():
        # By its text, since a link may lead anywhere: the Hugging Face cache is made of links.
        if Path(name).anchor or os.pardir in Path(name).parts or "\0" in name:
            raise InputError(f"{what}: {path} names {name!r}, which is no file in its folder")
        files.setdefault(path.parent / name, set()).add(key)
    return files


def read_index(path: Path, what: str) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    expected = f'{what}: expected JSON with a "weight_map" of file names in {path}'
    try:
        index = jsonfile.load(path)
    except (OSError, InputError) as error:
        raise InputError(f"{expected}: {error}") from None
    names = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(names, dict) and all(isinstance(name, str) for name in names.values())):
        raise InputError(expected)
    return names


def read_headers(path: Path, what: str) -> dict[str, Stored]:
    stored, broken = {}, []
    for file, indexed in _files(path, what).items():
        try:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118 (it is no dict)
                    part = opened.get_slice(key)
                    if key not in stored or key in indexed:
                        stored[key] = Stored(file, key, tuple(part.get_shape()), part.get_dtype())
        except (OSError, SafetensorError) as error:
            state = "is cut short or damaged" if file.is_file() else "is missing"
            broken.append(f"{file} {state} ({error})")
    if broken:
        raise InputError(f"{what}: {listed(broken)}")
    return stored


def listed(names: list[str]) -> str:
    more = f", and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
