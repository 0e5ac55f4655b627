"""Initializes a model that was built on the meta device, one module at a time, into shards."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ...buffers import boxes
from ...errors import InputError
from ...runtime.program_order import ProgramOrderQueue
from ..comm.sharing import broadcast_weights
from ..params import unsharded
from ..params.param import Param
from ..params.shards import Shards
from ..params.twins import shown_as
from .seeds import SeedsByPart


class Materializer:
    """The `AccessHandler` of the sharded weights while `init` visits each module, children first.

    What a visit uses is unsharded. Afterwards rank 0's values are cut into the shards. Parameters
    that are placed otherwise, and buffers, get their memory before the first visit.
    """

    def __init__(
        self, model: nn.Module, params: list[Param], queue: ProgramOrderQueue, shards: Shards
    ) -> None:
        """Make it while the parameters are still on the meta device."""
        self.lock = threading.RLock()
        self._model, self._params, self._queue, self._shards = model, params, queue, shards
        self._blank = {param for param in params if param.parameter.is_meta}
        self._used: dict[Param, torch.Tensor] = {}

    def run(
        self,
        init: Callable[[nn.Module], object],
        read: Callable[[], set[int]] = set,
        mend: Callable[[list[torch.Tensor]], Callable[[nn.Module], object]] | None = None,
    ) -> None:
        """`read` comes last, fills from files, and returns the ids of what it has filled.

        `mend` is given the tensors that `init` has left blank, and makes a second one for them.
        """
        in_place = [param for param in self._params if param.parameter.is_meta]
        for param in in_place:
            unsharded.set_data(param.parameter, _blank(param))
        buffers = self._allocate_buffers(self._params[0].device)
        by_part = any(param.split and param.device.type == "cpu" for param in self._params)

        def visit(init: Callable[[nn.Module], object], module: nn.Module) -> None:
            with SeedsByPart() if by_part else contextlib.nullcontext():  # type: ignore[no-untyped-call]
                init(module)
            used, self._used = self._used, {}
            broadcast_weights(self._queue, used, used)
            for param, whole in used.items():
                self._shards.fill(param, whole)
                (self._blank.add if _is_blank(whole) else self._blank.discard)(param)

        def visit_all(init: Callable[[nn.Module], object]) -> None:
            with torch.no_grad():
                self._model.apply(functools.partial(visit, init))
            self._blank -= {param for param in in_place if not _is_blank(param.parameter)}

        for param in self._params:
            param.serve_by(self)
        visit_all(init)
        now = dict(self._model.named_buffers())
        left: list[torch.Tensor] = [shown_as(p.parameter) for p in self._blank]
        left += [now[n] for n in buffers if _is_blank(now[n])]
        if mend is not None and left:
            visit_all(mend(left))
        with no_torch_function(), torch.no_grad():
            filled = read()
        blank = (param for param in self._params if param in self._blank)
        missing = [param.name for param in blank if id(shown_as(param.parameter)) not in filled]
        missing += [
            name for name in buffers if id(now[name]) not in filled and _is_blank(now[name])
        ]
        if missing:
            raise InputError(
                f"{missing[0]!r} is on the meta device, and nothing initialized it. Give its "
                "module a reset_parameters method, or pass init=, a function that fills a module."
            )

    def use(self, params: list[Param], func: Any) -> dict[int, torch.Tensor]:
        for param in params:
            if param not in self._used and param in self._blank:
                self._used[param] = _blank(param)
            elif param not in self._used:
                self._queue.barrier(f"initializing {param.name!r}")
                with no_torch_function():
                    self._used[param] = self._shards.unshard(param)
        return {id(param.parameter): self._used[param] for param in params}

    def used(self, result: object = None) -> None:
        """What a visit has used stays until it ends."""

    def is_alias(self, param: Param, value: object) -> bool:
        return False

    def flush(self, param: Param) -> None:
        """Nothing is deferred before the first step."""

    def get_grad(self, param: Param) -> None:
        return None

    def set_grad(self, param: Param, value: torch.Tensor | None) -> None:
        if value is not None:
            raise InputError(f"init may not set the gradient of {param.name!r}")

    def _allocate_buffers(self, device: torch.device) -> list[str]:
        names = [name for name, buffer in self._model.named_buffers() if buffer.is_meta]
        made: dict[torch.Tensor, torch.Tensor] = {}  # Modules may share a buffer.
        for module in self._model.modules():
            for parameter in module.parameters(recurse=False):
                if parameter.is_meta:  # It has no elements, and so no `Param`.
                    unsharded.set_data(parameter, torch.empty_like(parameter, device=device))
            own = _torch.own_buffers(module)
            for name, buffer in own.items():
                if buffer is not None and buffer.is_meta:
                    if buffer not in made:
                        made[buffer] = _blanked(torch.empty_like(buffer, device=device))
                    own[name] = made[buffer]
        return names


def _blank(param: Param) -> torch.Tensor:
    """Memory for it. The padding of a split one is zero, since nothing will fill that."""
    tensor = _blanked(unsharded.empty(param))
    if (split := param.split) is not None:
        tensor.view(-1)[boxes.shape_of(split.box).numel() :] = 0
    return tensor


def _blanked(tensor: torch.Tensor) -> torch.Tensor:
    """All bits set: NaN in a float, and in other types a value that nobody fills a tensor with."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    flat.view(torch.uint8).fill_(255 if tensor.is_floating_point() else 0xA5)
    return tensor


def _is_blank(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return bool(tensor.numel()) and bool((tensor.reshape(-1).view(torch.uint8) == 0xA5).all())
