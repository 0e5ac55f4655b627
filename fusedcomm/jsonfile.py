"""The one reader of JSON files: plans, profiles, checkpoints and indexes of safetensors.

It refuses a file that is too large before reading it, and one that is too deep before parsing it.
"""

import json
import os
from itertools import accumulate
from typing import Any

from .errors import InputError
from .units import format_bytes

MAX_BYTES = 64 << 20
MAX_DEPTH = 200
_NO_STRUCTURE = bytes(set(range(256)).difference(b'"[]{}'))
_LEVELS = dict(zip(b"[{]}", (1, 1, -1, -1)))


class JsonError(InputError):
    """The text is no JSON, or is past a limit. The caller adds the file's name."""


def load(path: str | os.PathLike[str]) -> Any:
    return parse(read(path))


def read(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> bytes:
    """The file's bytes, for a caller that verifies them before it calls `parse`."""
    with open(path, "rb") as file:
        _check_size(size := os.fstat(file.fileno()).st_size, max_bytes)
        data = file.read((size or max_bytes) + 1)  # A pipe has no size.
    _check_size(len(data), max_bytes)
    return data


def parse(data: bytes) -> Any:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without."""
    if not data.strip():
        raise JsonError("the file is empty")
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_depth(text.encode(errors="surrogatepass"))
        return json.loads(text, object_pairs_hook=_without_repeats)
    except JsonError:
        raise
    except json.JSONDecodeError as error:
        text = error.doc.strip()
        cut = text.startswith("{") and text.count("{") > text.count("}")
        cause = "the file is truncated" if cut else "not valid JSON"
        place = f"line {error.lineno}, column {error.colno}"
        raise JsonError(f"{cause} ({place}: {error.msg})") from None
    except UnicodeDecodeError as error:
        cause = "the file is truncated, or is not" if error.end == len(data) else "not"
        raise JsonError(f"{cause} JSON text in UTF-8 or UTF-16 (byte {error.start})") from None
    except ValueError:
        raise JsonError("not valid JSON: a number is too long") from None


def check_limits(data: bytes, max_bytes: int = MAX_BYTES) -> None:
    """For a writer of UTF-8, which must not write what cannot be read again."""
    _check_size(len(data), max_bytes)
    _check_depth(data)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise JsonError(f"the file is larger than the limit of {format_bytes(max_bytes)}")


def _check_depth(data: bytes) -> None:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Two quotes in a row enclose no bracket, or part two strings. Without them few parts are left.
    parts = unescaped.translate(None, _NO_STRUCTURE).replace(b'""', b"").split(b'"')
    depths = accumulate(map(_LEVELS.__getitem__, b"".join(parts[::2])))
    if MAX_DEPTH + 1 in depths:
        raise JsonError(f"the file is nested too deeply: the limit is {MAX_DEPTH} levels")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise JsonError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found
