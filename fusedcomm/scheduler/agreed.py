"""The agreed order: every rank reports what is ready, and launches what rank 0 decides.

Only rank 0 decides, so local timing cannot make two ranks cut, fuse or order differently.
"""

import time
from collections import deque

from ..errors import DeadlineError, MismatchError
from ..transport import streams
from ..transport.control import Message
from .batch import Batch, Part
from .engine import Transfer
from .handle import Book, Job
from .leader import Leader
from .session import Order, Session
from .settings import Settings, Sizes, default_sizes
from .tuner import log_choice

# Rank 0's timeout can say who is missing, so the others give it this long to arrive.
_GRACE_SECONDS = 0.5


class AgreedOrder(Order):
    poll_seconds = 0.0001  # Credit and readiness both wait on a poll.

    def __init__(self, session: Session, book: Book, settings: Settings) -> None:
        self.sizes = settings.sizes(default_sizes(session.peers.main_device().type))
        self.tuning = bool(settings.automatic())
        self.leader = Leader(session, settings) if session.peers.rank == 0 else None
        self._session = session
        self._book = book
        self._submitted: deque[Job] = deque()
        self._unready: list[Job] = []
        self._rung = False
        self._said_last = False

    def submit(self, job: Job) -> None:
        """From any thread."""
        with self._book.lock:
            self._book.open(job)
            self._submitted.append(job)
        if not self._rung:
            self._rung = True
            self._session.wake()

    def receive(self, rank: int, message: Message) -> None:
        if "ready" in message:
            assert self.leader is not None
            self.leader.receive(rank, message)
            return
        session, book, now = self._session, self._book, time.monotonic()
        if "sizes" in message:
            *sizes, settled = message["sizes"]
            self.sizes, self.tuning = Sizes(*sizes), not settled
            log_choice(session.ranks[session.peers.rank], self.sizes, settled)
        for name, ranks, reason in message.get("refuse", ()):
            if session.peers.rank in ranks:
                book.refuse(book.jobs[name], MismatchError(reason))
        for name in message.get("agreed", ()):
            book.jobs[name].agreed = now
        for name in message.get("empty", ()):
            counts = [(book.jobs[name], 1)]
            book.jobs[name].to_launch = 0
            book.enqueued(counts, None)
            book.finished(counts)
        for owner, pieces in message.get("launch", ()):
            parts = [Part(book.jobs[name], run, start, stop) for name, run, start, stop in pieces]
            self._trace(parts)
            streams.adopt(parts[0].job.device)
            session.engine.launch(Batch(book, session.peers, parts, owner))

    def finished(self, transfer: Transfer) -> None:
        if self.leader is not None:
            self._session.wake()

    def advance(self) -> float | None:
        self._report()
        if self.leader is None:
            self._check_leader()
        elif news := self.leader.decide():
            self._session.tell_all(news)
        return self.poll_seconds if self._unready else None

    def drained(self) -> bool:
        return not self._book.jobs

    def abandon(self) -> None:
        self._book.abandon()
        self._submitted.clear()
        self._unready = []

    def _report(self) -> None:
        session = self._session
        self._rung = False
        with self._book.lock:  # After `closing`, no submission gets past this lock.
            closing = session.closing
            jobs = [*self._unready, *self._submitted]
            self._submitted.clear()
        specs: dict[str, int] = {}
        ready = []
        self._unready = []
        for job in jobs:
            if job.ready is not None:
                streams.adopt(job.device)
                if not job.ready.query():
                    self._unready.append(job)
                    continue
            ready.append((job.name, specs.setdefault(job.spec.text, len(specs)), job.priority))
        if self._unready and time.monotonic() - self._unready[0].submitted > session.timeout:
            raise DeadlineError(
                f"timeout after {session.timeout:g} s: the stream of rank "
                f"{session.ranks[session.peers.rank]} has not produced {self._unready[0].name!r}"
            )
        last = closing and not self._unready and not self._said_last
        if ready or last:
            self._said_last = self._said_last or last
            session.tell_leader({"ready": ready, "specs": list(specs), "last": last})

    def _check_leader(self) -> None:
        session = self._session
        since = time.monotonic() - session.timeout - _GRACE_SECONDS
        if session.heard > since:
            return
        with self._book.lock:
            oldest = next(iter(self._book.jobs.values()), None)
        if oldest is not None and oldest.submitted < since:
            raise DeadlineError(
                f"timeout after {session.timeout:g} s: rank {session.ranks[0]} has not answered "
                f"about {oldest.name!r}; it is frozen or cannot be reached"
            )

    def _trace(self, parts: list[Part]) -> None:
        if timeline := self._session.timeline:
            now = time.monotonic()
            for job, *_ in parts:
                if job.to_launch == job.spec.numel:
                    timeline.span("waiting", job.name, job.submitted, job.agreed)
                    timeline.span("queued", job.name, job.agreed, now, priority=job.priority)
