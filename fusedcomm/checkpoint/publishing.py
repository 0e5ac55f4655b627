"""Moves a finished export into its folder, which has whole weights, old or new, at every moment.

Readers take model.safetensors if it is there, and else the index. So one call changes which weights
the folder has: the rename of one of those two, or the removal of the first. Until then no file that
the old weights need is touched.
"""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

from .. import jsonfile
from ..errors import InputError
from ..names import INDEX, SINGLE
from .storage.pointer import sync, write_durably

_PART = re.compile(r"model-\d{5}-of-\d{5}(\.[0-9a-f]{8})?\.safetensors")
_CONFIG_KEYS = {"transformers_version", "model_type", "architectures", "eos_token_id", "peft_type"}
_Files = dict[str, list[str]]  # The names of the tensors in each.


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Raise if a file of one of these names is there, and is not what an export writes."""
    names = set(names)
    for name in sorted(names if SINGLE in names else names | {SINGLE, INDEX}):
        if (file := folder / name).exists() and not _is_of_an_export(file):
            raise InputError(
                f"{file} is in the way, and is no part of a model's weights or config. Move it, or "
                "export to another folder"
            )


def publish(staging: Path, files: _Files, total_bytes: int) -> None:
    """`staging` lies in the folder. It has these files, and perhaps a config."""
    folder, staged = staging.parent, os.listdir(staging)
    check_replaceable(folder, staged)
    for name in staged:
        with open(staging / name, "r+b") as file:
            os.fsync(file.fileno())
    if SINGLE in files:
        os.replace(staging / SINGLE, folder / SINGLE)
        needed = {SINGLE}
    else:
        needed = {INDEX, *_publish_parts(staging, files, total_bytes)}
        (folder / SINGLE).unlink(missing_ok=True)
    for name in set(staged).difference(files):
        os.replace(staging / name, folder / name)
    sync(folder)
    for old in sorted(folder.iterdir(), key=lambda each: each.name != INDEX):
        outdated = (old.name == INDEX or _PART.fullmatch(old.name)) and old.name not in needed
        with contextlib.suppress(OSError):  # It is left to the next export.
            if outdated and _is_of_an_export(old):
                old.unlink()


def _publish_parts(staging: Path, files: _Files, total_bytes: int) -> list[str]:
    """Move the parts and their index in. Returns the parts' names in the folder.

    If old parts have the same names, the new ones first come under others. They get their own
    names as hard links afterwards, where the file system has those.
    """
    folder, taken = staging.parent, any((staging.parent / name).exists() for name in files)
    suffix = f".{secrets.token_hex(4)}.safetensors" if taken else ".safetensors"
    interim = {name: str(Path(name).with_suffix(suffix)) for name in files}
    _stage_index(staging, {interim[name]: keys for name, keys in files.items()}, total_bytes)
    try:
        for name in files:
            os.replace(staging / name, folder / interim[name])
        _switch_index(staging)
    except OSError:
        for name in interim.values() if (staging / INDEX).exists() else ():
            (folder / name).unlink(missing_ok=True)
        raise
    if not taken:
        return list(files)
    try:
        for name in files:
            os.link(folder / interim[name], staging / name)
    except OSError:
        return list(interim.values())
    _stage_index(staging, files, total_bytes)
    for name in files:
        os.replace(staging / name, folder / name)
    _switch_index(staging)
    return list(files)


def _stage_index(staging: Path, files: _Files, total_bytes: int) -> None:
    weight_map = {key: name for name, keys in files.items() for key in keys}
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_durably(staging / INDEX, json.dumps(index, indent=2).encode())


def _switch_index(staging: Path) -> None:
    sync(staging.parent)
    os.replace(staging / INDEX, staging.parent / INDEX)
    sync(staging.parent)


def _is_of_an_export(file: Path) -> bool:
    """Weights that were cut short count, and so does an empty file."""
    if not file.is_file():
        return False
    with open(file, "rb") as stream:
        start = stream.read(9)
    if not start or file.suffix == ".safetensors":
        return not start or start[4:] == b"\0\0\0\0{"  # The length of a header, and its start.
    try:
        fields = jsonfile.load(file)
    except InputError:
        return False
    keys = {"weight_map"} if file.name == INDEX else _CONFIG_KEYS
    return isinstance(fields, dict) and not keys.isdisjoint(fields)
