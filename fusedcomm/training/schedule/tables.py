"""Decides which rows of embedding tables travel, and sends a tied table's dense part early.

Note [Rows]
A lookup's gradient is zero outside the rows that it has read. Its ids are known from forward, so as
backward begins each rank marks their rows, and an all-reduce finds the union. The host reads its
size only as backward ends, with all of that pass still queued on a GPU. A gradient that is already
there adds its rows that are not zero. Values never take a row away.

Any other use of the table, or a hook, may touch any row. That shows only when autograd hands the
gradient over, so the hosts tell each other at a barrier, and all tables then travel densely.

The gradient of a head that is tied to a table comes first, and that of the lookup last. Averages
add, so the head's is taken from autograd and sent at once, and the table then gets only rows.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ... import _torch
from ...planning.plan import Plan
from ...planning.profile import MOST_ROWS, by_rows
from ..comm.tables import RowReduce, TiedReduce, Union
from ..params.param import Param
from .launcher import Launcher

Tensor = torch.Tensor
_log = logging.getLogger("fusedcomm")
_OTHER_USES = "it is compiled, hooked, or used in a way that is neither a lookup nor a split head"
_SMALLEST_BYTES, _SMALLEST_ROW_BYTES = 128 << 10, 16  # Below, a union costs more than it saves.
_MISSES = 8  # After so many dense steps in a row, the plan is outdated.


@dataclass(eq=False)
class Lookup:
    """One lookup in a graph. Its node's hook keeps it alive."""

    ids: Tensor
    marked: bool = False  # Whether this backward's mask has its rows.


class Table:
    """Follows where the gradient of one table comes from."""

    def __init__(self, param: Param) -> None:
        self.param = param
        self.lookups: weakref.WeakSet[Lookup] = weakref.WeakSet()  # Those yet to be accumulated.
        self.head: Tensor | None = None  # The head's gradient, while it is on offer.
        self.other_use = False  # Whether this backward has given it anything but marked rows.
        self.kinds: Counter[str] = Counter()  # Of the observed steps: "rows", "tied" or "dense".
        self.seen: Tensor | None = None  # The rows looked up in the last of those,
        self._seeing: Tensor | None = None  # and in this one.
        self._had_head = self._masked = self._used = False
        self._task = -1  # The backward in which autograd is adding up these parts,
        self._parts: list[Lookup] = []
        self._first: _torch.Unchanged | None = None  # and the gradient of the first.

    def produced(self, lookup: Lookup, gradient: Tensor, observed: bool) -> None:
        """A lookup's node has made this."""
        if self._task != _torch.backward_id():
            self._restart_sum(_torch.backward_id())
        self._first = self._first or _torch.Unchanged(gradient)
        self._parts.append(lookup)
        if observed:
            self._seeing = self.new_mask() if self._seeing is None else self._seeing
            _mark(self._seeing, lookup.ids)

    def summed(self, gradient: Tensor | None) -> None:
        """Autograd is about to accumulate this. It has added every part into the first."""
        parts = self._parts if self._task == _torch.backward_id() else []
        if gradient is not None and self.head is not None and self._seeing is not None:
            # An observed step has left the head's part in.
            others = gradient.ne(self.head).any(1) & gradient.isfinite().all(1)
            self.other_use |= not parts or bool(others[self._seeing == 0].any())
        elif gradient is not None:
            plain = parts and self._first and self._first.holds_for(gradient, len(parts) - 1)
            self.other_use |= not plain or (self._masked and not all(p.marked for p in parts))
        self.other_use |= self.has_hooks()  # One may have removed itself when backward ends.
        for lookup in parts:  # A retained graph may bring it back, to a mask without its rows.
            lookup.marked = False
        self.lookups.difference_update(parts)
        self.head, self._used = None, True
        self._restart_sum(-1)

    def offer_head(self, gradient: Tensor) -> None:
        self.head, self._had_head = gradient, True

    def withdraw_head(self) -> Tensor | None:
        head, self.head = self.head, None
        return head

    def take_head(self) -> Tensor | None:
        """With all that the parameter has accumulated before, which is then zero."""
        head = self.withdraw_head()
        if head is not None and (earlier := self.param.parameter.grad) is not None:
            head = head + earlier
            earlier.zero_()
        return head

    def fill_mask(self, mask: Tensor, accumulated: bool) -> None:
        """If its `.grad` may have `accumulated` anything, those rows count too."""
        for lookup in self.lookups:
            _mark(mask, lookup.ids)
            lookup.marked = True
        if accumulated and (earlier := self.param.parameter.grad) is not None:
            mask.bitwise_or_(earlier.ne(0).any(1))
        self._masked = True

    def has_hooks(self) -> bool:
        """Of the program's own, which may edit any row."""
        parameter = self.param.parameter
        foreign = any(isinstance(key, int) for key in _torch.gradient_hooks(parameter))
        return foreign or len(_torch.accumulation_hooks(parameter) or ()) > 1

    def is_dense(self, tied: bool) -> bool:
        """Whether this backward may have touched any row. If `tied`, a head's part goes apart."""
        return self.other_use or self.has_hooks() or (self._had_head and not tied)

    def end_backward(self, observed: bool, syncing: bool) -> None:
        if observed and syncing and self._used:
            dense = self.is_dense(tied=True)
            self.kinds["dense" if dense else "tied" if self._had_head else "rows"] += 1
            self.seen = self._seeing
        for lookup in self.lookups:
            lookup.marked = False
        self._seeing, self.head = None if syncing else self._seeing, None
        self.other_use = self._had_head = self._masked = self._used = False

    def end_observing(self) -> None:
        self.kinds, self.seen = Counter(), None

    def new_mask(self) -> Tensor:
        return torch.zeros(self.param.shape[0], dtype=torch.uint8, device=self.param.device)

    def _restart_sum(self, task: int) -> None:
        self._task, self._parts, self._first = task, [], None


