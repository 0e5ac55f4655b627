"""The scheduler thread: it carries messages, watches deadlines, and ends things on all ranks.

Note [Ending]
A rank that closes first finishes its own work, then tells rank 0 to `leave`. Rank 0 announces the
`ending`; each rank answers `idle` when its transfers have finished; rank 0 says `end`, and all hang
up. The scheduler threads do this by themselves, so no rank waits for another's program to reach
`close`, and nobody hangs up on data that is still on its way.

A failure skips all that: the rank finds out who is at fault (see Note [Roll call]), tells the
others, and closes its connections, which ends every wait on them.
"""

import atexit
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence

import torch

from ..errors import DeadlineError, FusedCommError
from ..transport.backends import claims, communicators
from ..transport.backends.select import backend_for
from ..transport.collective import Backend, Subgroup
from ..transport.control import watchdog
from ..transport.control.detector import describe, detector_of, uncaught
from ..transport.control.star import Message
from ..transport.peers import Peers, name_ranks
from ..transport.routes import Route, Routes, StagedBackend
from .connections import Connections
from .engine import Engine, Transfer, WireError
from .failure import Failure, HungUp, Overdue, explain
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
        self.closing = False
        self.parting: str | None = None  # Why this rank gives up, in words for the others.
        self.cancelled: str | None = None
        self.failure: FusedCommError | None = None
        self.stopped: FusedCommError | None = None  # Why nothing more can be launched.
        self.heard = time.monotonic()
        self.messages_sent = 0
        self.order = Order()
        self.step = 0  # The one under way.
        self.meter = Meter()
        self.routes = Routes(*[Route(peers.rank, peers.world)] * 2)
        self.detector = detector_of(peers)
        self._reported = False
        self._inbox: queue.SimpleQueue[tuple[int, Message | None] | None] = queue.SimpleQueue()
        self._explaining = False
        self._outcome: Failure | None = None
        self._reason: Failure | None = None  # Another rank's, which may still be in the inbox.
        self._broken = threading.Event()  # Set once that has come, or cannot any more.
        self._closing_since = 0.0
        self._final_count = 0
        self._ending: Message | None = None  # Until this rank has caught up with the one that left.
        self._idle_ranks: set[int] = set()
        self._said: set[str] = set()
        self._over = False
        self._pid = os.getpid()
        self._connections = connections = Connections(peers, self.timeout)
        try:
            connections.open(terms, what, timeline, window or Window(), self._deliver)
        except BaseException:
            connections.hang_up()
            if connections.timeline is not None:
                connections.timeline.close()
            raise
        self.traced, self.timeline = connections.traced, connections.timeline
        self.topic = f"session {connections.number}"  # The same on all ranks, and no other's.

    def start(self, order: Order) -> None:
        self.order = order
        self.engine = Engine(
            lambda device: StagedBackend(
                backend_for(self.peers, device, self._gloo, order), self._team
            ),
            self.timeline,
            self.reach,
            self._finished,
            self.fail,
            order.poll_seconds,
        )
        self._thread = threading.Thread(target=self._run, name="fusedcomm-schedule", daemon=True)
        _live.add(self)
        self.detector.probes[self.topic] = self._standing
        # Registered last, it runs first: before fc.init's hook takes the process group down.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        self._thread.start()

    def set_routes(self, routes: Routes) -> None:
        """Send later transfers along `routes`. Every rank sets them at the same point."""
        self.routes = routes

    def form_subgroups(self, device: torch.device, *teams: Subgroup) -> None:
        """Before a collective among one of them. All ranks call it, each with its own."""
        try:
            for team in teams:
                self._connections.form(team, device)
        except WireError as error:
            self.fail(error)
            self.raise_if_stopped()

    def disband(self, team: Subgroup) -> None:
        """Free it for good. Its ranks call this with none of its collectives in flight."""
        self._connections.disband(team)

    def reach(self, operation: str | None = None) -> None:
        """Sessions of one group share a witness, and each has its own count of steps."""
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
        _log.error("fusedcomm, rank %d: %s", self.ranks[self.peers.rank], error)

    def wake(self) -> None:
        self._inbox.put(None)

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
            self._send(message)

    def tell_all(self, message: Message) -> None:
        """From rank 0, to every rank and last to itself."""
        self._send(message)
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
                return self._settle(Failure(self.stopped))
            self._explaining = True
        outcome = Failure(FusedCommError(str(error)))  # If Ctrl-C should cut the rest short.
        try:
            others = isinstance(error, (WireError, DeadlineError))  # It may be another rank's.
            if isinstance(error, WireError):
                self._broken.wait(_REASON_SECONDS)
            outcome = (others and self._reason) or explain(error, self.detector, self.topic)
            outcome = (others and self._reason) or outcome
        finally:
            self._settle(outcome)

    def request_close(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        self.closing = True
        self.wake()

    def close(self, cancel: str | None = None, patience: float | None = None) -> None:
        """Drain, or cancel for the reason given. Raises a failure that nobody has seen yet.

        With `patience`, draining turns to cancelling after that long without progress.
        """
        if os.getpid() != self._pid:
            return
        if cancel is not None:
            patience, self.parting = 1.0, self._excuse(cancel)
            if self.order.cancels_cleanly:
                self.cancelled = None if self.order.drained() else self.parting
            elif not (self.order.drained() and self.engine.launched == self.engine.completed):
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

    def _settle(self, outcome: Failure) -> None:
        with self.changed:
            if self.failure is None and not self._over:
                if outcome.verdict is not None:
                    self.detector.conclude(outcome.verdict)
                self._outcome, self.failure = outcome, outcome.error
            self._explaining = False
            self.changed.notify_all()
        self.wake()

    def _standing(self) -> tuple[bool, int]:
        waiting, meetings = self.order.standing()
        held_up = self.engine.waits()
        waiting = (waiting or self._connections.connecting) if held_up is None else held_up
        return waiting, self.engine.launched + meetings

    def _team(self, team: Subgroup) -> Backend:
        if (wire := self._connections.teams.get(team)) is None:
            raise WireError("its connections are closed")
        return wire

    def _gloo(self) -> Backend:
        try:
            return self._connections.gloo()
        except WireError as error:
            self.fail(error)
            self.raise_if_stopped()
            raise

    def _deliver(self, rank: int, message: Message | None) -> None:
        """On the thread that listens."""
        if message is not None and "fail" in message:
            self._reason = self._reason or Failure.of(message)
        if message is None or "fail" in message:
            self._broken.set()
        self._inbox.put((rank, message))

    def _send(self, message: Message) -> None:
        if (control := self._connections.control) is not None:
            self.messages_sent += 1
            control.send(message)

    def _finished(self, transfer: Transfer) -> None:
        self.order.finished(transfer)
        if self.closing or self.stopped is not None or self._ending is not None:
            self.wake()

    def _run(self) -> None:
        try:
            pause: float | None = 0.0
            while self.failure is None and not self._over:
                self._read_inbox(self._tick if pause is None else pause)
                if self.failure is None and not self._over:
                    pause = self.order.advance() if self.stopped is None else None
                    self._advance_ending()
                    self._watch()
        except BaseException as error:
            self.fail(error)
        finally:
            self._shut_down()

    def _read_inbox(self, pause: float) -> None:
        try:
            event = self._inbox.get(timeout=pause)
        except queue.Empty:
            if self.timeline is not None:
                self.timeline.flush()
            return
        events = [event, *(self._inbox.get() for _ in range(self._inbox.qsize()))]
        for event in events:
            if event is not None and self.failure is None and not self._over:
                self.heard = time.monotonic()
                self._dispatch(*event)

    def _dispatch(self, rank: int, message: Message | None) -> None:
        """See Note [Ending]."""
        if message is None:
            if "idle" in self._said:
                self._over = True
            else:
                self.fail(HungUp(f"rank {self.ranks[rank]} has died or cannot be reached"))
        elif "fail" in message:
            if rank == 0:
                self._said.add("fail")
            self._settle(Failure.of(message))
        elif "leave" in message:
            if self.stopped is None:
                self.tell_all({"ending": self.ranks[rank], **message["leave"]})
        elif "cancel" in message and "ending" not in message:
            if self.stopped is None:  # Every rank launches what was decided before this.
                self.tell_all(
                    {"ending": self.ranks[rank], "count": self.engine.launched, **message}
                )
        elif "ending" in message:
            self._ending = message if message.get("cancel") else self._ending or message
            self._catch_up()
        elif "idle" in message:
            self._idle_ranks.add(rank)
            if len(self._idle_ranks) == self.peers.world:
                self.tell_all({"end": True})
        elif "end" in message:
            self._over = True
        else:
            self.order.receive(rank, message)

    def _catch_up(self) -> None:
        """One team may finish a collective, and leave, before another team has launched it."""
        if (message := self._ending) is None:
            return
        behind = self._connections.teams and self.engine.launched < message["count"]
        if behind and not (message.get("cancel") or (self.closing and self.order.drained())):
            return
        self._ending, self._final_count = None, message["count"]
        self.stopped = FusedCommError(self._why_ending(message))
        if message.get("cancel"):
            self.detector.conclude(message["cancel"])
        self.order.abandon()

    def _why_ending(self, message: Message) -> str:
        if self.closing and "where" in message:
            return "the scheduler is closed"
        if message["cancel"]:
            return str(message["cancel"])
        return (
            f"rank {message['ending']} has closed its scheduler or exited while this rank goes on"
            f"{message['where']}; has it run out of batches?"
        )

    def _advance_ending(self) -> None:
        engine = self.engine
        self._catch_up()
        if self.stopped is None and self.cancelled:
            self._say_once("cancel", self.cancelled)
        if self.stopped is None and self.closing and self.order.drained() and engine.idle:
            notice = {"cancel": self.parting, "where": self.detector.whereabouts()}
            self._say_once("leave", {"count": engine.launched, **notice})
        if self.stopped is not None:
            if engine.launched > self._final_count:  # The rank that left will never answer these.
                self._settle(Failure(self.stopped))
            elif engine.idle:
                self._say_once("idle", True)

    def _say_once(self, word: str, value: object) -> None:
        if word not in self._said:
            self._said.add(word)
            self.tell_leader({word: value})

    def _watch(self) -> None:
        since = time.monotonic() - self.timeout
        if stalled := self.engine.stalled(since):
            self.fail(
                DeadlineError(
                    f"timeout: {stalled} did not finish within {self.timeout:g} s on rank "
                    f"{self.ranks[self.peers.rank]}. Another rank is frozen, has run out of "
                    "batches, or is waiting in some other collective."
                )
            )
        elif self.closing and self.order.drained() and self.engine.idle:
            self._closing_since = self._closing_since or time.monotonic()
            if self._closing_since < since - (_REASON_SECONDS if self.peers.rank else 0):
                silent = (
                    {*range(self.peers.world)} - self._idle_ranks if self.peers.rank == 0 else {0}
                )
                late = [self.ranks[rank] for rank in silent]
                text = f"{name_ranks(late)} did not answer close within {self.timeout:g} s"
                self.fail(Overdue(text, late))

    def _shut_down(self) -> None:
        failure = self.failure
        if self._outcome is not None and "fail" not in self._said:
            self._send(self._outcome.message())
        # The wires are asked and not the group, which the program may have destroyed by now.
        wires = map(self.engine.backend, self.engine.devices())
        if failure is not None and any(wire.on_stream for wire in wires):
            claims.spoil(self.peers, str(failure))
        self._connections.hang_up(failure is not None)
        self.engine.stop()
        with self.changed:
            self.stopped = self.stopped or FusedCommError("the scheduler is closed")
            self._over = True
            self.changed.notify_all()
        self.order.abandon()
        if self.timeline is not None:
            self.timeline.close()
        if failure is not None and not self._reported:
            # The program may be blocked where no error can reach it, such as in a GPU wait.
            self.log(failure)
        del self.detector.probes[self.topic]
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
