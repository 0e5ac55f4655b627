"""Keeps track of where the ranks of a group are, so that an error can name the one at fault.

Note [Roll call]
Each rank has a connection to those at a distance of 1, 2, 4 and so on. That is 2 log(n)
connections, and no rank that the others depend on. A rank that meets trouble calls the roll: every
rank's thread answers, whatever its program is doing, and passes on the answers that are new to it.

A rank that is stopped or killed cannot answer. So it has told each operation, as it reached it, to
its keeper: its farthest neighbour, which is the least likely to share its machine. That one answers
for its ward. They have a second connection for this, which runs one way: if a rank dies with
something unread on a connection, the kernel drops what it had yet to send there.
"""

import contextlib
import json
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ...errors import DeadlineError, FusedCommError
from ..bounded import within
from ..peers import Peers, distances, neighbours
from . import blame, network, watchdog
from .bus import Message, MessageBus
from .progress import CALLS, Progress, uncaught

ROLL_CALL_SECONDS = 2.0
_JOIN_SECONDS = 5.0  # After that it goes on in the background.
_DIAL_SECONDS = 60.0  # A neighbour cannot pick up while its program holds Python's lock.

_log = logging.getLogger("fusedcomm")
_detectors: "weakref.WeakKeyDictionary[object, FailureDetector]" = weakref.WeakKeyDictionary()


def detector_of(peers: Peers) -> "FailureDetector":
    """The group's own, which lasts as long as the group. Making it waits for no other rank."""
    if peers.group is None or peers.world == 1:
        return FailureDetector(peers)
    if (detector := _detectors.get(peers.group)) is None:
        detector = _detectors[peers.group] = FailureDetector(peers)
        store = peers.group.get_group_store()
        try:
            within(_JOIN_SECONDS, lambda: detector.join(store))
        except (OSError, RuntimeError) as error:  # The call that follows will meet it too.
            _log.info("errors may not name the rank at fault: %s", error)
        weakref.finalize(peers.group, detector.leave)
    return detector


