"""A save that one rank writes by itself: a survivor, or the one that a signal found with a step."""

import contextlib
import os
import time
from concurrent import futures
from pathlib import Path

from ..errors import DeadlineError, InputError
from ..runtime import slow_io
from ..training.state import TrainingState
from . import background, groups
from .board import polls
from .storage import pointer
from .writing import Share


def save(training: TrainingState, share: Share, folder: Path) -> None:
    """One rank writes, and the others that call meanwhile wait for it.

    Each has a whole step, so any one's will do. The claim only spares the disk a copy from each.
    If two come to hold it, Note [Tickets] still keeps the folder whole.
    """
    limit, claim = slow_io.disk_seconds(training.queue), folder / pointer.CLAIM
    own, before = folder / groups.new_name(training), pointer.peek(folder)

    def saved_meanwhile() -> bool:
        now = pointer.peek(folder)
        found = now is not None and now != before and now.alone
        if found := found and not pointer.rivals(own, groups.inherited(training)):
            pointer.sync(folder)
        return found

    def write() -> None:
        try:
            pointer.begin(own, groups.inherited(training))
            share.write(own)
            share.commit(own)
        except Exception:
            pointer.discard(own)
            if pointer.is_current(own) or not saved_meanwhile():
                raise

    try:
        folder.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + limit
        while not _take(claim):
            _await_release(claim, deadline)
            if saved_meanwhile():
                return
        try:
            if not saved_meanwhile():
                _hold(claim, slow_io.start(write), limit)
        finally:
            claim.unlink(missing_ok=True)
    except DeadlineError:
        raise
    except OSError as error:
        raise InputError(f"saving alone failed: {slow_io.explain(error)}") from error


def _take(claim: Path) -> bool:
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _hold(claim: Path, job: "futures.Future[None]", limit: float) -> None:
    """Touch the claim until the job is done, so that the others know that its holder lives."""
    deadline = time.monotonic() + limit
    while not futures.wait([job], background.PULSE_SECONDS).done:
        if time.monotonic() > deadline:
            raise DeadlineError(f"the save to {claim.parent} took over {limit:g} s")
        with contextlib.suppress(OSError):
            os.utime(claim)
    job.result()


def _await_release(claim: Path, deadline: float) -> None:
    """Remove the claim if its holder falls silent, or the deadline passes."""
    touched, since = None, time.monotonic()
    for _ in polls(deadline - since):
        if (now := pointer.touched(claim)) is None:
            return
        if now != touched:
            touched, since = now, time.monotonic()
        if time.monotonic() - since > background.SILENCE_SECONDS:
            break
    claim.unlink(missing_ok=True)
