"""checkpoint.json, which names the current save: reading it, replacing it, and removing the rest.

Note [Tickets]
Several processes may work in one folder, and shared file systems have no lock to rely on. So the
first file of a save is an empty checkpoint.json of its own, its ticket. Committing fills that in
and moves it up. Whoever removes a save takes its ticket first. If the ticket was there, the save
can never become current. If it was not, the save is current now or never will be again. So the
current save is never removed, whoever races with whom.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ... import jsonfile
from ...errors import InputError
from .parts import damaged, digest, unreadable

NAME, INDEX, CLAIM = "checkpoint.json", "index.json", "survivor-is-saving"
MAX_INDEX_BYTES = 512 << 20  # It grows with the ranks, and holds `extra`.
_FORMAT, _VERSION = "fusedcomm-checkpoint", 3
_SAVE = re.compile(r"save-[0-9a-f]{32}")
_JOB, _GROUP = slice(5, 13), slice(13, 21)  # Of a save's name. The rest is random.


class Pointer(NamedTuple):
    version: int
    current: str
    index_digest: str
    alone: bool  # Whether one rank wrote it by itself, as a survivor does.


class Foreign(InputError):
    """The file is another program's, or a later version's. It is never replaced."""


def new_name(job: str, group: str) -> str:
    """From hexadecimal digests of the job and of the group that saves."""
    return f"save-{job[:8]}{group[:8]}{secrets.token_hex(8)}"


def rivals(save: Path, inherited: str | None) -> list[Path]:
    """The saves beside it, finished or not, of the same job's other groups."""
    own, others = save.name, (each for each in _saves_in(save.parent) if each.name != inherited)
    return [e for e in others if e.name[_JOB] == own[_JOB] and e.name[_GROUP] != own[_GROUP]]


def read(folder: Path) -> Pointer | None:
    file = folder / NAME
    try:
        fields = jsonfile.load(file)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(file, error) from error
    except jsonfile.JsonError as error:
        raise damaged(file, error) from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise Foreign(f"{file} is not from fc.save_checkpoint")
    if (version := fields.get("version")) not in (1, 2, _VERSION):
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


def is_current(save: Path) -> bool:
    found = peek(save.parent)
    return found is not None and found.current == save.name


def touched(file: Path) -> int | None:
    """When a ticket or a claim last was, or None if it is gone."""
    try:
        with open(file, "rb") as stream:  # Opening it makes a network client ask the server.
            return os.fstat(stream.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def begin(save: Path, inherited: str | None) -> str | None:
    """Remove what killed saves have left, then make the new folder and its ticket.

    Returns the name of the current save. Of the job's other groups, only the save that is
    `inherited` may be there. Two that begin at once each look again, so one sees the other.
    """
    current = None
    try:
        current = read(save.parent)
    except InputError as error:  # A damaged one of ours must not stop the job from saving.
        if isinstance(error, Foreign) or not _saves_in(save.parent):
            raise
    if not rivals(save, inherited):
        sweep(save.parent)
        save.mkdir(parents=True)
        (save / NAME).touch(exist_ok=False)
    if rivals(save, inherited):
        raise InputError(
            f"another process group of this job saves to {save.parent}, and its checkpoint would "
            "be replaced. Give each group a path of its own"
        )
    return current.current if current else None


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
    if not alone:
        with contextlib.suppress(OSError):
            (folder / CLAIM).unlink()  # A killed survivor's.


def sweep(folder: Path) -> None:
    """Remove all saves but the current one. What cannot be removed is left to the next try."""
    current = peek(folder)
    for each in _saves_in(folder):
        if current is None or each.name != current.current:
            _remove(each, _is_outdated)


def discard(save: Path) -> None:
    """Remove a save that this rank has worked on, unless it may have been committed.

    The pointer is not asked: on a network, a rank may see an old one for a while.
    """
    _remove(save, lambda _: not (save / INDEX).exists())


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
    """Make the folder's entries last through a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some SMB mounts cannot sync a folder.
                raise
        finally:
            os.close(descriptor)


def _saves_in(folder: Path) -> list[Path]:
    return [each for each in folder.glob("save-*") if _SAVE.fullmatch(each.name)]


def _remove(save: Path, may_go: Callable[[Path], bool]) -> None:
    """`may_go` decides about one that has no ticket. See Note [Tickets]."""
    with contextlib.suppress(OSError):
        return save.rmdir()  # Before its ticket is made, it is empty.
    with contextlib.suppress(OSError, InputError):
        try:
            (save / NAME).unlink()
        except FileNotFoundError:
            if not may_go(save):
                return
        shutil.rmtree(save, ignore_errors=True)


def _is_outdated(save: Path) -> bool:
    """If the pointer is lost, a whole save is all that is left. It stays until there is another."""
    if (pointer := read(save.parent)) is None:
        return not any((save / name).exists() for name in (INDEX, ".metadata"))
    sync(save.parent)  # After a power cut, the pointer must not lead here again.
    return pointer.current != save.name


def _fields(pointer: Pointer) -> dict[str, object]:
    return {"format": _FORMAT, **pointer._asdict(), "check": digest(json.dumps(pointer).encode())}
