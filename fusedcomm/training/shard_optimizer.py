"""Points the user's optimizer at shards, and converts its state between shards and wholes."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..errors import FusedCommError, InputError
from . import deferred
from .slots import Slot

Optimizer = torch.optim.Optimizer
# State of torch's optimizers that is one number per parameter, whatever the parameter's shape.
_SCALARS = ("step", "eta", "mu", "mu_product")
_MARK = "fusedcomm_shard"


def check_elementwise(optimizer: Optimizer) -> None:
    """Refuse an optimizer whose result on shards would differ from that on whole parameters."""
    kind = type(optimizer)
    if kind in deferred.ELEMENTWISE:
        return
    start = f"{kind.__name__} cannot be sharded, since"
    try:
        same = all(_same_on_shards(optimizer, group) for group in optimizer.param_groups)
    except Exception as error:
        raise InputError(
            f"{start} a trial of whether it is elementwise raised {type(error).__name__}: {error}. "
            'Use shard="none".'
        ) from error
    if not same:
        raise InputError(
            f"{start} it is not elementwise: its update of one element depends on others, or on "
            'the shape. Use shard="none".'
        )


def _same_on_shards(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Step copies of it on a matrix and a vector, and on the two halves of those."""
    if not group["params"]:
        return True
    like = group["params"][0]
    device = "cpu" if like.is_meta else like.device
    generator = torch.Generator().manual_seed(0)
    # Scales that differ widely bring out any norm or clipping.
    draws = torch.randn(5, 40, generator=generator, device="cpu") * torch.logspace(
        -2, 2, 40, device="cpu"
    )

    def trained(cut: Callable[[torch.Tensor], list[torch.Tensor]]) -> list[torch.Tensor]:
        start, *gradients = (cut(draw.to(device, torch.float32)) for draw in draws)
        parameters = [torch.nn.Parameter(each.clone()) for each in start]
        trial = deferred.stand_in(optimizer, [], {})
        own = {key: value for key, value in vars(trial).items() if "hooks" not in key}
        vars(trial).update({key: {} for key in vars(trial)}, **copy.deepcopy(own))
        settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
        # A warm-up may start from a rate of zero, which would hide everything.
        settings |= {"lr": 0.1} if isinstance(settings.get("lr"), (int, float)) else {}
        trial.param_groups = [{**settings, "params": parameters}]
        for step in gradients:
            for parameter, gradient in zip(parameters, step):
                parameter.grad = gradient.clone()
            trial.step()
        return [parameter.detach().flatten() for parameter in parameters]

    with torch.random.fork_rng([] if device == "cpu" or like.is_cpu else [like.device]):
        whole = torch.cat(trained(lambda draw: [draw[:32].view(4, 8), draw[32:]]))
        low = trained(lambda draw: [draw[:16], draw[32:36]])
        high = trained(lambda draw: [draw[16:32], draw[36:]])
    return torch.allclose(
        whole, torch.cat([low[0], high[0], low[1], high[1]]), rtol=1e-5, atol=1e-7
    )


def is_per_element(key: str, value: object, shape: torch.Size) -> bool:
    """Whether this entry of a parameter's state has a value for each of its elements."""
    return (
        isinstance(value, torch.Tensor)
        and value.shape == shape
        and (bool(shape) or key not in _SCALARS)
    )


