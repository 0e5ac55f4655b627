"""Finds the rank at fault from the answers to a roll call, and says what became of it."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from ..peers import name_ranks

Status: TypeAlias = Mapping[str, Any]
"""What is known of a rank. `detector.py` fills it in.

host, step, operation: where it is, and the last that it reached.
state: "alive", "silent" (it does not answer), "dead", or "exited".
error: its own exception.
when: the time at which it exited, or was first seen dead.
work: for each topic, whether it waits for other ranks, and how far it has got.
still: the seconds since it reached that operation.
line, handling: what its main thread is running, and the exception which that is handling.
in torch: whether that thread is in a call of torch.distributed.
"""

_DESCRIBED = 3
_SUSPICIOUS_SECONDS = 1.0
_NOTICE_SECONDS = 0.05  # A death is timed by others, who notice it late and have other clocks.
_PASSED_ON = re.compile(r"fusedcomm\.errors\.\w+: rank (\d+) ")


def whereabouts(status: Status) -> str:
    parts = [f"host {status['host']}"] if status.get("host") else []
    if status.get("step") is not None:
        parts.append(f"step {status['step']}")
    if status.get("operation"):
        parts.append(f"last operation: {status['operation']}")
    return f" [{', '.join(parts)}]" if parts else ""


def verdict(
    statuses: Mapping[int, Status], topic: str, overdue: bool, suspects: Collection[int]
) -> str | None:
    """A sentence that begins with the rank at fault; None if none stands out.

    `statuses` has every global rank, with {} for one that was never heard of. `overdue` says that a
    wait has run out, and `suspects` for which ranks, if that is known.
    """

    def having(state: str | None) -> list[int]:
        return [rank for rank, status in statuses.items() if status.get("state") == state]

    # A loss makes others raise in collectives of their own, and a launcher kill the rest.
    raised = [rank for rank, status in statuses.items() if status.get("error")]
    victims = [rank for rank in raised if _blames_another(rank, statuses[rank])]
    lost = [rank for rank in having("dead") + raised if rank not in victims]
    lost.sort(key=lambda rank: _lost_at(statuses[rank]))
    guilty = list(dict.fromkeys(lost + having("silent"))) or victims
    guilty = guilty or [rank for rank in having(None) if not suspects or rank in suspects]
    guilty = guilty or _behind(statuses, topic, overdue, suspects)
    if not guilty:
        return None
    told = [f"rank {rank} {_fate(statuses[rank])}" for rank in guilty[:_DESCRIBED]]
    rest = guilty[_DESCRIBED:]
    return "; ".join(told) + (f"; see also {name_ranks(rest)}" if rest else "")


def _blames_another(rank: int, status: Status) -> bool:
    """As when a rank of another of its groups is at fault."""
    named = _PASSED_ON.match(status["error"])
    return named is not None and int(named[1]) != rank


def _lost_at(status: Status) -> float:
    when: float = status.get("when", math.inf)
    return when - _NOTICE_SECONDS if status["state"] == "dead" else when


def _behind(
    statuses: Mapping[int, Status], topic: str, overdue: bool, suspects: Collection[int]
) -> list[int]:
    """The ranks that wait for nobody, and of those the ones that have got least far."""
    places = {
        rank: tuple(status.get("work", {}).get(topic, (False, 0)))
        for rank, status in statuses.items()
    }
    waits = (statuses[rank]["still"] for rank, (waiting, _) in places.items() if waiting)
    if not overdue and max(waits, default=0) < _SUSPICIOUS_SECONDS:  # It is no fault to be behind.
        suspects = [rank for rank, status in statuses.items() if status.get("state") == "exited"]
        if not suspects:
            return []
    last = min(places[rank] for rank in suspects or places)
    behind = [rank for rank in suspects or places if places[rank] == last]
    if len(behind) == len(places):
        return []
    # Some may be held up by the rest, in a collective of another kind.
    return [rank for rank in behind if not _waits(statuses[rank])] or behind


def _waits(status: Status) -> bool:
    return status.get("in torch") or any(waiting for waiting, _ in status.get("work", {}).values())


def _fate(status: Status) -> str:
    state, where = status.get("state"), whereabouts(status)
    if status.get("error"):
        return f"raised {status['error']}{where}"
    if state == "alive":
        handling = f", handling {status['handling']}" if status.get("handling") else ""
        return f"has stalled{where} and is at {status['line']}{handling}"
    return {
        "dead": "has died",
        "exited": "has exited",
        "silent": "is frozen or cannot be reached",
        None: "has yet to call fusedcomm on this group, or cannot be reached",
    }[state] + where
