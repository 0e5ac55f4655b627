"""Stops the job if some ranks save a sharded optimizer's `state_dict()` and others do not.

Each rank's has only its shards, so the habit of saving on rank 0 would lose the rest. Ranks that
all save may do so in turns, so none can wait for the others there. Each posts what it does. One
that has used its state looks for the posts of the others after its next backward, at `fc.release`
or at exit.
"""

import atexit
import copy
import functools
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ...errors import FusedCommError
from ...runtime.exiting import fail_if
from ...runtime.program_order import ProgramOrderQueue
from ...transport.control.progress import uncaught
from ...transport.peers import name_ranks

_POST_SECONDS = 5.0  # How far a post may lag behind a transfer that its rank has made since.
_ADVICE = (
    "With shards, each rank's has only its own part of the state. Save it on every rank, or call "
    "fc.state_dict or fc.save_checkpoint on all ranks."
)
# Each with an optimizer, which keeps its model's session open.
_unchecked: dict["PartialStates", torch.optim.Optimizer] = {}


class _Post(NamedTuple):
    subject: str  # What a rank has done,
    step: int  # with the state as it was before this step.


class PartialStateDict(dict[str, Any]):
    """A state dict with one rank's shards. It tells when its state is read, and when it is pickled.

    Reading only its "param_groups", as to log a rate, is harmless. It pickles as a plain dict.
    """

    on_read: Callable[[], None] = staticmethod(lambda: None)
    on_pickle: Callable[[], None] = staticmethod(lambda: None)

    def __getitem__(self, key: str) -> Any:
        if key == "state":
            self.on_read()
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # With this, `{**self}` goes through `__getitem__`.

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def items(self) -> Any:
        self.on_read()
        return super().items()

    def values(self) -> Any:
        self.on_read()
        return super().values()

    def __copy__(self) -> "PartialStateDict":
        other = PartialStateDict(super().items())
        vars(other).update(vars(self))
        return other

    copy = __copy__

    def __deepcopy__(self, memo: dict[int, Any]) -> "PartialStateDict":
        other = self.copy()
        other.update(copy.deepcopy(dict(super().items()), memo))
        return other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.on_pickle()
        return OrderedDict, (), None, None, iter(self.items())


class PartialStates:
    """Hands out one model's partial state dicts, and checks that all ranks treat them alike."""

    def __init__(self, queue: ProgramOrderQueue) -> None:
        self._queue, self._session = queue, queue.session
        self._due: set[_Post] = set()  # Those that all ranks owe.
        self.timeout = queue.session.timeout

    @property
    def unchecked(self) -> bool:
        return bool(self._due)

    def watch(
        self, optimizer: torch.optim.Optimizer, number: int, state: dict[str, Any]
    ) -> dict[str, Any]:
        """Its state dict, in the form that tells. `number` is its place among the model's."""
        session = self._session
        if session.routes.sharded.shards == 1 or session.failure is not None:
            return state
        what = "optimizer.state_dict()" + (f" of optimizer {number}" if number else "")
        taken, saved = (_Post(f"{verb} {what}", session.step) for verb in ("taken", "saved"))
        self._queue.post(*taken)
        thread, watched = threading.get_ident(), PartialStateDict(state)

        def on_pickle() -> None:
            self._queue.post(*saved)
            if threading.get_ident() == thread:  # A background thread may be steps late.
                self._expect(saved, optimizer)

        watched.on_read = functools.partial(self._expect, taken, optimizer)
        watched.on_pickle = on_pickle
        return watched

    def await_posts(self, seconds: float) -> None:
        """Until all that are due have come, or none can any more."""
        session = self._session
        session.wait_until(
            lambda: (
                bool(session.failure or session.stopped) or not any(map(self._missing, self._due))
            ),
            seconds,
        )

    def check(self) -> None:
        """Every rank has come at least as far as this one was when it last used a state dict."""
        session = self._session
        self.await_posts(min(_POST_SECONDS, self.timeout / 4))
        due, self._due = self._due, set()
        _unchecked.pop(self, None)
        # A replica that saves nothing may leave before all those that do have posted.
        if session.failure is not None or (session.stopped and not self._has_lost_a_rank()):
            return
        for post in sorted(due):
            if missing := self._missing(post):
                deed = f"rank {session.rank} has {post.subject} in step {post.step}"
                message = f"{deed}, and {name_ranks(missing)} did not. {_ADVICE}"
                session.raise_on_all(FusedCommError(message))

    def _expect(self, post: _Post, optimizer: torch.optim.Optimizer) -> None:
        if self._session.failure is not None or not self._missing(post):
            return
        self._due.add(post)
        _unchecked[self] = optimizer
        fail_if(_fails_at_exit)
        atexit.unregister(_await_posts)
        atexit.register(_await_posts)  # Registered last, it runs before sessions are closed.
        if self._has_lost_a_rank():
            self.check()

    def _missing(self, post: _Post) -> list[int]:
        """Ranks whose shards nobody has posted for. A replica's post is as good as their own."""
        session = self._session
        shards, own = session.routes.sharded.shards, session.peers.rank
        places = {rank % shards for rank in (own, *self._queue.posted(*post))}
        return [session.ranks[place] for place in range(shards) if place not in places]

    def _has_lost_a_rank(self) -> bool:
        return self._session.stopped is not None and self._session.routes.sharded.copies == 1


def _await_posts() -> None:
    for states in list(_unchecked) if uncaught() is None else ():
        states.await_posts(states.timeout)


def _fails_at_exit() -> bool:
    _await_posts()  # A worker of multiprocessing runs no handler of `atexit`.
    try:
        for states in list(_unchecked) if uncaught() is None else ():
            states.check()
    except FusedCommError as error:
        print(f"fusedcomm: {error}", file=sys.stderr, flush=True)
        return True
    return False


os.register_at_fork(after_in_child=_unchecked.clear)
