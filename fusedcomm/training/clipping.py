"""Clips gradients by their norm over all ranks, wherever they lie."""

import math

import torch

from .._torch import unguarded
from ..errors import FusedCommError
from .parallel import Parallel


@torch.no_grad()
def clip(
    parallel: Parallel, max_norm: float, order: float, error_if_nonfinite: bool
) -> torch.Tensor:
    """Replicated gradients count once. Shards and local ones count on every rank."""
    scattered, device = parallel.stepper.scattered, parallel.device
    spread = [p for p in parallel.params if p.shard is not None or p.placement == "local"]
    if spread and order <= 0:
        raise FusedCommError(f"norm_type: expected a positive number with shards, got {order}")
    if spread:
        parallel.runner.joining.announce("clipping", max_norm, order, always=True)
    if parallel.pending.any:
        parallel.notices.lose_overlap("clipping needs every gradient before the step")
    # Once a gradient is in the program's hands it can change unseen, through `.data`.
    stats: list[torch.Tensor] = []
    parallel.pending.synchronize(stats if order == 2 and parallel.pending.untouched() else None)

    apart = {id(param.parameter) for param in spread}
    local = [param.parameter for param in spread if param.placement == "local"]
    with unguarded():
        alike = [
            p for p in parallel.model.parameters() if id(p) not in apart and p.grad is not None
        ]
    if stats and alike:
        norm = torch.stack(stats)[:, 0].sum().sqrt()
        norm = norm.to(torch.promote_types(_gradients(alike)[0].real.dtype, torch.float32))
    elif alike or not spread:
        norm = torch.nn.utils.get_total_norm(_gradients(alike), order)
    else:
        norm = torch.zeros((), device=device)

    scattered.measures, squares = True, scattered.squares
    with scattered.plain() as gradients:
        if spread:
            known = squares is not None and order == 2
            own = _norm(_gradients(local) + ([] if known else gradients), order, device)
            own = own if squares is None or not known else (own**2 + squares).sqrt()
            # A gather, since NCCL's max would drop a NaN.
            label = f"the norm of fc.clip_grad_norm_ to {max_norm} in the {order:g}-norm"
            everyone = parallel.shards.gather(own.view(1), label)
            norms = torch.cat([everyone.view(-1), norm.to(device, torch.float64).view(1)])
            total = norms.max() if math.isinf(order) else (norms**order).sum() ** (1 / order)
            dtypes = {each.dtype for each in (*gradients, *_gradients(alike + local))}
            norm = total if dtypes & {torch.float64, torch.complex128} else total.float()
        if error_if_nonfinite and not norm.isfinite():
            raise FusedCommError(
                f"the norm of the gradients is {norm.item()}, so it cannot be clipped"
            )
        shards = [param.shard for param in scattered.gradients if param.shard is not None]
        with unguarded():
            torch.nn.utils.clip_grads_with_norm_(alike + local + shards, max_norm, norm)
    return norm


def _gradients(parameters: list[torch.nn.Parameter]) -> list[torch.Tensor]:
    with unguarded():
        return [gradient for each in parameters if (gradient := each.grad) is not None]


def _norm(gradients: list[torch.Tensor], order: float, device: torch.device) -> torch.Tensor:
    if not gradients:
        return torch.zeros((), dtype=torch.float64, device=device)
    wide = [each.float() if each.dtype.itemsize == 2 else each for each in gradients]
    return torch.nn.utils.get_total_norm(wide, order).to(device, torch.float64)
