"""The scheduler thread: it carries messages, watches deadlines, and ends things on all ranks.

A failure skips the protocol of Note [Ending]: the rank finds out who is at fault (see Note [Roll
call]), tells the others, and closes its connections, which ends every wait on them.
"""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch

from ..errors import DeadlineError, FusedCommError
from ..transport.backends import claims, communicators
from ..transport.backends.select import backend_for
from ..transport.collective import Backend, Subgroup
from ..transport.control import watchdog
from ..transport.control.detector import detector_of
from ..transport.control.progress import describe, uncaught
from ..transport.control.star import Message
from ..transport.peers import Peers, name_ranks
from ..transport.routes import Route, Routes, StagedBackend
from .connections import Connections
from .ending import Ending
from .engine import BackendError, Engine, Transfer
from .failure import Failure, HungUp, Overdue, explain
from .mailbox import Mailbox
from .meter import Meter
from .order import Order
from .timeline import Window

_log = logging.getLogger("fusedcomm")
_EXIT_SECONDS = 5.0
# How long a broken connection waits for a message that gives the reason.
_REASON_SECONDS = 0.3
_UNFINISHED = "it exited with work unfinished"
_live: set["Session"] = set()


class Session:
    """One scheduler's life on one rank. Making it is a collective call."""

    def __init__(
        self,
        peers: Peers,
        timeout: float | None,
        terms: Sequence[tuple[str, str]],
        timeline: str | None = None,
        what: str = "create the scheduler",
        window: Window | None = None,
    ) -> None:
        """`terms`, pairs of subject and value, must be the same on every rank.

        A `timeout` of None is the group's.
        """
        self.peers = peers
        self.ranks = peers.global_ranks()
        self.timeout = watchdog.settle_timeout(peers, timeout)
        self.changed = threading.Condition()
        self.failure: FusedCommError | None = None
        self.order = Order()
        self.step = 0  # The one under way.
        self.meter = Meter()
        self.routes = Routes(*[Route(peers.rank, peers.world)] * 2)
        self.detector = detector_of(peers)
        self.mailbox = Mailbox()
        self.ending = Ending(self)
        self._reported = False
        self._explaining = False
        self._outcome: Failure | None = None
        self._announced = False  # Whether rank 0 has told every rank of a failure.
        self._over = False
        self._pid = os.getpid()
        self._connections = connections = Connections(peers, self.timeout)
        try:
            connections.open(terms, what, timeline, window or Window(), self.mailbox.deliver)
        except BaseException:
            connections.hang_up()
            if connections.timeline is not None:
                connections.timeline.close()
            raise
        self.timeline = connections.timeline
        self.topic = f"session {connections.number}"  # The same on all ranks, and no other's.

    def start(self, order: Order, beside: Sequence[Peers] = ()) -> None:
        """`beside` are the program's groups with whose collectives ours must keep an order."""

        def staged(device: torch.device) -> Backend:
            others = (each for each in beside if each.uses_nccl(device))
            return StagedBackend(
                backend_for(self.peers, device, self._gloo, order),
                self._subgroup,
                [backend_for(each, device, owner=order) for each in others],
            )

        self.order = order
        self.engine = Engine(
            staged,
            self.timeline,
            self.reach,
            self._finished,
            self.fail,
            order.poll_seconds,
        )
        self._thread = threading.Thread(target=self._run, name="fusedcomm-schedule", daemon=True)
        _live.add(self)
        self.detector.progress.probes[self.topic] = self._standing
        # Registered last, it runs first: before fc.init's hook takes the process group down.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        self._thread.start()

    @property
    def closing(self) -> bool:
        return self.ending.requested

    @property
    def stopped(self) -> FusedCommError | None:
        """Why nothing more can be launched, if a rank has left."""
        return self.ending.stopped

    @property
    def traced(self) -> bool:
        """Whether any rank writes a timeline."""
        return self._connections.traced

    @property
    def has_subgroups(self) -> bool:
        return bool(self._connections.subgroups)

    def set_routes(self, routes: Routes) -> None:
        """Send later transfers along `routes`. Every rank sets them at the same point."""
        self.routes = routes

    def form_subgroups(self, device: torch.device, *subgroups: Subgroup) -> None:
        """Before a collective among one of them. All ranks call it, each with its own."""
        try:
            for subgroup in subgroups:
                self._connections.form(subgroup, device)
        except BackendError as error:
            self.fail(error)
            self.raise_if_stopped()

    def disband(self, subgroup: Subgroup) -> None:
        """Free it for good. Its ranks call this with none of its collectives in flight."""
        self._connections.disband(subgroup)

    def reach(self, operation: str | None = None) -> None:
        """Sessions of one group share a failure detector, and each has its own count of steps."""
        self.detector.reach(operation, self.step)

    def end_step(self, device: torch.device | None = None) -> None:
        """With a `device`, steps are timed on its current stream."""
        self.step += 1
        self.reach()
        if device is not None:
            self.meter.begin(self.step, device)
        if self.timeline is not None:
            self.timeline.begin_step(self.step)

    def in_own_thread(self) -> bool:
        return threading.current_thread() in (self._thread, self.engine.thread)

    def in_scheduler_thread(self) -> bool:
        return threading.current_thread() is getattr(self, "_thread", None)

    def log(self, error: BaseException) -> None:
        _log.error("fusedcomm, rank %d: %s", self.rank, error)

    def wake(self) -> None:
        self.mailbox.wake()

    def launch(self, transfer: Transfer) -> None:
        """Launch from a thread other than the scheduler's. An error stops every rank."""
        self.raise_if_stopped()
        try:
            self.engine.launch(transfer)
        except BaseException as error:
            self.fail(error)
            if not isinstance(error, Exception):
                raise
            self.raise_if_stopped()

    def tell_leader(self, message: Message) -> None:
        """Only the scheduler thread sends."""
        if self.peers.rank == 0:
            self._dispatch(0, message)
        else:
            self.mailbox.send(self._connections.control, message)

    def tell_all(self, message: Message) -> None:
        """From rank 0, to every rank and last to itself."""
        self.mailbox.send(self._connections.control, message)
        self._dispatch(0, message)

    def wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        """Block until `condition` holds, or raise why it never will.

        With no `timeout`, the deadlines on the work itself bound the wait.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        with self.changed:
            while not condition():
                if self.failure is not None or (self._over and self.stopped is not None):
                    self.raise_if_stopped()
                pause = self._tick if deadline is None else deadline - time.monotonic()
                if pause <= 0:
                    return False
                if not self.changed.wait(min(pause, self._tick)):
                    self._watch()  # The scheduler thread may be the one that is stuck.
        return True

    @property
    def reported(self) -> bool:
        """Whether the program has been told why it stopped."""
        return self._reported

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if (error := self.failure or self.stopped) is not None:
            self._reported = True
            # A new one each time: several threads may raise it, each with its own traceback.
            raise type(error)(*error.args) from error.__cause__

    def fail(self, error: BaseException) -> None:
        """Stop on every rank. Any thread may call it; the first error wins."""
        with self.changed:
            self.changed.wait_for(lambda: self.failure is not None or not self._explaining)
            if self.failure is not None or self._over:
                return
            if self.stopped is not None and error.args == self.stopped.args:
                return self._conclude(Failure(self.stopped))
            self._explaining = True
        outcome = Failure(FusedCommError(str(error)))  # If Ctrl-C should cut the rest short.
        try:
            others = isinstance(error, (BackendError, DeadlineError))  # It may be another rank's.
            if isinstance(error, BackendError):
                self.mailbox.broken.wait(_REASON_SECONDS)
            outcome = (others and self.mailbox.reason) or explain(error, self.detector, self.topic)
            outcome = (others and self.mailbox.reason) or outcome
        finally:
            self._conclude(outcome)

    def raise_on_all(self, error: FusedCommError) -> NoReturn:
        """Stop every rank with this error, and raise it here."""
        self.fail(error)
        raise error

    def refuse(self, message: str) -> NoReturn:
        """As `raise_on_all`, for a fault in this rank's program."""
        self.raise_on_all(FusedCommError(f"rank {self.rank}: {message}"))

    @property
    def rank(self) -> int:
        """This rank's global number, by which messages name it."""
        return self.ranks[self.peers.rank]

    def request_close(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        self.ending.request()
        self.wake()

    def close(self, cancel: str | None = None, patience: float | None = None) -> None:
        """Drain, or cancel for the reason given. Raises a failure that nobody has seen yet.

        With `patience`, draining turns to cancelling after that long without progress.
        """
        if os.getpid() != self._pid:
            return
        if cancel is not None:
            patience = 1.0
            self.ending.give_up(self._excuse(cancel))
            busy = not (self.order.drained() and self.engine.launched == self.engine.completed)
            if busy and not self.order.cancels_cleanly:
                self._cancel(cancel)
        self.request_close()
        if self.in_own_thread():
            return  # From a callback: these threads cannot wait for themselves.
        try:
            self._await_end(patience, cancel or _UNFINISHED)
        except BaseException as error:
            self._cancel(f"{type(error).__name__} while closing")
            self._thread.join(_EXIT_SECONDS)
            raise
        if self.failure is not None and not self._reported and cancel is None:
            self.raise_if_stopped()

    @property
    def _tick(self) -> float:
        return min(self.timeout / 20, 0.5)

    def _disown(self) -> None:
        """In a forked child, which has none of the threads: every launch and wait raises."""
        self.changed = threading.Condition()  # A thread may have held it at the fork.
        self.failure = FusedCommError(
            "a forked process, such as a DataLoader's worker, cannot communicate with the ranks. "
            "To give it sharded weights, fork it inside fc.gathered(model)."
        )

    def _cancel(self, reason: str) -> None:
        self._reported = self._reported or reason != _UNFINISHED
        self.fail(FusedCommError(self._excuse(reason)))

    def _excuse(self, reason: str) -> str:
        """If another rank's fault has made this one give up, the others are told of that."""
        detector = self.detector
        return (
            detector.verdict or f"rank {detector.rank} cancelled: {reason}{detector.whereabouts()}"
        )

    def _await_end(self, patience: float | None, reason: str) -> None:
        progress, since = self.engine.completed, time.monotonic()
        while self.failure is None and self._thread.is_alive():
            self._thread.join(self._tick)
            self._watch()
            if progress != self.engine.completed:
                progress, since = self.engine.completed, time.monotonic()
            elif patience is not None and time.monotonic() - since > patience:
                self._cancel(reason)
        self._thread.join(_EXIT_SECONDS)

    def _conclude(self, outcome: Failure) -> None:
        with self.changed:
            if self.failure is None and not self._over:
                if outcome.verdict is not None:
                    self.detector.conclude(outcome.verdict)
                self._outcome, self.failure = outcome, outcome.error
            self._explaining = False
            self.changed.notify_all()
        self.wake()

    def _standing(self) -> tuple[bool, int]:
        waiting, barriers = self.order.standing()
        held_up = self.engine.waits()
        waiting = (waiting or self._connections.connecting) if held_up is None else held_up
        return waiting, self.engine.launched + barriers

    def _subgroup(self, subgroup: Subgroup) -> Backend:
        if (backend := self._connections.subgroups.get(subgroup)) is None:
            raise BackendError("its connections are closed")
        return backend

    def _gloo(self) -> Backend:
        try:
            return self._connections.gloo()
        except BackendError as error:
            self.fail(error)
            self.raise_if_stopped()
            raise

    def _finished(self, transfer: Transfer) -> None:
        self.order.finished(transfer)
        if self.ending.begun:
            self.wake()

    def _run(self) -> None:
        try:
            pause: float | None = 0.0
            while self.failure is None and not self._over:
                self._read_inbox(self._tick if pause is None else pause)
                if self.failure is None and not self._over:
                    pause = self.order.advance() if self.stopped is None else None
                    self.ending.advance()
                    self._over = self._over or self.ending.done
                    self._watch()
        except BaseException as error:
            self.fail(error)
        finally:
            self._shut_down()

    def _read_inbox(self, pause: float) -> None:
        if not (events := self.mailbox.take(pause)) and self.timeline is not None:
            self.timeline.flush()
        for event in filter(None, events):
            if self.failure is None and not self._over:
                self._dispatch(*event)

    def _dispatch(self, rank: int, message: Message | None) -> None:
        if message is None:
            if self.ending.is_idle:
                self._over = True
            else:
                self.fail(HungUp(f"rank {self.ranks[rank]} has died or cannot be reached"))
        elif "fail" in message:
            self._announced = self._announced or rank == 0
            self._conclude(Failure.of(message))
        elif not self.ending.receive(rank, message):
            self.order.receive(rank, message)
        self._over = self._over or self.ending.done

    def _watch(self) -> None:
        since = time.monotonic() - self.timeout
        if stalled := self.engine.stalled(since):
            self.fail(
                DeadlineError(
                    f"timeout: {stalled} did not finish within {self.timeout:g} s on rank "
                    f"{self.rank}. Another rank is frozen, has run out of "
                    "batches, or is waiting in some other collective."
                )
            )
        elif late := self.ending.overdue(since - (_REASON_SECONDS if self.peers.rank else 0)):
            text = f"{name_ranks(late)} did not answer close within {self.timeout:g} s"
            self.fail(Overdue(text, late))

    def _shut_down(self) -> None:
        failure = self.failure
        if self._outcome is not None and not self._announced:
            self.mailbox.send(self._connections.control, self._outcome.message())
        # The backends are asked and not the group, which the program may have destroyed by now.
        backends = map(self.engine.backend, self.engine.devices())
        if failure is not None and any(backend.on_stream for backend in backends):
            claims.spoil(self.peers, str(failure))
        self._connections.hang_up(failure is not None)
        self.engine.stop()
        with self.changed:
            self.ending.stop()
            self._over = True
            self.changed.notify_all()
        self.order.abandon()
        if self.timeline is not None:
            self.timeline.close()
        if failure is not None and not self._reported:
            # The program may be blocked where no error can reach it, such as in a GPU wait.
            self.log(failure)
        del self.detector.progress.probes[self.topic]
        _live.discard(self)


def _close_all() -> None:
    """A thread that is still inside gloo when Python finalizes would abort the process."""
    reason = None if (error := uncaught()) is None else f"it raised {describe(error)}"
    for session in list(_live):
        with contextlib.suppress(FusedCommError):  # The scheduler thread has logged it.
            session.close(reason, session.order.exit_seconds)
    communicators.abort_abandoned()


def _after_fork() -> None:
    for session in _live:
        session._disown()


os.register_at_fork(after_in_child=_after_fork)
