"""Moves parameters, with their gradients and optimizer state, from one placement to another.

All ranks call these together, after a barrier, with nothing deferred, under `no_torch_function`.
"""

from collections.abc import Mapping

from ..errors import InputError
from ..optimizers import tensors_of
from .comm.sharing import share
from .optim.step import Stepper
from .params import handover, unsharded
from .params.collect import flaw
from .params.param import READY, Param


def unshard(
    stepper: Stepper, params: list[Param], keep_shards: bool = False, state_on_cpu: bool = False
) -> None:
    """All-gather their weights, and unless `keep_shards` their gradients and optimizer state."""
    grads, shards = stepper.sharded_grads, stepper.shards
    grads.follow_shards()
    for sharded in stepper.sharded.values():
        sharded.refresh()
    for param in params:
        if param.is_freed:
            param.parameter.data = shards.unshard(param)
        if param.narrowed and (unsent := param.parameter.grad) is not None:
            param.parameter.grad = unsent.to(param.master_dtype)
        param.become(READY)
        if keep_shards:
            continue
        if param.grad_sharded:
            gradient = shards.unshard(param, grads.gradients[param])
            unsent = param.parameter.grad  # As under no_sync.
            grads.zero([param], set_to_none=True)
            param.parameter.grad = gradient if unsent is None else gradient.add_(unsent)
        for sharded in stepper.sharded.values():
            sharded.restore(param, state_on_cpu)
        shards.remove(param)


def hand_over(stepper: Stepper, params: list[Param]) -> None:
    """Leave their shards with the parameters. Their optimizer state becomes whole, on the CPU."""
    grads = stepper.sharded_grads
    grads.follow_shards()
    for sharded in stepper.sharded.values():
        sharded.refresh()
    for param in params:
        gradient = grads.gradients.get(param)
        if (unsent := param.parameter.grad) is not None:  # As under no_sync.
            unsent = unsent.to(param.master_dtype)
        grads.zero([param], set_to_none=True)
        param.compute_in(param.master_dtype)
        unsharded.empty_out(param)
        param.parameter.grad = unsent
        for sharded in stepper.sharded.values():
            sharded.restore(param, on_cpu=True)
        own = None if gradient is None else gradient.detach()
        handover.leave(param.parameter, handover.Handover(param.stepped.data, own, param.strides))
        stepper.shards.remove(param)


def relax(stepper: Stepper, moves: Mapping[Param, str]) -> None:
    """Give parameters new placements, which shard less than their present ones."""
    params = stepper.schedule.params
    copied = [p for p in params if moves.get(p, p.placement) == "optimizer" and p.trainable]
    kept = set(copied)
    unshard(stepper, [param for param in moves if param.shard is not None and param not in kept])
    unshard(stepper, [p for p in copied if p.placement == "parameters"], keep_shards=True)
    for param, placement in moves.items():
        param.place(placement)
    stepper.shards.forget_copies()
    stepper.shards.add(copied)
    for sharded in stepper.sharded.values():
        sharded.convert(tried=True)
    if (grads := stepper.deferred.grads).always_watched:  # This step has yet to be clipped.
        grads.watch(param for param, placement in moves.items() if placement == "none")


def unfreeze(stepper: Stepper, params: list[Param]) -> None:
    """Begin to train parameters that were frozen. It holds its own barrier."""
    queue = stepper.schedule.queue
    stepper.schedule.join.refuse(f"unfreezing {params[0].name!r}")
    for param in params:
        if param.shard is None and (problem := flaw(param.parameter, param.placement)):
            queue.session.refuse(f"parameter {param.name!r}: {problem}")
    queue.barrier(f"unfreezing {len(params)} parameters, from {params[0].name!r} on")
    for param in params:
        param.trainable = True
        if param.shard is not None:
            param.shard.requires_grad = True
    stepper.shards.add([param for param in params if param.placement == "optimizer"])
    try:
        for sharded in stepper.sharded.values():
            sharded.convert()
    except InputError as error:
        queue.session.refuse(str(error))


def share_optimizer_state(stepper: Stepper, source: int) -> None:
    """Give all ranks one rank's state for the parameters that they keep alike."""
    params = stepper.schedule.params
    alike = {id(p.parameter): p.index for p in params if p.placement != "local" and not p.split}
    held = ((each.state, tensor) for each in stepper.optimizers for tensor in tensors_of(each))
    members = sorted((e for e in held if id(e[1]) in alike), key=lambda each: alike[id(each[1])])
    own = [state.get(tensor) for state, tensor in members]
    received = share(stepper.schedule.queue, params[0].device, own, source, "the optimizer's state")
    if received is own:
        return
    for (state, tensor), value in zip(members, received):
        state.pop(tensor, None)
        state.update({} if value is None else {tensor: value})
