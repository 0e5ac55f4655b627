"""Lets the methods of PEFT and transformers that all ranks call work on sharded weights."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..hf import adapters, models
from ..names import named_tensors
from ..transport import meshes
from . import attach, scopes
from .init.pretrained import Pretrained
from .state import TrainingState


def serve(training: TrainingState, release: Callable[[TrainingState], None]) -> None:
    """Until the model is released."""

    def by_layer(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with scopes.gathered_on_demand(training):
            return own(*args, **kwargs)

    def released(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        release(training)  # What it returns is another model, with other modules.
        return own(*args, **kwargs)

    def labelled(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with training.as_masters():  # The config gets the dtype that the parameters show.
            return own(*args, **kwargs)

    def wrap(modules: Iterable[object], names: list[str], wrapper: Callable[..., Any]) -> None:
        for module, name in itertools.product(modules, names):
            if hasattr(type(module), name):
                training.on_close(attach.override(module, name, wrapper))

    wrap(adapters.layers(training.model), ["merge", "unmerge"], by_layer)
    wrap(adapters.tuners(training.model), ["merge_and_unload", "unload"], released)
    if any(param.narrowed for param in training.params):
        wrap(models.outermost(training.model), ["save_pretrained"], labelled)


def load_whole(model: nn.Module, folder: str) -> None:
    """Fill a model that is not parallelized from files, which transformers may have to convert."""
    pretrained, own = Pretrained(folder, model, "checkpoint"), named_tensors(model)
    pretrained.check_ties()
    with torch.no_grad():
        for name, source in pretrained.sources.items():
            own[name].copy_(meshes.cut_like(source.load(), own[name]))
