"""The scheduler's settings, from arguments and FUSEDCOMM_* variables."""

from typing import NamedTuple, TypeAlias

from ..errors import InputError
from ..runtime.variables import setting
from ..units import parse_bytes, parse_timeout

Size: TypeAlias = int | float | str | None

AUTO = "auto"
_PATTERNS = ("all_reduce", "parameter_server")


class Sizes(NamedTuple):
    partition_bytes: int
    credit_bytes: int
    fusion_bytes: int


def default_sizes(device_type: str) -> Sizes:
    """A partition should outlast the Python that launches it, on such a device's usual links."""
    if device_type == "cpu":
        return Sizes(1 << 20, 4 << 20, 1 << 20)
    return Sizes(32 << 20, 96 << 20, 32 << 20)


class Settings(NamedTuple):
    """What must be the same on every rank. A size is bytes, AUTO, or None for the default."""

    partition_bytes: int | str | None
    credit_bytes: int | str | None
    fusion_bytes: int | str | None
    pattern: str
    timeout: float | None

    @classmethod
    def read(
        cls,
        partition_bytes: Size = None,
        credit_bytes: Size = None,
        fusion_bytes: Size = None,
        pattern: str | None = None,
        timeout: object = None,
    ) -> "Settings":
        return cls(
            setting("partition_bytes", partition_bytes, _positive_size),
            setting("credit_bytes", credit_bytes, _positive_size),
            setting("fusion_bytes", fusion_bytes, _size),
            setting("pattern", pattern, _pattern) or _PATTERNS[0],
            setting("timeout", timeout, parse_timeout),
        )

    def automatic(self) -> list[str]:
        return [name for name in Sizes._fields if getattr(self, name) == AUTO]

    def sizes(self, otherwise: Sizes) -> Sizes:
        given = {name: size for name, size in zip(Sizes._fields, self) if isinstance(size, int)}
        sizes = otherwise._replace(**given)
        if "credit_bytes" not in given:  # A credit that nobody chose must not cut a chosen size.
            chosen = max(given.get("partition_bytes", 0), given.get("fusion_bytes", 0))
            sizes = sizes._replace(credit_bytes=max(sizes.credit_bytes, 2 * chosen))
        return sizes


def _size(value: object, what: str) -> int | str:
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return AUTO
    return parse_bytes(value, what)


def _positive_size(value: object, what: str) -> int | str:
    size = _size(value, what)
    if size == 0:
        raise InputError(f'{what}: expected a positive size or "auto", got {value!r}')
    return size


def _pattern(value: object, what: str) -> str:
    name = str(value).strip().lower().replace("-", "_")
    if name not in _PATTERNS:
        raise InputError(f"{what}: expected {' or '.join(map(repr, _PATTERNS))}, got {value!r}")
    return name
