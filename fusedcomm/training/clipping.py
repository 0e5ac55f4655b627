"""fc.clip_grad_norm_: torch's own clipping, in a call that all ranks are known to make."""

import torch

from .._torch import no_torch_function
from ..errors import FusedCommError
from .grads.calls import Norm
from .grads.proxy import own_norms
from .params.twins import parameters_of
from .state import TrainingState


@torch.no_grad()
def clip(
    training: TrainingState, max_norm: float, order: float, error_if_nonfinite: bool
) -> torch.Tensor:
    """Replicated gradients count once. Shards and local ones count on every rank."""
    grads = training.stepper.sharded_grads
    entries = grads.all_norms.entries
    apart = {
        id(p.parameter) for p in training.params if p.shard is not None or p.placement == "local"
    }
    parameters = list(parameters_of(training.model))
    alike = [g for each in parameters if id(each) not in apart and (g := each.grad) is not None]
    if not entries:
        norm = torch.nn.utils.get_total_norm(alike, order)
    else:
        if order <= 0:
            raise FusedCommError(f"norm_type: expected a positive number with shards, got {order}")
        with no_torch_function():
            norms = own_norms(Norm(alike, order, None)) if alike else []
            grads.follow_shards()
            label = f"the norm of fc.clip_grad_norm_ to {max_norm} in the {order:g}-norm"
            grads.all_norms.refresh(order, label)
            tabled = grads.all_norms.table.read(entries, order)
        norm = torch.linalg.vector_norm(torch.cat([tabled, *map(torch.atleast_1d, norms)]), order)
        wide = any(
            param.master_dtype in (torch.float64, torch.complex128) for param in training.params
        )
        norm = norm if wide else norm.float()
    if error_if_nonfinite and not norm.isfinite():
        raise FusedCommError(f"the norm of the gradients is {norm.item()}, so it cannot be clipped")
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
