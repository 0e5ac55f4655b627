"""Handles, and the book of those that are outstanding."""

import time
from collections.abc import Callable, Iterable

import torch

from ..errors import DeadlineError, FusedCommError, InputError
from ..runtime.session import Session
from ..runtime.timeline import profiled
from ..transport import streams
from ..transport.backends.claims import Tally
from ..transport.streams import Event
from ..units import parse_timeout
from .memory import Ranges, ranges_of
from .spec import Spec, is_unnamed

Callback = Callable[["Handle"], object]


class Job:
    """One submission, as the scheduler sees it. `book.lock` guards what changes."""

    __slots__ = (
        "agreed", "callbacks", "device", "done_event", "error", "finished", "name", "priority",
        "read", "ready", "released", "rows", "spec", "stream", "submitted", "tally", "tensors",
        "to_enqueue", "to_finish", "to_launch", "waited", "written",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        spec: Spec,
        priority: float,
        device: torch.device,
        tensors: list[torch.Tensor],
        rows: list[torch.Tensor],
    ) -> None:
        self.name = name
        self.spec = spec
        self.priority = priority
        self.device = device
        self.tensors = tensors  # In place, or this rank's shards.
        self.rows = rows  # The whole tensors of a reduce-scatter or an all-gather.
        gathers = spec.kind == "all_gather"
        self.written = ranges_of(rows if gathers else tensors, name)
        self.read = ranges_of(tensors if gathers else rows, name) if rows else []
        self.stream = streams.current(device)  # The submitting thread's.
        self.ready = None if self.stream is None else streams.record(device, self.stream)
        self.submitted = self.agreed = time.monotonic()
        # In elements. A job without any counts one, for the agreement on it.
        self.to_launch = self.to_enqueue = self.to_finish = spec.numel or 1
        self.done_event: Event | None = None
        self.callbacks: list[Callable[[], object]] = []
        self.error: FusedCommError | None = None
        self.finished = False  # The result is there,
        self.released = False  # and the callbacks have run.
        self.waited = False
        self.tally: Tally | None = None  # On NCCL, where torch has no hooks for collectives.

    def check_order(self) -> None:
        """Raises if the program has made a collective of its own since the submission."""
        if self.tally is not None:
            self.tally.check(repr(self.name))