def is_out_of_memory(error: BaseException) -> bool:
    """The host's allocator raises a plain RuntimeError, as a backend does."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


class FailureDetector:
    """One rank's part in finding out which has stopped. See Note [Roll call]."""

    def __init__(self, peers: Peers) -> None:
        self.progress = Progress()
        self.lost = False  # Whether a neighbour has gone,
        self.broken = False  # and whether it has died or raised.
        self._group = None if peers.group is None else weakref.ref(peers.group)
        self._rank, self._ranks = peers.rank, peers.global_ranks()
        self.rank, self.alone = self._ranks[peers.rank], peers.world == 1  # The global rank.
        self._pid = os.getpid()
        self._verdict: tuple[int, str] | None = None  # With the roll call that it came from.
        self._bus: MessageBus | None = None
        world = peers.world
        self._far = max(distances(world), key=lambda gap: min(gap, world - gap), default=0)
        self._ward = (peers.rank - self._far) % world
        self._to_keeper, self._from_ward = world, world + 1  # The numbers of those connections.
        self._neighbours = neighbours(peers.rank, world)
        self._changed = threading.Condition()
        self._heard: dict[int, Message] = {}  # From neighbours, outside any roll call.
        self._answers: dict[int, Message] = {}
        self._call = self._settled = 0  # The latest roll call, and the last that we acted on.
        self._called_at = 0.0
        self._patience = ROLL_CALL_SECONDS + peers.world / 500  # Every rank reads every answer.

    def join(self, store: Any) -> None:
        """Of two neighbours, the later one finds the other's address."""
        # For each connection: whose it is, and the number by which that rank knows it.
        connections = {peer: (peer, self._rank) for peer in self._neighbours}
        connections[self._to_keeper] = (self._rank + self._far) % len(self._ranks), self._from_ward
        connections[self._from_ward] = self._ward, self._to_keeper
        local = network.stays_here(store)
        self._bus = bus = MessageBus("fc-detector", self._receive, connections, local)
        store.set(f"fusedcomm/detector/{self._rank}", json.dumps(bus.address))
        for connection, (peer, own) in connections.items():
            if connection not in bus.peers() and store.check([key := f"fusedcomm/detector/{peer}"]):
                with contextlib.suppress(OSError):
                    bus.dial(connection, own, json.loads(store.get(key)), _DIAL_SECONDS)
                    self._greet(connection)

    def leave(self) -> None:
        """The group is gone, or the program ends. It may be inside a `finally`."""
        if self._bus is not None and os.getpid() == self._pid:
            error = sys.exception() if uncaught() is None else uncaught()
            if error is not None and not isinstance(error, SystemExit):
                self.progress.note_error(error)
            last = {**self._status(), "state": "exited", "when": time.time()}
            last["ward at"] = self._heard.get(self._ward, {}).get("at")
            self._bus.send(self._neighbours, {"heard": last})
            self._bus.close()

    def reach(self, operation: str | None = None, step: int | None = None) -> None:
        """Note the operation or step that this rank has come to. It wakes no thread."""
        self.progress.reach(operation, step)
        self._verdict = None
        self._tell_keeper()

    def whereabouts(self) -> str:
        status = {key: getattr(self.progress, key) for key in ("host", "step", "operation")}
        return "" if self.alone else blame.whereabouts(status)

    @property
    def verdict(self) -> str | None:
        """Which rank has made this one fail, if it has reached no operation since."""
        return None if self._verdict is None else self._verdict[1]

    def conclude(self, verdict: str) -> None:
        """Ranks that ask later are told this, rather than find that we too have stopped."""
        if verdict != self.verdict:
            self._settled = self._call = max(self._call, self._settled + 1)
            self._verdict = self._settled, verdict

    def accuse(self, topic: str, overdue: bool, suspects: Collection[int] = ()) -> str | None:
        """Call the roll, and see `blame.verdict`. It has a short deadline of its own."""
        if self._bus is None:
            return None
        with self._changed:
            stale = time.monotonic() - self._called_at > self._patience
            self._answer(self._call + (stale or self._call <= self._settled))
            call, deadline = self._call, time.monotonic() + self._patience
            while True:
                statuses = self._statuses(call)
                known = [each["verdict"] for each in statuses.values() if each.get("verdict")]
                found = next((text for number, text in known if number > self._settled), None)
                awaited = any(map(_is_incomplete, statuses.values()))
                if found or not awaited or time.monotonic() > deadline:
                    break
                self._changed.wait(0.02)
            if found := found or blame.verdict(statuses, topic, overdue, suspects):
                self.conclude(found)
            self._settled = self._call
            return found

    @contextlib.contextmanager
    def call(self, name: str, waiting: bool = True) -> Iterator[None]:
        """Around a blocking collective, so that a backend's error names the rank at fault.

        The block may call `progress.wait` itself, for just the parts that wait for other ranks.
        """
        self.progress.cross_call(waiting)
        self.reach(name)
        try:
            yield
        except BaseException as error:
            backend = self.progress.waiting and isinstance(error, (RuntimeError, TimeoutError))
            if isinstance(error, FusedCommError) and not isinstance(error, Lost):
                raise
            if not backend or is_out_of_memory(error):
                self.progress.note_error(error)
                raise
            text = str(error)
            if not isinstance(error, Lost):
                text = (
                    f"{name} failed, and its tensors may be partly written. Has a rank stopped, or "
                    f"skipped this call? The cause: {error}"
                )
            overdue = isinstance(error, TimeoutError) or "timed out" in text.lower()
            if verdict := self.accuse(CALLS, overdue):
                text = f"{verdict}. Rank {self.rank} saw: {text}"
            raise (DeadlineError if overdue else FusedCommError)(text) from error
        finally:
            self.progress.cross_call(waiting=False)

    def _tell_keeper(self) -> None:
        if self._bus is not None:
            place = self.progress.step, self.progress.operation
            self._bus.send([self._to_keeper], {"at": place}, hurry=False)

    def _greet(self, connection: int) -> None:
        assert self._bus is not None
        if connection == self._to_keeper:
            self._tell_keeper()
        elif connection == self._from_ward:
            with self._changed:  # Its first word may still be on its way when it dies.
                self._heard_of(self._ward).setdefault("kept", True)
        else:
            self._bus.send([connection], {"heard": {"host": self.progress.host}})

    def _heard_of(self, peer: int) -> Message:
        return self._heard.setdefault(peer, {"state": "silent"})

    def _receive(self, connection: int, message: Message | None) -> None:
        if message == {}:
            return self._greet(connection)
        if connection == self._to_keeper:
            return
        with self._changed:
            peer = self._ward if connection == self._from_ward else connection
            heard = self._heard_of(peer)
            if message is None:
                if connection == self._from_ward:
                    heard["kept"] = False
                elif "host" in heard:  # Otherwise it had given up before we picked up.
                    self.lost = True
                    if heard["state"] == "silent":
                        heard.update(state="dead", when=time.time())
                    if heard["state"] == "dead" or heard.get("error"):
                        self._break()
                if time.monotonic() - self._called_at < 2 * self._patience:
                    self._answer(self._call)
            elif "at" in message:
                heard["at"] = message["at"]
            elif "heard" in message:
                heard.update(message["heard"])
            else:
                self._pass_on(message["answers"], peer)

    def _break(self) -> None:
        """Collectives with that neighbour will never finish, the program's own included."""
        self.broken = True
        if self._group is not None and (group := self._group()) is not None:
            watchdog.guard(group, lambda: self.verdict or self.accuse(CALLS, overdue=False))

    def _answer(self, call: int) -> None:
        last = self._answers.get(self._rank, {"call": 0, "serial": 0})
        self._call, serial = max(call, self._call), last["serial"] + 1
        if self._call > last["call"]:
            self._called_at = time.monotonic()
        heard = self._heard.items()
        about = [(p, dict(e)) for p, e in heard if "kept" in e or e["state"] != "silent"]
        own = {"rank": self._rank, "call": self._call, "serial": serial, "about": about}
        self._pass_on([{**self._status(), **own}], None)

    def _pass_on(self, answers: list[Message], source: int | None) -> None:
        assert self._bus is not None
        known = self._answers
        news = [e for e in answers if e["serial"] > known.get(e["rank"], {}).get("serial", 0)]
        if news:
            known.update({each["rank"]: each for each in news})
            self._bus.send([p for p in self._neighbours if p != source], {"answers": news})
            call = max(each["call"] for each in news)
            if call > known.get(self._rank, {}).get("call", 0):
                self._answer(call)

    def _status(self) -> Message:
        return {**self.progress.status(), "verdict": self._verdict}

    def _statuses(self, call: int) -> dict[int, blame.Status]:
        """By global rank: its own answer, unless a neighbour has seen it go."""
        hearsay: dict[int, list[Message]] = {}
        for peer, heard in self._heard.items():
            hearsay[peer] = [heard]
        for answer in self._answers.values():
            for peer, heard in answer["about"]:
                hearsay.setdefault(peer, []).append(heard)
        statuses: dict[int, blame.Status] = {}
        for rank, name in enumerate(self._ranks):
            answer, reports = self._answers.get(rank, {}), hearsay.get(rank, [])
            status = {**answer, "state": "silent"} if answer or reports else {}
            if answer.get("call", 0) >= call:
                status["state"] = "alive"
            for heard in sorted(reports, key=_certainty):
                if heard["state"] != "silent" or status["state"] == "silent":
                    status.update(heard)
            if status.get("state") in ("silent", "dead"):
                for keeper in hearsay.get((rank + self._far) % len(self._ranks), []):
                    if keeper.get("ward at"):  # It said so as it exited.
                        status["step"], status["operation"] = keeper["ward at"]
                for heard in reports:
                    if "kept" in heard:  # Its keeper's. While the connection lasts, more may come.
                        status["kept"] = heard["kept"]
                    if "at" in heard:
                        status["step"], status["operation"] = heard["at"]
            if status.get("state") == "silent":  # It may have got over those.
                status["error"] = status["verdict"] = None
            statuses[name] = status
        return statuses


class Lost(FusedCommError):
    """A backend's error, already worded. `FailureDetector.call` finds out which rank caused it."""


def _certainty(heard: Message) -> tuple[int, float]:
    """Of what neighbours say of a rank, the greatest counts: the worst, and the first to see it."""
    return ("silent", "dead", "exited").index(heard["state"]), -heard.get("when", 0)


def _is_incomplete(status: blame.Status) -> bool:
    state = status.get("state")
    return state in (None, "silent") or (state == "dead" and status.get("kept", False))
