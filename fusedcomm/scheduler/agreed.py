"""The agreed order: every rank reports what is ready, and launches what rank 0 decides.

Only rank 0 decides, so local timing cannot make two ranks cut, fuse or order differently.

Note [Ahead of the stream]
A launch waits on the device for its tensors, and all later launches wait behind it. So a GPU tensor
is reported once its event has fired, and one that is not ready holds up no other. But a host in
`Handle.wait` then stands still until the queued compute has ended. While one does, a tensor is
reported early if nothing could pass it anyway: all tensors so far came from its stream, and all
earlier ones have been launched. Each rank judges that alone: a launch needs a report from all.
"""

import time
from collections import deque
from collections.abc import Iterator

import torch

from ..errors import DeadlineError, MismatchError
from ..runtime import probe
from ..runtime.engine import Transfer
from ..runtime.order import Order
from ..runtime.session import Session
from ..transport import streams
from ..transport.backends import claims
from ..transport.control.star import Message
from .batch import Batch, Part
from .handle import Book, Job
from .leader import Leader
from .settings import Settings, Sizes, default_sizes
from .tuner import Tuner, log_choice, starting_sizes

# Rank 0's timeout can say who is missing, so the others give it this long to arrive.
_GRACE_SECONDS = 0.5


class AgreedOrder(Order):
    cancels_cleanly = True
    poll_seconds = 0.0001  # Credit and readiness both wait on a poll.

    def __init__(self, session: Session, book: Book, settings: Settings) -> None:
        self.sizes = settings.sizes(default_sizes(session.peers.main_device().type))
        self.tuning = bool(settings.automatic())
        self.leader = Leader(session, settings) if session.peers.rank == 0 else None
        self._session = session
        self._book = book
        self._settings = settings
        self._submitted: list[Job] = []
        self._unready: dict[object, deque[Job]] = {}
        self._sources: set[object] = set()  # The first two streams that tensors came from.
        self._rung = False
        self._said_last = False
        self._on_nccl: dict[torch.device, bool] = {}
        self._tally: claims.Tally | None = None  # Only if torch has no hooks for collectives.
        claims.claim(self)

    def start_tuning(self, device: torch.device) -> None:
        """Measures the link, so every rank calls it before its first submission."""
        session, settings = self._session, self._settings
        self.sizes = settings.sizes(starting_sizes(*probe.measure(session, device)[:2]))
        log_choice(session.rank, self.sizes, settled=False)
        if self.leader is not None:
            self.leader.tuner = Tuner(settings, self.sizes)

    def submit(self, job: Job) -> None:
        """From any thread."""
        peers, device = self._session.peers, job.device
        if device not in self._on_nccl:
            self._on_nccl[device] = peers.world > 1 and peers.uses_nccl(device)
        if self._on_nccl[device]:
            claims.check_free(peers, device, but=self)
        with self._book.lock:
            if self._on_nccl[device] and not self.outstanding(device) and not claims.hook_groups():
                self._tally = claims.Tally()
            self._book.open(job, self._tally if self._on_nccl[device] else None)
            self._submitted.append(job)
            if len(self._sources) < 2:
                self._sources.add(job.stream)
        if not self._rung:
            self._rung = True
            self._session.wake()

    def outstanding(self, device: torch.device) -> str | None:
        """A device without an index stands for any of its type."""
        if not any(
            on and device in (d, torch.device(d.type)) for d, on in [*self._on_nccl.items()]
        ):
            return None
        with self._book.lock:
            jobs = self._book.jobs.values()
            return next((repr(job.name) for job in jobs if job.device.type == device.type), None)

    def is_launching(self) -> bool:
        return self._session.in_scheduler_thread()

    def receive(self, rank: int, message: Message) -> None:
        if "ready" in message:
            assert self.leader is not None
            self.leader.receive(rank, message)
            return
        session, book, now = self._session, self._book, time.monotonic()
        if "sizes" in message:
            *sizes, settled = message["sizes"]
            self.sizes, self.tuning = Sizes(*sizes), not settled
            log_choice(session.rank, self.sizes, settled)
        if "paced" in message:
            self.sizes = Sizes(*message["paced"])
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
            parts[0].job.check_order()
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

    def standing(self) -> tuple[bool, int]:
        return bool(self._book.jobs) and not self._unready, 0

    def drained(self) -> bool:
        return not self._book.jobs

    def abandon(self) -> None:
        self._book.abandon()
        self._submitted.clear()
        self._unready = {}

    def _report(self) -> None:
        session, book = self._session, self._book
        self._rung = False
        with book.lock:  # After `closing`, only a callback's submission gets past this lock.
            last = session.closing and not self._said_last and not book.calling
            last = last and not session.ending.parting  # That has its own message, with the reason.
            last = last and not any(job.callbacks for job in book.jobs.values())
            jobs, self._submitted = self._submitted, []
        specs: dict[str, int] = {}
        ready = [
            (job.name, specs.setdefault(job.spec.text, len(specs)), job.priority)
            for job in self._ready_among(jobs)
        ]
        last = last and not self._unready
        if ready or last:
            self._said_last = self._said_last or last
            session.tell_leader({"ready": ready, "specs": list(specs), "last": last})

    def _ready_among(self, jobs: list[Job]) -> Iterator[Job]:
        """Of these and earlier ones. A stream's events fire in order: only its first is asked."""
        session = self._session
        for job in jobs:
            if job.ready is None:
                yield job
            else:
                self._unready.setdefault(job.stream, deque()).append(job)
        for stream, waiting in list(self._unready.items()):
            streams.adopt(waiting[0].device)
            while waiting and waiting[0].ready is not None and waiting[0].ready.query():
                yield waiting.popleft()
            if waiting and self._may_go_early(waiting[0]):
                yield waiting.popleft()
            if not waiting:
                del self._unready[stream]
            elif time.monotonic() - waiting[0].submitted > session.timeout:
                raise DeadlineError(
                    f"timeout after {session.timeout:g} s: the stream of rank "
                    f"{session.rank} has not produced {waiting[0].name!r}"
                )

    def _may_go_early(self, job: Job) -> bool:
        """See Note [Ahead of the stream]."""
        book = self._book
        # gloo would hold this thread until the tensor could be copied to the host.
        if not self._on_nccl[job.device] and self._session.peers.world > 1:
            return False
        with book.lock:
            if book.awaited is None or not book.awaited.to_launch or len(self._sources) > 1:
                return False
            # A callback may submit from another stream.
            ahead = (each for each in book.jobs.values() if each.to_launch or each.callbacks)
            return next(ahead, None) is job and not job.callbacks and not book.calling

    def _check_leader(self) -> None:
        session = self._session
        since = time.monotonic() - session.timeout - _GRACE_SECONDS
        if session.mailbox.heard > since:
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
