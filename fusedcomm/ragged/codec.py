"""Plain data as JSON, keeping what JSON alone would change: tuples, bytes and keys not of text.

Every JSON object here is a tag with its content. Decoding builds built-in containers, nothing else.
"""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import InputError

_SCALARS = {type(None), bool, int, float, str}
_BUILDERS: dict[str, Callable[[Any], object]] = {
    "dict": dict,
    "tuple": tuple,
    "bytes": base64.b64decode,
}


class _Refused(Exception):
    """Its path grows on the way up, so that values that are fine cost nothing to name."""

    def __init__(self, problem: str) -> None:
        self.problem, self.path = problem, ""


def encode(value: object, what: str) -> str:
    try:
        return json.dumps(_tagged(value), separators=(",", ":"))
    except _Refused as refused:
        raise InputError(f"{what}{refused.path}: {refused.problem}") from None
    except RecursionError:
        raise InputError(f"{what}: it contains itself, or is nested too deeply") from None


def decode(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: object) -> object:
    if isinstance(value, (np.bool_, np.integer)):
        return value.item()
    if isinstance(value, np.floating):
        return float(value)
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        items = [v if type(v) in _SCALARS else _item(i, v) for i, v in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [(_item(key, key), _item(key, item)) for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    advice = "; call .tolist() on it" if hasattr(value, "tolist") else ""
    raise _Refused(
        "expected None, a number, a string, bytes, or a list, tuple or dict of those, "
        f"got {type(value).__name__}{advice}"
    )


def _item(key: object, value: object) -> object:
    try:
        return _tagged(value)
    except _Refused as refused:
        refused.path = f"[{key!r}]{refused.path}"
        raise


def _untagged(tagged: dict[str, Any]) -> object:
    [(tag, content)] = tagged.items()
    return _BUILDERS[tag](content)
