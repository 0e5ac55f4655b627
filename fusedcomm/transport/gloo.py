"""Collectives over gloo.

gloo's own reduce-scatter is a whole all-reduce, its all-gather copies twice, and its min and max
drop NaN. So most collectives here are made of sends and receives, which move only what they must.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, get_args

import torch
import torch.distributed as dist

from .collective import NATIVE, Collective, Finish, Kind, combine
from .peers import Peers

# High, to stay clear of the tags of users who share the group.
_FIRST_TAG = 1 << 30
_UNUSED_TAG = _FIRST_TAG - 1
# Up to here, two ranks swap whole buffers: the same bytes as a ring, in one trip instead of many.
_SWAP_BYTES = 8 << 20
# A marked broadcast goes by sends while the root has no more than this to send in all.
_FAN_OUT_BYTES = 32 << 20
_KINDS = get_args(Kind)
FILLS_ROWS = ("all_gather", "all_to_all")


class GlooWire:
    """Each collective is a generator: it posts its first messages, yields, and then completes."""

    on_stream = False

    def __init__(self, group: Any) -> None:
        """`group` is a ProcessGroup or a bare ProcessGroupGloo. Its timeout bounds every wait."""
        self._group = group
        self._rank: int = group.rank()
        self._world: int = group.size()
        self._others = [(self._rank + step) % self._world for step in range(1, self._world)]
        self._numbers = itertools.count()

    def start(self, collective: Collective) -> Finish:
        collective = collective.plain()
        steps = self._on_host(collective) if collective.local.is_cpu else self._staged(collective)
        next(steps)
        return lambda: next(steps, None)

    def _on_host(self, collective: Collective) -> Iterator[None]:
        kind, local, rows, op, root, mark, splits = collective
        # Ranks that are out of step get other tags, and time out. With one tag they would mix their
        # data, and gloo would abort the process over a message that is too long.
        size = 0 if kind == "all_to_all" else local.nbytes
        traits = next(self._numbers), _KINDS.index(kind), size, mark
        tag = _FIRST_TAG + 2 * (hash(traits) % (1 << 29))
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
            yield from self._reduce_scatter(local, (local, local), op, tag)
        elif local.dtype in NATIVE and (op == "sum" or not local.is_floating_point()):
            reduction = getattr(dist.ReduceOp, op.upper())
            yield from self._wait([self._group.allreduce([local], reduction)])
        else:
            shards = local.tensor_split(self._world)
            yield from self._reduce_scatter(shards[self._rank], shards, op, tag)
            for _ in self._all_gather(shards[self._rank], shards, tag + 1):
                pass

    def _reduce_scatter(
        self, out: torch.Tensor, shards: tuple[torch.Tensor, ...], op: str, tag: int
    ) -> Iterator[None]:
        received = {peer: torch.empty_like(out) for peer in self._others}
        yield from self._wait(self._post(received, {p: shards[p] for p in self._others}, tag))
        combine(list(received.values()), shards[self._rank], op, out)

    def _all_gather(
        self, own: torch.Tensor, shards: tuple[torch.Tensor, ...], tag: int
    ) -> Iterator[None]:
        works = self._post(
            {peer: shards[peer] for peer in self._others}, dict.fromkeys(self._others, own), tag
        )
        if shards[self._rank].data_ptr() != own.data_ptr():
            shards[self._rank].copy_(own)
        yield from self._wait(works)

    def _all_to_all(
        self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], tag: int
    ) -> Iterator[None]:
        others = self._others
        works = self._post({p: received[p] for p in others}, {p: sent[p] for p in others}, tag)
        received[self._rank].copy_(sent[self._rank])
        yield from self._wait(works)

    def _push_pull(self, local: torch.Tensor, op: str, owner: int, tag: int) -> Iterator[None]:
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

    def _post(
        self, receives: Mapping[int, torch.Tensor], sends: Mapping[int, torch.Tensor], tag: int
    ) -> list[Any]:
        """Receives go first: their notice to the peer must not queue behind our own data."""
        group = self._group
        works = [group.recv([into], peer, tag) for peer, into in receives.items() if into.numel()]
        return works + [group.send([out], peer, tag) for peer, out in sends.items() if out.numel()]

    @staticmethod
    def _wait(works: list[Any]) -> Iterator[None]:
        yield
        for work in works:
            work.wait()


def private_group(store: Any, name: str, peers: Peers, timeout: float) -> Any:
    """Connect a gloo group that torch.distributed does not know of.

    Only its members take part in making it, and `destroy_process_group` leaves it alone.
    """
    own = dist.PrefixStore(name, store)
    with _polite_threads():
        return dist.ProcessGroupGloo(own, peers.rank, peers.world, timedelta(seconds=timeout))


@contextlib.contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started in this block do not preempt another when they wake.

    On a busy core, gloo's socket thread preempts the very thread that holds the lock it needs, and
    then spins for the rest of its time slice.
    """
    changed = False
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:  # 0 is this thread, not the process.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def abort(group: Any) -> None:
    """Close a private group's connections, which ends every wait on it, here and at the peers.

    gloo has no call for this, but does it when a receive times out.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))
