"""Reads a setting from its argument, or else from its FUSEDCOMM_* variable."""

import os
from collections.abc import Callable
from typing import TypeVar

from ..errors import InputError
from ..planning.plan import Plan

_T = TypeVar("_T")


def setting(name: str, argument: object, parse: Callable[[object, str], _T]) -> _T | None:
    """The argument if there is one, or else the variable. An error names the one at fault."""
    if argument is not None:
        return parse(argument, name)
    variable = f"FUSEDCOMM_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    return parse(text, variable) if text else None


def parse_path(value: object, what: str) -> str:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise InputError(f"{what}: expected a path, got {value!r}")
    return os.path.abspath(os.path.expanduser(value))


def parse_plan(value: object, what: str) -> Plan:
    return value if isinstance(value, Plan) else Plan.load(parse_path(value, what))
