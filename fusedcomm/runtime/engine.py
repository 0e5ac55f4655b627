"""Runs transfers in the order it is given them: pack, collective, unpack."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ..transport import streams
from ..transport.collective import Backend, Collective, Finish
from ..transport.control.detector import is_out_of_memory
from ..transport.streams import Event
from .timeline import Timeline, profiled

# Memory of transfers that a GPU may still be running after a failure. It is never reused.
_abandoned: list[object] = []
_AWAITED_POLL_SECONDS = 0.0001


class Transfer:
    """One launch. The engine references it, and so its memory, until the device has finished it.

    That is the keep-alive of Note [Crossing streams].
    """

    label: str
    nbytes: int
    device: torch.device
    ready: Sequence[Event | None] = ()
    """Events behind the work that produces its input."""
    mark = 0
    """Tells it from other transfers of its size. See `Collective`."""

    def pack(self) -> Collective:
        """Runs on the launching thread, with the packing stream current."""
        raise NotImplementedError

    def unpack(self) -> None:
        """Runs behind the collective, with the unpacking stream current."""

    def enqueued(self, done: Event | None) -> None:
        """The host has done its part. The result is there for a stream that waits for `done`."""

    def finished(self) -> None:
        """The result is there. Runs on the completion thread."""


class BackendError(Exception):
    """The backend failed. Most often a peer has gone, and may yet say why."""


@dataclass
class _Lane:
    """On NCCL both streams are one, and the collective runs on it too.

    What a transfer allocates there may be dropped as soon as it is enqueued, since only later work
    of that stream can reuse it. gloo unpacks on another thread, and so on a second stream.
    """

    backend: Backend
    packing: streams.SideStream
    unpacking: streams.SideStream


@dataclass
class _Flight:
    transfer: Transfer
    kind: str
    finish: Finish | None
    memory: Collective | None
    started: float
    done: Event | None = None


class Engine:
    """`launch` is for one thread at a time. A completion thread finishes transfers in order."""

    def __init__(
        self,
        backend_for: Callable[[torch.device], Backend],
        timeline: Timeline | None,
        on_launch: Callable[[str], None],
        on_finished: Callable[[Transfer], None],
        on_error: Callable[[BaseException], None],
        poll_seconds: float,
    ) -> None:
        self.launched = self.launched_bytes = 0  # Written by the launching thread alone,
        self.completed = self.completed_bytes = 0  # and these by the completion thread.
        self.peak_bytes = 0
        self.awaited = threading.Event()  # Set while the host waits for a GPU: polls come sooner.
        self._backend_for = backend_for
        self._timeline = timeline
        self._on_launch = on_launch
        self._on_finished = on_finished
        self._on_error = on_error
        self._poll_seconds = poll_seconds
        self._lanes: dict[torch.device, _Lane] = {}
        self._flights: deque[_Flight] = deque()
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._stopping = False
        # What each of the two threads is at, and since when.
        self._launching: tuple[str, float] | None = None
        self._completing: tuple[str, float] | None = None
        self._packing = self._unpacking = False  # Or in a callback: work of this rank's own.
        self.thread = threading.Thread(target=self._run, name="fusedcomm-complete", daemon=True)
        self.thread.start()

    @property
    def bytes_in_flight(self) -> int:
        return self.launched_bytes - self.completed_bytes

    @property
    def idle(self) -> bool:
        return self.launched == self.completed and self._completing is None

    def devices(self) -> list[torch.device]:
        return list(self._lanes)

    def backend(self, device: torch.device) -> Backend:
        return self._lane(device).backend

    def stalled(self, since: float) -> str | None:
        """What has been under way since before that time, if anything."""
        for activity in (self._completing, self._launching):
            if activity is not None and activity[1] < since:
                return activity[0]
        return None

    def waits(self) -> bool | None:
        """Whether other ranks hold it up, rather than this one. None if nothing is under way."""
        if self._packing or self._unpacking:
            return False
        for flight in list(self._flights)[:1]:
            with contextlib.suppress(RuntimeError):
                streams.adopt(flight.transfer.device)
                return all(event is None or event.query() for event in flight.transfer.ready)
            return False
        return self._launching is not None or None

    def launch(self, transfer: Transfer) -> None:
        """Does not wait for peers or for the device, except while NCCL first connects."""
        device, began = transfer.device, time.monotonic()
        lane = self._lane(device)
        self._launching = f"the launch of {transfer.label}", began
        self._packing = True
        self._on_launch(transfer.label)
        with torch.inference_mode(), lane.packing.current():
            streams.wait(device, transfer.ready)  # The producer wait.
            with profiled("pack", transfer.label):
                collective = transfer.pack()._replace(mark=transfer.mark)
            packed, self._packing = time.monotonic(), False
            try:
                flight = _Flight(
                    transfer, collective.kind, lane.backend.start(collective), collective, packed
                )
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise BackendError(f"{transfer.label} could not start: {error}") from error
            issued = None if lane.backend.on_stream else streams.record(device)
        self.launched_bytes += transfer.nbytes
        self.launched += 1
        self.peak_bytes = max(self.peak_bytes, self.bytes_in_flight)
        if self._timeline:
            self._timeline.span("pack", transfer.label, began, packed, bytes=transfer.nbytes)
            self._timeline.count("bytes in flight", self.bytes_in_flight)
        self._flights.append(flight)
        if lane.backend.on_stream:
            self._conclude(flight, lane)
            flight.finish = flight.memory = None  # The transfer holds what other streams own.
        elif issued is not None:
            with lane.unpacking.current():
                streams.wait(device, [issued])
        self._launching = None
        self._bell.put(True)

    def stop(self) -> None:
        """The backends have been aborted, or are idle."""
        self._stopping = True
        self._bell.put(False)
        if threading.current_thread() is not self.thread:
            self.thread.join(2.0)
        _abandoned.extend(f for f in list(self._flights) if streams.runtime(f.transfer.device))
        if not self.thread.is_alive():
            self._flights.clear()
            self._lanes.clear()

    def _lane(self, device: torch.device) -> _Lane:
        if device not in self._lanes:
            backend, packing = self._backend_for(device), streams.SideStream(device)
            unpacking = packing if backend.on_stream else streams.SideStream(device)
            self._lanes[device] = _Lane(backend, packing, unpacking)
        return self._lanes[device]

    def _conclude(self, flight: _Flight, lane: _Lane) -> None:
        transfer = flight.transfer
        with torch.inference_mode(), lane.unpacking.current():
            try:
                with profiled("collective", transfer.label):
                    assert flight.finish is not None
                    flight.finish()
            except (RuntimeError, TimeoutError) as error:
                if is_out_of_memory(error):
                    raise
                raise BackendError(f"{transfer.label} failed: {error}") from error
            arrived, self._unpacking = time.monotonic(), True
            with profiled("unpack", transfer.label):
                transfer.unpack()
            self._unpacking = False
            flight.done = streams.record(transfer.device)
        if self._timeline:
            self._timeline.span("unpack", transfer.label, arrived, time.monotonic())
            if not lane.backend.on_stream:
                self._trace_collective(flight, arrived)
        transfer.enqueued(flight.done)

    def _trace_collective(self, flight: _Flight, ended: float) -> None:
        assert self._timeline is not None
        transfer = flight.transfer
        details = {"kind": flight.kind, "bytes": transfer.nbytes}
        self._timeline.span("collective", transfer.label, flight.started, ended, **details)

    def _run(self) -> None:
        try:
            while self._bell.get() and not self._stopping:
                self._complete(self._flights[0])
        except BaseException as error:
            self._on_error(error)

    def _complete(self, flight: _Flight) -> None:
        transfer = flight.transfer
        lane = self._lanes[transfer.device]
        self._completing = transfer.label, time.monotonic()
        streams.adopt(transfer.device)
        if not lane.backend.on_stream:
            self._conclude(flight, lane)
        while flight.done is not None and not flight.done.query():
            if self._stopping:
                return
            if self.awaited.wait(self._poll_seconds):
                time.sleep(_AWAITED_POLL_SECONDS)
        flight.finish = flight.memory = None  # Before a waiter can go on and look for aliases.
        self._flights.popleft()
        self.completed_bytes += transfer.nbytes
        self.completed += 1
        if self._timeline:
            self._timeline.count("bytes in flight", self.bytes_in_flight)
            if lane.backend.on_stream:
                self._trace_collective(flight, time.monotonic())
        self._completing = f"a callback of {transfer.label}", time.monotonic()
        self._unpacking = True
        transfer.finished()
        self._completing, self._unpacking = None, False
        self._on_finished(transfer)
