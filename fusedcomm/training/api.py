"""fc.parallelize, and the calls that take a model it has prepared."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn

from .. import _torch
from ..errors import InputError
from ..hf import distributed
from ..optimizers import Optimizer
from ..planning.placement import PLACEMENTS, mode_of, nearest
from ..planning.plan import Plan
from ..planning.profile import Profile
from ..runtime.handshake import decline
from ..runtime.program_order import ProgramOrderQueue
from ..runtime.session import Session
from ..runtime.timeline import Window
from ..runtime.variables import parse_path, parse_plan, setting
from ..runtime.work import Work
from ..transport.meshes import DeviceMesh
from ..transport.peers import Group, Peers
from ..units import parse_bytes, parse_timeout
from . import checks, libraries, scopes
from .autotune.profiling import Goal
from .clipping import clip
from .comm.wires import WireDtype, Wires
from .facades.twins import Twins
from .hooks import precision
from .init.pretrained import Pretrained
from .mesh import survey
from .optim import rules
from .options import Options
from .params.collect import collect
from .params.param import Param
from .params.twins import parameters_of
from .schedule.model_buffers import BufferPolicy
from .state import TrainingState

Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | None
_Model = TypeVar("_Model", bound=nn.Module)
_Optimizers = TypeVar("_Optimizers", bound=Optimizers)

_WHAT = "call fc.parallelize"
# By the id of the model.
_states: "weakref.WeakValueDictionary[int, TrainingState]" = weakref.WeakValueDictionary()


def parallelize(
    model: _Model,
    optimizer: _Optimizers,
    shard: str | Mapping[str, str] = "none",
    *,
    overlap_forward: bool = False,
    wire_dtype: WireDtype = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    timeout: float | str | timedelta | None = None,
    group: Group = None,
    mesh: DeviceMesh | None = None,
    memory_limit_bytes: int | str | None = None,
    broadcast_buffers: bool = True,
    init: Callable[[nn.Module], object] | str | os.PathLike[str] | None = None,
    timeline: str | os.PathLike[str] | None = None,
    timeline_steps: range | str | None = None,
    timeline_bytes: int | str | None = None,
    budget_bytes: int | str | None = None,
    forward_sync_buffers: bool | None = None,
    drift: str = "warn",
    declare: Mapping[Any, str] | None = None,
    param_dtype: torch.dtype | None = None,
    cast_forward_inputs: bool = True,
    error_feedback: bool = False,
    ranks_per_node: int | None = None,
    shard_ranks: int | None = None,
    undoable: bool = False,
) -> tuple[_Model, _Optimizers]:
    """Train `model` on all ranks, with DDP's result. Returns the objects that it was given.

    It observes the first steps, searches for a plan, and replays that from then on.

    Args:
        optimizer: One, a list of them, or None.
        shard: "none", "optimizer" (ZeRO 1 and 2), "parameters" (ZeRO 3) or "local"; a dict of
            those by the name of a module or parameter, of which the longest wins; or "auto".
        overlap_forward: Let late transfers run on into the next forward pass.
        wire_dtype: Send gradients of wider floats as this, such as torch.bfloat16. torch.int8
            sends a byte for each element, and leaves the average about 1% off; torch.int4 half a
            byte, and 12%. A dict of these, or of None, is keyed as `shard` is.
        plan: A plan or its file, to replay instead of searching. One from `fc.plan_of` brings its
            `wire_dtype`, route and `shard_ranks` along.
        timeout: Seconds that any wait for other ranks may take. By default, the group's.
        mesh: In place of `group`: the dimension of a DeviceMesh along which the batches differ, or
            two as (replicate, shard). Parameters may be DTensors over its other dimensions.
        memory_limit_bytes: With shard="parameters", the most that whole parameters may take.
        broadcast_buffers: As in DDP.
        init: For a model on the meta device: a folder of safetensors files to read, or a function
            that fills one module. By default, each module is filled as its class would.
        timeline: Where to write a trace for Perfetto.
        timeline_steps: Trace only these, as in range(10, 20). A step ends with its backward.
        timeline_bytes: The trace stops at this size.
        budget_bytes: With shard="auto", the most for weights, gradients, state and our buffers.
        forward_sync_buffers: As in DDP: if given, buffers are broadcast at set-up in any case.
        drift: What to do if replicated weights come to differ: "warn", "error" or "off".
        declare: By optimizer or by its class, that it is "elementwise" or "per-parameter".
        param_dtype: What weights that are placed as "parameters" travel and compute in. Their
            shards and optimizer state keep their dtype. Gradients travel in it or in `wire_dtype`.
        cast_forward_inputs: With `param_dtype`, cast each module's inputs to its weights' dtype.
        error_feedback: With int8 or int4, add what is rounded off to the next gradient.
        ranks_per_node: How many consecutive ranks share a fast link. By default, as launched.
        shard_ranks: Shard within groups of this many ranks, and replicate across the groups.
        undoable: With overlap on gloo, copy what each step overwrites, so that a survivor can save.
    """
    peers, twins = Peers.of(group), None
    try:
        if not isinstance(model, nn.Module):
            raise InputError(f"model: expected an nn.Module, got {type(model).__name__}")
        seconds = setting("timeout", timeout, parse_timeout)
        optimizers, others = as_optimizers(optimizer), training_states()
        checks.check_free(model, others)
        if (theirs := distributed.take_over(model, optimizers)) and mesh is None and group is None:
            mesh = theirs
        layout = survey(model, mesh, group, seconds)
        peers = layout.peers
        given = None if plan is None else parse_plan(plan, "plan")
        ranks_per_node, shard_ranks = checks.routing(given, ranks_per_node, shard_ranks, layout)
        shards = shard_ranks or peers.world
        if param_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
            raise InputError(
                f"param_dtype: expected bfloat16, float16 or float32, got {param_dtype!r}"
            )
        if drift not in ("warn", "error", "off"):
            raise InputError(f'drift: expected "warn", "error" or "off", got {drift!r}')
        auto = shard == "auto"
        if budget_bytes is not None and not auto:
            raise InputError(f'budget_bytes: expected shard="auto" with it, got {shard!r}')
        path = setting("timeline", timeline, parse_path)
        window = Window.read(timeline_steps, timeline_bytes)
        rules.declare(optimizers, declare, [o for each in others for o in each.optimizers])
        stored = isinstance(init, (str, os.PathLike))
        if not (stored or init is None or callable(init)):
            raise InputError(f"init: expected a folder or a function, got {init!r}")
        placements = _as_mapping(shard, given)
        source = Pretrained(init, model) if isinstance(init, (str, os.PathLike)) else init
        if isinstance(source, Pretrained):
            source.adapt(optimizers)
        twins = Twins(model, layout.splits, auto)
        params, is_local = collect(model, placements, stored or (auto and not given), twins.make)
        for each in optimizers:
            twins.enter(each)
        wires = Wires(wire_dtype, model, params, given, shards, shards < peers.world)
        if error_feedback and wires.coarsest is None:
            raise InputError(
                "error_feedback: expected wire_dtype=torch.int8 or torch.int4 with it, "
                f"got {wire_dtype!r}"
            )
        allowed = checks.place_leanly(model, params, optimizers) if auto and not given else {}
        if param_dtype is not None:
            precision.narrow(params, param_dtype)
            # The result must not depend on what the planner picks.
            allowed |= {p.name: ("parameters",) for p in params if allowed and p.narrowed}
        mode = "auto" if auto else mode_of([param.placement for param in params])
        alike = mode if auto else mode_of([p.placement for p in params if p.placement != "local"])
        overlap = bool(overlap_forward) and alike != "parameters"
        limit = _size(memory_limit_bytes, "memory_limit_bytes")
        goal = Goal(mode, overlap, given, limit, _size(budget_bytes, "budget_bytes"), allowed)
        # As under FSDP2: a buffer may belong to a rank's own parts.
        broadcast_buffers = broadcast_buffers and not layout.batches
        buffers = BufferPolicy(
            at_start=forward_sync_buffers is not None or bool(broadcast_buffers),
            in_forward=bool(
                broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers
            ),
            overlaps=overlap,
        )
        options = Options(
            goal, wires, buffers, layout, twins, source, drift, param_dtype,
            bool(cast_forward_inputs), bool(error_feedback), ranks_per_node, shard_ranks,
            bool(undoable),
        )  # fmt: skip
        checks.check_placed(params, optimizers, options, others)
        options = options._replace(goal=checks.check_budget(params, optimizers, shards, options))
    except BaseException as error:
        if twins is not None:
            twins.close()
        if isinstance(error, InputError):
            decline(peers, error, _WHAT)
        raise
    placed = (param.device for param in params if param.device.type != "meta")
    device = next(placed, None) or peers.compute_device()
    for param in params:
        param.device = device
    terms = [*checks.describe_options(options, alike), ("timeout", str(seconds))]
    terms += checks.describe(model, params, is_local, buffers.at_start)
    terms += rules.describe(optimizers) + checks.describe_splits(params, optimizers)
    terms.append(("the type of device", device.type))
    with ExitStack() as undo:
        undo.callback(_restore_unless_sharded, twins, params)
        session = Session(peers, seconds, terms, path, _WHAT, window)
        session.start(queue := ProgramOrderQueue(session), layout.beside)
        try:
            training = TrainingState(model, optimizers, params, is_local, options, queue)
            training.start()
        except BaseException as error:
            session.fail(error)
            session.close(cancel="fc.parallelize failed")
            raise
        undo.pop_all()
    _states[id(model)] = training
    if any(param.is_freed for param in params):
        libraries.serve(training, take_down)
    return model, optimizer


def release(model: nn.Module) -> None:
    """Make the model and its optimizers plain and whole again. All ranks call it.

    They may then be changed, and parallelized anew. After a rank was lost, a model without shards
    is released on each survivor by itself.
    """
    take_down(training_state(model))


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Within it, the weights of this part of a model are whole, to read or write. All ranks enter.

    When the block ends, every rank takes rank 0's values.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"module: expected an nn.Module, got {type(module).__name__}")
    wanted, inside = set(map(id, parameters_of(module))), False
    with ExitStack() as stack:
        for training in training_states():
            if params := [param for param in training.params if id(param.parameter) in wanted]:
                stack.enter_context(scopes.gathered(training, params))
                inside = True
        if wanted and not inside:
            raise InputError(
                "expected part of a model from fc.parallelize, got a "
                f"{type(module).__name__} that is not"
            )
        yield


def join(model: nn.Module) -> AbstractContextManager[None]:
    """Within it, ranks may run out of batches, as under DDP's `join()`.

    Such a rank counts as zero in each average. At the end all take the weights, buffers and
    optimizer state of the last one to run out.
    """
    return scopes.join(training_state(model))


def synchronize(model: nn.Module) -> None:
    """Finish every deferred transfer and step. It starts no collective, so one rank may call it."""
    training = training_state(model)
    training.synchronize()
    if isinstance(last := training.queue.last, Work):
        last.wait()  # On NCCL this leaves the current stream behind it; the host goes on.


def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Clip the gradients by their norm over all ranks, in any mode, and return that norm."""
    return clip(training_state(model), float(max_norm), float(norm_type), error_if_nonfinite)


