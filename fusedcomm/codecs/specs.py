"""What the planner knows of each codec. Like the planner, it imports no torch."""

import functools
from typing import NamedTuple


class CodecSpec(NamedTuple):
    """The description of a codec. Its `name` is that of its `wire_dtype`, and stands in plans."""

    name: str
    itemsize: float | None = None
    """The bytes that an element takes on the wire. None leaves each tensor its own."""
    dtypes: tuple[str, ...] = ()
    """The dtypes that it encodes. Tensors of others travel exactly."""
    quantizes: bool = False
    """Whether a backend cannot add its values, so that each rank decodes and adds its own part.

    Such a codec costs compute, keeps rounding errors, and sends new weights as deltas.
    """
    overhead: float = 0.0
    """The bytes of scales for each element, if they are enough to matter."""
    error: float = 0.0
    """How far it leaves an average of normal values off, as a share of its norm."""

    @property
    def width(self) -> float | None:
        """All bytes for each element."""
        return self.itemsize and self.itemsize + self.overhead


_FLOATS = ("float16", "bfloat16", "float32", "float64")

EXACT = CodecSpec("exact")
INT8 = CodecSpec("int8", 1, _FLOATS[:3], quantizes=True, error=0.01)
INT4 = CodecSpec("int4", 0.5, _FLOATS[:3], quantizes=True, overhead=1 / 16, error=0.12)
CASTS = tuple(
    CodecSpec(name, size, _FLOATS, error=error)
    for name, size, error in (("bfloat16", 2, 0.003), ("float16", 2, 0.0004), ("float32", 4, 0.0))
)
SPECS = {spec.name: spec for spec in (EXACT, INT8, INT4, *CASTS)}
"""By name. `registry.register` adds to it."""


@functools.cache
def of_itemsize(itemsize: float | None) -> CodecSpec:
    """The codec that a profile means by its `wire_itemsize`. An unknown size is a cast."""
    known = (spec for spec in SPECS.values() if spec.itemsize == itemsize)
    return next(known, CodecSpec(f"float{8 * (itemsize or 0)}", itemsize, _FLOATS))
