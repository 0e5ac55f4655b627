"""Keeps track of where the ranks of a group are, so that an error can name the one at fault.

Note [Roll call]
Each rank has a line to those at a distance of 1, 2, 4 and so on. That is 2 log(n) lines, and no
rank that the others depend on. A rank that meets trouble calls the roll: every rank's thread
answers, whatever its program is doing, and passes on the answers that are new to it.

A rank that is stopped or killed cannot answer. So it has told each operation, as it reached it, to
its keeper: its farthest neighbour, which is the least likely to share its machine. That one answers
for its ward. They have a second line for this, which runs one way: if a rank dies with something
unread on a line, the kernel drops what it had yet to send there.
"""

import contextlib
import json
import logging
import os
import socket
import sys
import sysconfig
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

from ...errors import DeadlineError, FusedCommError
from ..bounded import within
from ..peers import Peers, distances, neighbours
from . import blame, network, watchdog
from .bus import Message, MessageBus

ROLL_CALL_SECONDS = 2.0
_JOIN_SECONDS = 5.0  # After that it goes on in the background.
_DIAL_SECONDS = 60.0  # A neighbour cannot pick up while its program holds Python's lock.
_MOST_CHARACTERS = 1000
_CALLS = "calls"  # The topic of blocking collectives.
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), f"{Path(__file__).parents[1]}/")
_TORCH_COLLECTIVES = str(Path(dist.__file__).with_name("distributed_c10d.py"))

_log = logging.getLogger("fusedcomm")
_witnesses: "weakref.WeakKeyDictionary[object, FailureDetector]" = weakref.WeakKeyDictionary()


def detector_of(peers: Peers) -> "FailureDetector":
    """The group's own, which lasts as long as the group. Making it waits for no other rank."""
    if peers.group is None or peers.world == 1:
        return FailureDetector(peers)
    if (detector := _witnesses.get(peers.group)) is None:
        detector = _witnesses[peers.group] = FailureDetector(peers)
        store = peers.group.get_group_store()
        try:
            within(_JOIN_SECONDS, lambda: detector.join(store))
        except (OSError, RuntimeError) as error:  # The call that follows will meet it too.
            _log.info("errors may not name the rank at fault: %s", error)
        weakref.finalize(peers.group, detector.leave)
    return detector


def uncaught() -> BaseException | None:
    """The exception that is ending this program."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    return text[:_MOST_CHARACTERS]


def is_out_of_memory(error: BaseException) -> bool:
    """The host's allocator raises a plain RuntimeError, as a backend does."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


