"""Initializes a model that was built on the meta device, one module at a time, into shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from . import guard
from .model_buffers import broadcast
from .sharded import Sharded
from .slots import Slot
from .wholes import Wholes


def reset_module(module: nn.Module) -> None:
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if callable(reset):
        reset()


class Materializer:
    """Keeps the parameters while `init` visits each module, children first as in `Module.apply`.

    What a visit uses becomes whole. Afterwards rank 0's values are cut into the shards.
    """

    def __init__(self, trainer: Sharded, wholes: Wholes, blank: set[Slot]) -> None:
        self._trainer = trainer
        self._wholes = wholes
        self._blank = blank
        self._used: dict[Slot, torch.Tensor] = {}

    def run(self, init: Callable[[nn.Module], object]) -> None:
        trainer = self._trainer
        buffers = self._allocate_buffers()
        for slot in trainer.slots:
            guard.post(self, slot)

        def visit(module: nn.Module) -> None:
            init(module)
            used, self._used = self._used, {}
            broadcast(trainer.replay, list(used.values()))
            for slot, whole in used.items():
                trainer.shards[slot].copy_(trainer.cut(whole))
                (self._blank.add if _is_blank(whole) else self._blank.discard)(slot)

        with torch.no_grad():
            trainer.model.apply(visit)
        missing = [slot.name for slot in trainer.slots if slot in self._blank]
        now = dict(trainer.model.named_buffers())
        missing += [name for name in buffers if _is_blank(now[name])]
        if missing:
            raise InputError(
                f"{missing[0]!r} is on the meta device, and nothing initialized it. Give its "
                "module a reset_parameters method, or pass init=, a function that fills a module."
            )

    def call(self, slots: list[Slot], func: Any, args: Any, kwargs: Any) -> Any:
        trainer = self._trainer
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            func = torch.Tensor.copy_
        for slot in slots:
            if slot not in self._used:
                whole = self._used[slot] = _blanked(self._wholes.empty(slot))
                if slot not in self._blank:
                    trainer.replay.meet(f"initializing {slot.name!r}")
                    whole.copy_(trainer.join(trainer.shards[slot], slot.shape))

        def replace(tensor: torch.Tensor) -> torch.Tensor:
            entry = guard.slot_of(tensor)
            return self._used.get(entry[1], tensor) if entry else tensor

        return func(*guard.substitute(args, replace), **guard.substitute(kwargs, replace))

    def get_grad(self, slot: Slot) -> None:
        return None

    def set_grad(self, slot: Slot, value: torch.Tensor | None) -> None:
        if value is not None:
            raise InputError(f"init may not set the gradient of {slot.name!r}")

    def _allocate_buffers(self) -> list[str]:
        model = self._trainer.model
        names = [name for name, buffer in model.named_buffers() if buffer.is_meta]
        made: dict[torch.Tensor, torch.Tensor] = {}  # Modules may share a buffer.
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                if parameter.is_meta:  # It has no elements, and so no slot.
                    real = torch.empty_like(parameter, device=self._trainer.device)
                    torch.utils.swap_tensors(parameter, nn.Parameter(real, parameter.requires_grad))
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.is_meta:
                    if buffer not in made:
                        made[buffer] = _blanked(
                            torch.empty_like(buffer, device=self._trainer.device)
                        )
                    module._buffers[name] = made[buffer]
        return names


def _blanked(tensor: torch.Tensor) -> torch.Tensor:
    """All bits set: NaN in a float, and in other types a value that nobody fills a tensor with."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    flat.view(torch.uint8).fill_(255 if tensor.is_floating_point() else 0xA5)
    return tensor


def _is_blank(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return bool(tensor.numel()) and bool((tensor.reshape(-1).view(torch.uint8) == 0xA5).all())
