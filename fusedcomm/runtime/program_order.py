"""The planned order: transfers go in the order they are put, which is the same on every rank.

Note [Fixed points]
NCCL needs one launch order on all ranks, the user's own collectives included. So on a stream the
thread that puts a transfer launches it then and there, at a fixed point of the program. gloo has a
private group, so there a transfer may wait for credit, which bounds the memory of its receives.

Note [Out of step]
No message checks that the ranks put the same transfers. If they do not, a transfer waits for a
partner that never comes. A rank whose transfer has waited for a while sends the others a list of
its latest ones, and a rank that has put another in the same place stops them all, and names both.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import DeadlineError, MismatchError
from ..transport import streams
from ..transport.backends import claims
from ..transport.collective import Collective, Finish
from ..transport.control.star import Message
from ..transport.peers import by_value, name_ranks
from .engine import Transfer
from .failure import Overdue
from .order import Order
from .session import Session
from .work import FlatWork

_CREDIT_BYTES = 8 << 20
_ALWAYS_IN_FLIGHT = 2
_SUSPICIOUS_SECONDS = 2.0
_REMEMBERED, _COMPARED = 1024, 8
_LISTENING = "the end of fc.join"
NOT_IN_A_GRAPH = (
    "a replay would repeat the kernels, but not what the host decides. Capture the model's parts "
    "instead, with torch.cuda.make_graphed_callables"
)
IN_STEP = "Every rank must run the same modules, passes and steps."
Observer = Callable[[Collective, str], None]


class Answer(NamedTuple):
    """How a barrier ended."""

    subject: str | None  # None if every rank came only to listen.
    value: Any
    source: int  # The highest rank that gave a value.
    flagged: bool


class ProgramOrderQueue(Order):
    """Also a `Backend`, for collectives that every rank makes at the same point."""

    exit_seconds = None  # A slower rank still needs what this one has sent.
    on_stream = False

    def __init__(self, session: Session) -> None:
        self.session = session
        self.count = 0
        self.last: Transfer | None = None
        self.history = 0  # A checksum of all that has been put.
        self._observer: Callable[[], Observer | None] = lambda: None
        self._latest: deque[tuple[int, str, int]] = deque(maxlen=_REMEMBERED)
        self._suspected = -1
        self._relayed: object = None
        self._lock = threading.Lock()
        self._queue: deque[Transfer] = deque()
        self._outbox: deque[Message] = deque()
        self._barriers = 0
        self._answer = 0, Answer(None, None, 0, False)
        self._expected: Message | None = None
        self._arrivals: dict[int, Message] = {}
        self._first_arrival = 0.0
        self._posts: dict[str, dict[int, int]] = {}  # By subject and rank, the latest step.

    def put(self, transfer: Transfer) -> None:
        """See Note [Fixed points]."""
        session = self.session
        session.raise_if_stopped()
        streams.refuse_capture(transfer.label, NOT_IN_A_GRAPH)
        if session.engine.backend(transfer.device).on_stream:
            claims.check_free(session.peers, transfer.device)
        with self._lock:
            self.count += 1
            self.last = transfer
            self.history = hash((self.history, transfer.mark, transfer.nbytes))
            self._latest.append((self.count, transfer.label, transfer.nbytes))
            self._queue.append(transfer)
            self._pump()

    def observe_starts(self, method: Observer) -> None:
        """Call it before each `start`. The session's threads must not keep its object alive."""
        self._observer = weakref.WeakMethod(method)

    def start(self, collective: Collective, label: str | None = None) -> Finish:
        """Launch a collective that no plan has. What it returns waits for it."""
        label = label or f"a {collective.kind} outside the plan"
        if (observe := self._observer()) is not None:
            observe(collective, label)
        work = FlatWork(self.session, collective, label)
        self.put(work)
        return work.wait

    def barrier(
        self, subject: str | None, value: object = None, flag: bool = False, gather: bool = False
    ) -> Answer:
        """Wait until every rank is here for the same reason, with the same transfers behind it.

        It makes the transfers that follow safe though no plan has them. A rank with no `subject`
        comes only to listen. With `gather`, the answer's value is a list of every rank's.
        """
        session = self.session
        if session.peers.world == 1:
            return Answer(subject, [value] if gather else value, 0, flag)
        session.raise_if_stopped()
        self._barriers = number = self._barriers + 1
        own = {"count": self.count, "subject": subject, "value": value, "flag": flag}
        session.reach(f"the barrier for {subject or _LISTENING}")
        self._outbox.append({"arrive": number, "gather": gather, **own})
        session.wake()
        with session.meter.waiting():
            answered = session.wait_until(lambda: self._answer[0] == number, session.timeout + 1)
        if not answered:
            leader = session.ranks[0]
            session.fail(DeadlineError(f"timeout: rank {leader} did not answer about {subject}"))
            session.raise_if_stopped()
        return self._answer[1]

    def post(self, subject: str, step: int) -> None:
        """Tell every rank that this one has done something. Unlike a barrier, it waits for none."""
        self._outbox.append({"post": [subject, step]})
        self.session.wake()

    def posted(self, subject: str, step: int) -> list[int]:
        """The ranks that have posted it for that step or a later one. Each wakes `wait_until`."""
        with self.session.changed:
            return [rank for rank, last in self._posts.get(subject, {}).items() if last >= step]

    @property
    def awaited(self) -> str | None:
        """The subject of the barrier at which some rank is waiting, if one is."""
        return None if (expected := self._expected) is None else str(expected["subject"])

    def finished(self, transfer: Transfer) -> None:
        if self._queue:
            with self._lock:
                self._pump()

    def advance(self) -> float | None:
        session = self.session
        while self._outbox:
            session.tell_leader(self._outbox.popleft())
        first = self.count - len(self._queue) - session.engine.launched + session.engine.completed
        if first != self._suspected and session.peers.world > 1 and self._is_stuck():
            self._suspected = first  # See Note [Out of step].
            near = [each for each in list(self._latest) if abs(each[0] - first) <= _COMPARED]
            session.tell_leader({"stuck": near, "rank": session.rank})
        expected = self._expected
        # The count is read first: a rank comes to a barrier before it puts more.
        if expected and self.count > expected["count"] and self._barriers < expected["expect"]:
            raise MismatchError(
                f"the ranks are out of step: rank {expected['rank']} is at {expected['subject']}, "
                f"which rank {session.rank} has gone past. {IN_STEP}"
            )
        if self._arrivals and time.monotonic() - self._first_arrival > session.timeout:
            missing = [rank for at, rank in enumerate(session.ranks) if at not in self._arrivals]
            subject = _subject_of(self._arrivals) or _LISTENING
            raise Overdue(
                f"timeout after {session.timeout:g} s: {name_ranks(missing)} did not reach "
                f"{subject}. Has it run out of batches?",
                missing,
            )
        return None

    def receive(self, rank: int, message: Message) -> None:
        if "arrive" in message:
            self._arrive(rank, message)
        elif "stuck" in message:
            if message["stuck"] != self._relayed:  # Ranks that are only waiting all say the same.
                self._relayed = message["stuck"]
                self.session.tell_all({"compare": message["stuck"], "rank": message["rank"]})
        elif "compare" in message:
            self._compare(message["compare"], message["rank"])
        elif "post" in message:
            self.session.tell_all({"posted": message["post"], "by": rank})
        elif "posted" in message:
            with self.session.changed:
                subject, step = message["posted"]
                steps = self._posts.setdefault(subject, {})
                steps[message["by"]] = max(step, steps.get(message["by"], step))
                self.session.changed.notify_all()
        elif "expect" in message:
            self._expected = message
        else:
            self._expected = None
            with self.session.changed:
                self._answer = message["go"], Answer(*message["answer"])
                self.session.changed.notify_all()

    def standing(self) -> tuple[bool, int]:
        return self._answer[0] < self._barriers, self._barriers

    def drained(self) -> bool:
        return not self._queue

    def abandon(self) -> None:
        # A peer may finish, and leave, while the launch that let it is still returning here.
        if self._lock.acquire(timeout=_SUSPICIOUS_SECONDS):
            self._lock.release()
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
                and not engine.backend(self._queue[-1].device).on_stream
            ):
                return
            self.session.launch(head)
            self._queue.popleft()

    def _is_stuck(self) -> bool:
        patience = min(_SUSPICIOUS_SECONDS, self.session.timeout / 2)
        return self.session.engine.stalled(time.monotonic() - patience) is not None

    def _compare(self, theirs: list[tuple[int, str, int]], rank: int) -> None:
        session = self.session
        ours = {number: entry for number, *entry in list(self._latest)}
        for number, *entry in theirs:
            if ours.get(number, entry) != entry:
                places = ("{} ({} bytes)".format(*each) for each in (ours[number], entry))
                where = by_value(places, (session.rank, rank))
                raise MismatchError(
                    f"the ranks are out of step: transfer {number} is {where}. {IN_STEP}"
                )

    def _arrive(self, rank: int, message: Message) -> None:
        session, arrivals = self.session, self._arrivals
        first, subject = next(iter(arrivals.values()), None), _subject_of(arrivals)
        arrivals[rank] = message
        if first is None:
            self._first_arrival = time.monotonic()
            notice = {"count": message["count"], "subject": message["subject"] or _LISTENING}
            session.tell_all({"expect": message["arrive"], "rank": session.ranks[rank], **notice})
        elif first["count"] != message["count"] or (
            subject is not None and message["subject"] not in (subject, None)
        ):
            places = (
                f"{each['subject'] or _LISTENING} after {each['count']} transfers"
                for each in arrivals.values()
            )
            where = by_value(places, (session.ranks[each] for each in arrivals))
            raise MismatchError(f"the ranks are out of step: {where}. {IN_STEP}")
        if len(arrivals) == session.peers.world:
            givers = (giver for giver, each in arrivals.items() if each["value"] is not None)
            source = max(givers, default=0)
            flagged = any(each["flag"] for each in arrivals.values())
            values = [arrivals[each]["value"] for each in sorted(arrivals)]
            value = values if any(each["gather"] for each in arrivals.values()) else values[source]
            answer = Answer(_subject_of(arrivals), value, source, flagged)
            self._arrivals = {}
            session.tell_all({"go": message["arrive"], "answer": answer})


def _subject_of(arrivals: dict[int, Message]) -> str | None:
    return next(filter(None, (each["subject"] for each in arrivals.values())), None)
