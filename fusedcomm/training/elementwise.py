"""Tries whether an optimizer gives the same result on shards as on whole parameters.

No trial can prove that it does. This one steps copies of it on tensors shaped like its own
parameters, and on their halves, and compares the updates and the settings that it ends with. What
slips through still shows if the settings come to differ among the ranks: see `agreement.py`.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch

from ..errors import InputError
from . import deferred
from .agreement import numbers_of

Optimizer = torch.optim.Optimizer
_Cut = Callable[[torch.Tensor], torch.Tensor]

_MOST_ELEMENTS = 1 << 17  # Above the sizes from which optimizers factor or quantize their state.
_STEPS, _STEPS_IF_SMALL, _SMALL_ELEMENTS = 4, 120, 64  # Some change their ways after a warm-up.


def check(optimizer: Optimizer, sharded: Callable[[torch.Tensor], bool]) -> None:
    """Refuse it unless the parameters that are `sharded` come out the same on shards."""
    kind = deferred.own_class(optimizer)
    if kind in deferred.ELEMENTWISE:
        return
    start = f"{kind.__name__} cannot be sharded, since"
    try:
        for group in optimizer.param_groups:
            examples = _examples(list(filter(sharded, group["params"])))
            for most, steps in (_MOST_ELEMENTS, _STEPS), (_SMALL_ELEMENTS, _STEPS_IF_SMALL):
                if examples and not _same_on_halves(optimizer, group, examples, most, steps):
                    raise InputError(
                        f"{start} it is not elementwise: its update of one element depends on "
                        'others, or on the shape. Use shard="none".'
                    )
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{start} a trial of whether it is elementwise raised {type(error).__name__}: {error}. "
            'Use shard="none".'
        ) from error


def _examples(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The smallest and the largest for each number of dimensions."""
    by_size = sorted(parameters, key=torch.Tensor.numel)
    ends = ({each.dim(): each for each in order} for order in (by_size, reversed(by_size)))
    return list({id(each): each for end in ends for each in end.values()}.values())


def _same_on_halves(
    optimizer: Optimizer, group: dict[str, Any], examples: list[torch.Tensor], most: int, steps: int
) -> bool:
    device, generator = _device_of(examples[0]), torch.Generator().manual_seed(0)
    draws = []
    for example in examples:
        shape = [max(size, 2) for size in example.shape] or [2]
        while math.prod(shape) > most and max(shape) > 2:
            shape[shape.index(max(shape))] = -(-max(shape) // 2)
        # Scales that differ widely bring out any norm or clipping.
        scales = torch.logspace(-2, 2, math.prod(shape), device="cpu").view(shape)
        draws.append(
            (torch.randn(steps + 1, *shape, generator=generator, device="cpu") * scales).to(device)
        )

    def trained(cut: _Cut) -> tuple[list[torch.Tensor], dict[str, Any]]:
        runs = [(cut(draw[0]), [cut(each) for each in draw[1:]]) for draw in draws]
        (stepped,) = _stepped(optimizer, group, runs, examples).param_groups
        return [each.detach().flatten() for each in stepped["params"]], numbers_of(stepped, True)

    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        wholes, settings = trained(lambda draw: draw)
        lows, low_settings = trained(lambda draw: draw.flatten()[: draw.numel() // 2])
        highs, high_settings = trained(lambda draw: draw.flatten()[draw.numel() // 2 :])
    for draw, whole, low, high in zip(draws, wholes, lows, highs):
        start = draw[0].flatten()
        # Rounding may differ between a vector's lanes and its tail.
        allowed = 1e-4 * (whole - start).abs() + 1e-6 * steps**0.5 * (start.abs() + whole.abs())
        if not ((torch.cat([low, high]) - whole).abs() <= allowed).all():
            return False
    return settings == low_settings == high_settings


def _stepped(
    optimizer: Optimizer,
    group: dict[str, Any],
    runs: list[tuple[torch.Tensor, list[torch.Tensor]]],
    examples: list[torch.Tensor],
) -> Optimizer:
    """A copy of it that has taken each of these weights through its gradients."""
    parameters = [torch.nn.Parameter(start.clone()) for start, _ in runs]
    for parameter, example in zip(parameters, examples):
        vars(parameter).update(vars(example))
    trial = deferred.stand_in(optimizer, [], None)
    own = {key: value for key, value in vars(trial).items() if "hooks" not in key}
    vars(trial).update({key: {} for key in vars(trial)}, **copy.deepcopy(own))
    settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
    # A warm-up may start from a rate of zero, which would hide everything.
    settings |= {"lr": 0.1} if isinstance(settings.get("lr"), (int, float)) else {}
    trial.param_groups = [{**settings, "params": parameters}]
    for gradients in zip(*(gradients for _, gradients in runs)):
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient.clone()
        trial.step()
    return trial


def _device_of(parameter: torch.Tensor) -> torch.device:
    return torch.device("cpu") if parameter.is_meta else parameter.device
