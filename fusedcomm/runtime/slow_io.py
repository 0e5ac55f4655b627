"""The ranks wait for each other's disks, which may be slower than any timeout for a collective.

The disk is used from another thread. Meanwhile this one goes to a barrier every few seconds, so a
rank that is only busy is waited for, and one that has stopped is named as soon as anywhere else.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from ..errors import FusedCommError, InputError
from .program_order import ProgramOrderQueue

log = logging.getLogger("fusedcomm")
_T = TypeVar("_T")
_DISK_SECONDS = 1800.0


def disk_seconds(queue: ProgramOrderQueue) -> float:
    """How long one rank's reading or writing may take."""
    return max(queue.session.timeout, _DISK_SECONDS)


def start(action: Callable[[], _T], name: str = "fusedcomm-disk") -> "futures.Future[_T]":
    """On a thread that the interpreter's exit does not wait for, since a disk may hang."""
    future: futures.Future[_T] = futures.Future()
    actions = [action]  # What it holds is let go before anyone hears that it is done.

    def run() -> None:
        try:
            future.set_result(actions.pop()())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError:  # Python 3.12 starts none in a handler of `atexit`.
        run()
    return future


def on_all(queue: ProgramOrderQueue, subject: str, action: Callable[[], _T]) -> _T:
    """Run it on every rank. If it fails on one, all raise."""
    future = start(action)
    _wait_together(queue, subject, future, share=False)
    return future.result()


def on_first(queue: ProgramOrderQueue, subject: str, action: Callable[[], Any]) -> Any:
    """Run it on rank 0. Every rank gets its result, as JSON would give it, or its error."""
    first = queue.session.peers.rank == 0
    return _wait_together(queue, subject, start(action) if first else None, share=True)


def here(queue: ProgramOrderQueue, subject: str, action: Callable[[], _T]) -> _T:
    """As `on_all`, for what needs this thread's streams and no disk."""
    try:
        result = action()
    except Exception as error:
        _report(queue, subject, _problem(queue, error), cause=error)
        raise
    _report(queue, subject, None)
    return result


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error) if isinstance(error, FusedCommError) else f"{type(error).__name__}: {error}"


def _wait_together(
    queue: ProgramOrderQueue, subject: str, future: "futures.Future[Any] | None", share: bool
) -> Any:
    limit = disk_seconds(queue)
    deadline, beat = time.monotonic() + limit, min(queue.session.timeout / 4, 2.0)
    while True:
        outcome, error, busy = None, None, False
        if future is None:
            pass
        elif not futures.wait([future], beat).done:
            if not (busy := time.monotonic() < deadline):
                outcome = _problem(queue, FusedCommError(f"the disk took over {limit:g} s"))
        elif (error := future.exception()) is not None:
            outcome = _problem(queue, error)
        elif share:
            outcome = {"result": future.result()}
        if (answer := _report(queue, subject, outcome, busy, error)) is not None:
            return answer.get("result")


def _report(
    queue: ProgramOrderQueue,
    subject: str,
    outcome: dict[str, Any] | None,
    busy: bool = False,
    cause: BaseException | None = None,
) -> dict[str, Any] | None:
    """None while any rank is busy: its files must not be removed from under it."""
    answer = queue.barrier(subject, outcome, busy)
    if answer.flagged:
        return None
    if "problem" in (outcome := answer.value or {}):
        raise InputError(f"{subject} failed on {outcome['problem']}") from cause
    return outcome


def _problem(queue: ProgramOrderQueue, error: BaseException) -> dict[str, Any]:
    return {"problem": f"rank {queue.session.rank}: {explain(error)}"}
