"""Finds a codec by its `wire_dtype` or by its name. A new codec is listed here."""

import functools
from typing import Any

import torch

from ..errors import InputError
from ..transport.routes import Route
from . import specs
from .base import Codec, Gatherer, Ranges, Reducer
from .cast import EXACT, CastCodec
from .integers.codec import INT4, INT8
from .quantizing import QuantizingCodec

_PIPELINES_KEPT = 256
_codecs: dict[str, Codec] = {}


def register(codec: Codec) -> None:
    """Make it available under its `wire_dtype`, and to the planner under its name."""
    _codecs[codec.spec.name] = codec
    specs.SPECS[codec.spec.name] = codec.spec


_casts = (CastCodec(spec, getattr(torch, spec.name)) for spec in specs.CASTS)
for _each in (EXACT, INT8, INT4, *_casts):
    register(_each)


def named(name: str) -> Codec:
    return _codecs[name]


def find(wire_dtype: object, casts: bool = False, what: str = "wire_dtype") -> Codec:
    """The codec for a user's `wire_dtype`. Only training takes `casts` to other floats."""
    if wire_dtype is None:
        return EXACT
    offered = [each for each in _codecs.values() if each.spec.quantizes or casts]
    for codec in offered:
        if codec.wire_dtype is wire_dtype:
            return codec
    others = (str(codec.wire_dtype) for codec in offered if codec is not EXACT)
    raise InputError(f"{what}: expected {', '.join(others)} or None, got {wire_dtype!r}")


def quantizing(preferred: Codec) -> QuantizingCodec[Any]:
    """That codec if it quantizes, or else the one whose cost advice is given by."""
    return preferred if isinstance(preferred, QuantizingCodec) else INT8


@functools.lru_cache(maxsize=_PIPELINES_KEPT)
def flat_reducer(codec: Codec, ranges: Ranges, rank: int, world: int) -> Reducer:
    """A shared reducer straight among all ranks, for ranges that are not persistent."""
    return codec.reducer(ranges, Route(rank, world))


@functools.lru_cache(maxsize=_PIPELINES_KEPT)
def flat_gatherer(ranges: Ranges, rank: int, world: int) -> Gatherer:
    """A shared exact gatherer straight among all ranks."""
    return EXACT.gatherer(ranges, Route(rank, world))
