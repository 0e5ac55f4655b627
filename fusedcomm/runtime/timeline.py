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

import torch

from .. import _torch
from ..errors import InputError

_log = logging.getLogger("fusedcomm")
_NO_RANGE = contextlib.nullcontext()


class Timeline:
    """Events go to the file as they end, so memory stays flat and a killed run leaves a trace."""

    def __init__(self, path: str, rank: int) -> None:
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._file = open(path, "w", encoding="ascii")  # noqa: SIM115 (until close)
        except OSError as error:
            raise InputError(f"timeline: cannot write {path!r}: {error.strerror}") from error
        self._rank = rank
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._epoch = time.time() - time.monotonic()  # Wall time lines the ranks' files up.
        title = {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"rank {rank}"}}
        self._file.write("[" + json.dumps(title))

    def span(self, phase: str, subject: str, start: float, stop: float, **details: object) -> None:
        """Times are `time.monotonic()`. Spans may overlap, so each is an asynchronous slice."""
        common = {"name": phase, "cat": "fusedcomm", "id": next(self._ids)}
        self._write(start, {**common, "ph": "b", "args": {"name": subject, **details}})
        self._write(stop, {**common, "ph": "e"})

    def count(self, name: str, value: int) -> None:
        self._write(time.monotonic(), {"name": name, "ph": "C", "args": {"value": value}})

    def flush(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._file.flush()

    def close(self) -> None:
        self._put("]\n")
        with self._lock, contextlib.suppress(OSError):
            self._file.close()

    def _write(self, when: float, event: dict[str, object]) -> None:
        event.update(ts=round((when + self._epoch) * 1e6, 1), pid=self._rank, tid=0)
        self._put(",\n" + json.dumps(event))

    def _put(self, text: str) -> None:
        with self._lock:
            if self._file.closed:
                return
            try:
                self._file.write(text)
            except OSError as error:  # A full disk should not end the training.
                _log.warning("the timeline %s stops here: %s", self._file.name, error)
                with contextlib.suppress(OSError):
                    self._file.close()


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
