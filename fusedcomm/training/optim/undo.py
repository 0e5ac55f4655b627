"""Keeps a step whole when the ranks stop in the middle of it.

Note [Whole steps]
With overlap, some parameters are stepped while the averages of others are still in flight, and
those may never come. `in_doubt` then says that the weights hold half a step. With `undoable`, what
such a part overwrites is copied first, and put back if the ranks stop, along with the settings that
the step found. Those copies take about as long as the step itself, so they are made only on
request.

They need a backend whose host knows what has arrived. On NCCL the host queues steps behind
transfers that have yet to run, and an aborted one lets them run on what it leaves. Nothing can be
put back then. Nor can a step that an exception has cut short, within one optimizer or between two.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ... import _torch
from ...buffers import pages
from ...runtime.session import Session
from ...runtime.work import Work

Tensor = torch.Tensor
_Group = dict[str, Any]


class Undo:
    """Copies what a deferred step overwrites, and knows whether a step has been cut short."""

    def __init__(self, session: Session, device: torch.device, undoable: bool) -> None:
        self.dropped = False  # Whether a step whose call has returned will never be taken.
        self.stepping = False  # Set while an optimizer is at work, and left so if it raises.
        self._session, self._device, self._undoable = session, device, undoable
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._states: list[tuple[dict[Any, Any], Tensor, dict[str, Any] | None]] = []
        self._groups: list[tuple[_Group, _Group]] = []
        self._ahead_of: Work | None = None
        self._uncopied = self._lacked_copies = self._torn = self._abandoned = False
        self._stepped: dict[int, int] = {}  # By an optimizer's id, `Session.step` at its last step.
        self._begun = False  # Whether the `step` that is under way may have changed anything.
        self._unfinished = False  # Whether one has raised after that.
        self._halfway = False  # Whether one has raised after another optimizer's had returned.

    @property
    def cut_short(self) -> bool:
        """Whether an exception has left a part of a step applied."""
        return self._torn or self._unfinished or (self._halfway and not self.dropped)

    @property
    def miscounted(self) -> bool:
        """Whether the program has counted a dropped step. It counts after its last optimizer."""
        return self.dropped and not self._halfway

    @property
    def in_doubt(self) -> str | None:
        """After the ranks have stopped: why the weights may not be those of a whole step."""
        if self._lacked_copies:
            return "a part of a step was taken before its averages failed, without undoable=True"
        if self.stepping or self.cut_short:
            return "an optimizer's step was cut short"
        if self._ahead_of is not None and not self._ahead_of.complete:
            return "a step is queued on the GPU behind an average that never arrived"
        return None

    def has_stepped(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether its `step` has returned since the last backward."""
        return self._stepped.get(id(optimizer)) == self._session.step

    @contextlib.contextmanager
    def whole_step(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Around all of a call of `optimizer.step()`, to learn what an exception leaves behind."""
        self._begun, dropped = False, self.dropped
        try:
            yield
        except BaseException:
            self._unfinished |= self.stepping or (self._begun and not self._abandoned)
            follows = self._session.step in self._stepped.values()
            if follows and not (dropped or self.has_stepped(optimizer)):
                self._halfway = True
            raise
        self._stepped[id(optimizer)] = self._session.step
        self._unfinished = self._halfway = False

    def apply(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Let an optimizer work. If it raises, `stepping` stays set."""
        self.stepping = True
        result = step(*args, **kwargs)
        self.stepping = False
        return result

    def clear(self) -> None:
        """Drop all doubt: a load has replaced the state, or the program has been told."""
        self.stepping = self._torn = self._unfinished = self._halfway = self.dropped = False
        self._ahead_of, self._lacked_copies = None, False

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around a call's attempt to defer its step. If that raises, the program counts none."""
        dropped = self.dropped
        try:
            yield
            if self._abandoned:  # Its gradients are this rank's own, and no averages.
                self._session.raise_if_stopped()
        except BaseException:
            self.dropped = dropped
            raise
        self._begun = True

    def noted(self, groups: list[_Group], settings: list[_Group]) -> None:
        """A step has been deferred. `settings` are copies of those in its optimizer's groups."""
        self._groups += zip(groups, settings)

    def before_step(
        self, state: dict[Any, Any], parameters: Iterable[Tensor], last: Work | None
    ) -> None:
        """`last` is the last transfer of the averages, and `state` the optimizer's."""
        awaited = last is not None and not last.complete
        if awaited and self._session.engine.backend(self._device).on_stream:
            self._ahead_of = last
            return
        if not (awaited and self._undoable):
            self._uncopied = self._uncopied or any(True for _ in parameters)
            return
        tensors = []
        for parameter in parameters:
            if parameter.grad is not None:
                own = state.get(parameter)
                tensors += [parameter, *(v for v in (own or {}).values() if torch.is_tensor(v))]
                kept = own and {
                    k: v if torch.is_tensor(v) else copy.deepcopy(v) for k, v in own.items()
                }
                self._states.append((state, parameter, kept))
        if tensors:
            copies = list(map(pages.empty_like, tensors))
            _torch.foreach_copy_(copies, tensors)
            self._tensors += tensors
            self._copies += copies

    def put_back(self, torn: bool) -> None:
        """The averages will never come. `torn` is whether an exception came in mid-step."""
        self._abandoned, self._torn = True, self._torn or torn or self._uncopied
        self._lacked_copies |= self._uncopied
        if self._torn:
            return self.forget()
        self.dropped = self.dropped or bool(self._groups)
        for group, settings in reversed(self._groups):
            _restore(group, settings)
        for tensor, before in zip(reversed(self._tensors), reversed(self._copies)):
            tensor.copy_(before)
        for state, parameter, own in reversed(self._states):
            if own:
                state[parameter].clear()
                state[parameter].update(own)
            else:
                state.pop(parameter, None)
        self.forget()

    def forget(self) -> None:
        self._tensors, self._copies, self._states, self._groups = [], [], [], []
        self._uncopied = False


def _restore(group: _Group, settings: _Group) -> None:
    """A scheduler has moved the rate on since, and some optimizers count their steps here."""
    for key in group.keys() - settings.keys() - {"params"}:
        del group[key]
    for key, value in settings.items():
        if torch.is_tensor(value) and torch.is_tensor(group.get(key)):
            group[key].copy_(value)
        else:
            group[key] = value
