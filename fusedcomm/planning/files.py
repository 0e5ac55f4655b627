"""Versioned JSON files, written atomically."""

import contextlib
import json
import os
import secrets
import stat
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import InputError
from ..units import format_bytes
from .fields import PlanError, whole, wrong

VERSIONS = {"plan": 2, "profile": 2}  # The newest that can be read.
MAX_FILE_BYTES = 64 << 20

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
        return parse(_decode(_read(name)))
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
    if len(data) > MAX_FILE_BYTES:
        raise PlanError(f"cannot write {_name(path)}: {_too_large()}")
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


def _too_large() -> str:
    return f"the file is larger than the limit of {format_bytes(MAX_FILE_BYTES)}"


def _read(name: str) -> bytes:
    with open(name, "rb") as file:
        if os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES:
            data = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size.
            if len(data) <= MAX_FILE_BYTES:
                return data
    raise PlanError(_too_large())


def _decode(data: bytes) -> object:
    if not data.strip():
        raise PlanError("the file is empty")
    try:
        # Given bytes, json tells UTF-8 from UTF-16 and UTF-32, and skips a byte order mark.
        return json.loads(data, object_pairs_hook=_without_repeats)
    except PlanError:
        raise
    except json.JSONDecodeError as error:
        text = error.doc.strip()
        cut = text.startswith("{") and text.count("{") > text.count("}")
        cause = "the file is truncated" if cut else "not valid JSON"
        place = f"line {error.lineno}, column {error.colno}"
        raise PlanError(f"{cause} ({place}: {error.msg})") from None
    except UnicodeDecodeError as error:
        cause = "the file is truncated, or is not" if error.end == len(data) else "not"
        raise PlanError(f"{cause} JSON text in UTF-8 or UTF-16 (byte {error.start})") from None
    except (RecursionError, ValueError):
        raise PlanError("not valid JSON: it is nested too deeply or a number is too long") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise PlanError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found
