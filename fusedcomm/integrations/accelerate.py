"""An Accelerator that trains with fc.parallelize in place of DDP."""

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, cast

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType, release_memory, str_to_bool
from torch import nn

from ..errors import FusedCommError, InputError
from ..hf import distributed
from ..optimizers import Optimizer
from ..training import api, attach
from ..transport import meshes
from ..transport.meshes import DeviceMesh
from ..transport.peers import Peers
from . import _meshes, _shared
from ._roster import Roster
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


@contextlib.contextmanager
def allowing_cpu_meshes() -> Iterator[None]:
    """Accelerate refuses a parallelism config on CPU ranks, which we serve as any others."""
    own = accelerate.Accelerator.multi_device
    accelerate.Accelerator.multi_device = property(
        lambda self: own.fget(self) or self.distributed_type == DistributedType.MULTI_CPU
    )
    try:
        yield
    finally:
        accelerate.Accelerator.multi_device = own


def _options_of(config: Any, mesh: DeviceMesh) -> dict[str, Any]:
    """What a parallelism config asks of data parallelism."""
    names = tuple(config.dp_dim_names)
    options: dict[str, Any] = {"mesh": mesh[names] if names else meshes.alone(mesh)}
    return options | ({"shard": "parameters"} if config.dp_shard_enabled else {})


