"""Puts a deadline on calls into torch that have none, or that Ctrl-C cannot end."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")
_GLANCE_SECONDS = 0.25


def within(seconds: float, call: Callable[[], _T], hopeless: Callable[[], object] = bool) -> _T:
    """Run it in a thread, which is left behind with a TimeoutError if it takes too long."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="fusedcomm-call", daemon=True)
    deadline = time.monotonic() + seconds
    thread.start()
    while thread.join(_GLANCE_SECONDS) or not outcome.done():  # type: ignore[func-returns-value]
        if hopeless() or time.monotonic() > deadline:
            raise TimeoutError("no answer came in time")
    return outcome.result()