class ShardedOptimizer:
    """Replaces the parameters in an optimizer's groups by their shards, for good."""

    def __init__(
        self,
        optimizer: Optimizer,
        shards: dict[Slot, torch.nn.Parameter],
        cut: Callable[[torch.Tensor], torch.Tensor],
        place: list[int],
    ) -> None:
        """`cut` gives this rank's shard of a whole tensor. `place` is [rank, world]."""
        self._optimizer = optimizer
        self._shards = shards
        self._by_parameter = {id(slot.parameter): slot for slot in shards}
        self._by_shard = {id(shard): slot for slot, shard in shards.items()}
        self._cut = cut
        self._place = place
        self._asking = False
        self.convert()
        optimizer.register_state_dict_post_hook(self._mark)
        optimizer.register_load_state_dict_pre_hook(self._accept)

    def members(self) -> list[Slot | None]:
        """By the numbers in a state dict. None stands for a parameter that is not sharded."""
        groups = self._optimizer.param_groups
        return [self._by_shard.get(id(each)) for group in groups for each in group["params"]]

    def convert(self) -> None:
        optimizer = self._optimizer
        seen = set(filter(None, self.members()))
        for group in optimizer.param_groups:
            for position, parameter in enumerate(group["params"]):
                if (slot := self._by_parameter.get(id(parameter))) is None:
                    continue
                if slot in seen:
                    optimizer.param_groups.remove(group)
                    raise InputError(f"{slot.name!r} is in more than one parameter group")
                group["params"][position] = shard = self._shards[slot]
                if parameter in optimizer.state:
                    optimizer.state[shard] = self._cut_state(slot, optimizer.state.pop(parameter))

    def check_step(self) -> None:
        """Refuse what would act on the model under DDP, but acts on shards, or on nothing, here."""
        optimizer = self._optimizer
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise FusedCommError(
                "the step hooks of a sharded optimizer would see only this rank's shards: do their "
                "work before or after optimizer.step()"
            )
        for slot in filter(None, self.members()):
            if self._shards[slot].requires_grad != slot.trainable:
                raise FusedCommError(
                    f"requires_grad was changed on the shard of {slot.name!r}, where it does "
                    "nothing: change it through model.parameters()"
                )
            if slot.parameter in optimizer.state:
                del optimizer.state[slot.parameter]
                raise FusedCommError(
                    f"optimizer.state was asked for {slot.name!r}, but its keys are the shards in "
                    "optimizer.param_groups; fc.state_dict gives the whole state"
                )

    def own_state_dict(self) -> dict[str, Any]:
        self._asking = True
        try:
            return self._optimizer.state_dict()
        finally:
            self._asking = False

    def _cut_state(self, slot: Slot, state: dict[str, Any]) -> dict[str, Any]:
        cut = {}
        for key, value in state.items():
            if is_per_element(key, value, slot.shape):
                if value.is_meta:
                    raise InputError(
                        f"the optimizer made its state for {slot.name!r} on the meta device; use "
                        "one that makes its state in the first step"
                    )
                value = self._cut(value)
            elif isinstance(value, torch.Tensor) and value.dim():
                raise InputError(
                    f"state {key!r} of {slot.name!r}: expected shape {tuple(slot.shape)}, "
                    f"got {tuple(value.shape)}"
                )
            cut[key] = value
        return cut

    def _mark(self, _: Optimizer, state: dict[str, Any]) -> None:
        if not self._asking:
            state[_MARK] = self._place
            warnings.warn(
                "fusedcomm: optimizer.state_dict() has only this rank's shards. Save it on every "
                "rank, or use fc.state_dict or fc.save_checkpoint.",
                stacklevel=3,
            )

    def _accept(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Whole state is cut. Another rank's shards have the right shapes, and must be refused."""
        if _MARK in saved:
            if list(saved[_MARK]) != self._place:
                raise InputError(
                    "this optimizer state has the shards of rank {} of {}, but here is rank {} of "
                    "{}. Save with fc.state_dict or fc.save_checkpoint.".format(
                        *saved[_MARK], *self._place
                    )
                )
            return saved
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        slots = dict(zip(numbers, self.members()))
        state = {
            number: own if (slot := slots.get(number)) is None else self._cut_state(slot, own)
            for number, own in saved["state"].items()
        }
        return {**saved, "state": state}

    def as_own(self, state: dict[str, Any]) -> dict[str, Any]:
        """Mark a state dict as having this rank's shards."""
        return {**state, _MARK: self._place}
