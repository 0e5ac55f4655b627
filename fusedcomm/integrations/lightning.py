"""A Lightning strategy that trains with fc.parallelize in place of DDP."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from ..errors import InputError
from ..optimizers import Optimizer
from . import _meshes, _shared
from ._shared import Trained

__all__ = ["FusedCommStrategy"]

# The hooks in which callbacks use the weights, on all ranks alike. The last class is new in 2.6.
_AVERAGING = {
    "StochasticWeightAveraging": ("setup", "on_train_epoch_start", "on_train_end"),
    "WeightAveraging": (
        "setup", "on_train_batch_end", "on_train_epoch_end", "on_train_end", "on_load_checkpoint",
        "on_validation_epoch_start", "on_validation_epoch_end",
    ),
}  # fmt: skip
_TOGGLES = ("toggle_optimizer", "untoggle_optimizer")


class FusedCommStrategy(DDPStrategy):
    """Takes the keywords of DDPStrategy and of fc.parallelize.

    Those that only tune DDP, such as `find_unused_parameters` and `bucket_cap_mb`, do nothing.
    """

    def __init__(self, **keywords: Any) -> None:
        theirs, self._options = _shared.strategy_keywords(DDPStrategy, keywords)
        super().__init__(**theirs)
        self._started: Trained | None = None
        self._restored: tuple[Mapping[str, Any], bool] | None = None  # For a model on meta.
        self._evaluation = contextlib.ExitStack()

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """DDPStrategy's own would give its names to this class."""

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _trained(self) -> Trained | None:
        started = self._started
        return started if started and not started.released and started.has(self._module) else None

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        on_mesh = _meshes.sampler_keywords(self._options, self.lightning_module)
        return on_mesh or super().distributed_sampler_kwargs

    # Set-up.

    def setup(self, trainer: pl.Trainer) -> None:
        fitting = trainer.state.fn == TrainerFn.FITTING
        if self._trained is not None and not fitting:  # Its shards were kept.
            assert self.accelerator is not None
            self.accelerator.setup(trainer)
            return self.setup_precision_plugin()
        if self._trained is not None and self._options.get(_shared.KEEP):
            self._trained.suspend()  # Another fit brings other optimizers.
        elif self._trained is not None:
            self._trained.release(state_on_cpu=True)
        if _shared.on_meta(self._module) and not fitting:
            raise InputError("the model is on the meta device until trainer.fit fills it")
        if fitting:
            self._check_shards(trainer)
        super().setup(trainer)

    def _check_shards(self, trainer: pl.Trainer) -> None:
        """Each of these would fail only after some epochs."""
        options, module = self._options, self._module
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        kinds = {kind.__name__: type(c).__name__ for c in callbacks for kind in type(c).__mro__}
        if _shared.asks_for_shards(options) and "BaseFinetuning" in kinds:
            raise InputError(
                f"{kinds['BaseFinetuning']} looks for parameters in the optimizer, which holds "
                'shards: use shard="none", or set requires_grad in a hook of your own'
            )
        if not _shared.asks_for_shards(options, besides="optimizer"):
            return
        keywords = inspect.signature(module.state_dict).parameters.values()
        if _shared.on_meta(module) and (names := [kinds[k] for k in _AVERAGING if k in kinds]):
            problem = f"{names[0]} would copy the model while it is on the meta device"
        elif not any(
            each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in keywords
        ):
            problem = f"{type(module).__name__}.state_dict must take **kwargs, and pass them on"
        elif self._start_method != "popen" and options.get(_shared.KEEP, _shared.is_hollow(module)):
            problem = (
                f"start_method={self._start_method!r} cannot return a model that stays sharded"
            )
        else:
            return
        raise InputError(f'with shard="parameters", {problem}')

    def model_to_device(self) -> None:
        if _shared.is_hollow(self._module):
            _shared.move_what_is_real(self._module, self.root_device)
        else:
            super().model_to_device()

    def configure_ddp(self) -> None:
        """The optimizers have to exist first."""

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        if self._trained is not None:  # The program itself asks for new ones.
            self._trained.suspend()
        super().setup_optimizers(trainer)
        module = self._module
        optimizers = [each for each in self.optimizers if each.param_groups]
        self._started = trained = Trained(module, optimizers, self._options)
        if self._restored is not None:
            trained.load_weights(module, *self._restored)
            self._restored = None
        for name in _TOGGLES if trained.training.sharded_optimizers else ():
            trained.override(module, name, self._toggle)
        for callback in trainer.callbacks if trained.freed else ():  # type: ignore[attr-defined]
            for kind in type(callback).__mro__:
                for name in _AVERAGING.get(kind.__name__, ()):
                    trained.serve(callback, name)

    # Steps.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """A pass begins when the model is called, and a `training_step` need never call it."""
        module, step = self._module, self._module.training_step
        with self.precision_plugin.train_step_context():
            if module.automatic_optimization:
                return self._call_as_forward(step, *args, **kwargs)
            # It runs backward and steps by itself, and those belong outside a forward pass.
            inputs: list[Any] = []  # As its hooks leave them.
            self._call_as_forward(lambda *a, **k: inputs.extend((a, k)), *args, **kwargs)
            return step(*inputs[0], **inputs[1])

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """As under DDP, it begins from rank 0's buffers, however it calls the model."""
        if self._trained is None:
            return super().validation_step(*args, **kwargs)
        self._trained.training.before_validation()
        with self.precision_plugin.val_step_context():
            return self._call_as_forward(self._module.validation_step, *args, **kwargs)

    def _call_as_forward(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `step` between the module's hooks. Within it, `forward` is the module's own again."""
        with contextlib.ExitStack() as stack:

            @functools.wraps(step)  # So that a compiled step is known for one.
            def forward(*args: Any, **kwargs: Any) -> Any:
                stack.close()
                return step(*args, **kwargs)

            stack.enter_context(_shared.answering(self._module, "forward", forward))
            if (trained := self._trained) is not None:
                stack.enter_context(trained.training.uncast())  # A batch has targets too.
            return self._module(*args, **kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        trained = self._trained
        with contextlib.nullcontext() if trained is None else trained.training.syncing(False):
            yield

    def on_validation_start(self) -> None:
        if self._trained is not None:
            self._evaluation.enter_context(self._trained.evaluating())

    def on_validation_end(self) -> None:
        self._evaluation.close()

    def _toggle(self, own: Callable[..., None], optimizer: Any) -> None:
        """Lightning freezes what the optimizers' groups hold, and that must not be the shards."""
        trained = self._trained
        params = trained.training.params if trained else []
        parameters = {id(param.shard): param.parameter for param in params}
        groups = [group["params"] for each in self.optimizers for group in each.param_groups]
        before = [list(each) for each in groups]
        try:
            for group in groups:
                group[:] = [parameters.get(id(each), each) for each in group]
            own(optimizer)
        finally:
            for group, members in zip(groups, before):
                group[:] = members

    # Checkpoints.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if (trained := self._trained) is None:
            return _meshes.whole(super().lightning_module_state_dict())
        return trained.weights(self._module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, LightningOptimizer):
            optimizer = optimizer.optimizer
        if (trained := self._trained) is None:
            return _meshes.whole(super().optimizer_state(optimizer))
        return trained.optimizer_state(optimizer, keep=self.is_global_zero)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._trained is not None:
            self._trained.load_weights(self._module, checkpoint["state_dict"], strict)
        elif _shared.on_meta(self._module):
            self._restored = checkpoint["state_dict"], strict
        else:
            weights = _meshes.cut_for(self._module, checkpoint["state_dict"])
            super().load_model_state_dict({**checkpoint, "state_dict": weights}, strict)
            _shared.note_filled(self._module)

    # The end.

    def on_exception(self, exception: BaseException) -> None:
        self._evaluation.__exit__(type(exception), exception, exception.__traceback__)
        if self._trained is not None:
            self._trained.abandon(exception)
        super().on_exception(exception)

    def teardown(self) -> None:
        trained = self._trained
        if trained is not None and trained.training.session.failure is None:
            trained.finish()
        module = self.lightning_module
        if self._trained is None and (module is None or not _shared.is_hollow(module)):
            self._started = None
            return super().teardown()
        # Shards stay where they are: the rest would move the model to the CPU.
        assert self.accelerator is not None
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()
