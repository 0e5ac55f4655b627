"""checkpoint.json, which names the current save: reading it, replacing it, and removing the rest.

Note [Tickets]
Several processes may work in one folder, and shared file systems have no lock to rely on. So the
first file of a save is an empty checkpoint.json of its own, its ticket. Committing fills that in
and moves it up. Whoever removes a save takes its ticket first. If the ticket was there, the save
can never become current. If it was not, the save is current now or never will be again. So the
current save is never removed, whoever races with whom.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from .parts import damaged, digest, unreadable

NAME = "checkpoint.json"
_FORMAT, _VERSION = "fusedcomm-checkpoint", 2
_SAVE = re.compile(r"save-[0-9a-f]{32}")
_EXCUSE = re.compile(r"save-[0-9a-f]{32}\.failed-\d+-\d+")


class Pointer(NamedTuple):
    version: int
    current: str
    index_digest: str
    alone: bool  # Whether a survivor wrote it by itself.


class Foreign(InputError):
    """The file is another program's, or a later version's. It is never replaced."""


def new_name() -> str:
    return f"save-{uuid.uuid4().hex}"


def read(folder: Path) -> Pointer | None:
    file = folder / NAME
    try:
        fields = json.loads(file.read_bytes())
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(file, error) from error
    except ValueError as error:
        raise damaged(file, error) from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise Foreign(f"{file} is not from fc.save_checkpoint")
    if (version := fields.get("version")) not in (1, _VERSION):
        raise Foreign(
            f"{file} has version {version!r}, and this fusedcomm reads up to {_VERSION}; upgrade it"
        )
    if not _SAVE.fullmatch(name := str(fields.get("current"))):
        raise damaged(file, f"{name!r} is not the name of a save")
    pointer = Pointer(version, name, fields.get("index_digest", ""), fields.get("alone", False))
    if (version > 1 or "check" in fields) and fields != _fields(pointer):
        raise damaged(file, "it is not what was saved")
    return pointer


def peek(folder: Path) -> Pointer | None:
    """None also if it cannot be read."""
    with contextlib.suppress(InputError):
        return read(folder)
    return None


def begin(save: Path) -> None:
    """Make room by removing what killed saves have left, then the new folder and its ticket."""
    try:
        read(save.parent)
    except InputError as error:  # A damaged one of ours must not stop the job from saving.
        if isinstance(error, Foreign) or not any(save.parent.glob("save-*")):
            raise
    sweep(save.parent)
    save.mkdir(parents=True)
    (save / NAME).touch(exist_ok=False)


def commit(save: Path, index_digest: str, alone: bool) -> None:
    """Every file of the save is on disk. See Note [Tickets]."""
    folder, pointer = save.parent, Pointer(_VERSION, save.name, index_digest, alone)
    write_durably(save / NAME, json.dumps(_fields(pointer)).encode(), "r+b")
    sync(save)
    sync(folder)
    for parent in () if (folder / NAME).exists() else folder.parents:  # `begin` may have made them.
        with contextlib.suppress(OSError):
            sync(parent)
    os.replace(save / NAME, folder / NAME)
    sync(folder)


def sweep(folder: Path) -> None:
    """Remove all saves but the current one. What cannot be removed is left to the next try."""
    current = peek(folder)
    for each in list(folder.glob("save-*")):
        if _EXCUSE.fullmatch(each.name):
            with contextlib.suppress(OSError):
                each.unlink()
        elif _SAVE.fullmatch(each.name) and (current is None or each.name != current.current):
            discard(each)


def discard(save: Path) -> None:
    """Remove it, unless it is the current save or may be. See Note [Tickets]."""
    with contextlib.suppress(OSError):
        return save.rmdir()  # Before its ticket is made, it is empty.
    with contextlib.suppress(OSError, InputError):
        try:
            (save / NAME).unlink()
        except FileNotFoundError:
            if (pointer := read(save.parent)) is not None and pointer.current == save.name:
                return
            sync(save.parent)  # After a power cut, the pointer must not lead here again.
        shutil.rmtree(save, ignore_errors=True)


def check_visible(save: Path) -> None:
    """On a rank other than the one that has begun it."""
    if not (save / NAME).exists():
        for parent in reversed(save.parents):  # A network client may remember one as missing.
            with contextlib.suppress(OSError), os.scandir(parent):
                pass
    if not (save / NAME).exists():
        raise InputError(
            f"{save.parent} lacks the {save.name} that rank 0 has just made. All ranks must give "
            "the same path, on a file system that they share"
        )


def write_durably(file: Path, data: bytes, mode: str = "wb") -> None:
    try:
        with open(file, mode) as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:  # Only that of `open` names the file.
        raise OSError(error.errno, error.strerror, str(file)) from error


def sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _fields(pointer: Pointer) -> dict[str, object]:
    return {"format": _FORMAT, **pointer._asdict(), "check": digest(json.dumps(pointer).encode())}
