"""Keeps a step whole when the ranks stop in the middle of it.

Note [Whole steps]
With overlap, some parameters are stepped while the averages of others are still in flight, and
those may never come. So what such a part overwrites is copied first, and put back if the ranks
stop. The copies go as soon as the last average is there.

That needs a wire whose host knows what has arrived. On NCCL the host queues steps behind transfers
that have yet to run, and an aborted one lets them run on what it leaves. Nothing can be put back
then, and `in_doubt` says so.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from .. import _torch
from ..runtime.session import Session
from ..runtime.ticket import Ticket

Tensor = torch.Tensor


class Undo:
    """See Note [Whole steps]. Call it unguarded."""

    def __init__(self, session: Session, device: torch.device) -> None:
        self.dropped = False  # Whether a step that the program has asked for will never be taken.
        self._session, self._device = session, device
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._states: list[tuple[dict[Any, Any], Tensor, dict[str, Any] | None]] = []
        self._ahead_of: Ticket | None = None

    @property
    def in_doubt(self) -> bool:
        """After the ranks have stopped: whether a step was queued behind an unfinished average."""
        return self._ahead_of is not None and not self._ahead_of.complete

    def before_step(
        self, state: dict[Any, Any], parameters: Iterable[Tensor], last: Ticket | None
    ) -> None:
        """`last` is the last transfer of the averages, and `state` the optimizer's."""
        if last is None or last.complete:
            return
        if self._session.engine.wire(self._device).on_stream:
            self._ahead_of = last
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
            copies = list(map(torch.empty_like, tensors))
            _torch.foreach_copy_(copies, tensors)
            self._tensors += tensors
            self._copies += copies

    def put_back(self, pending: bool) -> None:
        """`pending` is whether the rest of a step has been dropped."""
        self.dropped = self.dropped or pending or bool(self._states)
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
        self._tensors, self._copies, self._states = [], [], []
