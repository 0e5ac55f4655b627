"""Saves that finish without a meeting: behind training, or on a survivor by itself.

Note [Through the folder]
Neither may use the ranks' connections: training has them, or they are gone. So the ranks learn all
from the folder. Rank 0 commits once every rank's note is there, and the others see the ticket move.
A rank that fails leaves an excuse, and takes the ticket. A rank at work touches the ticket every
second, so the others give up after a silence and not after a slow disk.
"""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path

from ..errors import DeadlineError, FusedCommError, InputError
from ..training.parallel import Parallel
from ..transport.peers import name_ranks
from ..units import parse_timeout
from . import pointer, waiting
from .writing import Share, note_of

_log = logging.getLogger("fusedcomm")
_PULSE_SECONDS = 1.0
_SILENCE_SECONDS = 5.0  # After a rank is lost, nobody waits for the whole timeout.
_STALE_SECONDS = 60.0  # For which NFS remembers a folder's entries, by default.
_unsettled: list["SaveHandle"] = []


class SaveHandle:
    """A save that is being written. Any rank may ask its own, or not."""

    def __init__(self, parallel: Parallel, folder: Path, future: "futures.Future[None]") -> None:
        self._parallel, self._folder, self._future = weakref.ref(parallel), folder, future
        self._limit = waiting.disk_seconds(parallel)
        self._deadline = time.monotonic() + self._limit
        self._pid = os.getpid()

    def wait(self, timeout: float | None = None) -> None:
        """Return once the save is whole, on disk and current, or raise why it is not.

        Running past `timeout` raises DeadlineError, and leaves the save under way.
        """
        left = max(self._deadline - time.monotonic(), 0)
        asked = left if timeout is None else timeout and parse_timeout(timeout, "timeout")
        done = futures.wait([self._future], min(asked, left)).done
        if not done and asked < left:
            raise DeadlineError(f"the save to {self._folder} is not done after {asked:g} s")
        with contextlib.suppress(ValueError):
            _unsettled.remove(self)
        if not done:
            raise DeadlineError(f"the save to {self._folder} took over {self._limit:g} s")
        if (error := self._future.exception()) is not None:
            raise type(error)(*error.args) from error.__cause__

    def done(self) -> bool:
        """Whether the save is on disk. Never blocks; raises if it has failed."""
        if finished := self._future.done():
            self.wait()
        return finished

    def _join(self) -> None:
        futures.wait([self._future], max(self._deadline - time.monotonic(), 0))


def unsettled(parallel: Parallel, folder: Path) -> list[SaveHandle]:
    """The saves of this model, or to this folder, whose outcome the program has not seen."""
    own = (each for each in list(_unsettled) if each._pid == os.getpid())
    return [each for each in own if each._parallel() is parallel or each._folder == folder]


def settle(handles: list[SaveHandle]) -> None:
    """Wait for all, and raise the first error."""
    errors = []
    for handle in handles:
        try:
            handle.wait()
        except FusedCommError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def join(handles: list[SaveHandle]) -> None:
    """Wait for all, and leave any error to its handle or the next save."""
    for handle in handles:
        handle._join()


def finished(parallel: Parallel, folder: Path) -> SaveHandle:
    future: futures.Future[None] = futures.Future()
    future.set_result(None)
    return SaveHandle(parallel, folder, future)


def save_behind(parallel: Parallel, share: Share, save: Path) -> SaveHandle:
    """Every rank has seen the save's folder. See Note [Through the folder]."""
    writer = _Writer(parallel, share, save)
    future = waiting.start(writer.run)
    handle = SaveHandle(parallel, save.parent, future)
    _unsettled.append(handle)
    pulse = (future, save / pointer.NAME, writer.at_work, waiting.disk_seconds(parallel))
    # No daemon: Python waits for it before the handlers of `atexit` close anything.
    watcher = threading.Thread(target=_pulse, args=pulse, name="fusedcomm-save", daemon=False)
    if threading.main_thread().is_alive():
        watcher.start()
    else:  # That wait is over already.
        _pulse(*pulse)
    return handle


