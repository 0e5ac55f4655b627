"""Takes facades out of the way of compiled graphs. See Note [Twins]."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ... import _torch
from ..params.twins import Twin, twin_of


class Place(NamedTuple):
    """Where a module holds a facade."""

    parameters: dict[str, Any]
    key: str
    twin: Twin


def places_in(module: nn.Module) -> list[Place]:
    return [
        Place(parameters, key, twin)
        for parameters in map(_torch.own_parameters, module.modules())
        for key, parameter in parameters.items()
        if (twin := twin_of(parameter)) is not None
    ]


@contextlib.contextmanager
def real_in(places: list[Place]) -> Iterator[None]:
    """Within it, the modules hold real instances. The twins must have their weights."""
    places = [each for each in places if each.parameters[each.key] is each.twin.shown]
    real = {twin: twin.real(twin.parameter) for twin in dict.fromkeys(p.twin for p in places)}
    try:
        for parameters, key, twin in places:
            parameters[key] = real[twin]
        yield
    finally:
        for parameters, key, twin in places:
            parameters[key] = twin.shown
