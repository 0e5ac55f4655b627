"""Checks on the single values that profiles and plans are made of."""

import numbers
import reprlib
from collections.abc import Collection
from typing import Any

from ..errors import InputError

# Far above any real size or time, and low enough that sums and products of them stay finite.
_LARGEST = 2**62


class PlanError(InputError):
    """A plan or a profile breaks a rule, cannot be read, or was made for another model."""


def whole(value: object, what: str, least: int = 0) -> int:
    """Takes 4.0 too: some JSON tools write whole numbers so."""
    if _is_number(value, least) and int(value) == value:  # type: ignore[call-overload]
        return int(value)  # type: ignore[call-overload,no-any-return]
    raise wrong(what, f"a whole number from {least} up", value)


def amount(value: object, what: str, least: float = 0.0) -> float:
    if _is_number(value, least):
        return float(value)  # type: ignore[arg-type]
    raise wrong(what, f"a finite number from {least:g} up", value)


def one_of(value: object, what: str, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise wrong(what, " or ".join(map(repr, choices)), value)


def items(value: object, what: str, most: int) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise wrong(what, "a list", value)
    if len(value) > most:
        raise PlanError(f"{what}: {len(value):,} entries are more than the limit of {most:,}")
    return tuple(value)


def record(
    value: object, what: str, required: Collection[str], optional: Collection[str] = ()
) -> dict[str, Any]:
    """A JSON object with these keys. Others are refused: a misspelt key must not pass as absent."""
    if not isinstance(value, dict):
        raise wrong(what, "an object", value)
    for key in value:
        if key not in required and key not in optional:
            known = ", ".join([*required, *optional])
            raise PlanError(f"{what}: unknown key {reprlib.repr(key)}; the keys are {known}")
    for key in required:
        if key not in value:
            raise PlanError(f"{what}: the key {key!r} is missing")
    return value


def wrong(what: str, expected: str, value: object) -> PlanError:
    return PlanError(f"{what}: expected {expected}, got {reprlib.repr(value)}")


def printable(text: str) -> str:
    """A name from a file must not move the cursor or start a line of its own."""
    return text if text.isprintable() else repr(text)


def _is_number(value: Any, least: float) -> bool:
    plain = type(value) is int or type(value) is float
    if not plain and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        return False
    return bool(least <= value <= _LARGEST)
