"""Builds the parts that train a model, moves parameters between placements, and takes all down."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._torch import no_torch_function
from ..buffers.layout import storage_order
from ..errors import InputError
from ..planning.plan import Plan
from ..runtime.program_order import ProgramOrderQueue
from . import attach
from .autotune import nodes, profiling
from .autotune.tuner import Tuner
from .comm.sharing import share
from .hooks import precision
from .hooks.modules import Passes
from .init import filling
from .init.materialize import Materializer, reset_module
from .init.pretrained import Pretrained
from .optim import rules
from .optim.deferred import DeferredUpdates
from .optim.sharded import ShardedOptimizer
from .optim.step import Stepper
from .options import Notices, Options
from .params import unsharded
from .params.param import READY, SUMMONED, Param, flaw, tensors_of
from .params.shards import Shards
from .schedule.consistency import ConsistencyCheck
from .schedule.model_buffers import BufferSync, broadcast
from .schedule.reductions import Runner

Optimizer = torch.optim.Optimizer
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
        self.model, self.optimizers, self.params, self.options = model, optimizers, params, options
        self.queue, self.session, self.device = queue, queue.session, params[0].device
        self.is_local = is_local
        self.notices = Notices(options.overlap_forward)
        self.agreement = ConsistencyCheck(queue, optimizers, options.drift)
        nodes.lay_shards(self.session, self.device, options.shard_ranks)
        self.runner = runner = Runner(queue, params, options, self.agreement)
        self.shards = Shards(queue, self.device, runner.sends_changes)
        self.buffers = BufferSync(model, queue, runner.joining, options, is_local)
        self.pending = pending = DeferredUpdates(
            runner, self.agreement, params, optimizers, self.notices
        )
        self.stepper = Stepper(
            runner, params, self.shards, pending, self.agreement, optimizers, self.notices
        )
        self.passes = Passes(
            model, params, runner, pending, self.stepper, self.agreement, self.buffers,
            self.notices, self._unfreeze, self._observe,
        )  # fmt: skip
        self._unwrap: list[Callable[[], None]] = []

    def start(self, allowed: profiling.Allowed) -> None:
        """Every rank has the same model; make its values the same, and begin to follow it."""
        params, queue, rank = self.params, self.queue, self.session.peers.rank
        shared = [param for param in params if param.placement != "local"]
        blank = [param for param in params if param.parameter.is_meta]
        materializer = Materializer(self.model, params, queue, self.shards)
        freed = [param for param in params if param.placement == "parameters"]
        # The link is measured while the rank holds least: before it fills shards, or after it cuts.
        tuner = self._make_tuner(allowed) if blank else None
        with torch.no_grad():
            broadcast(queue, [param.parameter for param in shared if not param.parameter.is_meta])
            for param in freed:
                self.shards.add([param])
                unsharded.empty_out(param)
            if isinstance(init := self.options.init, Pretrained):
                with precision.as_masters(params):
                    read = functools.partial(filling.fill, self, self.model, init)
                    materializer.run(filling.compute_buffers(self.model, init), read)
                blank = shared
            elif blank:
                with precision.as_masters(params):
                    materializer.run(init or reset_module)
            if blank:
                broadcast(
                    queue, [p.parameter for p in blank if p.placement in ("none", "optimizer")]
                )
            self.buffers.start()
        own = None if rank else [storage_order(unsharded.like(param)) for param in shared]
        in_doubt = [vars(each).pop(_IN_DOUBT, False) for each in self.optimizers]
        answer = queue.barrier("the start of training", own, flag=any(in_doubt))
        for param, order in zip(shared, answer.value):
            param.order = order and tuple(order)
        if answer.flagged:
            self.share_optimizer_state(source=0)

        with no_torch_function(), torch.no_grad():
            for param in params:
                param.keeper = self.passes
            self.shards.add([p for p in params if p.placement == "optimizer" and p.trainable])
            for optimizer in self.optimizers:
                self._wrap(optimizer)
            self.tuner = tuner or self._make_tuner(allowed)
            self.tuner.restart()
            cast_to = self.options.param_dtype if self.options.cast_forward_inputs else None
            self.casts = precision.Casts(self.model, params, cast_to)
            self.passes.overlapping = self.options.overlap_forward
            self.passes.attach(self.is_local)
            self.passes.check_scripted()
        if self.options.wire_dtype is torch.int8:
            self._watch_loads()
        _started.add(self)
        weakref.finalize(self, self.session.request_close).atexit = False

    @property
    def has_shards(self) -> bool:
        return bool(self.shards.ids)

    def synchronize(self) -> None:
        """Finish what is pending, for the current stream. Launches nothing."""
        self.passes.forget_failed()
        self.pending.synchronize()
        with no_torch_function():
            self.runner.drop_wholes()

    def make_whole(
        self, params: list[Param], keep_shards: bool = False, state_on_cpu: bool = False
    ) -> None:
        """The weights, and unless `keep_shards` the gradients and optimizer state too.

        Nothing is pending, and the ranks have met. Call it unguarded.
        """
        scattered = self.stepper.scattered
        scattered.follow_shards()
        for sharded in self.stepper.sharded.values():
            sharded.refresh()
        for param in params:
            assert param.shard is not None
            if param.placement == "parameters" and param.state is not SUMMONED:
                param.parameter.data = self.shards.join(param, param.shard)
            if param.narrowed and (unsent := param.parameter.grad) is not None:
                param.parameter.grad = unsent.to(param.master_dtype)
            param.become(READY)
            if keep_shards:
                continue
            if param.scattered:
                gradient = self.shards.join(param, scattered.gradients[param])
                unsent = param.parameter.grad  # As under no_sync.
                scattered.zero([param], set_to_none=True)
                param.parameter.grad = gradient if unsent is None else gradient.add_(unsent)
            for sharded in self.stepper.sharded.values():
                sharded.restore(param, state_on_cpu)
            self.shards.remove(param)

    def share_optimizer_state(self, source: int) -> None:
        """That of the whole parameters which all ranks keep alike. The ranks have met."""
        alike = {id(p.parameter): p for p in self.params if p.placement != "local"}
        states = [(each.state, tensor) for each in self.optimizers for tensor in tensors_of(each)]
        named = [(state, tensor, alike.get(id(tensor))) for state, tensor in states]
        members = sorted(
            ((param.index, state, tensor) for state, tensor, param in named if param),
            key=lambda m: m[0],
        )
        own = [state.get(tensor) for _, state, tensor in members]
        received = share(self.queue, self.device, own, source, "the optimizer's state")
        if received is own:
            return
        for (_, state, tensor), value in zip(members, received):
            state.pop(tensor, None)
            state.update({} if value is None else {tensor: value})

    def close(self, in_doubt: bool) -> None:
        """Take everything off the model and its optimizers. No parameter has a shard any more."""
        _started.discard(self)
        self.passes.detach()
        self.casts.close()
        self.stepper.unwatch()
        for unwrap in reversed(self._unwrap):
            unwrap()
        for sharded in self.stepper.sharded.values():
            sharded.close()
        for holders in self.pending.holders.values():
            holders.close()
        for optimizer in self.optimizers if in_doubt else ():
            vars(optimizer)[_IN_DOUBT] = True
        for param in self.params:
            param.show()
            param.become(READY)
        self.stepper.partial_states.check()

    def _make_tuner(self, allowed: profiling.Allowed) -> Tuner:
        options, habits = self.options, self.pending.habits
        levels = nodes.find_levels(
            self.queue, self.device, options.ranks_per_node, self.notices.say
        )
        return Tuner(self.runner, self.params, self.optimizers, options, allowed, habits, levels)

    def _watch_loads(self) -> None:
        """What rounding has left over must not outlast a module's `load_state_dict`."""
        by_id = {id(param.parameter): param for param in self.params}
        for module in self.model.modules():
            if own := [by_id[id(p)] for p in module.parameters(recurse=False) if id(p) in by_id]:
                hook = attach.Attached(functools.partial(self._loaded, own), None)
                handle = nn.Module.register_load_state_dict_post_hook(module, hook)
                self._unwrap.append(handle.remove)

    def _loaded(self, params: list[Param], *_: object) -> None:
        if self.runner.residuals is not None:
            self.runner.residuals.discard(params)
        for param in params:
            if param.owed is not None:
                param.ready()  # A gather may still be writing what it owes.
                param.owed.zero_()

    def _wrap(self, optimizer: Optimizer) -> None:
        wrappers: dict[str, Callable[..., Any]] = {
            "step": functools.partial(self._step, optimizer),
            "zero_grad": functools.partial(self.stepper.zero_grad, optimizer),
        }
        if any(param.placement in ("optimizer", "parameters") for param in self.params):
            place = [self.session.routes.sharded.shard, self.session.routes.sharded.shards]
            number = len(self.stepper.sharded)
            watch = functools.partial(self.stepper.partial_states.watch, optimizer, number)
            sharded = ShardedOptimizer(optimizer, self.params, self.shards, place, watch)
            self.stepper.sharded[optimizer] = sharded
            wrappers["add_param_group"] = functools.partial(_add_group, sharded)
            if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
                wrappers["load_state_dict"] = sharded.load_state_dict
            for name in rules.mode_switches(optimizer):
                wrappers[name] = functools.partial(self.stepper.switch_mode, sharded, name)
        self._unwrap += [attach.wrap_method(optimizer, *each) for each in wrappers.items()]

    def _step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with self.pending.undo.whole_step(optimizer):
            self.passes.before_step()
            if held := [param for param in self.runner.freed if param.state is SUMMONED]:
                raise InputError(
                    f"optimizer.step() would not reach {held[0].name!r} inside fc.gathered"
                )
            return self.stepper.step(optimizer, *args, **kwargs)

    def _unfreeze(self, params: list[Param]) -> None:
        """At the start of a backward that sends. The plan lacks them, so a new one is made."""
        self.runner.joining.refuse(f"unfreezing {params[0].name!r}")
        for param in params:
            if param.shard is None and (problem := flaw(param.parameter, None, param.placement)):
                self.runner.fail(f"parameter {param.name!r}: {problem}")
        self.queue.barrier(f"unfreezing {len(params)} parameters, from {params[0].name!r} on")
        for param in params:
            param.trainable = True
            if param.shard is not None:
                param.shard.requires_grad = True
        self.shards.add([param for param in params if param.placement == "optimizer"])
        try:
            for sharded in self.stepper.sharded.values():
                sharded.convert()
        except InputError as error:
            self.runner.fail(str(error))
        self.restart()

    def restart(self, under_plan: bool = False) -> None:
        self.pending.defers = False
        self.tuner.restart(under_plan)

    def _observe(self) -> None:
        if self.runner.joining.someone:
            return
        try:
            if self.runner.recorder is None:
                if self.tuner.outdated(self.agreement):
                    self.synchronize()
                    self.tuner.measure_link()
                    self.restart(under_plan=True)
                return
            self.passes.check_scripted()
            if (plan := self.tuner.observe(self.passes.overlapping)) is not None:
                self._place(plan)
                self.runner.follow(plan)
                self.pending.defers = self.passes.overlapping
        except Exception as error:
            self.session.fail(error)
            raise

    def _place(self, plan: Plan) -> None:
        """With shard="auto", the first steps run with the leanest placements. Plans only relax."""
        wanted = {entry.name: place for entry, place in zip(plan.parameters, plan.placements)}
        wanted |= {p.name: "local" for p in self.params if p.placement == "local"}  # Not rank 0's.
        moved = [param for param in self.params if wanted[param.name] != param.placement]
        if not moved:
            return
        self.synchronize()
        copied = [p for p in self.params if wanted[p.name] == "optimizer" and p.trainable]
        kept = set(copied)
        self.make_whole([p for p in moved if p.shard is not None and p not in kept])
        self.make_whole([p for p in copied if p.placement == "parameters"], keep_shards=True)
        for param in moved:
            param.placement = wanted[param.name]
        self.shards.forget_copies()
        self.shards.add(copied)
        for sharded in self.stepper.sharded.values():
            sharded.convert(tried=True)
        self.passes.hook_modules()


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
        training.pending.before_fork()


def _after_fork() -> None:
    """The child, such as a DataLoader's worker, gets a plain model if that has its weights."""
    for training in list(_started):
        if training.device.type == "cpu" and all(
            p.state in (READY, SUMMONED) for p in training.params
        ):
            training.passes.detach()
            training.stepper.unwatch()
            for param in training.params:
                param.scattered = False
                param.become(READY)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
