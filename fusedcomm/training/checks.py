"""What fc.parallelize asks of a model and its optimizers, on this rank and among the ranks."""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import nn

from ..buffers.overlap import overlapping_pairs
from ..collectives.blocking import describe_tensor
from ..errors import InputError
from ..optimizers import Optimizer, tensors_of
from ..planning.plan import Plan
from ..transport.routes import is_order_implicit
from ..units import format_bytes
from .autotune import profiling
from .init.pretrained import Pretrained
from .mesh import Mesh
from .optim import owners, partial_step, rules
from .optim.record import record_of
from .options import Options
from .params import handover
from .params.param import Param
from .params.shards import check_apart
from .params.twins import behind
from .schedule.prefetch import check_limit
from .state import TrainingState

_SHARDED = ("optimizer", "parameters")
_PLAIN_OPTIONS = Options._fields[Options._fields.index("drift") :]


def routing(
    plan: Plan | None, ranks_per_node: object, shard_ranks: object, mesh: Mesh
) -> tuple[int | None, int | None]:
    """The two arguments, checked against each other and the plan. That may supply `shard_ranks`."""
    per_node, shards = _count(ranks_per_node, "ranks_per_node"), _count(shard_ranks, "shard_ranks")
    world = mesh.peers.world
    if shards is not None and (mesh.shard_ranks or mesh.batches):
        raise InputError("shard_ranks: expected a mesh of (replicate, shard) in its place")
    shards = shards or mesh.shard_ranks
    if plan is not None and (route := plan.route) is not None:
        if route.ranks_per_node and per_node not in (None, route.ranks_per_node):
            raise InputError(
                f"ranks_per_node: expected the plan's own, {route.ranks_per_node}, got {per_node}"
            )
        if shards not in (None, route.shard_ranks or world):
            raise InputError(
                f"shard_ranks: expected the plan's own, {route.shard_ranks}, got {shards}"
            )
        if (shards := route.shard_ranks) is not None and world % shards:
            raise InputError(f"plan: it has shard_ranks={shards}, which does not fit {world} ranks")
    if shards is not None and world % shards:
        raise InputError(f"shard_ranks: expected a divisor of the {world} ranks, got {shards}")
    return per_node, shards


def _count(value: object, name: str) -> int | None:
    if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < 1):
        raise InputError(f"{name}: expected a positive whole number, got {value!r}")
    return value


def check_free(model: nn.Module, others: Iterable[TrainingState]) -> None:
    taken = {id(param.parameter) for other in others for param in other.params}
    for name, parameter in model.named_parameters():
        if id(behind(parameter)) in taken:
            raise InputError(
                f"parameter {name!r} belongs to a model that is already parallelized; "
                "fc.release(model) undoes that"
            )
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise InputError("expected a plain model: fc.parallelize takes the place of DDP")


def place_leanly(
    model: nn.Module, params: list[Param], optimizers: list[Optimizer]
) -> dict[str, tuple[str, ...]]:
    """For shard="auto": what each parameter can take. It starts with the leanest of those."""
    whole_only = set() if optimizers else {id(param.parameter) for param in params}
    for optimizer in optimizers:
        try:
            rules.check(optimizer, {id(param.parameter) for param in params})
        except InputError:
            whole_only |= set(map(id, tensors_of(optimizer)))
    real = [param for param in params if handover.has_memory(param.parameter)]
    for pair in overlapping_pairs([param.parameter for param in real]):
        whole_only |= {id(real[index].parameter) for index in pair}
    scripted = any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
    allowed: dict[str, tuple[str, ...]] = {}
    for param in params:
        if param.placement == "local":
            allowed[param.name] = ("local",)
        elif not param.gateable or param.sparse or id(param.parameter) in whole_only:
            allowed[param.name] = ("none",)
        else:
            allowed[param.name] = ("none", "optimizer") if scripted else ("none", *_SHARDED)
        param.place(allowed[param.name][-1])
    return allowed


def check_placed(
    params: list[Param],
    optimizers: list[Optimizer],
    options: Options,
    others: Iterable[TrainingState],
) -> None:
    placements = {param.placement for param in params}
    goal = options.goal
    for param in params:
        if handover.peek(param.parameter) and param.placement != "parameters":
            raise InputError(
                f'{param.name!r} is only in shards: expected shard="parameters" for it again, and '
                "an optimizer that can step shards"
            )
    given = {
        "memory_limit_bytes": goal.memory_limit_bytes is not None,
        "init": callable(options.init),
    }
    for name in given:
        if given[name] and "parameters" not in placements:
            raise InputError(f'{name}: expected shard="parameters" with it, got {goal.shard!r}')
    if options.param_dtype is not None and "parameters" not in placements:
        raise InputError(
            f'param_dtype: expected shard="parameters" with it, got {goal.shard!r}. Weights '
            "that every rank keeps whole are their own masters: use torch.autocast and wire_dtype."
        )
    for other in others:
        shares = any(each in other.optimizers for each in optimizers)
        if shares and (other.sharded_optimizers or not placements.isdisjoint(_SHARDED)):
            raise InputError(
                "optimizer: a sharded one serves only one call of fc.parallelize; put the models "
                "in one module"
            )
    if goal.plan is not None:
        _check_plan(goal.plan, params, goal)
        options.wires.check(params)
    if goal.overlap_forward or not placements.isdisjoint(_SHARDED):
        for optimizer in optimizers:
            rules.check_parts(optimizer, {id(param.parameter) for param in params})
    if placements.isdisjoint(_SHARDED):
        return
    if not optimizers:
        raise InputError(f"optimizer: expected one with shard={goal.shard!r}, got none")
    placed = {id(param.parameter) for param in params if param.placement in _SHARDED}
    for optimizer in optimizers if goal.shard != "auto" else ():
        rules.check(optimizer, placed)
    sharded = {
        p: None for p in params if p.is_freed or (p.placement == "optimizer" and p.trainable)
    }
    check_apart(list(sharded), [param for param in params if param not in sharded])
    freed = (param for param in params if param.placement == "parameters")
    for _, layer in itertools.groupby(freed, key=lambda param: param.module):
        check_limit([max(layer, key=lambda param: param.nbytes)], goal.memory_limit_bytes)


