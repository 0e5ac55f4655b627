"""Lets a model that is compiled whole wait for its weights piece by piece.

Note [Pieces]
Dynamo cuts such a graph into pieces for backward: see Note [Splitting]. Each piece is wrapped as it
is compiled, and waits for the parameters among its inputs. Until then a parameter whose step is
deferred looks plain to Dynamo's guards, but has no memory. Eager code, as between two graphs, is
watched by a dispatch mode instead. Whatever passes both by raises, and never reads stale weights.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ... import _torch
from ..._torch import no_torch_function
from ...trees import tensors_in
from ..params.param import ARRIVING, REDUCING, Param
from ..schedule.recorder import Recorder

_running = threading.local()  # Compiled code is shared among models, so it asks whose call this is.


class Pieces:
    """Serves the calls of one region that Dynamo cuts. See Note [Pieces]."""

    def __init__(self, params: list[Param], piece_bytes: int, recorder: Recorder) -> None:
        self.trusted = False  # Whether the last call has passed every parameter to some piece.
        self._params, self._piece_bytes, self._recorder = params, piece_bytes, recorder
        self._unseen: dict[int, Param] = {}

    @contextlib.contextmanager
    def calling(self, by_piece: bool) -> Iterator[None]:
        """Around a call, with the gates open. Unless `by_piece`, all weights must be there."""
        self._marks = by_piece and self._recorder.recording and not _torch.in_backward()
        self._unseen = {id(param.parameter): param for param in self._params}
        due = [param for param in self._params if param.state in (REDUCING, ARRIVING)] * by_piece
        outer, _running.pieces = getattr(_running, "pieces", None), self
        with no_torch_function():
            for param in due:
                if param.hidden is not None:
                    param.parameter.data = param.hollow(strided=True)
        try:
            with (
                _torch.splitting_graphs(self._piece_bytes, _compiling, _wrapped),
                _Eager(self) if due else contextlib.nullcontext(),
            ):
                yield
            self.trusted = not any(param.trainable for param in self._unseen.values())
        finally:
            _running.pieces = outer

    def enter_piece(self, inputs: tuple[Any, ...]) -> None:
        params = [param for each in inputs if (param := self._unseen.pop(id(each), None))]
        if params and self._marks:
            self._recorder.mark("enter", *params)
        self._await(params)

    def enter_operator(self, inputs: Any) -> None:
        self._await([p for each in tensors_in(inputs) if (p := self._unseen.get(id(each)))])

    def before_compiling(self) -> None:
        """A compiler looks at the real tensors."""
        self._await(self._params)

    def _await(self, params: list[Param]) -> None:
        _running.pieces = None  # An optimizer may compile its step.
        try:
            for param in params:
                param.ready()
        finally:
            _running.pieces = self


class _Eager(_torch.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, pieces: Pieces) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pieces = pieces

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._pieces.enter_operator((args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def _compiling() -> None:
    if (pieces := getattr(_running, "pieces", None)) is not None:
        pieces.before_compiling()


def _wrapped(piece: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_run, piece)


@_torch.never_compiled
def _run(piece: Callable[..., Any], *inputs: Any) -> Any:
    if (pieces := getattr(_running, "pieces", None)) is None:
        return piece(*inputs)
    with _torch.without_mode(_Eager):
        pieces.enter_piece(inputs)
        return piece(*inputs)
