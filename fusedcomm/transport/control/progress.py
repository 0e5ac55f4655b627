"""Where this rank's program is, as it tells the others when the roll is called."""

import socket
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch.distributed as dist

from .bus import Message

CALLS = "calls"  # The topic of blocking collectives.
_MOST_CHARACTERS = 1000
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), f"{Path(__file__).parents[1]}/")
_TORCH_COLLECTIVES = str(Path(dist.__file__).with_name("distributed_c10d.py"))


class Progress:
    """The program's threads write it, and the failure detector's reads it."""

    def __init__(self) -> None:
        self.host = socket.gethostname()
        self.step: int | None = None
        self.operation: str | None = None
        self.waiting = False  # In a blocking collective,
        self._calls = 0  # and how often it has entered or left one.
        self.probes: dict[str, Callable[[], tuple[bool, int]]] = {}
        """By topic: whether this rank waits for others, and how far it has got."""
        self._reached = time.monotonic()
        self._error: str | None = None

    def reach(self, operation: str | None, step: int | None) -> None:
        self.step = self.step if step is None else step
        self.operation = operation[:_MOST_CHARACTERS] if operation else self.operation
        self._reached, self._error = time.monotonic(), None

    def wait(self, waiting: bool) -> None:
        """Whether a blocking collective is now waiting for other ranks."""
        self.waiting = waiting

    def cross_call(self, waiting: bool) -> None:
        """It enters or leaves a blocking collective."""
        self.waiting = waiting
        self._calls += 1

    def note_error(self, error: BaseException) -> None:
        self._error = describe(error)

    def status(self) -> Message:
        error, main = uncaught(), threading.main_thread().ident or 0
        handled: Any = sys._current_exceptions().get(main)
        handled = handled[1] if isinstance(handled, tuple) else handled  # Before Python 3.12.
        frame = sys._current_frames().get(main)
        stack = [(each.f_code, line) for each, line in traceback.walk_stack(frame)] if frame else []
        work = {topic: probe() for topic, probe in list(self.probes.items())}
        return {
            "state": "alive",
            "host": self.host,
            "step": self.step,
            "operation": self.operation,
            "still": time.monotonic() - self._reached,
            "work": {CALLS: (self.waiting, self._calls), **work},
            "error": self._error or (None if error is None else describe(error)),
            "line": _line_of(stack),
            "in torch": any(code.co_filename == _TORCH_COLLECTIVES for code, _ in stack),
            "handling": None if handled is None else describe(handled),
        }


def uncaught() -> BaseException | None:
    """The exception that is ending this program."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    return text[:_MOST_CHARACTERS]


def _line_of(places: list[tuple[CodeType, int]]) -> str:
    """The innermost line of the program's own, or failing that of any code."""
    own = [place for place in places if not place[0].co_filename.startswith(_LIBRARIES)]
    for code, line in own or places:
        return f"{code.co_filename}:{line} in {code.co_name}"
    return "its exit"
