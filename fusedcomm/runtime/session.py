"""The scheduler thread: it carries messages, watches deadlines, and ends things on all ranks.

Note [Ending]
A rank that closes first finishes its own work, then tells rank 0 to `leave`. Rank 0 announces the
`ending`; each rank answers `idle` when its transfers have finished; rank 0 says `end`, and all hang
up. The scheduler threads do this by themselves, so no rank waits for another's program to reach
`close`, and nobody hangs up on data that is still on its way.

A failure skips all that: the rank tells the others why, and closes its connections, which ends
every wait on them.
"""

import atexit
import contextlib
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import DeadlineError, FusedCommError, MismatchError
from ..transport import claims, gloo, watchdog
from ..transport.control import Control, Message
from ..transport.peers import Peers, name_ranks
from ..transport.wires import wire_for
from .engine import Engine, Transfer, WireError
from .meeting import agree, open_timeline
from .meter import Meter
from .order import Order
from .timeline import Window
from .variables import DEFAULT_TIMEOUT

_log = logging.getLogger("fusedcomm")
_ERRORS = {kind.__name__: kind for kind in (FusedCommError, MismatchError, DeadlineError)}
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
        timeout: float,
        terms: Sequence[tuple[str, str]],
        timeline: str | None = None,
        what: str = "create the scheduler",
        window: Window | None = None,
    ) -> None:
        """`terms`, pairs of subject and value, must be the same on every rank."""
        self.peers = peers
        self.ranks = peers.global_ranks()
        self.timeout = timeout
        self.changed = threading.Condition()
        self.closing = False
        self.cancelled: str | None = None
        self.failure: FusedCommError | None = None
        self.stopped: FusedCommError | None = None  # Why nothing more can be launched.
        self.heard = time.monotonic()
        self.messages_sent = 0
        self.order = Order()
        self.step = 0  # The one under way.
        self.meter = Meter()
        self._reported = False
        self._inbox: queue.SimpleQueue[tuple[int, Message | None] | None] = queue.SimpleQueue()
        self._closing_since = 0.0
        self._final_count = 0
        self._idle_ranks: set[int] = set()
        self._said: set[str] = set()
        self._over = False
        self._pid = os.getpid()
        paths, store = agree(peers, terms, timeout, what, timeline)
        if timeout != DEFAULT_TIMEOUT:  # A default of ours must not undo a choice of the user's.
            watchdog.allow(peers, timeout)
        self.traced = any(paths)
        self.timeline = open_timeline(peers, paths, window or Window(), timeout, what)
        self._data: Any = None
        self._control: Control | None = None
        self._gloo: gloo.GlooWire | None = None
        try:
            self._connect(store)
        except BaseException:
            self._hang_up()
            raise

    def start(self, order: Order) -> None:
        self.order = order
        self.engine = Engine(
            lambda device: wire_for(self.peers, device, self._gloo, order),
            self.timeline,
            self._finished,
            self.fail,
            order.poll_seconds,
        )
        self._thread = threading.Thread(target=self._run, name="fusedcomm-schedule", daemon=True)
        _live.add(self)
        # Registered last, it runs first: before fc.init's hook takes the process group down.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        self._thread.start()

    def end_step(self, device: torch.device | None = None) -> None:
        """With a `device`, steps are timed on its current stream."""
        self.step += 1
        if device is not None:
            self.meter.begin(self.step, device)
        if self.timeline is not None:
            self.timeline.begin_step(self.step)

    def in_own_thread(self) -> bool:
        return threading.current_thread() in (self._thread, self.engine.thread)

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
        if isinstance(error, WireError):
            with self.changed:
                self.changed.wait_for(lambda: self.failure is not None, _REASON_SECONDS)
            failure = FusedCommError(f"a rank has stopped or cannot be reached: {error}")
            failure.__cause__ = error.__cause__
        elif isinstance(error, FusedCommError):
            failure = error
        else:
            failure = FusedCommError(f"the scheduler failed: {type(error).__name__}: {error}")
            failure.__cause__ = error
        with self.changed:
            if self.failure is None and not self._over:
                self.failure = failure
            self.changed.notify_all()
        self.wake()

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
            patience = 1.0
            if self.order.cancels_cleanly:
                self.cancelled = None if self.order.drained() else cancel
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

    def _cancel(self, reason: str) -> None:
        self._reported = self._reported or reason != _UNFINISHED
        self.fail(FusedCommError(f"rank {self.ranks[self.peers.rank]} cancelled: {reason}"))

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

    def _connect(self, store: Any) -> None:
        peers = self.peers
        if peers.world == 1:
            return
        # Our own deadlines come first, since they can say what was awaited.
        limit = self.timeout + 5.0
        try:
            self._data = gloo.private_group(store, "data", peers, limit)
            self._gloo = gloo.GlooWire(self._data)
            inbox = self._inbox
            self._control = Control(peers, store, limit, lambda *event: inbox.put(event))
        except RuntimeError as error:
            raise FusedCommError(
                "the ranks could not connect over gloo; on a machine with several networks, name "
                f"the right one in GLOO_SOCKET_IFNAME. The cause: {error}"
            ) from error

    def _send(self, message: Message) -> None:
        if self._control is not None:
            self.messages_sent += 1
            self._control.send(message)

    def _finished(self, transfer: Transfer) -> None:
        self.order.finished(transfer)
        if self.closing or self.stopped is not None:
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
            self._seek_reason(error)
            self.fail(error)
        finally:
            self._shut_down()

    def _seek_reason(self, error: BaseException) -> None:
        """If a launch met a closed connection, the reason may be in the inbox, or on its way."""
        deadline = time.monotonic() + _REASON_SECONDS
        while isinstance(error, WireError) and self.failure is None:
            try:
                event = self._inbox.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                return
            if event is not None and (event[1] is None or "fail" in event[1]):
                self._dispatch(*event)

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
                self.fail(FusedCommError(f"rank {self.ranks[rank]} has died or cannot be reached"))
        elif "fail" in message:
            if rank == 0:
                self._said.add("fail")
            self.fail(_ERRORS.get(message["type"], FusedCommError)(message["fail"]))
        elif "leave" in message:
            if self.stopped is None:
                self.tell_all({"ending": self.ranks[rank], "count": message["leave"]})
        elif "cancel" in message and "ending" not in message:
            if self.stopped is None:  # Every rank launches what was decided before this.
                self.tell_all(
                    {"ending": self.ranks[rank], "count": self.engine.launched, **message}
                )
        elif "ending" in message:
            self._final_count = message["count"]
            self.stopped = FusedCommError(self._why_ending(message))
            self.order.abandon()
        elif "idle" in message:
            self._idle_ranks.add(rank)
            if len(self._idle_ranks) == self.peers.world:
                self.tell_all({"end": True})
        elif "end" in message:
            self._over = True
        else:
            self.order.receive(rank, message)

    def _why_ending(self, message: Message) -> str:
        if "cancel" in message:
            return f"rank {message['ending']} cancelled: {message['cancel']}"
        if self.closing:
            return "the scheduler is closed"
        return (
            f"rank {message['ending']} has closed its scheduler or exited while this rank goes on; "
            "has it run out of batches?"
        )

    def _advance_ending(self) -> None:
        engine = self.engine
        if self.stopped is None and self.cancelled:
            self._say_once("cancel", self.cancelled)
        if self.stopped is None and self.closing and self.order.drained() and engine.idle:
            self._say_once("leave", engine.launched)
        if self.stopped is not None:
            if engine.launched > self._final_count:  # The rank that left will never answer these.
                self.fail(self.stopped)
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
                who = name_ranks(self.ranks[rank] for rank in silent)
                self.fail(DeadlineError(f"{who} did not answer close within {self.timeout:g} s"))

    def _shut_down(self) -> None:
        failure = self.failure
        if failure is not None and "fail" not in self._said:
            self._send({"fail": str(failure), "type": type(failure).__name__})
        # The wires are asked and not the group, which the program may have destroyed by now.
        wires = map(self.engine.wire, self.engine.devices())
        if failure is not None and any(wire.on_stream for wire in wires):
            claims.spoil(self.peers, str(failure))
        self._hang_up()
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
        _live.discard(self)

    def _hang_up(self) -> None:
        if self._control is not None:
            self._control.close(0.5)
        if self._data is not None:
            gloo.abort(self._data)
        self._control = self._data = self._gloo = None


def _close_all() -> None:
    """A thread that is still inside gloo when Python finalizes would abort the process."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for session in list(_live):
        with contextlib.suppress(FusedCommError):  # The scheduler thread has logged it.
            session.close(error and f"it raised {type(error).__name__}", session.order.exit_seconds)
