"""Puts a deadline on calls into torch that have none, or that Ctrl-C cannot end."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

_T = TypeVar("_T")
_GLANCE_SECONDS = 0.25
_spares: list[threading.Thread] = []
_for_spares: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


def within(seconds: float, call: Callable[[], _T], hopeless: Callable[[], object] = bool) -> _T:
    """Run it in a thread, which is left behind with a TimeoutError if it takes too long."""
    outcome, deadline = in_thread(call), time.monotonic() + seconds
    while not futures.wait([outcome], _GLANCE_SECONDS).done:
        if hopeless() or time.monotonic() > deadline:
            raise TimeoutError("no answer came in time")
    return outcome.result()


def in_thread(call: Callable[[], _T]) -> futures.Future[_T]:
    """Start it in a daemon thread."""
    outcome: futures.Future[_T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="fusedcomm-call", daemon=True).start()
    except RuntimeError:
        if not _spares:
            raise
        _for_spares.put(run)
    return outcome


def reserve(count: int) -> None:
    """Keep threads for that many calls at once during exit, when Python 3.12 starts no new one."""

    def serve() -> None:
        while True:
            _for_spares.get()()

    with contextlib.suppress(RuntimeError):
        while len(_spares) < count:
            (thread := threading.Thread(target=serve, name="fusedcomm-spare", daemon=True)).start()
            _spares.append(thread)