class Tables:
    """A model's tables that are large enough to travel by rows. See Note [Rows]."""

    def __init__(self, launcher: Launcher, params: list[Param], splits_heads: bool) -> None:
        self._launcher, self._queue, self._params = launcher, launcher.queue, params
        self._splits_heads = splits_heads
        shared = params if self._queue.session.peers.world > 1 else []
        self.all = {param: Table(param) for param in shared if _may_go_by_rows(param)}
        self.planned: dict[Param, bool] = {}  # Those that do, with whether each is tied.
        self._operations: list[RowReduce] = []
        self._union: Union | None = None
        self._headed: list[Param] = []  # Those whose head this backward has sent.
        self._misses = 0

    @property
    def outdated(self) -> bool:
        """The same on every rank."""
        return self._misses >= _MISSES

    def merge(self) -> dict[str, tuple[float, bool]]:
        """After the observed steps, on all ranks: by name, each share of rows and if it is tied."""
        tables = [each for each in self.all.values() if each.param.trainable]
        if not tables:
            return {}
        own = [each.kinds for each in tables]
        ranks = self._queue.barrier("the use of the embedding tables", own, gather=True).value
        mask = torch.cat([each.new_mask() if each.seen is None else each.seen for each in tables])
        self._queue.put(union := Union(self._queue.session, mask, [t.param for t in tables]))
        found = {}
        for table, kinds in zip(tables, zip(*ranks)):
            seen = sum(map(Counter, kinds), Counter[str]())
            share = union.rows[table.param].number / table.param.shape[0]
            rare = max(each.get("dense", 0) for each in kinds) <= 1 and seen.total() > seen["dense"]
            if rare and share <= MOST_ROWS and (self._splits_heads or not seen["tied"]):
                found[table.param.name] = share, bool(seen["tied"])
            else:
                why = "a step looks up most of it" if share > MOST_ROWS else _OTHER_USES
                _log.info("the table %s travels whole: %s", table.param.name, why)
            table.end_observing()
        return found

    def choose(self, plan: Plan | None) -> None:
        """Take up the tables of a new plan. `operation` then makes what reduces them."""
        named = {param.name: param for param in self.all if param.trainable}
        parameters, placements = (plan.parameters, plan.placements) if plan else ((), ())
        entries = [parameters[at] for at in by_rows(parameters, placements)]
        self.planned = {named[each.name]: each.tied for each in entries if each.name in named}
        self._operations, self._misses = [], 0

    def operation(self, params: list[Param], extra: int, split: bool) -> RowReduce:
        kind = TiedReduce if self.planned[params[0]] else RowReduce
        codec = self._launcher.wires.gradients(params[0])
        self._operations.append(made := kind(self._queue, params, codec, extra, split))
        return made

    def begin_backward(self) -> None:
        """Of one that sends. Inside fc.join, a rank that has run out could not follow."""
        self._union, self._headed = None, []
        if not self.planned or self._launcher.join.active:
            return
        heads = {p: self.all[p].take_head() for p, tied in self.planned.items() if tied}
        self._headed = [param for param, head in heads.items() if head is not None]
        params = list(self.planned)
        sizes = [param.shape[0] for param in params]
        mask = torch.zeros(sum(sizes), dtype=torch.uint8, device=params[0].device)
        for param, own in zip(params, mask.split(sizes)):
            self.all[param].fill_mask(own, accumulated=param not in self._headed)
        self._launcher.note_sent_ahead()
        self._union = Union(self._queue.session, mask, params)
        self._queue.put(self._union)
        for operation in self._operations:
            if isinstance(operation, TiedReduce):
                operation.send_head(heads[operation.params[0]])

    def before_last(self) -> None:
        """Tell the operations their rows. All gradients are there by now."""
        union, self._union = self._union, None
        if union is not None:
            dense = any(self.all[param].is_dense(tied) for param, tied in self.planned.items())
            if self._queue.barrier("the rows of the embedding tables", flag=dense).flagged:
                union = None
            self._misses = 0 if union else self._misses + 1
        for param in self._headed:
            if param.parameter.grad is None:  # No lookup has led to this loss.
                param.parameter.grad = torch.zeros_like(param.parameter)
        for operation in self._operations:
            operation.select(union)

    def end_backward(self, syncing: bool) -> None:
        for table in self.all.values():
            table.end_backward(self._launcher.recorder.recording, syncing)


def grouped(planned: dict[Param, bool], launcher: Launcher) -> Sequence[list[Param]]:
    """The members of each operation. A tied table has one of its own."""
    groups: dict[object, list[Param]] = {}
    for param, tied in planned.items():
        kind = param.dtype, param.placement, launcher.wires.gradients(param)
        groups.setdefault(param if tied else kind, []).append(param)
    return list(groups.values())


def _may_go_by_rows(param: Param) -> bool:
    if param.table is None or param.sparse or param.placement == "local" or len(param.shape) != 2:
        return False
    return param.nbytes >= max(_SMALLEST_BYTES, _SMALLEST_ROW_BYTES * param.shape[0])


def _mark(mask: Tensor, ids: Tensor) -> None:
    mask.index_fill_(0, ids.reshape(-1).long(), 1)
