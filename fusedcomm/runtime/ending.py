"""Ends a session on all ranks once one of them has closed it.

Note [Ending]
A rank that closes first finishes its own work, then tells rank 0 to `leave`. Rank 0 announces the
`ending`; each rank answers `idle` when its transfers have finished; rank 0 says `end`, and all hang
up. The scheduler threads do this by themselves, so no rank waits for another's program to reach
`close`, and nobody hangs up on data that is still on its way.
"""

import time
from typing import Protocol

from ..errors import FusedCommError
from ..transport.control.detector import FailureDetector
from ..transport.control.star import Message
from .engine import Engine
from .order import Order

_CLOSED = "the scheduler is closed"


class _Session(Protocol):
    ranks: list[int]
    order: Order
    engine: Engine
    detector: FailureDetector

    @property
    def rank(self) -> int: ...

    @property
    def has_subgroups(self) -> bool: ...

    def tell_leader(self, message: Message) -> None: ...

    def tell_all(self, message: Message) -> None: ...

    def fail(self, error: BaseException) -> None: ...


class Ending:
    """One rank's part in Note [Ending]. The program calls only `request` and `give_up`."""

    def __init__(self, session: _Session) -> None:
        self.requested = False  # Whether this rank's program has closed the session.
        self.parting: str | None = None  # Why it gives up, in words for the others.
        self.cancelled: str | None = None  # The same, if it leaves work that is not launched.
        self.stopped: FusedCommError | None = None  # Why nothing more can be launched.
        self.done = False
        self._session = session
        self._announcement: Message | None = None  # Until this rank has caught up with it.
        self._final_count = 0  # The launches of the rank that left.
        self._drained_since = 0.0
        self._idle_ranks: set[int] = set()
        self._said: set[str] = set()

    @property
    def begun(self) -> bool:
        return self.requested or self.stopped is not None or self._announcement is not None

    @property
    def is_idle(self) -> bool:
        """Whether this rank has said so, after which the others may hang up."""
        return "idle" in self._said

    def request(self) -> None:
        self.requested = True

    def give_up(self, reason: str) -> None:
        order, self.parting = self._session.order, reason
        if order.cancels_cleanly:
            self.cancelled = None if order.drained() else reason

    def stop(self) -> None:
        self.stopped = self.stopped or FusedCommError(_CLOSED)

    def receive(self, rank: int, message: Message) -> bool:
        """Returns whether the message was one of this protocol's."""
        session = self._session
        if "ending" in message:
            self._announcement = message if message.get("cancel") else self._announcement or message
            self._catch_up()
        elif "leave" in message or "cancel" in message:
            # After a cancel, every rank launches what rank 0 had decided before it.
            notice = message.get("leave") or {"count": session.engine.launched, **message}
            if self.stopped is None:
                session.tell_all({"ending": session.ranks[rank], **notice})
        elif "idle" in message:
            self._idle_ranks.add(session.ranks[rank])
            if len(self._idle_ranks) == len(session.ranks):
                session.tell_all({"end": True})
        elif "end" in message:
            self.done = True
        else:
            return False
        return True

    def advance(self) -> None:
        """Send whatever has become due."""
        session, engine = self._session, self._session.engine
        self._catch_up()
        if self.stopped is None and self.cancelled:
            self._say_once("cancel", self.cancelled)
        if self.stopped is None and self._is_drained():
            notice = {"cancel": self.parting, "where": session.detector.whereabouts()}
            self._say_once("leave", {"count": engine.launched, **notice})
        if self.stopped is not None:
            if engine.launched > self._final_count:  # The rank that left will never answer these.
                session.fail(self.stopped)
            elif engine.idle:
                self._say_once("idle", True)

    def overdue(self, since: float) -> list[int]:
        """The ranks that this one has been waiting for to end since before then, if any."""
        if not self._is_drained():
            return []
        ranks, self._drained_since = self._session.ranks, self._drained_since or time.monotonic()
        if self._drained_since >= since:
            return []
        leads = self._session.rank == ranks[0]
        return [rank for rank in ranks if rank not in self._idle_ranks] if leads else ranks[:1]

    def _is_drained(self) -> bool:
        return self.requested and self._session.order.drained() and self._session.engine.idle

    def _catch_up(self) -> None:
        """One subgroup may finish a collective, and leave, before another has launched it."""
        session = self._session
        if (message := self._announcement) is None:
            return
        behind = session.has_subgroups and session.engine.launched < message["count"]
        if behind and not (message.get("cancel") or (self.requested and session.order.drained())):
            return
        self._announcement, self._final_count = None, message["count"]
        self.stopped = FusedCommError(self._reason(message))
        if message.get("cancel"):
            session.detector.conclude(message["cancel"])
        session.order.abandon()

    def _reason(self, message: Message) -> str:
        if self.requested and "where" in message:
            return _CLOSED
        if message["cancel"]:
            return str(message["cancel"])
        return (
            f"rank {message['ending']} has closed its scheduler or exited while this rank goes on"
            f"{message['where']}; has it run out of batches?"
        )

    def _say_once(self, word: str, value: object) -> None:
        if word not in self._said:
            self._said.add(word)
            self._session.tell_leader({word: value})
