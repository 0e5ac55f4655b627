"""Finds out whether a call comes from a signal's handler, and what the signal has interrupted.

Python runs a handler on the main thread, between any two instructions, on top of the frames that it
interrupts. Those are read here, so training pays nothing for it.
"""

import contextlib
import functools
import inspect
import itertools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ..runtime import engine
from ..training import scopes, state

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INTEGRATIONS = f"{_PACKAGE}integrations{os.sep}"  # These call the program's own code.
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STEPPING = os.path.dirname(torch.optim.__file__) + os.sep
_LAUNCHING = (
    *(f"{_PACKAGE}{name}{os.sep}" for name in ("transport", "collectives")),
    engine.__file__,
)
_CHANGING = (state.__file__, scopes.__file__)
_REQUESTS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")  # To save, or to stop.
_postponing: list[object] = []  # An entry for each open block of `postponed` on the main thread.


class Interruption(NamedTuple):
    """What a signal has interrupted."""

    ours: bool  # Code of fusedcomm, which must then not be entered again.
    obstacle: str | None  # Why no state may be read there.


def interruption() -> Interruption | None:
    """None unless a handler is running, or an exception from one is being handled."""
    # Without this frame: it would hold itself, and keep the callers' tensors until a collection.
    stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    callers = _without_ours(stack)
    for at, frame in enumerate(callers):
        # Reading a frame's variables keeps their values alive, so few frames are asked.
        suspect = "signal" in frame.f_code.co_names or any(map(_is_ours, callers[at + 1 :]))
        if frame.f_code in handlers or (suspect and _was_given_its_caller(frame)):
            return _describe(callers[at + 1 :])
    if (error := sys.exception()) is not None:
        unwound = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, KeyboardInterrupt) or any(f.f_code in handlers for f in unwound):
            return Interruption(ours=False, obstacle=_changing(unwound))
    return None


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """The program's handlers of requests to save or stop run after the block, not inside it.

    One that saved in the middle of a save would have to refuse, and both saves would be lost.
    """
    on_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _REQUESTS if on_main and hasattr(signal, name)]
    handlers = {n: signal.getsignal(n) for n in numbers if _code_of(signal.getsignal(n))}
    arrived: dict[int, None] = {}
    try:
        _postponing.extend([arrived] * on_main)
        for number in handlers:
            signal.signal(number, lambda number, _: arrived.setdefault(number))
        yield
    finally:
        _postponing[:] = [each for each in _postponing if each is not arrived]
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _deliver(list(arrived), handlers)


def _deliver(numbers: list[int], handlers: dict[int, Any]) -> None:
    for number in numbers:
        handlers[number](number, inspect.currentframe())


def _describe(frames: list[FrameType]) -> Interruption:
    while found := [at for at, frame in enumerate(frames) if frame.f_code is _deliver.__code__]:
        frames = frames[: found[0]] + _without_ours(frames[found[0] :])  # That save is over.
    frames = _within_closure(frames)
    files = [frame.f_code.co_filename for frame in frames]
    if _postponing:
        obstacle: str | None = "the signal came during a save or a load"
    elif any(file.startswith(_LAUNCHING) for file in files):
        obstacle = "the signal came during the launch of a transfer"
    else:
        obstacle = _changing(frames)
    return Interruption(any(map(_is_ours, frames)), obstacle)


def _within_closure(frames: list[FrameType]) -> list[FrameType]:
    """Lightning runs all passes in a closure. The step calls that before any change."""
    for at, (callee, caller) in enumerate(itertools.pairwise(frames), 1):
        helps = _is_ours(callee) or callee.f_code.co_filename.startswith(
            (_TORCH, contextlib.__file__)
        )
        if caller.f_code is state.CALLS_CLOSURE and not helps:
            return frames[:at]
    return frames


def _changing(frames: list[FrameType]) -> str | None:
    for code in (frame.f_code for frame in frames):
        loading = code.co_name in ("load_state_dict", "load_checkpoint")
        if loading or code.co_filename.startswith((_STEPPING, *_CHANGING)):
            return "the signal came while the model or its optimizer was changing"
    return None


def _is_ours(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_PACKAGE) and not file.startswith(_INTEGRATIONS)


def _without_ours(frames: list[FrameType]) -> list[FrameType]:
    """Less the innermost ones, of the call to fusedcomm that is being made."""
    for at, frame in enumerate(frames):
        if not (_is_ours(frame) or frame.f_code.co_filename == contextlib.__file__):
            return frames[at:]
    return []


def _code_of(handler: Any) -> CodeType | None:
    """None for a handler that is not written in Python."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = handler.__call__
    return getattr(handler, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """As a handler is. This finds one that has already put another handler in its place."""
    if frame.f_code.co_argcount < 2 and not frame.f_code.co_flags & inspect.CO_VARARGS:
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    given = [*map(values.get, names), *(values.get(rest, ()) if rest else ())]
    return frame.f_back is not None and any(each is frame.f_back for each in given)
