"""Averages sparse gradients, as of `nn.Embedding(sparse=True)`, when backward ends.

The ranks gather the ids of their rows, and all-reduce the values of the union. The host waits for
the ids, as torch's own sparse operators do.
"""

from itertools import accumulate

import torch

from ...runtime.program_order import ProgramOrderQueue
from ...runtime.work import Work
from ...transport.collective import Collective
from ..params.param import Param

Tensor = torch.Tensor


def average(queue: ProgramOrderQueue, params: list[Param]) -> None:
    """All ranks call it. A gradient that is dense on any rank comes out dense on all."""
    gradients = [param.parameter.grad for param in params]
    own = [g if g is None else (g if g.is_sparse else g.to_sparse(1)).coalesce() for g in gradients]
    # The tables' rows count on from 1, since a rank that has run out of batches sends zeros.
    starts = list(accumulate((param.shape[0] for param in params), initial=1))
    ids = [g.indices()[0] + start for g, start in zip(own, starts) if g is not None]
    kinds = [g if g is None else g.is_sparse for g in gradients]
    answer = queue.barrier("the sparse gradients", [sum(map(len, ids)), kinds], gather=True)
    counts, everyone = zip(*filter(None, answer.value))
    union = _union(queue, ids, max(counts), params[0].device)
    bounds = torch.searchsorted(union, union.new_tensor(starts)).tolist()

    by_dtype: dict[torch.dtype, dict[Param, Tensor]] = {}
    for at, param in enumerate(params):
        if any(each[at] is not None for each in everyone):
            rows = union[bounds[at] : bounds[at + 1]] - starts[at]
            by_dtype.setdefault(param.dtype, {})[param] = rows
    place = {param: at for at, param in enumerate(params)}
    for dtype, tables in by_dtype.items():
        sizes = [len(rows) * param.shape[1] for param, rows in tables.items()]
        flat = torch.zeros(sum(sizes), dtype=dtype, device=params[0].device)
        parts = [part.view(-1, p.shape[1]) for p, part in zip(tables, flat.split(sizes))]
        for (param, rows), part in zip(tables.items(), parts):
            if (gradient := own[place[param]]) is not None:
                part[torch.searchsorted(rows, gradient.indices()[0])] = gradient.values()
        flat.div_(queue.session.peers.world)
        if len(flat):
            queue.start(Collective("all_reduce", flat), "the sparse gradients")()
        for (param, rows), part in zip(tables.items(), parts):
            result = torch.sparse_coo_tensor(
                rows[None], part, param.shape, is_coalesced=True, check_invariants=False
            )
            is_dense = any(each[place[param]] is False for each in everyone)
            param.parameter.grad = result.to_dense() if is_dense else result


def _union(queue: ProgramOrderQueue, ids: list[Tensor], most: int, device: torch.device) -> Tensor:
    """Of all ranks' ids, sorted. It may begin with a zero, which pads."""
    own = torch.zeros(max(most, 1), dtype=torch.int64, device=device)
    if ids:
        torch.cat(ids, out=own[: sum(map(len, ids))])
    rows = own.new_empty(queue.session.peers.world, len(own))
    queue.start(Collective("all_gather", own, rows), "the ids of the sparse gradients")()
    if isinstance(queue.last, Work):
        queue.last.wait_complete()  # Under a deadline, which `unique` would not have.
    union: Tensor = torch.unique(rows)
    return union
