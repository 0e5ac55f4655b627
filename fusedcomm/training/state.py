"""`TrainingState`: builds the parts that train one model, and answers for them.

Checkpoints and integrations use its methods and its first attributes, and nothing behind them.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import nn

from .._torch import no_torch_function
from ..buffers.layout import storage_order
from ..codecs.feedback import Residuals
from ..errors import InputError
from ..optimizers import Optimizer, tensors_of
from ..runtime.program_order import ProgramOrderQueue
from ..transport.routes import Route
from . import attach, mesh, placing
from .autotune import nodes
from .autotune.tuner import Tuner
from .comm.sharing import broadcast_weights
from .facades.twins import add_twins
from .hooks import precision
from .hooks.conversions import guard_conversions
from .hooks.modules import ModuleHooks
from .hooks.state_dicts import watch_loads, watch_state_dicts
from .init import filling
from .init.initializers import Initializer
from .init.materialize import Materializer
from .init.pretrained import Pretrained
from .optim import record, rules
from .optim.notices import Notices
from .optim.sharded import ShardedOptimizer
from .optim.step import Stepper
from .options import Options
from .params import unsharded
from .params.handover import has_memory
from .params.param import ARRIVING, READY, SUMMONED, Param, param_of
from .params.shards import Shards
from .params.twins import behind, twin_of
from .schedule.consistency import ConsistencyCheck
from .schedule.join import JoinLog
from .schedule.model_buffers import BufferSync
from .schedule.prefetch import MemoryLimit
from .schedule.step import StepSchedule

__all__ = ["CALLS_CLOSURE", "Param", "TrainingState", "behind", "freed", "has_memory"]

CALLS_CLOSURE = Stepper.step.__code__
"""The code that calls the closure of `optimizer.step`, before it changes anything."""
_IN_DOUBT = "_fusedcomm_in_doubt"  # On an optimizer whose ranks may have ended at different steps.
_started: "weakref.WeakSet[TrainingState]" = weakref.WeakSet()


class TrainingState:
    """The model's hooks keep it alive, and it the model."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        params: list[Param],
        is_local: Callable[[str], bool],
        options: Options,
        queue: ProgramOrderQueue,
    ) -> None:
        self.model, self.optimizers, self.params, self.is_local = (
            model,
            optimizers,
            params,
            is_local,
        )
        self.queue, self.session, self.device = queue, queue.session, params[0].device
        # The rest is for this package alone.
        self.options, goal, wires = options, options.goal, options.wires
        self.notices = Notices(goal.overlap_forward)
        nodes.lay_shards(self.session, params, options.shard_ranks)
        self.shards = shards = Shards(queue, self.device, wires.has_delta)
        join = JoinLog(queue, params)
        consistency = ConsistencyCheck(queue, join, self._settings, options.drift)
        residuals = None
        if options.error_feedback and wires.coarsest is not None:
            residuals = Residuals(wires.coarsest.resolution)
        limit = MemoryLimit(goal.memory_limit_bytes, frugal=goal.budget_bytes is not None)
        self.schedule = StepSchedule(
            queue, params, wires, shards.deltas, residuals, limit, join, consistency
        )
        self.buffers = BufferSync(model, queue, join, options.buffers, is_local)
        self.stepper = Stepper(self.schedule, shards, optimizers, self.notices, options.undoable)
        self.deferred = self.stepper.deferred
        self.hooks = ModuleHooks(model, self.stepper, self.buffers, self.notices, self)
        self._twinned = {id(param.parameter): param for param in params if param.twin}
        self._unwrap: list[Callable[[], None]] = []

    def start(self) -> None:
        """Every rank has the same model. Make its values the same, and begin to follow it."""
        params, queue, rank = self.params, self.queue, self.session.peers.rank
        shared = [param for param in params if param.placement != "local"]
        mesh.check_replicated(queue, self.options.mesh, shared)
        # The link is measured while the rank holds least: before it fills shards, or after it cuts.
        tuner = self._make_tuner() if any(param.parameter.is_meta for param in params) else None
        with torch.no_grad():
            self._fill(shared)
            self.buffers.start()
        own = None if rank else [storage_order(unsharded.like(param)) for param in shared]
        in_doubt = [vars(each).pop(_IN_DOUBT, False) for each in self.optimizers]
        answer = queue.barrier("the start of training", own, flag=any(in_doubt))
        for param, order in zip(shared, answer.value):
            param.order = order and tuple(order)
        if answer.flagged:
            placing.share_optimizer_state(self.stepper, source=0)

        with no_torch_function(), torch.no_grad():
            for param in params:
                param.serve_by(self.hooks.access)
                if param.twin is not None:
                    param.twin.begin(functools.partial(self.deferred.grads.watch, [param]))
            self.shards.add([p for p in params if p.placement == "optimizer" and p.trainable])
            for optimizer in self.optimizers:
                self._wrap(optimizer)
            self.tuner = tuner or self._make_tuner()
            self.tuner.restart()
            cast_to = self.options.param_dtype if self.options.cast_forward_inputs else None
            self.casts = precision.Casts(self.model, params, cast_to)
            self.hooks.attach(self.is_local)
            self.hooks.check_scripted()
        if self.options.wires.coarsest is not None:
            self._unwrap += watch_loads(self.model, params, self._loaded)
        if self.options.goal.overlap_forward:
            self._unwrap.append(watch_state_dicts(self.model, params))
        self._unwrap += guard_conversions(self.model)
        _started.add(self)
        weakref.finalize(self, self.session.request_close).atexit = False

    def close(self, in_doubt: bool) -> None:
        """Take everything off the model and its optimizers. No parameter has a shard any more."""
        _started.discard(self)
        self.hooks.detach()
        self.casts.close()
        self.stepper.unwatch()
        for unwrap in reversed(self._unwrap):
            unwrap()
        for sharded in self.stepper.sharded.values():
            sharded.close()
        self.deferred.close()
        for optimizer in self.optimizers if in_doubt else ():
            vars(optimizer)[_IN_DOUBT] = True
        for param in self.params:
            param.show()
            param.become(READY)
        self.options.twins.close()
        self.stepper.partial_states.check()

    def on_close(self, callback: Callable[[], None]) -> None:
        """It is kept alive until then."""
        self._unwrap.append(callback)

    # The loop.

    def before_validation(self) -> None:
        """All ranks call it. Their evaluation then starts from rank 0's buffers in any case."""
        with torch.inference_mode(False), torch.no_grad():
            self.buffers.before_validation()

    def synchronize(self) -> None:
        """Finish what is deferred, for the current stream. It launches nothing."""
        self.hooks.autograd.forget_failed()
        self.deferred.synchronize()
        with no_torch_function():
            self.schedule.prefetcher.free_unsharded()

    def verify(self) -> None:
        """As `synchronize`, but also wait for the consistency checks, and take rank 0's buffers."""
        self.synchronize()
        if self.session.failure is None:
            self.schedule.consistency.check(wait=True)
            self.buffers.take_snapshot()
        with no_torch_function():
            self.shards.check_unedited()

    def syncing(self, sends: bool) -> contextlib.AbstractContextManager[None]:
        """Within it, backward sends its gradients, or keeps them as under `no_sync`."""
        return self.hooks.sync.syncing() if sends else self.hooks.sync.no_sync()

    def uncast(self) -> contextlib.AbstractContextManager[None]:
        """Within it, `param_dtype` leaves the inputs of the model itself as they are."""
        return self.casts.paused()

    def refuse_in_join(self, what: str) -> None:
        """Raise on all ranks if one has run out of batches, and so cannot take part in `what`."""
        self.schedule.join.refuse(what)

    # Whether there is a whole step. See Note [Whole steps].

    @property
    def step_label(self) -> str:
        """Says where this rank is. It is the same on ranks whose state fits together."""
        summoned = any(param.state is SUMMONED for param in self.params)
        return f"{self.schedule.consistency.steps}{' inside fc.gathered' * summoned}"

    @property
    def progress(self) -> "StepProgress":
        undo, join = self.deferred.undo, self.schedule.join
        waiting = [each for each in self.optimizers if not undo.has_stepped(each)]
        ids = {id(tensor) for each in waiting for tensor in tensors_of(each)}
        reached = [*self.reached(), *(p for p in self.params if p.placement == "local")]
        return StepProgress(
            doubt=undo.in_doubt,
            cut_short=undo.cut_short,
            stepping=undo.stepping,
            miscounted=undo.miscounted,
            in_join=join.active or join.listening,
            between_optimizers=len(waiting) < len(self.optimizers)
            and any(id(param.stepped) in ids for param in reached),
            in_flight=bool(self.deferred.steps) or any(p.state is ARRIVING for p in self.params),
        )

    def reached(self) -> list[Param]:
        """The parameters to which the last backward has given a gradient."""
        return [param for param in self.params if self.schedule.readiness.fired[param.index]]

    def flush(self) -> None:
        """Take the deferred step, and leave alone any pass that is under way."""
        self.deferred.synchronize()

    def clear_doubt(self) -> None:
        """A load has replaced all state, or the program has been told of half a step."""
        self.deferred.undo.clear()

    # Weights.

    @property
    def has_shards(self) -> bool:
        return bool(self.shards.ids)

    @property
    def has_splits(self) -> bool:
        """Whether some parameters are split over a mesh."""
        return bool(self.options.mesh.splits)

    @property
    def has_local(self) -> bool:
        """Whether any rank has local parameters."""
        return bool(self.stepper.sharded_grads.all_norms.columns)

    def as_masters(self) -> contextlib.AbstractContextManager[None]:
        """Within it, freed parameters show the dtype of their shards. Run no pass there."""
        return precision.as_masters([param for param in self.params if param.is_freed])

    def indirect(self, value: object) -> Param | None:
        """Its `Param`, if this parameter's values are only in shards, or with its twin."""
        if twin_of(value) is None:
            return freed(value)
        return self._twinned.get(id(behind(value)))

    def route_of(self, param: Param) -> Route:
        """It says how many shards the parameter has, and which is this rank's."""
        return self.shards.route(param)

    def whole(self, param: Param) -> torch.Tensor:
        """A copy of all its weights. All ranks call it, after a barrier."""
        own = self.shards.unshard(param) if param.is_freed else param.parameter.detach().clone()
        return own if param.twin is None else param.twin.whole(own)

    def fill(self, param: Param, weights: torch.Tensor) -> None:
        """Keep this rank's share of all its weights."""
        own = weights if param.twin is None else param.twin.cut(weights)
        if param.is_freed:
            self.shards.fill(param, own)
        else:
            param.parameter.detach().copy_(own)

    def load_pretrained(self, module: nn.Module, folder: str) -> None:
        """Fill a part of the model from safetensors files. A rank reads only its shards."""
        with no_torch_function(), torch.no_grad():
            filling.fill(self.queue, self.params, module, Pretrained(folder, module, "checkpoint"))

    def residuals(self) -> dict[str, torch.Tensor]:
        """What error feedback has yet to send, by the names of the parameters."""
        with no_torch_function():
            return {} if self.schedule.residuals is None else self.schedule.residuals.by_name()

    @property
    def keeps_residuals(self) -> bool:
        return self.schedule.residuals is not None

    def weights_replaced(self, residuals: Iterable[tuple[Param, torch.Tensor]] = ()) -> None:
        """Drop what belonged to the weights and buffers before they were loaded."""
        self.buffers.discard()
        self.shards.deltas.zero()
        if self.schedule.residuals is not None:
            with no_torch_function():
                self.schedule.residuals.load(residuals)

    # Optimizer state.

    @property
    def sharded_optimizers(self) -> list[Optimizer]:
        return list(self.stepper.sharded)

    def own_state(self, optimizer: Optimizer) -> tuple[dict[str, Any], list[Param | None]]:
        """This rank's state dict, and for each number in it the parameter, if it is sharded."""
        with self.options.twins.plainly():
            if (sharded := self.stepper.sharded.get(optimizer)) is not None:
                return sharded.own_state_dict(), sharded.members
            return optimizer.state_dict(), [None for _ in tensors_of(optimizer)]

    def state_owners(self, optimizer: Optimizer) -> Mapping[Param, int]:
        """For each sharded parameter whose state is all on one rank, that rank."""
        sharded = self.stepper.sharded.get(optimizer)
        return {} if sharded is None else sharded.owners

    def unshard_state(
        self, optimizer: Optimizer, param: Param, own: dict[str, Any]
    ) -> dict[str, Any]:
        """All of one parameter's state. All ranks call it, each with its own part."""
        with no_torch_function():
            return self.stepper.sharded[optimizer].whole_state(param, own)

    def as_own_state(self, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        """Mark a state dict as this rank's part, so that loading it cuts nothing."""
        sharded = self.stepper.sharded.get(optimizer)
        return state if sharded is None else sharded.as_own(state)

    # As the listener of backward.

    def before_backward(self) -> None:
        """The plan lacks parameters that have been unfrozen, so a new one is made."""
        if thawed := [param for param in self.schedule.frozen if param.parameter.requires_grad]:
            placing.unfreeze(self.stepper, thawed)
            self.tuner.restart()

    def before_sending_last(self) -> None:
        self.buffers.send_snapshot()

    def after_backward(self) -> None:
        if self.schedule.join.someone:
            return
        try:
            if self.schedule.recorder.recording:
                self._observe()
            elif self.tuner.outdated():
                self.synchronize()
                self.tuner.measure_link()
                self.tuner.restart(under_plan=True)
            elif self.tuner.contest():
                self.synchronize()
                self._follow()
        except Exception as error:
            self.session.fail(error)
            raise

    def _observe(self) -> None:
        self.hooks.check_scripted()
        if (plan := self.tuner.observe(self.deferred.overlaps)) is None:
            return
        # With shard="auto", the first steps run with the leanest placements.
        wanted = {entry.name: place for entry, place in zip(plan.parameters, plan.placements)}
        shared = (param for param in self.params if param.placement != "local")
        if moves := {p: wanted[p.name] for p in shared if wanted[p.name] != p.placement}:
            self.synchronize()
            placing.relax(self.stepper, moves)
            self.hooks.hook_modules()
        self._follow()

    def _follow(self) -> None:
        self.tuner.follow()
        self.deferred.permit(self.tuner.overlaps)

    def _fill(self, shared: list[Param]) -> None:
        """Give every rank rank 0's weights, or else initial ones, and cut the shards."""
        params, queue, init = self.params, self.queue, self.options.init
        blank = [param for param in params if param.parameter.is_meta]
        materializer = Materializer(self.model, params, queue, self.shards)
        stored = init.stored_ids if isinstance(init, Pretrained) else None
        filler = init if callable(init) else Initializer(self.model, stored)
        broadcast_weights(queue, [param for param in shared if has_memory(param.parameter)])
        for param in params:
            if param.placement == "parameters":
                self.shards.add([param])
                unsharded.empty_out(param)
                if (gradient := param.stepped.grad) is not None:  # See Note [Handover].
                    self.stepper.sharded_grads.adopt({param: gradient})
        if isinstance(init, Pretrained):
            with precision.as_masters(params):
                read = functools.partial(filling.fill, queue, params, self.model, init)
                materializer.run(filler, read)
            blank = shared
        elif blank:
            with precision.as_masters(params):
                materializer.run(
                    filler, mend=filler.mend if isinstance(filler, Initializer) else None
                )
        broadcast_weights(queue, [p for p in blank if p.placement in ("none", "optimizer")])

    def _make_tuner(self) -> Tuner:
        goal, levels = self.options.goal, None
        route = goal.plan.route if goal.plan else None
        if route is None or route.ranks_per_node is not None:
            given, planned = self.options.ranks_per_node, route.ranks_per_node if route else None
            levels = nodes.find_levels(self.queue, self.device, given, self.notices.say, planned)
            if planned and levels is None:
                self.notices.say(
                    f"the plan has two levels with {planned} ranks to a node, which these ranks "
                    "cannot form. Collectives go straight among all ranks, and may round otherwise."
                )
        return Tuner(self.schedule, self.optimizers, goal, self.deferred.grads.usage, levels)

    def _settings(self, ids: Set[int]) -> list[dict[str, Any]]:
        groups = ((each, group) for each in self.optimizers for group in each.param_groups)
        shared = (pair for pair in groups if not ids.isdisjoint(map(id, pair[1]["params"])))
        return [record.settings_of(*pair) for pair in shared]

    def _loaded(self, params: list[Param]) -> None:
        """What rounding has left over must not outlast a module's `load_state_dict`."""
        if self.schedule.residuals is not None:
            self.schedule.residuals.discard(params)
        for param in params:
            if (delta := self.shards.deltas.get(param)) is not None:
                param.ready()  # A gather may still be writing it.
                delta.zero_()

    def _wrap(self, optimizer: Optimizer) -> None:
        wrappers: dict[str, Callable[..., Any]] = {
            "step": functools.partial(self._step, optimizer),
            "zero_grad": functools.partial(self.stepper.zero_grad, optimizer),
        }
        if any(param.placement in ("optimizer", "parameters") for param in self.params):
            sharded = self.stepper.shard(optimizer)
            wrappers["add_param_group"] = functools.partial(_add_group, sharded)
            if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
                wrappers["load_state_dict"] = sharded.load_state_dict
            for name in rules.mode_switches(optimizer):
                wrappers[name] = functools.partial(self.stepper.switch_mode, sharded, name)
        if self._twinned:
            add = wrappers.get("add_param_group", lambda original, group: original(group))
            wrappers["add_param_group"] = functools.partial(add_twins, optimizer, add)
        self._unwrap += [attach.wrap_method(optimizer, *each) for each in wrappers.items()]

    def _step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with self.deferred.undo.whole_step(optimizer):
            self.hooks.autograd.before_step()
            if summoned := [param for param in self.schedule.sharded if param.state is SUMMONED]:
                raise InputError(
                    f"optimizer.step() would not reach {summoned[0].name!r} inside fc.gathered"
                )
            return self.stepper.step(optimizer, *args, **kwargs)


class StepProgress(NamedTuple):
    """How far a rank has got with its last step, for whoever would save it now."""

    doubt: str | None  # After the ranks have stopped: why its weights may not be a whole step.
    cut_short: bool  # An exception has left a part of a step applied.
    stepping: bool  # An optimizer is at work, or has raised.
    miscounted: bool  # The program has counted a step that will never be taken.
    in_join: bool
    between_optimizers: bool  # One has stepped, and another has yet to use its gradients.
    in_flight: bool  # A step, or its new weights, still wait for a transfer.


def freed(value: object) -> Param | None:
    """Its `Param`, if this is a parameter whose values are only in shards."""
    param = param_of(behind(value))
    return param if param and param.is_freed else None


def _add_group(sharded: ShardedOptimizer, original: Callable[..., None], group: Any) -> None:
    sharded.refresh()
    original(group)
    try:
        sharded.convert()
    except InputError:
        groups = sharded.optimizer.param_groups
        groups[:] = [each for each in groups if each is not group]
        raise


def _before_fork() -> None:
    for training in list(_started):
        training.deferred.before_fork()


def _after_fork() -> None:
    """The child, such as a DataLoader's worker, gets a plain model if that has its weights."""
    for training in list(_started):
        plain = all(param.state in (READY, SUMMONED) for param in training.params)
        if training.device.type == "cpu" and plain:
            training.hooks.detach()
            training.stepper.unwatch()
            for param in training.params:
                param.shard_grad(False)
                param.become(READY)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