def plan_of(model: nn.Module) -> Plan | None:
    """The plan that the model follows, or None while its first steps are being observed."""
    return training_state(model).tuner.plan


def profile_of(model: nn.Module) -> Profile | None:
    """What the first steps measured. None until they are over, or if a plan was given."""
    return training_state(model).tuner.profile


def training_state(model: nn.Module) -> TrainingState:
    if isinstance(model, nn.Module):
        for candidate in (model, _torch.uncompiled(model)):
            if (training := _states.get(id(candidate))) is not None:
                return training
        inside = [_states.get(id(each)) for each in model.modules()]
        if (training := next(filter(None, inside), None)) and _ids(model) == _ids(training.model):
            return training  # It is only a wrapper, such as Fabric's.
    raise InputError(
        f"expected a model from fc.parallelize, got a {type(model).__name__} that is not"
    )


def training_state_around(module: nn.Module) -> TrainingState:
    """Of the model that `module` is, wraps, or is a part of."""
    for training in training_states():
        if any(module is each for each in training.model.modules()):
            return training
    return training_state(module)


def training_states() -> list[TrainingState]:
    return list(_states.values())


def take_down(
    training: TrainingState, state_on_cpu: bool = False, keep_shards: bool = False
) -> None:
    scopes.release(training, state_on_cpu, keep_shards)
    del _states[id(training.model)]


def as_optimizers(given: Optimizers) -> list[Optimizer]:
    optimizers = (
        [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]
    )
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise InputError(f"optimizer: expected a torch Optimizer, got {type(each).__name__}")
    return optimizers  # type: ignore[return-value]


def _restore_unless_sharded(twins: Twins, params: list[Param]) -> None:
    if all(param.shard is None for param in params):
        twins.close()


def _as_mapping(shard: object, plan: Plan | None) -> Mapping[str, str]:
    if isinstance(shard, Mapping):
        return shard
    if shard == "auto":
        return dict(zip((p.name for p in plan.parameters), plan.placements)) if plan else {}
    if isinstance(shard, str) and shard in PLACEMENTS:
        return {"": shard}
    raise InputError(
        'shard: expected "none", "optimizer", "parameters", "auto" or a dict by name, got '
        f"{shard!r}{nearest(shard, (*PLACEMENTS, 'auto'))}"
    )


def _ids(model: nn.Module) -> set[int]:
    return set(map(id, model.parameters()))


def _size(value: int | str | None, name: str) -> int | None:
    return None if value is None else parse_bytes(value, name)
