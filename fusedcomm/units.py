"""Sizes and times as people type them."""

import math
import numbers
import re

from .errors import InputError

_QUANTITY = re.compile(r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)\s*", re.IGNORECASE)
_BYTES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _BYTES[_prefix + "b"] = 1000**_power
    # A bare letter is binary, as in nccl-tests, dd and the JVM.
    _BYTES.update(dict.fromkeys((_prefix, _prefix + "i", _prefix + "ib"), 1024**_power))
_SECONDS = {"": 1.0, "s": 1.0, "us": 1e-6, "ms": 1e-3, "min": 60.0, "h": 3600.0}
NO_LIMIT = 1e8
"""Three years. Locks, gloo and NCCL can all wait that long, and overflow on much more."""


def parse_bytes(value: object, what: str) -> int:
    """Read 4000000, "4e6" or "4MB" (decimal), or "4MiB" or "4m" (binary)."""
    amount = _parse(value, _BYTES)
    if amount is None:
        raise InputError(f"{what}: expected a size such as 4194304, 4MB or 4MiB, got {value!r}")
    return round(amount)


def parse_seconds(value: object, what: str) -> float:
    """Read a positive time: seconds, a timedelta, or text such as "500ms" or "5min"."""
    amount = _parse(getattr(value, "total_seconds", lambda: value)(), _SECONDS)
    if not amount:
        raise InputError(f"{what}: expected a positive time such as 30, 30s or 5min, got {value!r}")
    return amount


def parse_timeout(value: object, what: str) -> float:
    """As `parse_seconds`. Infinity, and any time past NO_LIMIT, is NO_LIMIT."""
    if isinstance(value, str) and value.strip().lower() in ("inf", "infinity"):
        return NO_LIMIT
    if isinstance(value, numbers.Real) and value >= NO_LIMIT:  # type: ignore[operator]
        return NO_LIMIT
    return min(parse_seconds(value, what), NO_LIMIT)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def _parse(value: object, units: dict[str, int] | dict[str, float]) -> float | None:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
    elif isinstance(value, str) and (match := _QUANTITY.fullmatch(value)):
        if match[2].lower() not in units:
            return None
        amount = float(match[1].replace("_", "")) * units[match[2].lower()]
    else:
        return None
    return amount if math.isfinite(amount) and amount >= 0 else None
