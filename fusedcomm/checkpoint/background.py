"""Saves that finish without the ranks' connections: behind training, or under a signal's handler.

Note [Outcomes]
Rank 0 commits once every rank's note is in the folder. How the save has ended is then posted in the
store, by rank 0 when it is done with the folder, or by the first rank that fails. So a rank that
cannot write is heard, and the folder may be moved as soon as any rank knows the outcome. A rank at
work touches the ticket every second, so the others give up after a silence and not after a slow
disk. If the store is lost too, the pointer tells the outcome.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

from ..errors import DeadlineError, FusedCommError, InputError
from ..runtime import exiting, slow_io
from ..runtime.session import Session
from ..training.state import TrainingState
from ..transport.peers import name_ranks
from ..units import parse_timeout
from .board import Board, polls
from .storage import pointer
from .writing import Share, note_of

PULSE_SECONDS = 1.0
SILENCE_SECONDS = 5.0  # After a rank is lost, nobody waits for the whole timeout.
OUTCOME = "outcome"  # An empty dict, or what `failure` gives.
_STALE_SECONDS = 60.0  # For which NFS remembers a folder's entries, by default.
_PARTING_SECONDS = 2.0
_unseen: list["SaveHandle"] = []  # Under way, or failed without any rank's program knowing.


class SaveHandle:
    """A save that is being written. Any rank may ask its own, or not."""

    def __init__(
        self,
        training: TrainingState,
        folder: Path,
        future: "futures.Future[None]",
        board: Board | None = None,
    ) -> None:
        self._training, self._folder, self._future = weakref.ref(training), folder, future
        self._limit = slow_io.disk_seconds(training.queue)
        self._deadline = time.monotonic() + self._limit
        self._pid, self._board = os.getpid(), board

    def wait(self, timeout: float | None = None) -> None:
        """Return once the save is whole, on disk and current, or raise why it is not.

        Running past `timeout` raises DeadlineError, and leaves the save under way.
        """
        left = max(self._deadline - time.monotonic(), 0)
        asked = left if timeout is None else timeout and parse_timeout(timeout, "timeout")
        done = futures.wait([self._future], min(asked, left)).done
        if not done and asked < left:
            raise DeadlineError(f"the save to {self._folder} is not done after {asked:g} s")
        error, board = self._error(), self._board
        self._forget()
        if error is not None:
            if board is not None:
                board.post("seen", True)
            raise type(error)(*error.args) from error.__cause__

    def done(self) -> bool:
        """Whether the save is on disk. Never blocks; raises if it has failed."""
        if finished := self._future.done():
            self.wait()
        return finished

    def _join(self) -> None:
        futures.wait([self._future], max(self._deadline - time.monotonic(), 0))

    def _error(self) -> BaseException | None:
        """Once it is done, or past its deadline."""
        if self._future.done():
            return self._future.exception()
        return DeadlineError(f"the save to {self._folder} took over {self._limit:g} s")

    def _is_settled(self) -> bool:
        """Whether it has succeeded, or the program has had its error on some rank."""
        board = self._board
        return self._error() is None or board is None or bool(board.peek("seen"))

    def _forget(self) -> None:
        self._board = None
        with contextlib.suppress(ValueError):
            _unseen.remove(self)


def under_way(training: TrainingState, folder: Path) -> list[SaveHandle]:
    """The saves of this model, or to this folder, that have not ended."""
    for handle in _own():
        if handle._future.done() and handle._is_settled():
            handle._forget()
    own = (each for each in _own() if not each._future.done())
    return [each for each in own if each._training() is training or each._folder == folder]


def join(handles: list[SaveHandle]) -> None:
    """Wait for all, and leave any error to its handle or the exit."""
    for handle in handles:
        handle._join()


def finished(training: TrainingState, folder: Path) -> SaveHandle:
    future: futures.Future[None] = futures.Future()
    future.set_result(None)
    return SaveHandle(training, folder, future)


def save_behind(training: TrainingState, share: Share, save: Path) -> SaveHandle:
    """Every rank has seen the save's folder. See Note [Outcomes]."""
    writer = Writer(training, share, save)
    try:  # Tried while the ranks still meet, since the store may be a file on the same disk.
        slow_io.on_all(
            training.queue, f"the save to {save.parent}", lambda: share.try_writing(save)
        )
    except InputError as error:
        future: futures.Future[None] = futures.Future()
        future.set_exception(InputError(*error.args))
        training.session.log(error)
        if share.rank == 0:
            futures.wait([slow_io.start(lambda: pointer.discard(save))], SILENCE_SECONDS)
    else:
        future = slow_io.start(writer.run)
    handle = SaveHandle(training, save.parent, future, writer.board)
    _unseen.append(handle)
    if threading.main_thread().is_alive():
        exiting.fail_if(_has_lost_a_save)
        # No daemon: Python waits for it before the handlers of `atexit` close anything.
        threading.Thread(target=handle._join, name="fusedcomm-save", daemon=False).start()
    else:  # That wait is over already.
        handle._join()
        exiting.fail_if(_has_lost_a_save)
    return handle


