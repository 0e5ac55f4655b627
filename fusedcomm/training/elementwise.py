"""Tries whether an optimizer gives the same result on shards as on whole parameters.

No trial can prove that it does. This one steps copies of it on tensors shaped like its own
parameters, and on their halves, and compares the updates. What
slips through still shows if the settings come to differ among the ranks: see `agreement.py`.
"""

import copy
import math
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch

from ..errors import InputError
from . import deferred
from .params import numbers_of

Optimizer = torch.optim.Optimizer
_Cut = Callable[[torch.Tensor], torch.Tensor]


class _Trial(NamedTuple):
    most_elements: int
    steps: int
    overflows: bool = False


_COUPLED = "it is not elementwise: its update of one element depends on others, or on the shape"
_TRIALS = (
    _Trial(1 << 17, 4),  # Above the sizes from which optimizers factor or quantize their state.
    _Trial(64, 120),  # Some change their ways after a warm-up.
    _Trial(64, 2, overflows=True),  # Some skip a tensor that has an infinity.
)
# By optimizer, the keys of its groups that its step adds, and those that are only a record: they
# came out differently on halves, though the weights did not.
_keys: "weakref.WeakKeyDictionary[Optimizer, tuple[set[str], set[str]]]" = (
    weakref.WeakKeyDictionary()
)


def check(optimizer: Optimizer, sharded: Container[int]) -> None:
    """Refuse it unless the parameters with these ids come out the same on shards."""
    kind = deferred.own_class(optimizer)
    if kind in deferred.ELEMENTWISE:
        return
    flaw = None
    tables = [value for key, value in vars(optimizer).items() if key != "state"]
    tables += [value for group in optimizer.param_groups for value in group.values()]
    keys = (key for table in tables if isinstance(table, (dict, set, frozenset)) for key in table)
    if any((key if type(key) is int else id(key)) in sharded for key in keys):
        flaw = "it looks parameters up by their identity, which a shard does not have"
    try:
        for group in optimizer.param_groups:
            examples = _examples([each for each in group["params"] if id(each) in sharded])
            for trial in _TRIALS if examples and not flaw else ():
                if not _same_on_halves(optimizer, group, examples, trial):
                    flaw = _COUPLED
                    break
    except Exception as error:
        flaw = f"a trial of whether it is elementwise raised {type(error).__name__}: {error}"
    if flaw:
        raise InputError(f'{kind.__name__} cannot be sharded, since {flaw}. Use shard="none".')


def settings_of(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """The numbers in a group that steer its step, and so must be alike on all ranks."""
    made, logged = _keys.get(optimizer, (set(), set()))
    numbers = numbers_of(group).items()
    return {k: v for k, v in numbers if (k in optimizer.defaults or k in made) and k not in logged}


def _examples(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The smallest and the largest for each number of dimensions."""
    by_size = sorted(parameters, key=torch.Tensor.numel)
    ends = ({each.dim(): each for each in order} for order in (by_size, reversed(by_size)))
    return list({id(each): each for end in ends for each in end.values()}.values())


def _same_on_halves(
    optimizer: Optimizer, group: dict[str, Any], examples: list[torch.Tensor], trial: _Trial
) -> bool:
    most, steps, overflows = trial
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
        if overflows:
            draws[-1][1].view(-1)[0] = math.inf

    def trained(cut: _Cut) -> tuple[list[torch.Tensor], dict[str, Any]]:
        runs = [(cut(draw[0]), [cut(each) for each in draw[1:]]) for draw in draws]
        (stepped,) = _stepped(optimizer, group, runs, examples).param_groups
        return [each.detach().flatten() for each in stepped["params"]], numbers_of(stepped, True)

    with torch.random.fork_rng([] if device.type == "cpu" else [device]):
        try:
            wholes, settings = trained(lambda draw: draw)
        except Exception:
            if overflows:  # To refuse an infinity is no coupling.
                return True
            raise
        lows, low_settings = trained(lambda draw: draw.flatten()[: draw.numel() // 2])
        highs, high_settings = trained(lambda draw: draw.flatten()[draw.numel() // 2 :])
    for draw, whole, low, high in zip(draws, wholes, lows, highs):
        start = draw[0].flatten()
        # Rounding may differ between a vector's lanes and its tail.
        allowed = 1e-4 * (whole - start).abs() + 1e-6 * steps**0.5 * (start.abs() + whole.abs())
        joined = torch.cat([low, high])
        close = ((joined - whole).abs() <= allowed) & whole.isfinite()
        if not (close | ~(joined.isfinite() | whole.isfinite())).all():
            return False
    made, logged = _keys.setdefault(optimizer, (set(), set()))
    made |= settings.keys() - group.keys()
    logged |= {
        k for k, v in settings.items() if not v == low_settings.get(k) == high_settings.get(k)
    }
    return True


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
