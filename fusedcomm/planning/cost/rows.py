"""Estimates how many of an embedding table's rows a step looks up, where that was not measured."""

from dataclasses import replace
from math import expm1, log
from typing import NamedTuple

from ..profile import MOST_ROWS, Profile

_EULER = 0.5772
_BANDS_PER_DOUBLING = 8


class Vocabulary(NamedTuple):
    """A model's table of tokens."""

    name: str
    rows: int
    tied: bool


def with_lookups(profile: Profile, table: Vocabulary, tokens: int) -> Profile:
    """If each rank looks up that many `tokens` in a step, and their ids follow Zipf's law."""
    share = _distinct(table.rows, tokens * profile.world) / table.rows
    if share > MOST_ROWS:
        return profile
    parameters = (
        replace(p, rows=share, tied=table.tied) if p.name == table.name else p
        for p in profile.parameters
    )
    return replace(profile, parameters=tuple(parameters))


def _distinct(rows: int, draws: int) -> float:
    """The expected number, summed over bands of rows that are about equally likely."""
    first, total, weight = 1, 0.0, draws / (log(rows) + _EULER)
    while first <= rows:
        stop = min(first + 1 + first // _BANDS_PER_DOUBLING, rows + 1)
        total -= (stop - first) * expm1(-2 * weight / (first + stop - 1))
        first = stop
    return total
