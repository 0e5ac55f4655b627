"""Lets a check that runs as the process exits make its exit status 1."""

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable

_registered: set[tuple[int, Callable[[], bool]]] = set()


def fail_if(check: Callable[[], bool]) -> None:
    """Have `check` run once at this process's exit, after its threads have ended."""
    if (entry := (os.getpid(), check)) in _registered:
        return
    _registered.add(entry)
    atexit.register(_run, *entry)
    if multiprocessing.parent_process() is not None:  # A forked worker skips `atexit`.
        multiprocessing.util.Finalize(None, _run, entry, exitpriority=-100)


def _run(pid: int, check: Callable[[], bool]) -> None:
    if pid != os.getpid() or not check():
        return
    if multiprocessing.parent_process() is None and os.name == "posix":
        # Python ignores SystemExit here. The C library's handlers run once Python has run all of
        # its own, and has flushed the program's files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    else:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
