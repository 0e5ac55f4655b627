"""The Trainer of transformers, or any subclass of it, with fc.parallelize in place of DDP."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ..errors import InputError
from ..hf import conversion, distributed, models
from ..names import INDEX, SINGLE
from ..training import api, attach, libraries, scopes
from . import _shared
from ._shared import Trained
from .accelerate import Accelerator, allowing_cpu_meshes, refuse_launch

__all__ = ["Seq2SeqTrainer", "Trainer", "with_fusedcomm"]

if TYPE_CHECKING:
    _Stock = transformers.Trainer
else:
    _Stock = object

# The methods of TRL's callbacks that use the weights, on all ranks alike. By the name of the class.
_CALLBACKS = {
    "SyncRefModelCallback": ("on_step_end",),
    "BEMACallback": ("on_train_begin", "on_step_end"),
}


class _Mixin(_Stock):
    """Stands before a Trainer class. What it overrides goes on to that class's own method."""

    accelerator: Accelerator

    def __init__(
        self, *args: Any, fusedcomm: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._fusedcomm = _shared.checked(fusedcomm)
        self._resume: Callable[[], None] | None = None  # For a model that has yet to be filled.
        self._interrupted = False  # Whether the last training loop has raised.
        self._given_optimizers = list(filter(None, kwargs.get("optimizers", ())[:1]))
        with contextlib.ExitStack() as self._constructing:
            super().__init__(*args, **kwargs)
        del self._constructing

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """A subclass of ours stands before this class, and its loading may never get here."""
        super().__init_subclass__(**kwargs)
        for name, around in _AROUND_LOADING.items():
            own = getattr(cls, name)
            if own is not vars(_Mixin)[name] and own not in _surrounded:
                setattr(cls, name, _surround(own, around))

    def create_accelerator_and_postprocess(self) -> None:
        args, options = self.args, dict(self._fusedcomm)
        _shared.refuse(
            {
                "fsdp": args.fsdp,
                "deepspeed": args.deepspeed,
                "DataParallel over several GPUs (launch one process for each)": args.n_gpu > 1,
            }
        )
        refuse_launch()
        with allowing_cpu_meshes():
            super().create_accelerator_and_postprocess()
        model = getattr(self, "model", None)
        if model is not None and (mesh := distributed.take_over(model, self._given_optimizers)):
            shard = "parameters" if mesh.size(-1) > 1 else "none"
            options = {"mesh": mesh, "shard": shard} | options
            if hasattr(self, "_constructing"):  # The Trainer cannot save its optimizer, but we can.
                self._constructing.callback(setattr, args, "save_only_model", args.save_only_model)
                args.save_only_model = True
        if args.ddp_broadcast_buffers is False:
            options.setdefault("broadcast_buffers", False)
        if args.ddp_timeout != transformers.TrainingArguments.ddp_timeout:
            options.setdefault("timeout", args.ddp_timeout)
        # The Trainer builds its accelerator by name, from arguments that each release changes.
        self.accelerator.__class__ = Accelerator
        self.accelerator._take_over(options)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        options = self.accelerator._options
        try:
            result = super().train(*args, **kwargs)
        except BaseException as error:
            if (trained := self._trained) is not None:
                trained.abandon(error)
                self.accelerator._retire(trained)
            raise
        finally:
            self.accelerator._options, self._resume = options, None
        # A model that shares its parameters may train on.
        if (trained := self._trained) is not None and not trained.companions(self._own_model):
            self.accelerator._finish(trained)
        return result

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().call_model_init(*args, **kwargs)
        if (handler := getattr(self, "callback_handler", None)) is not None:
            # It would hold the last trial's shards while the next one's are made.
            vars(handler).update(model=model, optimizer=None, lr_scheduler=None)
        return model

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:  # type: ignore[override]
        """A loss may read weights after the model has returned, as a fused one does the head's."""
        trained = self._trained
        with (
            super().compute_loss_context_manager(),
            scopes.computing_loss(trained.training) if trained else contextlib.nullcontext(),
        ):
            yield

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """The hosts share the count of tokens. On NCCL it would queue behind the late transfers."""
        trained, overlaps = self._trained, self._fusedcomm.get("overlap_forward")
        if not (
            trained and overlaps and len(trained.training.session.ranks) == self.args.world_size
        ):
            return super().get_batch_samples(*args, **kwargs)

        def gather(own: torch.Tensor) -> torch.Tensor:
            queue = trained.training.queue
            return own.new_tensor(queue.barrier("counting tokens", own.item(), gather=True).value)

        with _shared.answering(self.accelerator, "gather", gather):
            return super().get_batch_samples(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if _shared.on_meta(self._own_model):
            raise InputError(
                "the model is on the meta device until train() fills it. To evaluate first, pass "
                "eval_on_start=True."
            )
        trained = self._trained
        if trained is not None and callable(average := getattr(self.optimizer, "eval", None)):
            average()  # A schedule-free optimizer moves the shards, so before they are gathered.
        with contextlib.nullcontext() if trained is None else trained.evaluating():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            if (trained := self._trained) is not None and trained.training.has_splits:
                # transformers joins the parts itself, on all ranks.
                training = trained.training
                stack.enter_context(scopes.gathered(training, training.params, read_only=True))
            elif trained is not None and trained.freed:
                # A subclass may read the weights on every rank, whether or not that one writes.
                keep = self.args.should_save or self._is_overridden("save_model", "_save")
                stack.enter_context(trained.saving(keep))
                if not keep:
                    stack.enter_context(_shared.answering(self, "_save", lambda *_, **__: None))
            super().save_model(*args, **kwargs)

    @property
    def _own_model(self) -> nn.Module:
        assert isinstance(self.model, nn.Module)
        return self.model

    @property
    def _trained(self) -> Trained | None:
        return self.accelerator._find(self._own_model)

    def _is_overridden(self, *names: str) -> bool:
        subclasses = set(type(self).__mro__) - {_Mixin, *transformers.Trainer.__mro__}
        return any(name in vars(kind) for kind in subclasses for name in names)

    def _is_stock(self, name: str) -> bool:
        """Whether the method that ours goes on to is that of transformers."""
        return getattr(super(), name).__func__ is getattr(transformers.Trainer, name)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not _shared.is_hollow(model):
            return super()._move_model_to_device(model, device)
        _shared.move_what_is_real(model, device)
        # The Trainer adds the tokenizer's tokens to it before the model is filled.
        if isinstance(init := self._fusedcomm.get("init"), (str, os.PathLike)):
            for each in models.outermost(model)[:1]:
                models.load_generation_config(each, Path(init).expanduser())

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The search for a batch size runs it again after an error, which may be in mid-step."""
        if (trained := self._trained) is not None:
            optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
            if self._interrupted or trained.training.optimizers != [optimizer]:
                self.accelerator._roster.withdraw(self._own_model, trained)
                self.accelerator._start()
                self.accelerator._retire(trained)
        self._interrupted = True
        with contextlib.ExitStack() as stack:
            for callback in self.callback_handler.callbacks:
                for kind in type(callback).__mro__:
                    for name in _CALLBACKS.get(kind.__name__, ()):
                        stack.callback(attach.override(callback, name, self._on_demand))
            result = super()._inner_training_loop(*args, **kwargs)
        self._interrupted = False
        return result

    def _on_demand(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (trained := self._trained) is None:
            return function(*args, **kwargs)
        return trained.on_demand(function, *args, **kwargs)

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        """It is all that the Trainer does to average a model that transformers has distributed."""
        self.accelerator._roster.waiting[model] = self.accelerator._options
        self.accelerator._start()

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        wrapped = super()._wrap_model(model, training, dataloader)
        if training and wrapped is not self.model:  # The Trainer takes it for prepared.
            return self.accelerator.prepare_model(wrapped)
        return wrapped

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self.accelerator._whole_optimizers(keep=self.args.should_save):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The Trainer would put the whole state on each device, and in 5.0 fails on CPU ranks."""
        self._finish_resuming()
        if checkpoint is None:
            return
        if not self._is_stock("_load_optimizer_and_scheduler"):
            return super()._load_optimizer_and_scheduler(checkpoint)
        files = [Path(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        for owner, file in zip((self.optimizer, self.lr_scheduler), files):
            if owner is not None and all(each.is_file() for each in files):
                owner.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        folder = args[0] if args else next(iter(kwargs.values()))
        own = functools.partial(super()._load_from_checkpoint, *args, **kwargs)
        if not (_has_weights(folder) and self._is_stock("_load_from_checkpoint")):
            self._load_once_filled(own)
        elif _shared.on_meta(self._own_model):
            self.accelerator._options = self.accelerator._options | {"init": folder}
        else:
            self._load_files(folder, own)

    def _load_best_model(self) -> None:
        folder = self.state.best_model_checkpoint or ""
        if _has_weights(folder) and self._is_stock("_load_best_model"):
            self._load_files(folder, super()._load_best_model)
        else:
            self._load(super()._load_best_model)

    def _load_files(self, folder: str, stock: Callable[[], None]) -> None:
        """The Trainer saves some families in another form than it loads, and then skips tensors."""
        trained, model = self._trained, self._own_model
        indirect = distributed.is_distributed(model) or (trained is not None and trained.indirect)
        if not (indirect or conversion.converts(model)):
            self._load(stock)
        elif trained is None:
            self._load(functools.partial(libraries.load_whole, model, folder))
        else:
            self._load(functools.partial(trained.training.load_pretrained, model, folder))

    def _load(self, load: Callable[[], None]) -> None:
        if (trained := self._trained) is None:
            load()
            return _shared.note_filled(self._own_model)
        api.synchronize(trained.training.model)
        trained.on_demand(load)
        trained.loaded()

    def _load_once_filled(self, load: Callable[[], None]) -> None:
        """A load into the meta device does nothing, and an adapter's base comes from `init`."""
        if _shared.on_meta(self._own_model):
            self._resume = load
        else:
            self._load(load)

    def _finish_resuming(self, then: Callable[[], None] = lambda: None) -> None:
        load, self._resume = self._resume, None
        if load is not None:
            self._load(load)
        then()


_AROUND_LOADING = {
    "_load_from_checkpoint": _Mixin._load_once_filled,
    "_load_best_model": _Mixin._load,
    "_load_optimizer_and_scheduler": _Mixin._finish_resuming,
}
_surrounded: "weakref.WeakSet[Callable[..., None]]" = weakref.WeakSet()


def _surround(own: Callable[..., None], around: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(own)
    def method(self: _Mixin, *args: Any, **kwargs: Any) -> None:
        around(self, functools.partial(own, self, *args, **kwargs))

    _surrounded.add(method)
    return method


@functools.cache
def with_fusedcomm(trainer: type[transformers.Trainer]) -> Any:
    """A subclass of `trainer` that also takes `fusedcomm`, a dict of fc.parallelize's keywords."""
    if not (isinstance(trainer, type) and issubclass(trainer, transformers.Trainer)):
        raise InputError(f"with_fusedcomm: expected a subclass of Trainer, got {trainer!r}")
    if issubclass(trainer, _Mixin):
        return trainer
    return type(
        trainer.__name__, (_Mixin, trainer), {"__module__": __name__, "__doc__": trainer.__doc__}
    )


def _has_weights(folder: str) -> bool:
    return any(Path(folder, name).is_file() for name in (SINGLE, INDEX))


Trainer = with_fusedcomm(transformers.Trainer)
Seq2SeqTrainer = with_fusedcomm(transformers.Seq2SeqTrainer)
