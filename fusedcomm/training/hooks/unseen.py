"""Finds the parameters that the program reads past their gate. See Note [Unseen reads]."""

from collections.abc import Iterable

from ...runtime.session import Session
from ..params.param import Param


class UnseenReads:
    """Such a parameter is never left with deferred work, and cannot be fully sharded."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._watched: list[Param] = []
        self._never_seen: set[Param] = set()  # In the forward passes before this backward.
        self._ever_used: set[Param] = set()

    def watch(self, params: Iterable[Param]) -> None:
        """Gate them until a use of each is seen."""
        self._watched = [p for p in params if p.gateable and p.placement != "parameters"]
        for param in self._watched:
            param.watch(True)

    def unwatch(self) -> set[Param]:
        """Returns those of which no use was seen."""
        never_seen, self._watched = {param for param in self._watched if param.watched}, []
        for param in never_seen:
            param.watch(False)
        return never_seen

    def note_used(self, params: Iterable[Param]) -> None:
        self._ever_used.update(params)

    def note_read(self, param: Param) -> None:
        """It has reached an operator while it was gated."""
        if param.is_freed:
            self._session.refuse(
                f"{param.name!r} was read while freed, by torch.as_tensor, scripted code, a "
                "torch.func transform or a C++ extension. Give that `parameter.view_as(parameter)`."
            )
        param.unseen = param.unseen or param.watched

    def begin_backward(self) -> None:
        self._never_seen = self.unwatch()

    def note_gradient(self, param: Param) -> None:
        """A gradient shows that it was used, whether or not that was seen."""
        if param in self._never_seen:
            param.unseen = True
        if param.placement == "parameters" and param not in self._ever_used:
            self.note_read(param)
