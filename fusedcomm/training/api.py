"""fc.parallelize, and the calls that take a model it has prepared."""

import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeAlias, TypeVar

import torch
from torch import nn

from ..buffers.overlap import overlapping_pairs
from ..errors import FusedCommError, InputError
from ..planning.plan import Plan
from ..planning.profile import Profile
from ..scheduler.meeting import decline
from ..scheduler.replay import Replay
from ..scheduler.session import Session
from ..scheduler.settings import DEFAULT_TIMEOUT, parse_path, parse_plan, setting
from ..transport.peers import Group, Peers
from ..units import parse_bytes, parse_seconds
from . import guard
from .options import Options
from .replicated import Replicated
from .shard_optimizer import check_elementwise
from .sharded_parameters import ShardedParameters, check_limit
from .sharded_state import ShardedState
from .slots import Slot, collect_slots, describe_model
from .trainer import Optimizer, Trainer

Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | None
_Model = TypeVar("_Model", bound=nn.Module)
_Optimizers = TypeVar("_Optimizers", bound=Optimizers)

_MODES = {"none": Replicated, "optimizer": ShardedState, "parameters": ShardedParameters}
_WHAT = "call fc.parallelize"
# By id. The model's hooks keep its trainer alive, and the trainer its model.
_trainers: "weakref.WeakValueDictionary[int, Trainer]" = weakref.WeakValueDictionary()


def parallelize(
    model: _Model,
    optimizer: _Optimizers,
    shard: str = "none",
    *,
    overlap_forward: bool = False,
    wire_dtype: torch.dtype | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    timeout: float | str | timedelta | None = None,
    group: Group = None,
    memory_limit_bytes: int | str | None = None,
    broadcast_buffers: bool = True,
    init: Callable[[nn.Module], object] | None = None,
    timeline: str | os.PathLike[str] | None = None,
) -> tuple[_Model, _Optimizers]:
    """Train `model` on all ranks, with DDP's result. Returns the objects that it was given.

    It observes the first steps, searches for a plan, and replays that from then on.

    Args:
        optimizer: One, a list of them, or None.
        shard: "none", "optimizer" (ZeRO 1 and 2) or "parameters" (ZeRO 3).
        overlap_forward: Let late transfers run on into the next forward pass.
        wire_dtype: Send gradients of wider floats as this, such as torch.bfloat16.
        plan: A plan or its file, to replay instead of searching.
        timeout: Seconds that any wait for other ranks may take.
        memory_limit_bytes: With shard="parameters", the most that whole parameters may take.
        broadcast_buffers: As in DDP.
        init: Fills one module of a model on the meta device. By default, its `reset_parameters`.
        timeline: Where to write a trace for Perfetto.
    """
    peers = Peers.of(group)
    try:
        if not isinstance(model, nn.Module):
            raise InputError(f"model: expected an nn.Module, got {type(model).__name__}")
        options = Options(
            shard,
            bool(overlap_forward) and shard != "parameters",
            wire_dtype,
            None if plan is None else parse_plan(plan, "plan"),
            None
            if memory_limit_bytes is None
            else parse_bytes(memory_limit_bytes, "memory_limit_bytes"),
            bool(broadcast_buffers),
            init,
        )
        seconds = setting("timeout", timeout, parse_seconds) or DEFAULT_TIMEOUT
        path = setting("timeline", timeline, parse_path)
        optimizers = as_optimizers(optimizer)
        slots = _check(model, optimizers, options)
    except InputError as error:
        decline(peers, error, _WHAT)
        raise
    shared = options._replace(plan=None, init=None)._asdict()
    shared |= {"plan": options.plan and options.plan.fingerprint, "timeout": seconds}
    terms = [(name, str(value)) for name, value in shared.items()]
    terms += describe_model(model, slots, options.broadcast_buffers)
    placed = (slot.parameter.device for slot in slots if not slot.parameter.is_meta)
    device = next(placed, None) or peers.compute_device()
    terms.append(("the type of device", device.type))
    session = Session(peers, seconds, terms, path, _WHAT)
    replay = Replay(session)
    session.start(replay)
    trainer = _MODES[shard](model, optimizers, slots, options, replay, device)
    try:
        trainer.start()
    except BaseException as error:
        session.fail(error)
        session.close(cancel="fc.parallelize failed")
        raise
    _trainers[id(model)] = trainer
    return model, optimizer


def synchronize(model: nn.Module) -> None:
    """Finish every pending transfer and step. It starts no collective, so one rank may call it."""
    trainer = trainer_of(model)
    trainer.synchronize()
    trainer.wait_for_transfers()


