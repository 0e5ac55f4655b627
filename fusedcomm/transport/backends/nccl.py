"""Collectives over NCCL, on the caller's communicator.

Starting one makes NCCL's stream wait for the current stream; finishing it makes the current stream
wait for NCCL's. The host waits for neither, unless TORCH_NCCL_BLOCKING_WAIT is set. An inline
backend runs on the current stream itself, and never blocks the host. With that variable, torch 2.15
would make it, so there it takes NCCL's stream and waits as DDP does, for the collective's future.
"""

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ..collective import NATIVE, Collective, Finish, combine

_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"
_launched: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


def launched_on(group: "dist.ProcessGroup") -> int:
    """How many of its collectives are ours. Each is counted just before torch counts it."""
    return _launched.get(group, 0)


class NcclBackend:
    on_stream = True

    def __init__(self, group: "dist.ProcessGroup", inline: bool = False) -> None:
        self._group = group
        self._inline = inline
        blocking = any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT)
        self._async = blocking or not inline

    def start(self, collective: Collective) -> Finish:
        kind, local, rows, op, root, _, splits, *_ = collective = collective.plain()
        if local.dtype not in NATIVE:
            return self._reduce_gathered(collective)
        group, waited = self._group, self._async
        reduction = getattr(dist.ReduceOp, op.upper())
        works: list[Any] = []
        _launched[group] = launched_on(group) + (2 if kind == "push_pull" else 1)
        # A subgroup's group is not registered with torch, which would hide an error behind its own
        # failure to describe a group that is passed by keyword.
        if kind == "all_reduce":
            works.append(dist.all_reduce(local, reduction, group, waited))
        elif rows is None:
            common: dict[str, Any] = {"group": group, "async_op": waited}
            if kind == "push_pull":
                works.append(dist.reduce(local, op=reduction, group_dst=root, **common))
            works.append(dist.broadcast(local, group_src=root, **common))
        elif kind == "all_to_all":
            sent, received = map(list, splits)
            works.append(dist.all_to_all_single(rows, local, received, sent, group, waited))
        elif kind == "all_gather":
            gather = _either("all_gather_single", "all_gather_into_tensor")
            works.append(gather(rows.view(-1), local, group, waited))
        else:
            scatter = _either("reduce_scatter_single", "reduce_scatter_tensor")
            works.append(scatter(local, rows.view(-1), reduction, group, waited))

        def finish() -> None:
            for work in works if waited else ():
                (work.get_future() if self._inline else work).wait()

        return finish

    def _reduce_gathered(self, collective: Collective) -> Finish:
        """NCCL cannot reduce int16, fp8 and the like: gather their bytes, and reduce here."""
        _, local, rows, op, *_ = collective
        world, rank = self._group.size(), self._group.rank()
        own = local if rows is None else rows.view(-1)
        gathered = torch.empty(world, own.numel(), dtype=own.dtype, device=own.device)
        arrive = self.start(Collective("all_gather", own, gathered))

        def finish() -> None:
            arrive()
            parts = (
                gathered if rows is None else gathered.view(world, world, -1)[:, rank]
            ).unbind()
            if world == 1:
                local.copy_(parts[0])
            else:
                combine(parts[:-1], parts[-1], op, local)

        return finish


def _either(name: str, before_torch_2_13: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, before_torch_2_13)
