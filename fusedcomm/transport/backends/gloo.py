"""Collectives over gloo.

gloo's own reduce-scatter is a whole all-reduce, its all-gather copies twice, and its min and max
drop NaN. So most collectives here are made of sends and receives, which move only what they must.

Note [Few connections]
Up to MESH_RANKS, every rank sends straight to every other. In a larger group a rank is connected
only to its `neighbours`, and the same bytes travel in log(n) rounds. An all-to-all has data for
each rank, so it connects to the rest when it first needs them.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import torch
import torch.distributed as dist

from ...buffers import pages
from ..collective import NATIVE, Collective, Finish, Kind, Subgroup, combine
from ..peers import distances
from .gloo_groups import MESH_RANKS, is_connected, reaching

# High, to stay clear of the tags of users who share the group.
_FIRST_TAG = 1 << 30
# Up to here, two ranks swap whole buffers: the same bytes as a ring, in one trip instead of many.
_SWAP_BYTES = 8 << 20
_SPARES, _SPARE_BYTES = 4, 4 << 20
# A marked broadcast goes by sends while the root has no more than this to send in all.
_FAN_OUT_BYTES = 32 << 20
_KINDS = get_args(Kind)
FILLS_ROWS = ("all_gather", "all_to_all")


class GlooBackend:
    """Each collective is a generator: it posts its first messages, yields, and then completes."""

    on_stream = False

    def __init__(self, group: Any, subgroup: Subgroup | None = None) -> None:
        """`group` is a ProcessGroup or a bare ProcessGroupGloo. Its timeout bounds every wait.

        A `subgroup` has no broadcast, and its ranks count from 0.
        """
        self._group, self._subgroup = group, subgroup
        self._ranks: Sequence[int] = range(group.size()) if subgroup is None else subgroup.ranks
        self._rank: int = group.rank() if subgroup is None else subgroup.own
        self._world = len(self._ranks)
        self._others = [(self._rank + step) % self._world for step in range(1, self._world)]
        self._numbers = itertools.count()
        self._spare: deque[torch.Tensor] = deque(maxlen=_SPARES)
        self._relays = self._world > MESH_RANKS  # See Note [Few connections].

    def start(self, collective: Collective) -> Finish:
        collective = collective.plain()
        steps = self._on_host(collective) if collective.local.is_cpu else self._staged(collective)
        next(steps)
        return lambda: next(steps, None)

    def _on_host(self, collective: Collective) -> Iterator[None]:
        kind, local, rows, op, root, mark, splits, _, _, turn = collective
        # Ranks that are out of step get other tags, and time out. With one tag they would mix their
        # data, and gloo would abort the process over a message that is too long.
        size = 0 if kind == "all_to_all" else local.nbytes
        traits = turn or next(self._numbers), _KINDS.index(kind), size, mark
        tag = _FIRST_TAG + 2 * (hash(traits) % (1 << 29))
        if kind == "broadcast" and mark and self._relays and local.nbytes <= _FAN_OUT_BYTES:
            return self._down_a_tree(local, root, tag)
        if kind == "broadcast" and mark and local.nbytes * len(self._others) <= _FAN_OUT_BYTES:
            if self._rank == root:
                return self._wait(self._post({}, dict.fromkeys(self._others, local), tag))
            return self._wait(self._post({root: local}, {}, tag))
        if kind == "broadcast":
            return self._wait([self._group.broadcast(local, root)])
        if kind == "push_pull":
            return self._push_pull(local, op, root, tag)
        if kind == "all_reduce":
            return self._all_reduce(local, op, tag)
        assert rows is not None
        if kind == "all_to_all":
            sent, received = local.split_with_sizes(splits[0]), rows.split_with_sizes(splits[1])
            return self._all_to_all(sent, received, tag)
        if kind == "all_gather":
            return self._all_gather(local, rows.unbind(), tag)
        return self._reduce_scatter(local, rows.unbind(), op, tag)

    def _staged(self, collective: Collective) -> Iterator[None]:
        """A GPU's tensors go by way of the host. Each copy blocks until it is done."""
        kind, local, rows, *_ = collective
        if rows is None:
            host = collective._replace(local=local.cpu())
        elif kind in FILLS_ROWS:
            empty = torch.empty(rows.shape, dtype=rows.dtype, device="cpu")
            host = collective._replace(local=local.cpu(), rows=empty)
        else:
            empty = torch.empty(local.shape, dtype=local.dtype, device="cpu")
            host = collective._replace(local=empty, rows=rows.cpu())
        yield from self._on_host(host)
        if kind in FILLS_ROWS:
            assert rows is not None and host.rows is not None
            rows.copy_(host.rows)
        else:
            local.copy_(host.local)

    def _all_reduce(self, local: torch.Tensor, op: str, tag: int) -> Iterator[None]:
        # Only a sum is sure to give the same bits in either order: min(0.0, -0.0) does not.
        if self._world == 2 and op == "sum" and local.nbytes <= _SWAP_BYTES:
            yield from self._swap(local, tag)
        elif (
            self._subgroup is None
            and local.dtype in NATIVE
            and (op == "sum" or not local.is_floating_point())
        ):
            reduction = getattr(dist.ReduceOp, op.upper())
            yield from self._wait([self._group.allreduce([local], reduction)])
        else:
            shards = local.tensor_split(self._world)
            yield from self._reduce_scatter(shards[self._rank], shards, op, tag)
            for _ in self._all_gather(shards[self._rank], shards, tag + 1):
                pass

    def _swap(self, local: torch.Tensor, tag: int) -> Iterator[None]:
        """Memory to receive in is used again: faulting fresh pages in takes as long as sending."""
        try:
            room = self._spare.pop()
        except IndexError:
            room = None
        if room is None or room.nbytes < local.nbytes:
            with torch.inference_mode(False):
                room = torch.empty(local.nbytes, dtype=torch.uint8, device="cpu")
        received, [peer] = room[: local.nbytes].view(local.dtype), self._others
        yield from self._wait(self._post({peer: received}, {peer: local}, tag))
        combine([received], local, "sum", local)
        if room.nbytes <= _SPARE_BYTES:
            self._spare.append(room)

    def _reduce_scatter(
        self, out: torch.Tensor, shards: tuple[torch.Tensor, ...], op: str, tag: int
    ) -> Iterator[None]:
        if self._relays:
            return (yield from self._reduce_in_rounds(out, shards, op, tag))
        received = {peer: pages.empty_like(out) for peer in self._others}
        yield from self._wait(self._post(received, {p: shards[p] for p in self._others}, tag))
        combine(list(received.values()), shards[self._rank], op, out)

    def _all_gather(
        self, own: torch.Tensor, shards: tuple[torch.Tensor, ...], tag: int
    ) -> Iterator[None]:
        if self._relays:
            return (yield from self._gather_in_rounds(own, shards, tag))
        works = self._post(
            {peer: shards[peer] for peer in self._others}, dict.fromkeys(self._others, own), tag
        )
        if shards[self._rank].data_ptr() != own.data_ptr():
            shards[self._rank].copy_(own)
        yield from self._wait(works)

    def _all_to_all(
        self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], tag: int
    ) -> Iterator[None]:
        others = [peer for peer in self._others if sent[peer].numel() or received[peer].numel()]
        messages = {p: received[p] for p in others}, {p: sent[p] for p in others}
        others = [self._ranks[peer] for peer in others]
        if not (connected := is_connected(self._group, others)):
            yield  # Connecting waits for the peers, which a start must not.
        works = reaching(self._group, others, lambda: self._post(*messages, tag))
        received[self._rank].copy_(sent[self._rank])
        yield from self._wait(works, first=connected)

    def _push_pull(self, local: torch.Tensor, op: str, owner: int, tag: int) -> Iterator[None]:
        if self._relays:
            return (yield from self._up_and_down_a_tree(local, op, owner, tag))
        if self._rank != owner:
            # One buffer serves both ways: the owner answers only when it has all of ours.
            pull = self._post({owner: local}, {}, tag + 1)
            yield from self._wait(self._post({}, {owner: local}, tag) + pull)
            return
        received = {peer: torch.empty_like(local) for peer in self._others}
        yield from self._wait(self._post(received, {}, tag))
        combine(list(received.values()), local, op, local)
        for work in self._post({}, dict.fromkeys(self._others, local), tag + 1):
            work.wait()

    def _reduce_in_rounds(
        self, out: torch.Tensor, shards: tuple[torch.Tensor, ...], op: str, tag: int
    ) -> Iterator[None]:
        """`parts[i]` is for the rank i places on. Each round hands on the far end of the list."""
        parts = [*shards[self._rank :], *shards[: self._rank]]
        for number, step in enumerate(reversed(distances(self._world))):
            parts, passed = parts[:step], parts[step:]
            received = [torch.empty_like(part) for part in parts[: len(passed)]]
            yield from self._wait(self._shift(received, passed, step, tag), first=not number)
            for at, part in enumerate(received):
                total = out if step == 1 else part
                combine([part], parts[at], op, total)
                parts[at] = total

    def _gather_in_rounds(
        self, own: torch.Tensor, shards: tuple[torch.Tensor, ...], tag: int
    ) -> Iterator[None]:
        parts = [*shards[self._rank :], *shards[: self._rank]]
        if parts[0].data_ptr() != own.data_ptr():
            parts[0].copy_(own)
        for step in distances(self._world):
            wanted = parts[step : 2 * step]
            works = self._shift(wanted, parts[: len(wanted)], -step, tag)
            yield from self._wait(works, first=step == 1)

    def _shift(
        self, receives: list[torch.Tensor], sends: list[torch.Tensor], step: int, tag: int
    ) -> list[Any]:
        """Send to the rank `step` places on. Messages of one tag and peer arrive in order."""
        source, target = (self._ranks[(self._rank + way) % self._world] for way in (-step, step))
        works = [self._group.recv([into], source, tag) for into in receives if into.numel()]
        return works + [self._group.send([out], target, tag) for out in sends if out.numel()]

    def _tree(self, root: int) -> tuple[list[int], list[int]]:
        """This rank's parent, unless it is the root, and its children."""
        rank, world = self._rank, self._world
        place, steps = (rank - root) % world, distances(world)
        parent = [(rank - step) % world for step in steps if step <= place][-1:]
        return parent, [(rank + step) % world for step in steps if place < step < world - place]

    def _down_a_tree(self, local: torch.Tensor, root: int, tag: int) -> Iterator[None]:
        parent, children = self._tree(root)
        if parent:
            yield from self._wait(self._post({parent[0]: local}, {}, tag))
        yield from self._wait(self._post({}, dict.fromkeys(children, local), tag), not parent)

    def _up_and_down_a_tree(
        self, local: torch.Tensor, op: str, root: int, tag: int
    ) -> Iterator[None]:
        parent, children = self._tree(root)
        received = {child: torch.empty_like(local) for child in children}
        yield from self._wait(self._post(received, {}, tag))
        if received:
            combine(list(received.values()), local, op, local)
        yield from self._wait(self._post({}, dict.fromkeys(parent, local), tag), first=False)
        for _ in self._down_a_tree(local, root, tag + 1):
            pass

    def _post(
        self, receives: Mapping[int, torch.Tensor], sends: Mapping[int, torch.Tensor], tag: int
    ) -> list[Any]:
        """Receives go first: their notice to the peer must not queue behind our own data."""
        group, ranks = self._group, self._ranks
        works = [group.recv([into], ranks[p], tag) for p, into in receives.items() if into.numel()]
        return works + [group.send([out], ranks[p], tag) for p, out in sends.items() if out.numel()]

    @staticmethod
    def _wait(works: list[Any], first: bool = True) -> Iterator[None]:
        if first:
            yield
        for work in works:
            work.wait()
