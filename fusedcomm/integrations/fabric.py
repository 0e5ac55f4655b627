"""A strategy for Lightning Fabric that trains with fc.parallelize in place of DDP."""

import contextlib
from typing import Any

import torch
from lightning.fabric.strategies.ddp import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import nn

from ..errors import InputError
from ..optimizers import Optimizer
from . import _meshes, _shared
from ._roster import Roster

__all__ = ["FusedCommStrategy"]


class FusedCommStrategy(DDPStrategy):
    """Takes the keywords of Fabric's DDPStrategy and of fc.parallelize.

    Those that only tune DDP, such as `find_unused_parameters` and `bucket_cap_mb`, do nothing.
    """

    def __init__(self, **keywords: Any) -> None:
        theirs, self._options = _shared.strategy_keywords(DDPStrategy, keywords)
        super().__init__(**theirs)
        # Fabric takes no optimizer whose parameters are still on the meta device.
        self._roster = Roster(fills_early=True)
        self._backward_sync_control = _SyncControl(self._roster)
        self._saving = False
        self._on_mesh: dict[str, int] | None = None  # A sampler's keywords, from a model's mesh.
        self._sampled: dict[str, Any] | None = None  # Those that a dataloader has been given.

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        on_mesh = self._on_mesh or _meshes.sampler_keywords(self._options, None)
        self._sampled = on_mesh or super().distributed_sampler_kwargs
        return self._sampled

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """DDPStrategy's own would give its names to this class."""

    def module_init_context(self, empty_init: bool | None = None) -> Any:
        """As under FSDP, an empty model that is to be sharded is built on the meta device."""
        if not (empty_init and self._options.get("shard") == "parameters"):
            return super().module_init_context(empty_init)
        stack = contextlib.ExitStack()
        stack.enter_context(torch.device("meta"))
        stack.enter_context(self.precision.module_init_context())
        return stack

    def module_to_device(self, module: nn.Module) -> None:
        if _shared.is_hollow(module):
            _shared.move_what_is_real(module, self.root_device)
        elif self._roster.find(module) is None:
            super().module_to_device(module)

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *scheduler: Any
    ) -> Any:
        """Fabric passes a scheduler from version 2.5.2 on."""
        for optimizer in optimizers:
            self._roster.add_optimizer(optimizer)
        return self.setup_module(module), optimizers, *scheduler

    def setup_module(self, module: nn.Module) -> Any:
        on_mesh = _meshes.sampler_keywords(self._options, module)
        if on_mesh and self._sampled not in (None, on_mesh):
            raise InputError(
                "the ranks that share this model need the same batches, and a dataloader gives "
                "each its own: call setup_dataloaders after setup"
            )
        self._on_mesh = on_mesh or self._on_mesh
        self._roster.make_room(module)
        if self._roster.find(module) is None and any(p.requires_grad for p in module.parameters()):
            self._roster.waiting[module] = self._options
        elif _shared.on_meta(module):
            raise InputError(
                "a frozen model stays whole, so nothing would fill it on the meta device"
            )
        self._roster.start()
        return _Wrapper(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._roster.add_optimizer(optimizer)
        self._roster.start()
        return optimizer

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        module = _unwrapped(module)
        trained = self._roster.find(module)
        return _meshes.whole(module.state_dict()) if trained is None else trained.weights(module)

    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        module = _unwrapped(module)
        if (trained := self._roster.find(module)) is not None:
            trained.load_weights(module, state_dict, strict)
        elif _shared.on_meta(module):
            raise InputError("the model is on the meta device: load it after fabric.setup")
        else:
            module.load_state_dict(_meshes.cut_for(module, state_dict), strict=strict)
            _shared.note_filled(module)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if (trained := self._roster.find_stepped_by(optimizer)) is None:
            return _meshes.whole(super().get_optimizer_state(optimizer))
        return trained.optimizer_state(optimizer, keep=self.is_global_zero or not self._saving)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._saving = True
        try:
            super().save_checkpoint(*args, **kwargs)
        finally:
            self._saving = False


class _Wrapper(nn.Module):
    """Fabric runs `training_step` and marked methods as a forward pass only behind a wrapper."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _SyncControl(_BackwardSyncControl):
    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Any:
        trained = self._roster.find(module) if enabled else None
        return contextlib.nullcontext() if trained is None else trained.training.syncing(False)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, _Wrapper) else module
