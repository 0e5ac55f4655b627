"""Versioned JSON files, written atomically."""

import contextlib
import json
import os
import re
import secrets
import stat
from collections.abc import Callable
from typing import Any, TypeVar

from .. import jsonfile
from ..errors import InputError
from .fields import PlanError, whole, wrong

VERSIONS = {"plan": 3, "profile": 3}  # The newest that can be read.

Path = str | os.PathLike[str]
_T = TypeVar("_T")


def header(kind: str, version: int = 1) -> dict[str, Any]:
    return {"format": f"fusedcomm {kind}", "version": version}


def body(document: object, kind: str) -> dict[str, Any]:
    """What follows the header, once that has been checked."""
    found = document.get("format") if isinstance(document, dict) else None
    if not isinstance(document, dict) or found != f"fusedcomm {kind}":
        if found in ("fusedcomm plan", "fusedcomm profile"):
            raise PlanError(f"this is a {found}, but a {kind} is needed here")
        raise wrong(f'not a {kind}: its key "format"', f"'fusedcomm {kind}'", found)
    version = whole(document.get("version"), "version", 1)
    if version > VERSIONS[kind]:
        raise PlanError(
            f"this {kind} has version {version}, and this fusedcomm reads up to version "
            f"{VERSIONS[kind]}: upgrade fusedcomm"
        )
    return {key: value for key, value in document.items() if key not in ("format", "version")}


def load(path: Path, parse: Callable[[Any], _T]) -> _T:
    name = _name(path)
    try:
        return parse(jsonfile.load(name))
    except OSError as error:
        raise PlanError(f"cannot read {name}: {error.strerror}") from error
    except InputError as error:
        raise PlanError(f"{name}: {error}") from None


def save(path: Path, document: dict[str, Any]) -> None:
    """One parameter or operation a line, so that files can be read, edited and compared."""
    lines = []
    for key, value in document.items():
        if isinstance(value, list) and value:
            text = "[\n" + ",\n".join(f"  {json.dumps(entry)}" for entry in value) + "\n ]"
        else:
            text = json.dumps(value)
        lines.append(f" {json.dumps(key)}: {text}")
    data = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    name = _name(path)
    try:
        jsonfile.check_limits(data)
        _check_replaceable(name, document["format"])
    except OSError as error:
        raise PlanError(f"cannot write {name}: {error.strerror}") from error
    except InputError as error:
        raise PlanError(f"cannot write {name}: {error}") from None
    write(path, data)


def write(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, also if several ranks write at once."""
    name = _name(path)
    try:
        if os.path.exists(name) and not os.path.isfile(name):
            with open(name, "wb") as stream:  # A pipe or a device must not be replaced.
                stream.write(data)
        else:
            _replace(os.path.realpath(name), data)
    except OSError as error:
        raise PlanError(f"cannot write {name}: {error.strerror}") from error


def _check_replaceable(name: str, own_format: str) -> None:
    """An empty file may go, and one of this format, even if an edit has broken its JSON."""
    if os.path.isfile(name) and (data := jsonfile.read(name)).strip():
        text = data.decode(json.detect_encoding(data), "replace")
        if not re.search(rf'"format"\s*:\s*"{own_format}"', text):
            raise PlanError(f"the file that is there is not a {own_format}, and is left as it is")


def _replace(target: str, data: bytes) -> None:
    draft = os.path.join(os.path.dirname(target), f".fusedcomm-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _name(path: Path) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise PlanError(f"expected the path of a file, got {path!r}")
    return os.path.expanduser(os.fsdecode(path))
