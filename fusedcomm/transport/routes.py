"""The ways that a reduction or a gather can take: among all ranks at once, or in two levels.

Note [Levels]
Ranks form a table. Each row is an *inner* subgroup, such as a node, and each column an *outer* one.
A reduction is first scattered within the inner subgroup, so each byte crosses between the subgroups
on one rank alone. The rows of a buffer stand in column order, which makes each rank's share one
piece.

Note [Fences]
Each subgroup has an NCCL communicator of its own, and two that run on a GPU at once can deadlock.
Every stage of a transfer is launched on one stream, so ours never do. But the program may have
launched on the group's communicator from another stream, as SyncBatchNorm does. NCCL runs the
collectives of one communicator in the order of their launch. So a transfer's stages among subgroups
stand between two all-reduces of one number on the group's: what the program launched before is over
when they start, and what it launches later waits for their end.

On a mesh the program has more communicators, such as that of tensor parallelism, and every transfer
is fenced on those too. That is safe, but their collectives then wait for ours. With
NCCL_LAUNCH_ORDER_IMPLICIT=1 NCCL itself keeps all communicators in the order of their launches,
which by Note [Fixed points] is the same on every rank, and lets them overlap. Then nothing is
fenced.
"""

import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from .collective import Backend, Collective, Finish, Sequel, Subgroup

Tensor = torch.Tensor


class Route:
    """Straight among all ranks. Each method returns the first stage; `then` follows the last."""

    inner: Subgroup | None = None
    outer: Subgroup | None = None
    among: Subgroup | None = None  # The ranks that have one whole between them, if not all.
    copies = 1  # How many ranks have each shard,
    counts = True  # and whether this is the first of them.

    def __init__(self, rank: int, world: int) -> None:
        self.world = world
        self.members: Subgroup | None = None  # The ranks that take part, if not all.
        self._restricted: dict[Subgroup, Route] = {}
        self.shard, self.shards = rank, world
        self.order: Sequence[int] = range(world)  # Whose shard each row of a buffer is.
        self.place = rank  # This rank's row.

    def all_reduce(self, flat: Tensor) -> Collective:
        return Collective("all_reduce", flat, among=self.members)

    def reduce_scatter(self, out: Tensor, rows: Tensor) -> Collective:
        return Collective("reduce_scatter", out, rows, among=self.members)

    def all_gather(self, rows: Tensor) -> Collective:
        """In place."""
        return Collective("all_gather", rows[self.place], rows, among=self.members)

    def share(self, rows: Tensor) -> Tensor:
        """The rows for which this rank's outer subgroup answers."""
        return rows if self.inner is None else rows.chunk(self.inner.size)[self.inner.own]

    def within(self, rows: Tensor, then: Sequel) -> Collective:
        """Reduce-scatter within the inner subgroup, into `share(rows)`."""
        assert self.inner is not None
        shares = rows.view(self.inner.size, -1)
        return Collective(
            "reduce_scatter", shares[self.inner.own], shares, among=self.inner, sequel=then
        )

    def exchange(self, rows: Tensor, received: Tensor, then: Sequel) -> Collective:
        """Each rank of the outer subgroup, or of all, gets its own row from each."""
        splits = [rows.shape[1]] * len(rows)
        return Collective(
            "all_to_all", rows.view(-1), received.view(-1), splits=(splits, splits),
            among=self.outer or self.members, sequel=then,
        )  # fmt: skip

    @property
    def subgroups(self) -> list[Subgroup]:
        """Those that have to be formed before it is taken."""
        return [each for each in (self.members, self.inner, self.outer) if each is not None]

    def restricted(self, members: Subgroup) -> "Route":
        """The same way among only these ranks, as far as they make a table."""
        if (route := self._restricted.get(members)) is None:
            route = self._restricted[members] = self._among_few(members)
            route._renumber(members)
        return route

    def _among_few(self, members: Subgroup) -> "Route":
        """With the members counted from 0."""
        return Route(members.own, members.size)

    def _renumber(self, members: Subgroup) -> None:
        def renumbered(subgroup: Subgroup) -> Subgroup:
            return subgroup._replace(ranks=tuple(members.ranks[at] for at in subgroup.ranks))

        self.members, self.among = members, renumbered(self.among) if self.among else members
        if self.inner and self.outer:
            self.inner, self.outer = renumbered(self.inner), renumbered(self.outer)


class TwoLevels(Route):
    """See Note [Levels]. A buffer for `all_reduce` must divide by the number of ranks."""

    inner: Subgroup
    outer: Subgroup

    def __init__(self, rank: int, table: Sequence[Sequence[int]]) -> None:
        super().__init__(rank, sum(map(len, table)))
        self.inner, self.outer = subgroups_of(rank, table)
        self.order = [each for column in zip(*table) for each in column]
        self.place = self.order.index(rank)
        self._table = table

    def all_reduce(self, flat: Tensor) -> Collective:
        across = Collective(
            "all_reduce", self.share(flat), among=self.outer, sequel=lambda: self._spread(flat)
        )
        return self.within(flat, lambda: across)

    def reduce_scatter(self, out: Tensor, rows: Tensor) -> Collective:
        across = Collective("reduce_scatter", out, self.share(rows), among=self.outer)
        return self.within(rows, lambda: across)

    def all_gather(self, rows: Tensor) -> Collective:
        return Collective(
            "all_gather", rows[self.place], self.share(rows), among=self.outer,
            sequel=lambda: self._spread(rows),
        )  # fmt: skip

    def _among_few(self, members: Subgroup) -> Route:
        table = _rows_of(members, self._table)
        has_levels = 1 < len(table) < members.size
        return TwoLevels(members.own, table) if has_levels else super()._among_few(members)

    def _spread(self, rows: Tensor) -> Collective:
        shares = rows.view(self.inner.size, -1)
        return Collective("all_gather", shares[self.inner.own], shares, among=self.inner)