def check_budget(
    params: list[Param],
    optimizers: list[Optimizer],
    world: int,
    options: Options,
) -> profiling.Goal:
    """Returns the goal with the budget that is left for the plan.

    That knows neither owners nor the residuals of error feedback.
    """
    goal = options.goal
    if goal.budget_bytes is None or goal.plan is not None:
        return goal
    averaged = [p for p in params if p.trainable and p.placement != "local"]
    reserved = sum(4 * param.numel for param in averaged) if options.error_feedback else 0
    for optimizer in (each for each in optimizers if record_of(each).has_owners):
        held = set(map(id, tensors_of(optimizer)))
        owned = [p for p in params if id(p.parameter) in held and p.placement in _SHARDED]
        in_rounds = partial_step.why_undivided(optimizer, optimizer.step) is None
        reserved += owners.extra_bytes(owned, world, in_rounds)
    parts = max(len(param.split.holders) if param.split else 1 for param in params)
    world = max(world // parts, 1)  # The fewest shards that any parameter has.
    least = profiling.least_budget_unobserved(params, optimizers, world, goal, options.wires)
    least += reserved
    if goal.budget_bytes < least:
        raise InputError(
            f"budget_bytes: no placement fits {goal.budget_bytes} on {world} ranks. The least "
            f"budget that does is {least} ({format_bytes(least)})"
        )
    return goal._replace(budget_bytes=goal.budget_bytes - reserved)


def describe_options(options: Options, shard: str) -> list[tuple[str, str]]:
    """The arguments that must be the same on every rank. `shard` leaves out local parameters."""
    goal, init = options.goal, options.init
    shared = {
        "shard": shard,
        "overlap_forward": goal.overlap_forward,
        "plan": goal.plan and goal.plan.fingerprint,
        "wire_dtype": options.wires,
        "memory_limit_bytes": goal.memory_limit_bytes,
        "budget_bytes": goal.budget_bytes,
        "broadcast_buffers": options.buffers.at_start,
        "forward_sync_buffers": options.buffers.in_forward,
        "NCCL_LAUNCH_ORDER_IMPLICIT": is_order_implicit(),
        "the tensors of init": init.digest if isinstance(init, Pretrained) else None,
    }
    shared |= {name: getattr(options, name) for name in _PLAIN_OPTIONS}
    return [(name, str(value)) for name, value in shared.items()]


def describe(
    model: nn.Module, params: list[Param], is_local: Callable[[str], bool], buffers: bool
) -> list[tuple[str, str]]:
    """What must be the same on every rank."""

    def traits(tensor: torch.Tensor) -> str:
        frozen = ", frozen" if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else ""
        return describe_tensor(tensor.shape, tensor.dtype, tensor.device.type) + frozen

    shared = [param for param in params if param.placement != "local"]
    terms = [
        (f"parameter {p.name!r}", traits(p.parameter) + ", with sparse gradients" * p.sparse)
        for p in shared
    ]
    if len({param.placement for param in shared}) > 1:
        terms += [(f"the placement of {param.name!r}", param.placement) for param in shared]
    for name, buffer in model.named_buffers() if buffers else ():
        if not is_local(name):
            terms.append((f"buffer {name!r}", traits(buffer)))
    return terms


def describe_splits(params: list[Param], optimizers: list[Optimizer]) -> list[tuple[str, str]]:
    """A split parameter is stepped on all ranks, or on none."""
    held = [set(map(id, tensors_of(each))) for each in optimizers]
    return [
        (
            f"the optimizer of {p.name!r}",
            str([at for at, ids in enumerate(held) if id(p.parameter) in ids]),
        )
        for p in params
        if p.split
    ]


def _check_plan(plan: Plan, params: list[Param], goal: profiling.Goal) -> None:
    # Local parameters are each rank's own, and make its mode "mixed".
    with_local = "local" in {*plan.placements, *(param.placement for param in params)}
    if plan.shard != goal.shard and goal.shard != "auto" and not with_local:
        raise InputError(f"plan: expected one for shard={goal.shard!r}, got one for {plan.shard!r}")
    if goal.memory_limit_bytes not in (None, plan.memory_limit_bytes):
        raise InputError(
            f"memory_limit_bytes: expected the plan's own, {plan.memory_limit_bytes}, "
            f"got {goal.memory_limit_bytes}"
        )
    planned = {entry.name: place for entry, place in zip(plan.parameters, plan.placements)}
    entries = [
        (p.name, p.numel, p.dtype, p.trainable)
        for p in plan.parameters
        if planned[p.name] == "local"
    ]
    entries += [
        (p.name, p.numel, p.dtype_name, p.trainable) for p in params if p.placement != "local"
    ]
    plan.check_model(entries)
    for param in params:
        if planned.get(param.name, "local") != param.placement:
            raise InputError(
                f"plan: expected one that places {param.name!r} as {param.placement!r}, got one "
                f"that places it as {planned.get(param.name)!r}"
            )
