"""An Accelerator that trains with fc.parallelize in place of DDP."""

import contextlib
import copy
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any, cast

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType, str_to_bool
from torch import nn

from ..errors import FusedCommError, InputError
from ..optimizers import Optimizer, tensors_of
from ..training import api
from ..transport.peers import Peers
from . import _shared
from ._shared import Trained

__all__ = ["Accelerator"]

_PLUGINS = (
    "fsdp_plugin", "deepspeed_plugin", "deepspeed_plugins", "megatron_lm_plugin", "torch_tp_plugin",
)  # fmt: skip
_VARIABLES = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_MEGATRON_LM")
_SERVED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


def refuse_launch() -> None:
    """What `accelerate launch` has turned on, before Accelerate acts on it."""
    _shared.refuse({name: str_to_bool(os.environ.get(name, "0")) for name in _VARIABLES})


class Accelerator(accelerate.Accelerator):
    """Takes Accelerate's arguments, and in `fusedcomm` the keywords of fc.parallelize."""

    def __init__(
        self, *args: Any, fusedcomm: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        options = _shared.checked(fusedcomm)
        _shared.refuse({name: kwargs.get(name) is not None for name in _PLUGINS})
        refuse_launch()
        super().__init__(*args, **kwargs)
        self._take_over(options)

    def _take_over(self, options: dict[str, Any]) -> None:
        handler, mesh = self.ddp_handler, getattr(self, "parallelism_config", None)
        _shared.refuse(
            {
                str(self.distributed_type.value): self.distributed_type not in _SERVED,
                "parallelism_config": mesh and mesh.total_size > mesh.dp_replicate_size,
                "a DDP comm_hook": handler and handler.comm_hook.value != "no",
            }
        )
        if handler is not None and not handler.broadcast_buffers:
            options = {"broadcast_buffers": False} | options
        limit = getattr(self.init_handler, "timeout", None)
        if limit and limit.total_seconds() > Peers.of(None).timeout():  # The group was there first.
            options = {"timeout": limit} | options
        self._options = options
        self._waiting: dict[nn.Module, dict[str, Any]] = {}  # Not yet begun, with their options.
        self._members: dict[Trained, dict[nn.Module, dict[str, Any]]] = {}  # The same, once begun.
        self._preparing = False

    def prepare(self, *args: Any, fusedcomm: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
        """`fusedcomm` adds to the accelerator's options, for the models in this call."""
        before = self._options
        self._options, self._preparing = before | _shared.checked(fusedcomm), True
        try:
            prepared = super().prepare(*args, **kwargs)
        finally:
            self._options, self._preparing = before, False
        self._start()
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        known = self._find(model)
        if known is not None and model is known.training.model:
            self._models += [] if model in self._models else [model]
            return model
        trainable, live = [p for p in model.parameters() if p.requires_grad], self._live()
        if not evaluation_mode and not all(any(t.owns(p) for t in live) for p in trainable):
            while known is not None:  # It has parameters of a prepared model, and new ones.
                self._reopen(known)
                known = self._find(model)
        if _shared.on_meta(model) and not trainable:
            raise InputError(
                "a frozen model that is prepared by itself stays whole, so nothing would fill it "
                "on the meta device: load its weights first"
            )
        if _shared.on_meta(model):
            _shared.move_what_is_real(model, self.device)
        if known is not None or _shared.on_meta(model):
            device_placement = False
        model = cast(
            nn.Module, super().prepare_model(model, device_placement, evaluation_mode=True)
        )
        if not (known or evaluation_mode) and trainable:
            self._waiting[model] = self._options
            self._start()
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if any(optimizer in each.training.optimizers for each in self._live()):
            device_placement = False
        prepared = super().prepare_optimizer(optimizer, device_placement)
        self._start()
        return prepared

    def backward(self, loss: Any, **kwargs: Any) -> None:
        if not any(each.training.optimizers for each in self._live()):
            groups = (self._waiting, *self._members.values())
            if any(_shared.asks_for_shards(own) for each in groups for own in each.values()):
                raise InputError(
                    "shard: expected the model's optimizer in accelerator.prepare, too"
                )
        super().backward(loss, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        trained = self._find(model)
        with contextlib.nullcontext() if trained is None else trained.training.syncing(False):
            yield

    @contextlib.contextmanager
    def trigger_sync_in_backward(self, model: nn.Module) -> Iterator[None]:
        trained = self._find(model)
        with contextlib.nullcontext() if trained is None else trained.training.syncing(True):
            yield

    @contextlib.contextmanager
    def join_uneven_inputs(
        self, joinables: list[Any], even_batches: bool | None = None
    ) -> Iterator[None]:
        models = (each for each in joinables if isinstance(each, nn.Module))
        joined = list(dict.fromkeys(filter(None, map(self._find, models))))
        if len(joined) > 1:
            raise InputError(f"join_uneven_inputs: expected one model, got {len(joined)}")
        samplers = (getattr(each, "batch_sampler", None) for each in self._dataloaders)
        with contextlib.ExitStack() as stack:
            for sampler in samplers if even_batches is not None else ():
                if sampler is not None and hasattr(sampler, "even_batches"):
                    stack.callback(setattr, sampler, "even_batches", sampler.even_batches)
                    sampler.even_batches = even_batches
            if joined and not (self.even_batches if even_batches is None else even_batches):
                stack.enter_context(api.join(joined[0].training.model))
            yield

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if (trained := self._find(model)) is None or not trained.freed:
            return super().get_state_dict(model, unwrap)
        return trained.weights(self.unwrap_model(model) if unwrap else model)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        each_node = self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if each_node else self.is_main_process
        with self._whole_optimizers(keep=writes):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        if any(each.training.has_shards for each in self._live()):
            kwargs.setdefault("map_location", "cpu")  # Or each GPU would hold the whole state.
        hook = functools.partial(self._load_into_shards, kwargs.get("strict", True))
        with self.register_load_state_pre_hook(hook):
            super().load_state(*args, **kwargs)
        for trained in self._live():
            trained.loaded()

    def free_memory(self, *objects: Any) -> Any:
        self._finish()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        self._finish()
        super().end_training()

    def _live(self) -> list[Trained]:
        self._members = {each: own for each, own in self._members.items() if not each.released}
        return list(self._members)

    def _find(self, model: nn.Module) -> Trained | None:
        return next((each for each in self._live() if each.has(model)), None)

    def _finish(self) -> None:
        for trained in self._live():
            trained.finish()
            ended = (
                trained.training.optimizers if trained.released and self.num_processes > 1 else []
            )
            for each in self._optimizers:
                if each.optimizer in ended and type(each) is AcceleratedOptimizer:
                    each.__class__ = _Ended
        self._waiting.clear()

    def _start(self) -> None:
        """Models and optimizers may come in any order, and in separate calls.

        Until a model's optimizer has come, its gradients are averaged as DDP would average them.
        """
        if self._preparing:
            return
        for trained in self._live():
            training = trained.training
            new = (o for o in self._optimizers_of([training.model]) if o not in training.optimizers)
            if any(new) or any(
                trained.has(model) or any(_steps(o, model) for o in training.sharded_optimizers)
                for model in self._waiting
            ):
                self._reopen(trained)
        while models := self._next_models():
            self._parallelize(models)

    def _reopen(self, trained: Trained) -> None:
        """Its models are parallelized anew, with what has come since."""
        trained.release()
        self._waiting = self._members[trained] | self._waiting

    def _next_models(self) -> list[nn.Module]:
        """Those that have to be parallelized now, as one."""
        for model in self._waiting:
            models = [model]
            for each in models:
                models += [m for m in self._waiting if m not in models and self._tied(each, m)]
            if self._optimizers_of(models) or not any(map(_shared.on_meta, models)):
                return models
        return []

    def _tied(self, one: nn.Module, other: nn.Module) -> bool:
        """By a parameter that both have, or by an optimizer of both that is to be sharded."""
        if not _ids(one).isdisjoint(_ids(other)):
            return True
        sharded = any(_shared.asks_for_shards(self._waiting[each]) for each in (one, other))
        return sharded and any(_steps(each, other) for each in self._optimizers_of([one]))

    def _optimizers_of(self, models: list[nn.Module]) -> list[Optimizer]:
        own = (each.optimizer for each in self._optimizers)
        return [each for each in dict.fromkeys(own) if any(_steps(each, m) for m in models)]

    def _parallelize(self, models: list[nn.Module]) -> None:
        outer = [m for m in models if not any(m is not o and m in o.modules() for o in models)]
        options, optimizers = self._waiting[outer[0]], self._optimizers_of(models)
        if any(self._waiting[each] != options for each in outer):
            raise InputError(
                "fusedcomm: expected the same options for models that share a parameter or a "
                "sharded optimizer"
            )
        root = outer[0] if len(outer) == 1 else nn.ModuleList(outer)
        trained = Trained(root, optimizers, options if optimizers else _without_shards(options))
        self._members[trained] = {model: self._waiting.pop(model) for model in models}
        for each in self._optimizers:
            if each.optimizer in optimizers and each.scaler is not None:
                # It has kept the optimizer's `step`, and would put that back in place of ours.
                AcceleratedOptimizer.__init__(each, each.optimizer, False, each.scaler)

    @contextlib.contextmanager
    def _whole_optimizers(self, keep: bool) -> Iterator[None]:
        """Within it, each optimizer's `state_dict` is whole on the ranks that `keep` it."""
        with contextlib.ExitStack() as stack:
            for trained in self._live():
                for optimizer in trained.training.sharded_optimizers:
                    whole = functools.partial(copy.copy, trained.optimizer_state(optimizer, keep))
                    stack.enter_context(_shared.answering(optimizer, "state_dict", whole))
            yield

    def _load_into_shards(self, strict: bool, models: list[nn.Module], _: str) -> None:
        for position, model in enumerate(models):
            if (trained := self._find(model)) is not None and trained.freed:
                load = functools.partial(trained.load_weights, model, strict=strict)
                models[position] = _IntoShards(load)


class _IntoShards(nn.Module):
    """Takes a model's place while Accelerate loads, which would first make it whole."""

    def __init__(self, load: Any) -> None:
        super().__init__()
        self._load = load

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        return self._load(state_dict)


class _Ended(AcceleratedOptimizer):
    """A prepared optimizer whose model has been released.

    Accelerate's DDP goes on averaging after `free_memory`, so a program may well step it again.
    """

    def step(self, closure: Any = None) -> Any:
        if not any(self.optimizer in each.optimizers for each in api.training_states()):
            raise FusedCommError(
                "this optimizer's training has ended, by free_memory() or end_training(), and its "
                "gradients are no longer averaged. To train on, pass the model and the optimizer "
                "to accelerator.prepare again"
            )
        return super().step(closure)


def _ids(model: nn.Module) -> set[int]:
    return set(map(id, model.parameters()))


def _steps(optimizer: Optimizer, model: nn.Module) -> bool:
    return not _ids(model).isdisjoint(map(id, tensors_of(optimizer)))


def _without_shards(options: dict[str, Any]) -> dict[str, Any]:
    """What applies to a model with no optimizer."""
    kept = ("timeout", "group", "broadcast_buffers", "forward_sync_buffers", "wire_dtype", "drift")
    plain = {key: value for key, value in options.items() if key in kept}
    if isinstance(shard := options.get("shard"), Mapping):
        plain["shard"] = {name: mode if mode == "local" else "none" for name, mode in shard.items()}
    elif shard == "local":
        plain["shard"] = shard
    return plain