class Replicas(Route):
    """Each inner subgroup has all the shards, and each outer subgroup the copies of one."""

    inner: Subgroup
    outer: Subgroup

    def __init__(self, rank: int, world: int, shards: int) -> None:
        super().__init__(rank, world)
        self.inner, self.outer = subgroups_of(rank, consecutive(world, shards))
        self.among, self.copies, self.counts = self.inner, self.outer.size, not self.outer.own
        self.shard = self.place = self.inner.own
        self.shards, self.order = shards, range(shards)

    def reduce_scatter(self, out: Tensor, rows: Tensor) -> Collective:
        across = Collective("all_reduce", out, among=self.outer)
        return Collective("reduce_scatter", out, rows, among=self.inner, sequel=lambda: across)

    def all_gather(self, rows: Tensor) -> Collective:
        return Collective("all_gather", rows[self.place], rows, among=self.inner)

    def _among_few(self, members: Subgroup) -> Route:
        table = _rows_of(members, consecutive(self.world, self.shards))
        if len(table) == 1:
            return super()._among_few(members)
        return Replicas(members.own, members.size, len(table[0]))


class Routes(NamedTuple):
    replicated: Route
    sharded: Route

    def restricted(self, members: Subgroup | None) -> "Routes":
        return self if members is None else Routes(*(each.restricted(members) for each in self))


def _rows_of(members: Subgroup, table: Sequence[Sequence[int]]) -> list[list[int]]:
    """The members in each row of the table, counted from 0. If those are unequal, all in one."""
    numbers = {rank: at for at, rank in enumerate(members.ranks)}
    rows = [own for row in table if (own := [numbers[rank] for rank in row if rank in numbers])]
    return rows if len(set(map(len, rows))) == 1 else [list(range(members.size))]


def is_order_implicit() -> bool:
    """Whether NCCL orders its communicators by itself. See Note [Fences]."""
    return os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"


def consecutive(world: int, size: int) -> list[list[int]]:
    return [list(range(first, min(first + size, world))) for first in range(0, world, size)]


def grouped(nodes: Sequence[Hashable]) -> list[list[int]]:
    """The ranks of each node, given the node of each rank."""
    table: dict[Hashable, list[int]] = {}
    for rank, node in enumerate(nodes):
        table.setdefault(node, []).append(rank)
    return list(table.values())


def subgroups_of(rank: int, table: Sequence[Sequence[int]]) -> tuple[Subgroup, Subgroup]:
    members = next(each for each in table if rank in each)
    column = [each[members.index(rank)] for each in table]
    return Subgroup(tuple(members), members.index(rank)), Subgroup(
        tuple(column), column.index(rank)
    )


class StagedBackend:
    """A backend that also carries collectives which have a sequel, or are among a subgroup.

    A later stage starts when the one before it finishes, perhaps on another thread. So it is paired
    with the other ranks' by the `turn` that the first stage drew.
    """

    def __init__(
        self,
        whole: Backend,
        of_subgroup: Callable[[Subgroup], Backend] | None = None,
        beside: Sequence[Backend] = (),
    ) -> None:
        """`beside` are those of the program's other communicators, the busiest first."""
        self.on_stream = whole.on_stream
        self._whole, self._of_subgroup = whole, of_subgroup
        fenced = self.on_stream and not is_order_implicit()  # See Note [Fences].
        self._beside, self._all = ([*beside], [*beside, whole]) if fenced else ([], [])
        self._turns = itertools.count()
        self._token: Tensor | None = None

    def start(self, collective: Collective) -> Finish:
        fences = self._beside if collective.among is None else self._all
        if collective.sequel is None and collective.among is None and not fences:
            return self._whole.start(collective)
        turn = next(self._turns)
        self._fence(fences, collective.local.device)
        arrive = self._start(collective._replace(turn=(turn, 0)))

        def finish() -> None:
            arrive()
            stage = collective
            for number in itertools.count(1):
                if stage.sequel is None or (following := stage.sequel()) is None:
                    break
                stage = following._replace(mark=collective.mark, turn=(turn, number))
                self._start(stage)()
            self._fence(fences[::-1], collective.local.device)

        return finish

    def _fence(self, backends: list[Backend], device: torch.device) -> None:
        for backend in backends:
            if self._token is None:
                self._token = torch.zeros(1, dtype=torch.int32, device=device)
            backend.start(Collective("all_reduce", self._token))()

    def _start(self, stage: Collective) -> Finish:
        if stage.among is None:
            return self._whole.start(stage)
        assert self._of_subgroup is not None
        return self._of_subgroup(stage.among).start(stage)