class Accelerator(accelerate.Accelerator):
    """Takes Accelerate's arguments, and in `fusedcomm` the keywords of fc.parallelize."""

    def __init__(
        self, *args: Any, fusedcomm: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        options = _shared.checked(fusedcomm)
        _shared.refuse({name: kwargs.get(name) is not None for name in _PLUGINS})
        refuse_launch()
        with allowing_cpu_meshes():
            super().__init__(*args, **kwargs)
        self._take_over(options)

    def _take_over(self, options: dict[str, Any]) -> None:
        handler, config = self.ddp_handler, getattr(self, "parallelism_config", None)
        _shared.refuse(
            {
                str(self.distributed_type.value): self.distributed_type not in _SERVED,
                "cp_size": config and config.cp_size > 1,
                "sp_size": getattr(config, "sp_size", 1) > 1,
                "a DDP comm_hook": handler and handler.comm_hook.value != "no",
            }
        )
        if handler is not None and not handler.broadcast_buffers:
            options = {"broadcast_buffers": False} | options
        if config and config.total_size > config.dp_replicate_size and "group" not in options:
            options = _options_of(config, self.torch_device_mesh) | options
        limit = getattr(self.init_handler, "timeout", None)
        if limit and limit.total_seconds() > Peers.of(None).timeout():  # The group was there first.
            options = {"timeout": limit} | options
        self._options = options
        self._roster = Roster()
        self._prepared: weakref.WeakSet[AcceleratedOptimizer] = weakref.WeakSet()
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
        trainable = any(each.requires_grad for each in model.parameters())
        if not evaluation_mode:
            self._roster.make_room(model)
            known = self._find(model)
        if _shared.on_meta(model) and not trainable:
            raise InputError(
                "a frozen model that is prepared by itself stays whole, so nothing would fill it "
                "on the meta device: load its weights first"
            )
        if hollow := _shared.is_hollow(model):
            _shared.move_what_is_real(model, self.device)
        if known is not None or hollow or distributed.is_distributed(model):
            device_placement = False
        model = cast(
            nn.Module, super().prepare_model(model, device_placement, evaluation_mode=True)
        )
        if not (known or evaluation_mode) and trainable:
            self._roster.waiting[model] = self._options
            self._start()
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        inner = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        if self._roster.find_stepped_by(inner) is not None:
            device_placement = False
        prepared = super().prepare_optimizer(optimizer, device_placement)
        self._prepared.add(prepared)
        self._roster.add_optimizer(inner)
        self._start()
        return prepared

    def backward(self, loss: Any, **kwargs: Any) -> None:
        self._roster.check_optimizers("accelerator.prepare")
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
        if (trained := self._find(model)) is None or not trained.indirect:
            return super().get_state_dict(model, unwrap)
        return trained.weights(self.unwrap_model(model) if unwrap else model)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        each_node = self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if each_node else self.is_main_process
        with self._whole_optimizers(keep=writes):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        if any(each.training.has_shards for each in self._roster.live()):
            kwargs.setdefault("map_location", "cpu")  # Or each GPU would hold the whole state.
        hook = functools.partial(self._load_into_shards, kwargs.get("strict", True))
        with self.register_load_state_pre_hook(hook):
            super().load_state(*args, **kwargs)
        for trained in self._roster.live():
            trained.loaded()

    def free_memory(self, *objects: Any) -> Any:
        """As under DDP, a model that the program still holds goes on averaging."""
        self._roster.forget_waiting()
        cleared = super().free_memory(*objects)
        release_memory()  # Hooks make cycles of the models that it has only just let go of.
        return cleared

    def end_training(self) -> None:
        for trained in self._roster.live():
            self._finish(trained)
        self._roster.forget_waiting()
        super().end_training()

    def _find(self, model: nn.Module) -> Trained | None:
        return self._roster.find(model)

    def _finish(self, trained: Trained) -> None:
        trained.finish()
        self._retire(trained)

    def _retire(self, trained: Trained) -> None:
        """If it has been released, its prepared optimizers must not step unaveraged gradients."""
        for each in self._prepared if trained.released and self.num_processes > 1 else ():
            if each.optimizer in trained.training.optimizers:
                guard = functools.partial(_step_if_averaged, each.optimizer)
                attach.wrap_method(each, "step", guard)

    def _check_batches(self) -> None:
        """A prepared dataloader repeats its batches only along the config's `tp_size`."""
        own = getattr(getattr(self, "parallelism_config", None), "tp_size", 1)
        groups = (self._roster.waiting, *(each.members for each in self._roster.live()))
        for model, options in (pair for each in groups for pair in each.items()):
            found = _meshes.has_dtensors(model) and _meshes.sampler_keywords(options, model)
            if found and (needed := self.num_processes // found["num_replicas"]) != own:
                raise InputError(
                    f"this model needs the same batches on groups of {needed} ranks, which the "
                    "prepared dataloader would not give: pass "
                    f"parallelism_config=ParallelismConfig(tp_size={needed}, ...)"
                )

    def _start(self) -> None:
        if self._preparing:
            return
        if self._dataloaders:
            self._check_batches()
        for trained in self._roster.start():
            for each in self._prepared:
                if each.optimizer in trained.training.optimizers and each.scaler is not None:
                    # It has kept the optimizer's `step`, and would put that back in place of ours.
                    AcceleratedOptimizer.__init__(each, each.optimizer, False, each.scaler)

    @contextlib.contextmanager
    def _whole_optimizers(self, keep: bool) -> Iterator[None]:
        """Within it, each optimizer's `state_dict` is whole on the ranks that `keep` it."""
        with contextlib.ExitStack() as stack:
            for trained in self._roster.live():
                for optimizer in trained.spread:
                    whole = functools.partial(copy.copy, trained.optimizer_state(optimizer, keep))
                    stack.enter_context(_shared.answering(optimizer, "state_dict", whole))
            yield

    def _load_into_shards(self, strict: bool, models: list[nn.Module], _: str) -> None:
        for position, model in enumerate(models):
            if (trained := self._find(model)) is not None and trained.indirect:
                load = functools.partial(trained.load_weights, model, strict=strict)
                models[position] = _IntoShards(load)


class _IntoShards(nn.Module):
    """Takes a model's place while Accelerate loads, which would first make it whole."""

    def __init__(self, load: Any) -> None:
        super().__init__()
        self._load = load

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        return self._load(state_dict)


def _step_if_averaged(optimizer: Optimizer, step: Any, *args: Any, **kwargs: Any) -> Any:
    """The `step` of a prepared optimizer whose model has been released."""
    if not any(optimizer in each.optimizers for each in api.training_states()):
        raise FusedCommError(
            "this optimizer's training has ended, with train() or end_training(), and its "
            "gradients are no longer averaged. To train on, pass the model and the optimizer "
            "to accelerator.prepare again"
        )
    return step(*args, **kwargs)
