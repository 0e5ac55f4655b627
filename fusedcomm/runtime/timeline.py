"""The timeline, in the trace format that Perfetto opens, and ranges for torch.profiler."""

import contextlib
import itertools
import json
import logging
import re
import threading
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import torch

from .. import _torch
from ..errors import InputError
from ..units import format_bytes, parse_bytes
from .variables import setting

_log = logging.getLogger("fusedcomm")
_NO_RANGE = contextlib.nullcontext()
_LEAST_BYTES = 1024
_END = "]\n"


class Window(NamedTuple):
    """How much of a run a timeline records."""

    steps: range | None = None
    most_bytes: int = 256 << 20

    @classmethod
    def read(cls, steps: object, most_bytes: object) -> "Window":
        return cls(
            setting("timeline_steps", steps, _parse_steps),
            setting("timeline_bytes", most_bytes, _parse_cap) or cls().most_bytes,
        )


class Timeline:
    """Events go to the file as they end, so memory stays flat and a killed run leaves a trace."""

    def __init__(self, path: str, rank: int, window: Window) -> None:
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._file = open(path, "w", encoding="ascii")  # noqa: SIM115 (until close)
        except OSError as error:
            raise InputError(f"timeline: cannot write {path!r}: {error.strerror}") from error
        self._rank = rank
        self._lock = threading.RLock()
        self._ids = itertools.count()
        self._epoch = time.time() - time.monotonic()  # Wall time lines the ranks' files up.
        title = {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"rank {rank}"}}
        self._window = window
        self._room = window.most_bytes - len(_END) - self._file.write("[" + json.dumps(title))
        self.begin_step(0)

    def __bool__(self) -> bool:
        """Whether it records at the moment."""
        return self._in_window and not self._file.closed

    def begin_step(self, step: int) -> None:
        steps = self._window.steps
        self._in_window = steps is None or step in steps
        if steps is not None and step >= steps.stop:
            self.close()

    def span(self, phase: str, subject: str, start: float, stop: float, **details: object) -> None:
        """Times are `time.monotonic()`. Spans may overlap, so each is an asynchronous slice."""
        common = {"name": phase, "cat": "fusedcomm", "id": next(self._ids)}
        begin = self._text(start, {**common, "ph": "b", "args": {"name": subject, **details}})
        self._put(begin + self._text(stop, {**common, "ph": "e"}))

    def count(self, name: str, value: int) -> None:
        self._put(self._text(time.monotonic(), {"name": name, "ph": "C", "args": {"value": value}}))

    def flush(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._file.flush()

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError), self._file:
            self._file.write(_END)

    def _text(self, when: float, event: dict[str, object]) -> str:
        event.update(ts=round((when + self._epoch) * 1e6, 1), pid=self._rank, tid=0)
        return ",\n" + json.dumps(event)

    def _put(self, text: str) -> None:
        with self._lock:
            if self._file.closed:
                return
            self._room -= len(text)
            if self._room < 0:
                why = f"timeline_bytes is {format_bytes(self._window.most_bytes)}"
            else:
                try:
                    self._file.write(text)
                    return
                except OSError as error:  # A full disk should not end the training.
                    why = str(error)
            _log.warning("the timeline %s stops here: %s", self._file.name, why)
            self.close()


def _parse_steps(value: object, what: str) -> range:
    steps = value
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d+):(\d+)\s*", value)):
        steps = range(int(match[1]), int(match[2]))
    if not isinstance(steps, range) or not steps or steps.start < 0 or steps.step < 0:
        raise InputError(f'{what}: expected steps such as range(10, 20) or "10:20", got {value!r}')
    return steps


def _parse_cap(value: object, what: str) -> int:
    if (size := parse_bytes(value, what)) < _LEAST_BYTES:
        raise InputError(f"{what}: expected at least {_LEAST_BYTES} bytes, got {value!r}")
    return size


def path_for_rank(path: str, rank: int, shared: bool) -> str:
    """Fill in "{rank}". Ranks that were given one path get trace.rank0.json and so on."""
    if "{rank}" in path or not shared:
        return path.replace("{rank}", str(rank))
    file = Path(path)
    return str(file.with_name(f"{file.stem}.rank{rank}{file.suffix}"))


def profiled(phase: str, subject: str) -> AbstractContextManager[object]:
    """A range in torch.profiler, if one is running."""
    if not _torch.is_profiling():
        return _NO_RANGE
    # The profiler writes names into its JSON unescaped, and drops those that are not ASCII.
    safe = re.sub(r'["\\]|[^ -~]', "_", subject)
    return torch.profiler.record_function(f"fusedcomm.{phase} {safe}")
