"""Set-up: the ranks compare their terms, and a fault on one is raised on all."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ..errors import FusedCommError, InputError, MismatchError
from ..transport.control import meet
from ..transport.peers import Peers, first_difference
from .timeline import Timeline, Window, path_for_rank

# How long a rank with bad input waits to tell the others, before it raises.
_DECLINE_SECONDS = 5.0


def agree(
    peers: Peers, terms: Sequence[tuple[str, str]], timeout: float, what: str, own: object = None
) -> tuple[list[Any], Any]:
    """Raise unless the (subject, value) pairs match. Returns each rank's `own`, and a store."""
    everyone, store = meet(peers, [None, terms, own], timeout, what)
    ranks = peers.global_ranks()
    for rank, (problem, _, _) in zip(ranks, everyone):
        if problem is not None:
            raise MismatchError(f"rank {rank} could not {what}: {problem}")
    described = [[(subject, value) for subject, value in each[1]] for each in everyone]
    if difference := first_difference(described, ranks):
        raise MismatchError(f"cannot {what}, since the ranks differ: {difference}")
    return [each[2] for each in everyone], store


def decline(peers: Peers, error: Exception, what: str) -> None:
    """In place of `agree`, tell the others why this rank cannot."""
    with contextlib.suppress(FusedCommError):
        meet(peers, [str(error), [], None], _DECLINE_SECONDS, what)


def open_timeline(
    peers: Peers, paths: list[str | None], window: Window, timeout: float, what: str
) -> Timeline | None:
    """This rank's timeline, given the path that each rank was asked to write."""
    if not any(paths):
        return None
    path, rank = paths[peers.rank], peers.global_ranks()[peers.rank]
    try:
        own = (
            Timeline(path_for_rank(path, rank, paths.count(path) > 1), rank, window)
            if path
            else None
        )
    except InputError as error:
        decline(peers, error, what)
        raise
    agree(peers, [], timeout, what)
    return own