def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Clip the gradients by their norm over all ranks, in any mode, and return that norm."""
    trainer = trainer_of(model)
    with torch.no_grad():
        norm, owners = trainer.gradient_norm(float(norm_type))
        if error_if_nonfinite and not norm.isfinite():
            raise FusedCommError(
                f"the norm of the gradients is {norm.item()}, so it cannot be clipped"
            )
        with trainer.plain_gradients():
            torch.nn.utils.clip_grads_with_norm_(owners, max_norm, norm)
    return norm


def plan_of(model: nn.Module) -> Plan | None:
    """The plan that the model follows, or None while its first steps are being observed."""
    trainer = trainer_of(model)
    return trainer.plan or trainer.options.plan


def profile_of(model: nn.Module) -> Profile | None:
    """What the first steps measured. None until they are over, or if a plan was given."""
    return trainer_of(model).profile


def trainer_of(model: nn.Module) -> Trainer:
    # torch.compile wraps the model that it is given.
    for candidate in (model, getattr(model, "_orig_mod", None)):
        if (trainer := _trainers.get(id(candidate))) is not None:
            return trainer
    raise InputError(
        f"expected a model from fc.parallelize, got a {type(model).__name__} that is not"
    )


def as_optimizers(given: Optimizers) -> list[Optimizer]:
    optimizers = (
        [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]
    )
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise InputError(f"optimizer: expected a torch Optimizer, got {type(each).__name__}")
    return optimizers  # type: ignore[return-value]


def _check(model: nn.Module, optimizers: list[Optimizer], options: Options) -> list[Slot]:
    if options.shard not in list(_MODES):
        raise InputError(
            f'shard: expected "none", "optimizer" or "parameters", got {options.shard!r}'
        )
    if options.wire_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise InputError(
            f"wire_dtype: expected bfloat16, float16 or float32, got {options.wire_dtype!r}"
        )
    for name in ("memory_limit_bytes", "init"):
        if getattr(options, name) is not None and options.shard != "parameters":
            raise InputError(f'{name}: expected shard="parameters" with it, got {options.shard!r}')
    taken = {id(slot.parameter) for trainer in _trainers.values() for slot in trainer.slots}
    for name, parameter in model.named_parameters():
        if id(parameter) in taken:
            raise InputError(f"parameter {name!r} belongs to a model that is already parallelized")
    for trainer in _trainers.values():
        shares = any(each in trainer.optimizers for each in optimizers)
        if shares and {trainer.options.shard, options.shard} != {"none"}:
            raise InputError(
                "optimizer: a sharded one serves only one call of fc.parallelize; put the models "
                "in one module"
            )
    if ignored := list(getattr(model, "_ddp_params_and_buffers_to_ignore", ())):
        raise InputError(
            f"the model asks DDP to ignore {ignored[0]!r}, but fc.parallelize keeps everything in "
            "step; keep what is each rank's own in a module outside it"
        )
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise InputError("expected a plain model: fc.parallelize takes the place of DDP")
    slots = collect_slots(model, meta_allowed=options.shard == "parameters")
    if options.plan is not None:
        _check_plan(options.plan, slots, options)
    if options.shard != "none":
        _check_shardable(slots, optimizers, options)
    return slots


def _check_plan(plan: Plan, slots: list[Slot], options: Options) -> None:
    if plan.shard != options.shard:
        raise InputError(
            f"plan: expected one for shard={options.shard!r}, got one for {plan.shard!r}"
        )
    if options.memory_limit_bytes not in (None, plan.memory_limit_bytes):
        raise InputError(
            f"memory_limit_bytes: expected the plan's own, {plan.memory_limit_bytes}, "
            f"got {options.memory_limit_bytes}"
        )
    plan.check_model((slot.name, slot.numel, slot.dtype_name, slot.trainable) for slot in slots)


def _check_shardable(slots: list[Slot], optimizers: list[Optimizer], options: Options) -> None:
    if not optimizers:
        raise InputError(f"optimizer: expected one with shard={options.shard!r}, got none")
    for optimizer in optimizers:
        check_elementwise(optimizer)
    sharded = [slot for slot in slots if slot.trainable or options.shard == "parameters"]
    for slot in sharded:
        if not guard.can_guard(slot):
            raise InputError(
                f"parameter {slot.name!r}: expected an nn.Parameter to shard, "
                f"got a {type(slot.parameter).__name__}"
            )
    real = [slot for slot in sharded if not slot.parameter.is_meta]
    for first, second in overlapping_pairs([slot.parameter for slot in real]):
        raise InputError(
            f"parameters {real[first].name!r} and {real[second].name!r} share memory; to shard "
            "them, tie them by assigning the same Parameter"
        )
    for _, layer in itertools.groupby(sharded, key=lambda slot: slot.module):
        check_limit([max(layer, key=lambda slot: slot.nbytes)], options.memory_limit_bytes)