class Book:
    """The jobs whose name and memory are still taken."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.lock = session.changed
        self.jobs: dict[str, Job] = {}
        self.opened = self.completed = 0
        self.unseen: dict[int, FusedCommError] = {}  # Errors of jobs that nobody has asked about.
        self.calling = 0  # Jobs whose callbacks are running.
        self.awaited: Job | None = None  # The last that a host began to wait for, without a limit.
        self._written, self._read = Ranges(), Ranges()
        self._first_name: str | None = None  # A step ends when it comes round again.

    def open(self, job: Job, tally: Tally | None = None) -> None:
        session = self.session
        with self.lock:
            session.raise_if_stopped()
            if session.closing and not session.in_own_thread():
                raise FusedCommError("the scheduler is closed")
            if job.name in self.jobs:
                raise InputError(f"the name {job.name!r} is in use until its handle is done")
            holder = self._written.holder(job.written + job.read)
            if (holder := self._read.holder(job.written) if holder is None else holder) is not None:
                raise InputError(
                    f"{job.name!r}: expected memory that is not in flight, got that of "
                    f"{holder!r}; wait for its handle first"
                )
            self._written.add(job.written)
            self._read.add(job.read)
            self.jobs[job.name], job.tally = job, tally
            self.opened += 1
            if job.name == self._first_name:
                session.end_step()
            elif self._first_name is None and not is_unnamed(job.name):
                self._first_name = job.name

    def enqueued(self, parts: Iterable[tuple[Job, int]], done: Event | None) -> None:
        with self.lock:
            for job, count in parts:
                job.to_enqueue -= count
                job.done_event = done  # All on one stream, so the last is behind the others.
            if done is not None:
                self.lock.notify_all()

    def finished(self, parts: Iterable[tuple[Job, int]]) -> None:
        calling = []
        with self.lock:
            before = self.completed
            for job, count in parts:
                job.to_finish -= count
                if not job.to_finish:
                    job.finished = True
                    job.released = not job.callbacks
                    job.tensors = job.rows = []
                    self.completed += 1
                    self.free(job)
                    if job.callbacks:
                        calling.append(job)
                        self.calling += 1
            if self.completed > before:
                self.lock.notify_all()
        for job in calling:
            self._call_back(job)

    def refuse(self, job: Job, error: FusedCommError) -> None:
        """The job will not be launched. Others go on."""
        with self.lock:
            if (
                not self.unseen and not self.session.ending.cancelled
            ):  # Nobody may ever wait for it.
                self.session.log(error)
            job.error = self.unseen[id(error)] = error
            job.callbacks = []
            self.free(job)
            self.lock.notify_all()

    def abandon(self) -> None:
        """Refuse every job that has not been launched in full."""
        with self.lock:
            session = self.session
            if session.failure is not None:  # Every waiter raises that.
                self.jobs.clear()
                return
            for job in [job for job in self.jobs.values() if job.to_launch]:
                self.refuse(job, FusedCommError(f"{session.stopped} ({job.name!r} was not sent)"))

    def free(self, job: Job) -> None:
        """Under the lock."""
        if self.jobs.get(job.name) is job:
            del self.jobs[job.name]
            if self.awaited is job:
                self.awaited = None
            self._written.remove(job.written)
            self._read.remove(job.read)

    def _call_back(self, job: Job) -> None:
        callbacks, job.callbacks = job.callbacks, []
        for callback in callbacks:
            try:
                callback()
            except Exception as error:
                raise FusedCommError(
                    f"a callback of {job.name!r} raised {type(error).__name__}: {error}"
                ) from error
        behind_callbacks = streams.record(job.device)
        with self.lock:
            job.done_event, job.released = behind_callbacks, True
            self.calling -= 1
            self.lock.notify_all()


class Handle:
    """A submitted collective. Leave its tensors alone until `wait` returns or `done` is true."""

    __slots__ = ("_book", "_job")

    def __init__(self, book: Book, job: Job) -> None:
        self._book = book
        self._job = job

    @property
    def name(self) -> str:
        return self._job.name

    def wait(self, timeout: float | None = None) -> None:
        """Return once the result may be used, or raise why it will not come.

        On a GPU the current stream waits for the result, and the host only for the launch.
        Running past `timeout` raises DeadlineError, and leaves the collective under way.
        """
        job, session = self._job, self._book.session
        self._refuse_capture()
        if not job.released and not self._usable():
            if session.in_own_thread():
                raise FusedCommError(f"a callback cannot wait for {job.name!r}, which is not done")
            limit = None if timeout is None else timeout and parse_timeout(timeout, "timeout")
            if limit is None and job.ready is not None:  # See Note [Ahead of the stream].
                self._book.awaited = job
                session.wake()
            with profiled("wait", job.name):
                if not session.wait_until(self._usable, limit):
                    raise DeadlineError(f"{job.name!r} is not done after a wait of {limit:g} s")
        if job.error is not None:
            self._book.unseen.pop(id(job.error), None)
            raise type(job.error)(*job.error.args)
        if not job.finished:
            session.raise_if_failed()
            self._leave()
        if job.done_event is not None:
            streams.wait(job.device, [job.done_event])  # The consumer wait.
        job.waited = True

    def done(self) -> bool:
        """Whether the result may be used. Never blocks; raises if the collective has failed."""
        job = self._job
        self._refuse_capture()
        if job.error is not None or job.waited or (job.finished and self._usable()):
            self.wait()
            return True
        self._book.session.raise_if_failed()
        return False

    def add_done_callback(self, callback: Callback) -> None:
        """Call `callback(handle)` when the result is there: now if it is, never if it fails.

        It runs on a thread of the scheduler, before waiters return. It may submit, but should not
        block. An error in it stops the scheduler on every rank.
        """
        if not callable(callback):
            raise InputError(f"callback: expected a function, got {type(callback).__name__}")
        job = self._job
        with self._book.lock:
            if not job.finished:
                if job.error is None:
                    job.callbacks.append(lambda: callback(self))
                return
        callback(self)

    def __repr__(self) -> str:
        job = self._job
        state = "failed" if job.error else "done" if job.finished else "pending"
        return f"<Handle {job.name!r} {job.spec.kind} {state}>"

    def _leave(self) -> None:
        """The job has been launched, and the program may now make other collectives behind it."""
        job, book = self._job, self._book
        try:
            if book.jobs.get(job.name) is job:
                job.check_order()
        except FusedCommError as error:
            book.session.raise_on_all(error)
        with book.lock:
            book.free(job)

    def _refuse_capture(self) -> None:
        if self._job.ready is not None:
            streams.refuse_capture("the wait for a handle", "wait before the capture begins")

    def _usable(self) -> bool:
        job = self._job
        if job.released or job.error is not None:
            return True
        if job.finished:
            return self._book.session.in_own_thread()
        return job.done_event is not None and not job.to_enqueue and not job.callbacks