class FailureDetector:
    """See Note [Roll call]."""

    def __init__(self, peers: Peers) -> None:
        self._step: int | None = None
        self.lost = False  # Whether a neighbour has gone,
        self.broken = False  # and whether it has died or raised.
        self._group = None if peers.group is None else weakref.ref(peers.group)
        self.probes: dict[str, Callable[[], tuple[bool, int]]] = {}
        """By topic: whether this rank waits for others, and how far it has got."""
        self.waiting = False  # In a blocking collective,
        self._calls = 0  # and how often it has entered or left one.
        self._rank, self._ranks = peers.rank, peers.global_ranks()
        self.rank, self.alone = self._ranks[peers.rank], peers.world == 1  # The global rank.
        self._host, self._pid = socket.gethostname(), os.getpid()
        self._operation: str | None = None
        self._reached = time.monotonic()
        self._error: str | None = None
        self._verdict: tuple[int, str] | None = None  # With the roll call that it came from.
        self._board: MessageBus | None = None
        world = peers.world
        far = max(distances(world), key=lambda gap: min(gap, world - gap), default=0)
        self._keeper, self._ward = (peers.rank + far) % world, (peers.rank - far) % world
        self._far = far
        self._to_keeper, self._from_ward = world, world + 1  # The numbers of those two lines.
        self._neighbours = neighbours(peers.rank, world)
        self._changed = threading.Condition()
        self._heard: dict[int, Message] = {}  # From neighbours, outside any roll call.
        self._answers: dict[int, Message] = {}
        self._call = self._settled = 0  # The latest roll call, and the last that we acted on.
        self._called_at = 0.0
        self._patience = ROLL_CALL_SECONDS + peers.world / 500  # Every rank reads every answer.

    def join(self, store: Any) -> None:
        """Of two neighbours, the later one finds the other's address."""
        lines = {peer: (peer, self._rank) for peer in self._neighbours}  # Whose, and our number.
        lines[self._to_keeper] = self._keeper, self._from_ward
        lines[self._from_ward] = self._ward, self._to_keeper
        local = network.stays_here(store)
        self._board = board = MessageBus("fc-witness", self._receive, lines, local)
        store.set(f"fusedcomm/witness/{self._rank}", json.dumps(board.address))
        for line, (peer, own) in lines.items():
            if line not in board.peers() and store.check([key := f"fusedcomm/witness/{peer}"]):
                with contextlib.suppress(OSError):
                    board.dial(line, own, json.loads(store.get(key)), _DIAL_SECONDS)
                    self._greet(line)

    def leave(self) -> None:
        """The group is gone, or the program ends. It may be inside a `finally`."""
        if self._board is not None and os.getpid() == self._pid:
            error = sys.exception() if uncaught() is None else uncaught()
            if error is not None and not isinstance(error, SystemExit):
                self._error = describe(error)
            last = {**self._status(), "state": "exited", "when": time.time()}
            last["ward at"] = self._heard.get(self._ward, {}).get("at")
            self._board.send(self._neighbours, {"heard": last})
            self._board.close()

    def reach(self, operation: str | None = None, step: int | None = None) -> None:
        """Note the operation or step that this rank has come to. It wakes no thread."""
        self._step = self._step if step is None else step
        self._operation = operation[:_MOST_CHARACTERS] if operation else self._operation
        self._reached = time.monotonic()
        self._error = self._verdict = None
        self._tell_keeper()

    def whereabouts(self) -> str:
        status = {"host": self._host, "step": self._step, "operation": self._operation}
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
        if self._board is None:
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

        The block may set `waiting` itself, for just the parts that wait for other ranks.
        """
        self._calls += 1
        self.waiting = waiting
        self.reach(name)
        try:
            yield
        except BaseException as error:
            backend = self.waiting and isinstance(error, (RuntimeError, TimeoutError))
            if isinstance(error, FusedCommError) and not isinstance(error, Lost):
                raise
            if not backend or is_out_of_memory(error):
                self._error = describe(error)
                raise
            text = str(error)
            if not isinstance(error, Lost):
                text = (
                    f"{name} failed, and its tensors may be partly written. Has a rank stopped, or "
                    f"skipped this call? The cause: {error}"
                )
            overdue = isinstance(error, TimeoutError) or "timed out" in text.lower()
            if verdict := self.accuse(_CALLS, overdue):
                text = f"{verdict}. Rank {self.rank} saw: {text}"
            raise (DeadlineError if overdue else FusedCommError)(text) from error
        finally:
            self.waiting = False
            self._calls += 1

    def _tell_keeper(self) -> None:
        if self._board is not None:
            self._board.send([self._to_keeper], {"at": (self._step, self._operation)}, hurry=False)

    def _greet(self, line: int) -> None:
        assert self._board is not None
        if line == self._to_keeper:
            self._tell_keeper()
        elif line != self._from_ward:
            self._board.send([line], {"heard": {"host": self._host}})

    def _receive(self, line: int, message: Message | None) -> None:
        if message == {}:
            return self._greet(line)
        if line == self._to_keeper:
            return
        with self._changed:
            peer = self._ward if line == self._from_ward else line
            if (heard := self._heard.get(peer)) is None:
                heard = self._heard[peer] = {"state": "silent"}
            if message is None:
                if line == self._from_ward:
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
                heard["at"], heard["kept"] = message["at"], True
            elif "heard" in message:
                heard.update(message["heard"])
            else:
                self._pass_on(message["answers"], peer)

    def _break(self) -> None:
        """Collectives with that neighbour will never finish, the program's own included."""
        self.broken = True
        if self._group is not None and (group := self._group()) is not None:
            watchdog.guard(group, lambda: self.verdict or self.accuse(_CALLS, overdue=False))

    def _answer(self, call: int) -> None:
        last = self._answers.get(self._rank, {"call": 0, "serial": 0})
        self._call, serial = max(call, self._call), last["serial"] + 1
        if self._call > last["call"]:
            self._called_at = time.monotonic()
        heard = self._heard.items()
        about = [(p, dict(e)) for p, e in heard if e.get("at") or e["state"] != "silent"]
        own = {"rank": self._rank, "call": self._call, "serial": serial, "about": about}
        self._pass_on([{**self._status(), **own}], None)

    def _pass_on(self, answers: list[Message], source: int | None) -> None:
        assert self._board is not None
        known = self._answers
        news = [e for e in answers if e["serial"] > known.get(e["rank"], {}).get("serial", 0)]
        if news:
            known.update({each["rank"]: each for each in news})
            self._board.send([p for p in self._neighbours if p != source], {"answers": news})
            call = max(each["call"] for each in news)
            if call > known.get(self._rank, {}).get("call", 0):
                self._answer(call)

    def _status(self) -> Message:
        error, main = uncaught(), threading.main_thread().ident or 0
        handled: Any = sys._current_exceptions().get(main)
        handled = handled[1] if isinstance(handled, tuple) else handled  # Before Python 3.12.
        frame = sys._current_frames().get(main)
        stack = [(each.f_code, line) for each, line in traceback.walk_stack(frame)] if frame else []
        work = {topic: probe() for topic, probe in list(self.probes.items())}
        return {
            "state": "alive",
            "host": self._host,
            "step": self._step,
            "operation": self._operation,
            "still": time.monotonic() - self._reached,
            "work": {_CALLS: (self.waiting, self._calls), **work},
            "error": self._error or (None if error is None else describe(error)),
            "verdict": self._verdict,
            "line": _line_of(stack),
            "in torch": any(code.co_filename == _TORCH_COLLECTIVES for code, _ in stack),
            "handling": None if handled is None else describe(handled),
        }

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
                for heard in reports:  # Its keeper's. While that is on the line, more may come.
                    if "at" in heard:
                        status["step"], status["operation"] = heard["at"]
                        status["kept"] = heard["kept"]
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


def _line_of(places: list[tuple[CodeType, int]]) -> str:
    """The innermost line of the program's own, or failing that of any code."""
    own = [place for place in places if not place[0].co_filename.startswith(_LIBRARIES)]
    for code, line in own or places:
        return f"{code.co_filename}:{line} in {code.co_name}"
    return "its exit"
