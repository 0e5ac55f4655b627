"""The planned order: transfers go in the order they are put, which is the same on every rank.

Note [Fixed points]
NCCL needs one launch order on all ranks, the user's own collectives included. So on a stream the
thread that puts a transfer launches it then and there, at a fixed point of the program. gloo has a
private group, so there a transfer may wait for credit, which bounds the memory of its receives.
"""

import threading
import time
from collections import deque
from typing import Any

from ..errors import DeadlineError, MismatchError
from ..transport import claims
from ..transport.collective import Collective, Finish
from ..transport.control import Message
from ..transport.peers import by_value, name_ranks
from .engine import Transfer
from .order import Order
from .session import Session
from .ticket import Bare

_CREDIT_BYTES = 8 << 20
_ALWAYS_IN_FLIGHT = 2
_IN_STEP = "Every rank must run the same modules, passes and steps."


class Replay(Order):
    """Also a `Wire`, for collectives that every rank makes at the same point."""

    exit_seconds = None  # A slower rank still needs what this one has sent.
    on_stream = False

    def __init__(self, session: Session) -> None:
        self.session = session
        self.count = 0
        self.last: Transfer | None = None
        self._lock = threading.Lock()
        self._queue: deque[Transfer] = deque()
        self._outbox: deque[Message] = deque()
        self._meetings = 0
        self._answer: tuple[int, Any] = (0, None)
        self._expected: Message | None = None
        self._arrivals: dict[int, Message] = {}
        self._first_arrival = 0.0

    def put(self, transfer: Transfer) -> None:
        """See Note [Fixed points]."""
        session = self.session
        session.raise_if_stopped()
        if session.engine.wire(transfer.device).on_stream:
            claims.check_free(session.peers, transfer.device)
        with self._lock:
            self.count += 1
            self.last = transfer
            self._queue.append(transfer)
            self._pump()

    def start(self, collective: Collective) -> Finish:
        ticket = Bare(self.session, collective, f"a {collective.kind} outside the plan")
        self.put(ticket)
        return ticket.wait

    def meet(self, subject: str, value: object = None, flag: bool = False) -> tuple[Any, bool]:
        """Wait until every rank is here for the same reason, with the same transfers behind it.

        It makes the transfers that follow safe though no plan has them. Returns rank 0's `value`,
        and whether any rank raised its `flag`.
        """
        session = self.session
        if session.peers.world == 1:
            return value, flag
        session.raise_if_stopped()
        self._meetings = number = self._meetings + 1
        own = value if session.peers.rank == 0 else None
        self._outbox.append(
            {"arrive": number, "count": self.count, "subject": subject, "value": own, "flag": flag}
        )
        session.wake()
        if not session.wait_until(lambda: self._answer[0] == number, session.timeout + 1):
            leader = session.ranks[0]
            session.fail(DeadlineError(f"timeout: rank {leader} did not answer about {subject}"))
            session.raise_if_stopped()
        shared, flagged = self._answer[1]
        return shared, flagged

    def finished(self, transfer: Transfer) -> None:
        if self._queue:
            with self._lock:
                self._pump()

    def advance(self) -> float | None:
        session = self.session
        while self._outbox:
            session.tell_leader(self._outbox.popleft())
        expected = self._expected
        # The count is read first: a rank that meets does so before it puts more.
        if expected and self.count > expected["count"] and self._meetings < expected["expect"]:
            raise MismatchError(
                f"the ranks are out of step: rank {expected['rank']} is at {expected['subject']}, "
                f"which rank {session.ranks[session.peers.rank]} has gone past. {_IN_STEP}"
            )
        if self._arrivals and time.monotonic() - self._first_arrival > session.timeout:
            missing = (rank for at, rank in enumerate(session.ranks) if at not in self._arrivals)
            subject = next(iter(self._arrivals.values()))["subject"]
            raise DeadlineError(
                f"timeout after {session.timeout:g} s: {name_ranks(missing)} did not reach "
                f"{subject}. Has it run out of batches?"
            )
        return None

    def receive(self, rank: int, message: Message) -> None:
        if "arrive" in message:
            self._arrive(rank, message)
        elif "expect" in message:
            self._expected = message
        else:
            self._expected = None
            with self.session.changed:
                self._answer = message["go"], message["answer"]
                self.session.changed.notify_all()

    def drained(self) -> bool:
        return not self._queue

    def abandon(self) -> None:
        if self._queue and self.session.stopped is not None:
            self.session.fail(self.session.stopped)

    def _pump(self) -> None:
        engine = self.session.engine
        while self._queue:
            head = self._queue[0]
            if (
                engine.launched - engine.completed >= _ALWAYS_IN_FLIGHT
                and engine.bytes_in_flight + head.nbytes > _CREDIT_BYTES
                # One on a stream goes now, and takes those ahead of it along.
                and not engine.wire(self._queue[-1].device).on_stream
            ):
                return
            self.session.launch(head)
            self._queue.popleft()

    def _arrive(self, rank: int, message: Message) -> None:
        session, arrivals = self.session, self._arrivals
        first = next(iter(arrivals.values()), None)
        arrivals[rank] = message
        if first is None:
            self._first_arrival = time.monotonic()
            notice = {key: message[key] for key in ("count", "subject")}
            session.tell_all({"expect": message["arrive"], "rank": session.ranks[rank], **notice})
        elif (first["subject"], first["count"]) != (message["subject"], message["count"]):
            places = (
                f"{each['subject']} after {each['count']} transfers" for each in arrivals.values()
            )
            where = by_value(places, (session.ranks[each] for each in arrivals))
            raise MismatchError(f"the ranks are out of step: {where}. {_IN_STEP}")
        if len(arrivals) == session.peers.world:
            answer = arrivals[0]["value"], any(each["flag"] for each in arrivals.values())
            self._arrivals = {}
            session.tell_all({"go": message["arrive"], "answer": answer})
