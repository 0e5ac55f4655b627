"""Keeps launches in their place on a rank whose backward lacks gradients that the others have.

Note [Absences]
On NCCL our reductions share one order with the program's own collectives, such as SyncBatchNorm's.
A rank that waited for a gradient which never comes would launch after backward what the others
launch within it. So a gradient that autograd is not going to compute counts as ready once the one
before it is. Asking autograd takes time, so a steady step asks only about each reduction's last.
"""

from collections.abc import Iterable, Sequence

from ... import _torch
from ..params.param import Param
from .readiness import Readiness


class Absences:
    """Finds the gradients that a backward will not compute. Call it inside that backward."""

    def __init__(self, readiness: Readiness) -> None:
        self._readiness = readiness
        self.lasts: set[Param] = set()  # The gradient that each reduction waits for longest.
        self._fired: dict[Param, None] = {}  # In this observed backward, in order.
        self._order: list[Param] = []
        self._hidden: set[Param] = set()  # Those in reentrant checkpoints, unknown to autograd.
        self._after: dict[Param, list[Param]] | None = None  # Once this backward has been searched.

    def begin_observed(self, params: Iterable[Param]) -> None:
        self._fired = {}
        self._doubted = {param for param in params if not _comes(param)}

    def observe(self, param: Param) -> None:
        """An observed backward has added to its gradient."""
        self._fired.pop(param, None)
        self._fired[param] = None
        if param in self._doubted:
            self._hidden.add(param)

    def follow(self, reductions: Iterable[Sequence[Param]]) -> None:
        """Take the members of a new plan's reductions."""
        self._order = list(self._fired)
        places = {param: at for at, param in enumerate(self._order)}
        known = ([param for param in params if param in places] for params in reductions)
        self.lasts = {max(params, key=places.__getitem__) for params in known if params}

    def begin_backward(self) -> list[Param]:
        """Returns the absent gradients that are due at once."""
        self._after = None
        return self.search() if any(map(self._is_absent, self.lasts)) else []

    @property
    def found(self) -> bool:
        """Whether an absent gradient is yet to be due, so that each that comes must be told."""
        return bool(self._after)

    def search(self) -> list[Param]:
        """Find all that are absent, once in each backward. Returns those that are due by now."""
        if self._after is not None:
            return []
        self._after, due, before = {}, [], None
        for param in self._order:
            if not self._is_absent(param):
                before = param
            elif before is None or self._readiness.is_final(before):
                due.append(param)
            else:
                self._after.setdefault(before, []).append(param)
        return due

    def after(self, param: Param) -> list[Param]:
        """The absent gradients that are due now that this one is ready."""
        return self._after.pop(param, []) if self._after else []

    def _is_absent(self, param: Param) -> bool:
        fired = self._readiness.fired[param.index]
        return not fired and param not in self._hidden and not _comes(param)


def _comes(param: Param) -> bool:
    return param.parameter.requires_grad and _torch.will_accumulate(param.parameter)