def save_alone(parallel: Parallel, share: Share, folder: Path) -> None:
    """One survivor writes, and the others that call meanwhile wait for it.

    Each has a whole step, so any one's will do. The claim only spares the disk a copy from each.
    If two come to hold it, Note [Tickets] still keeps the folder whole.
    """
    limit, claim = waiting.disk_seconds(parallel), folder / pointer.CLAIM
    before = pointer.peek(folder)

    def saved_meanwhile() -> bool:
        if found := (now := pointer.peek(folder)) is not None and now != before and now.alone:
            pointer.sync(folder)
        return found

    def write() -> None:
        save = folder / pointer.new_name()
        try:
            pointer.begin(save)
            share.write(save)
            share.commit(save)
        except Exception:
            pointer.discard(save)
            if _is_current(save) or not saved_meanwhile():
                raise

    try:
        folder.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + limit
        while not _take(claim):
            for silence in _silences(claim):
                if silence > _SILENCE_SECONDS or time.monotonic() > deadline:
                    claim.unlink(missing_ok=True)
            if saved_meanwhile():
                return
        try:
            if not saved_meanwhile():
                future = waiting.start(write)
                _pulse(future, claim, lambda: True, limit)
                if not future.done():
                    raise DeadlineError(f"the save to {folder} took over {limit:g} s")
                future.result()
        finally:
            claim.unlink(missing_ok=True)
    except DeadlineError:
        raise
    except OSError as error:
        raise InputError(f"saving alone failed: {waiting.explain(error)}") from error


class _Writer:
    def __init__(self, parallel: Parallel, share: Share, save: Path) -> None:
        self._session, self._share, self._save = parallel.session, share, save
        self._rank = self._session.ranks[share.rank]
        self._busy = True

    def at_work(self) -> bool:
        return self._busy

    def run(self) -> None:
        share, save = self._share, self._save
        try:
            share.write(save)
            self._busy = False
            self._await(lambda: share.rank == 0 and not self._missing())
            self._busy = True
            if share.rank == 0:
                share.commit(save)
            elif _becomes_current(save):
                pointer.sync(save.parent)
            else:
                raise FusedCommError("another save to the same folder has removed it")
        except Exception as error:
            why = self._excuse() or self._give_excuse(error)
            pointer.discard(save)
            if share.rank and isinstance(error, DeadlineError) and _is_current(save):
                return  # Rank 0 came in time after all.
            kind = DeadlineError if isinstance(error, DeadlineError) else InputError
            failure = kind(f"the save to {save.parent} in the background failed on {why}")
            self._session.log(failure)  # The program may exit without asking.
            raise failure from error

    def _missing(self) -> list[int]:
        names, save = set(os.listdir(self._save)), self._save
        ranks = enumerate(self._session.ranks)
        return [rank for at, rank in ranks if note_of(save, at).name not in names]

    def _await(self, ready: Callable[[], bool]) -> None:
        """Until it holds, or the ticket is gone."""
        session = self._session
        for silence in _silences(self._save / pointer.NAME):
            if ready():
                return
            if silence > max(_SILENCE_SECONDS, 0 if session.failure else session.timeout):
                who = name_ranks(self._missing() or session.ranks[:1])
                raise DeadlineError(f"{who} gave no sign of life for {silence:.0f} s")

    def _give_excuse(self, error: Exception) -> str:
        """Its name has the number of the error, since a full disk takes no text."""
        why, number = waiting.explain(error), getattr(error, "errno", None) or 0
        with contextlib.suppress(OSError):
            file = self._save.with_name(f"{self._save.name}.failed-{self._rank}-{number}")
            file.write_text(why, "utf-8", "replace")
        return f"rank {self._rank}: {why}"

    def _excuse(self) -> str | None:
        """That of a rank that has failed before this one."""
        with contextlib.suppress(OSError):
            for file in self._save.parent.glob(f"{self._save.name}.failed-*"):
                rank, number = file.name.split("-")[-2:]
                bare = os.strerror(int(number)) if int(number) else "its log says why"
                return f"rank {rank}: {file.read_text('utf-8', 'replace') or bare}"
        return None


def _is_current(save: Path) -> bool:
    found = pointer.peek(save.parent)
    return found is not None and found.current == save.name


def _becomes_current(save: Path) -> bool:
    """Its ticket is gone. A network client may show the old pointer for a while yet."""
    deadline = time.monotonic() + _STALE_SECONDS
    while not _is_current(save):
        if not (save / pointer.INDEX).exists() or time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _take(claim: Path) -> bool:
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _pulse(
    future: "futures.Future[None]", file: Path, at_work: Callable[[], bool], limit: float
) -> None:
    deadline = time.monotonic() + limit
    while not futures.wait([future], _PULSE_SECONDS).done and time.monotonic() < deadline:
        if at_work():
            with contextlib.suppress(OSError):
                os.utime(file)


def _silences(file: Path) -> Iterator[float]:
    """Polls it while it exists, and yields the seconds since it was last seen to change."""
    stamp, since, pause = None, 0.0, 0.002
    while True:
        try:
            with open(file, "rb") as stream:  # Opening it makes a network client ask the server.
                now = os.fstat(stream.fileno()).st_mtime_ns
        except FileNotFoundError:
            return
        if now != stamp:
            stamp, since = now, time.monotonic()
        yield time.monotonic() - since
        time.sleep(pause := min(1.2 * pause, 0.25))
