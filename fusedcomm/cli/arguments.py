"""What the commands' parsers share. A type raises ArgumentTypeError, so argparse names the flag."""

import argparse
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NoReturn, TypeAlias

from ..errors import InputError
from ..units import parse_bytes, parse_seconds


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[Parser]
else:
    Commands = argparse._SubParsersAction

_RATE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?)?([a-z]*?)(/s|ps)?\s*", re.IGNORECASE)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def multiple(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text) or not 0.01 <= float(text) <= 100:
        raise _expected("a number from 0.01 to 100, such as 1.3", text)
    return float(text)


def model(known: Collection[str], own: bool = False) -> Callable[[str], str]:
    """Takes "ResNet-50" for "resnet50" and, with `own`, any package.module:function."""
    names = {re.sub(r"[-_ ]", "", name): name for name in known}

    def parse(text: str) -> str:
        if own and re.fullmatch(r"\w[\w.-]*:\w+", text):
            return text
        if name := names.get(re.sub(r"[-_ ]", "", text.lower())):
            return name
        raise _expected(f"one of {', '.join(known)}" + " or package.module:function" * own, text)

    return parse


def size(text: str) -> int:
    try:
        return parse_bytes(text, "")
    except InputError:
        raise _expected("a size such as 500MB or 2GiB", text) from None


def milliseconds(text: str) -> float:
    """Seconds, from a bare number of milliseconds or a time with its unit."""
    return _seconds(f"{text}ms" if _is_bare(text) else text, "milliseconds, such as 200", text)


def duration(text: str) -> float:
    """Seconds. A bare number could be any unit, so only 0 is taken."""
    with_unit = not _is_bare(text) or _is_zero(text)
    return _seconds(text if with_unit else "", "a time with its unit, such as 25us or 1ms", text)


def rate(text: str) -> float:
    """Bytes per second, from "10gbit", "10Gbps", "10G" or "10GbE" (bits), or "1.25GB/s"."""
    found = _RATE.fullmatch(text)
    if found and (found[2] or found[3]) and float(found[1]):
        number, prefix, unit, per = found.groups("")
        base = 1024 if len(prefix) == 2 else 1000
        value = float(number) * base ** ("kmgt".index(prefix[0].lower()) + 1 if prefix else 0)
        if unit == "b" and per != "ps" and prefix.islower():
            raise _expected("'gbit' for bits or 'GB/s' for bytes", text)
        if (unit == "B" and per != "PS") or unit.lower() in ("byte", "bytes"):
            return float(value)
        if unit != "B" and unit.lower() in ("", "b", "be", "bit", "bits"):
            return float(value / 8)
    raise _expected("a rate with its unit, such as 10gbit or 1.25GB/s", text)


def _seconds(text: str, expected: str, typed: str) -> float:
    try:
        return 0.0 if _is_zero(text) else parse_seconds(re.sub("[\u00b5\u03bc]", "u", text), "")
    except InputError:
        raise _expected(expected, typed) from None


def _is_bare(text: str) -> bool:
    return not text.strip()[-1:].isalpha()


def _is_zero(text: str) -> bool:
    return re.fullmatch(r"\s*0+(\.0*)?\s*([um]?s)?\s*", text) is not None


def _expected(what: str, text: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"expected {what}, got {text!r}")
