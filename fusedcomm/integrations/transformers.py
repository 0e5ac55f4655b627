"""The Trainer of transformers, with fc.parallelize in place of DDP."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ..errors import InputError
from ..training import api, scopes
from . import _shared
from ._shared import Trained
from .accelerate import Accelerator, refuse_launch

__all__ = ["Seq2SeqTrainer", "Trainer"]


class Trainer(transformers.Trainer):
    """Takes the Trainer's arguments, and in `fusedcomm` the keywords of fc.parallelize."""

    accelerator: Accelerator

    def __init__(
        self, *args: Any, fusedcomm: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._fusedcomm = _shared.checked(fusedcomm)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        args, options = self.args, dict(self._fusedcomm)
        _shared.refuse(
            {
                "fsdp": args.fsdp,
                "deepspeed": args.deepspeed,
                "a model that transformers has distributed": getattr(
                    getattr(self, "model", None), "is_distributed_loading_by_transformers", False
                ),
                "DataParallel over several GPUs (launch one process for each)": args.n_gpu > 1,
            }
        )
        refuse_launch()
        super().create_accelerator_and_postprocess()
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
            for trained in self.accelerator._live():
                trained.abandon(error)
            raise
        finally:
            self.accelerator._options = options
        self.accelerator._finish()
        return result

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """The hosts share the count of tokens. On NCCL it would queue behind the late transfers."""
        trained, options = self._trained, self._fusedcomm
        if trained is None or not options.get("overlap_forward") or options.get("group"):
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
            if (trained := self._trained) is not None and trained.freed:
                whole = trained.weights(self._own_model, keep=self.args.should_save)
                save = functools.partial(_save_whole, self._save, whole)
                stack.enter_context(_shared.answering(self, "_save", save))
                # PEFT reads a new head or a prompt from the model itself, on the rank that writes.
                adapters, training = set(getattr(self.model, "peft_config", ())), trained.training
                if own := [p for p in training.params if adapters.intersection(p.name.split("."))]:
                    stack.enter_context(scopes.gathered(training, own, read_only=True))
            super().save_model(*args, **kwargs)

    @property
    def _own_model(self) -> nn.Module:
        assert isinstance(self.model, nn.Module)
        return self.model

    @property
    def _trained(self) -> Trained | None:
        return self.accelerator._find(self._own_model)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if _shared.on_meta(model):
            _shared.move_what_is_real(model, device)
        else:
            super()._move_model_to_device(model, device)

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
        if checkpoint is None:
            return
        files = [Path(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        for owner, file in zip((self.optimizer, self.lr_scheduler), files):
            if owner is not None and all(each.is_file() for each in files):
                owner.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if _shared.on_meta(self._own_model):
            self.accelerator._options = self.accelerator._options | {"init": resume_from_checkpoint}
            return
        load = functools.partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._load_weights(resume_from_checkpoint, load)

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint or "", super()._load_best_model)

    def _load_weights(self, folder: str, load: Any) -> None:
        trained, model = self._trained, self._own_model
        if trained is None:
            load()
            return _shared.note_filled(model)
        api.synchronize(trained.training.model)
        if trained.keeps_shards and trained.freed and not hasattr(model, "peft_config"):
            trained.training.load_pretrained(model, folder)
        else:
            with api.gathered(model) if trained.freed else contextlib.nullcontext():
                load()
        trained.loaded()


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """The same, for the Trainer that evaluates with `generate`."""


def _save_whole(
    save: Any, whole: dict[str, Any], folder: Any = None, state_dict: Any = None
) -> None:
    save(folder, state_dict=whole if state_dict is None else state_dict)