def board_of(session: Session, save: Path) -> Board:
    return Board(session.peers.group, save.name)


def failure(session: Session, error: BaseException) -> dict[str, Any]:
    """The outcome of a save that this error has ended."""
    why = f"rank {session.rank}: {slow_io.explain(error)}"
    return {"why": why, "late": isinstance(error, DeadlineError)}


def leave(session: Session, board: Board, ranks: int) -> None:
    """Global rank 0 may host the store, and exit. So it lets the others read the outcome."""
    board.count("left", 1)
    for _ in polls(_PARTING_SECONDS) if session.rank == 0 else ():
        if board.count("left") >= ranks or board.lost or session.failure:
            return


class Writer:
    """One rank's work on a save whose folder rank 0 has begun. See Note [Outcomes]."""

    def __init__(self, training: TrainingState, share: Share, save: Path) -> None:
        self._session, self._share, self._save = training.session, share, save
        self._limit = slow_io.disk_seconds(training.queue)
        self.board = board_of(self._session, save)

    def run(self) -> None:
        """Returns once the save is current, or raises the first error of any rank."""
        session, share, save = self._session, self._share, self._save
        try:
            self._work(lambda: share.write(save), ends_early=True)
            if share.rank == 0:
                self._await(lambda: not self._missing())
                self._work(lambda: share.commit(save), ends_early=False)
                self.board.post(OUTCOME, {})
            else:
                self._await(lambda: False)
        except Exception as error:
            outcome = self.board.post(OUTCOME, failure(session, error))
            futures.wait([slow_io.start(lambda: pointer.discard(save))], SILENCE_SECONDS)
            # Rank 0 may have come in time after all.
            if outcome and not (share.rank and outcome["late"] and _becomes_current(save)):
                kind = DeadlineError if outcome["late"] else InputError
                told = kind(f"the save to {save.parent} failed on {outcome['why']}")
                session.log(told)  # The program may never ask.
                raise told from error
        finally:
            leave(session, self.board, share.world)

    def _work(self, action: Callable[[], None], ends_early: bool) -> None:
        """Run it on the disk's thread. With `ends_early`, another rank's failure ends the wait."""
        job, deadline = slow_io.start(action), time.monotonic() + self._limit
        while not futures.wait([job], PULSE_SECONDS).done:
            with contextlib.suppress(OSError):
                os.utime(self._save / pointer.NAME)
            if (ends_early and self.board.peek(OUTCOME)) or time.monotonic() > deadline:
                job.add_done_callback(lambda _: pointer.discard(self._save))
                raise DeadlineError(f"the disk took over {self._limit:g} s")
        job.result()

    def _missing(self) -> list[int]:
        names, save = set(os.listdir(self._save)), self._save
        ranks = enumerate(self._session.ranks)
        return [rank for at, rank in ranks if note_of(save, at).name not in names]

    def _await(self, ready: Callable[[], bool]) -> None:
        """Until it holds, or the save has ended."""
        session, touched, since = self._session, None, time.monotonic()
        for _ in polls(self._limit):
            if outcome := self.board.peek(OUTCOME):
                raise FusedCommError(outcome["why"])
            if outcome is not None or ready():
                return
            if (now := pointer.touched(self._save / pointer.NAME)) != touched:
                touched, since = now, time.monotonic()
            if touched is None and self._share.rank == 0:
                raise FusedCommError("another save to the same folder has removed it")
            hopeless = session.failure or (touched is None and (session.stopped or self.board.lost))
            if time.monotonic() - since > max(SILENCE_SECONDS, 0 if hopeless else session.timeout):
                break
        who = name_ranks((touched is not None and self._missing()) or session.ranks[:1])
        raise DeadlineError(f"{who} gave no sign of life for {time.monotonic() - since:.0f} s")


def _own() -> list[SaveHandle]:
    """A forked process has its parent's too."""
    return [each for each in list(_unseen) if each._pid == os.getpid()]


def _has_lost_a_save() -> bool:
    """At the exit: whether one has failed that no rank's program has waited for."""
    join(_own())
    for _ in polls(_PARTING_SECONDS):  # Another rank may be about to ask.
        if not (lost := [each for each in _own() if not each._is_settled()]):
            return False
    for handle in lost:
        slow_io.log.error("fusedcomm: exiting with status 1, since %s", handle._error())
        handle._forget()
    return True


def _becomes_current(save: Path) -> bool:
    """Its ticket is gone. A network client may show the old pointer for a while yet."""
    for _ in polls(_STALE_SECONDS):
        if pointer.is_current(save):
            return True
        if not (save / pointer.INDEX).exists():
            break
    return False
