"""Steps copies of an optimizer on small tensors, whole and divided, and compares the updates.

No trial can prove that a division is harmless. What slips through still shows if the settings come
to differ among the ranks: see Note [Fingerprints].
"""

import contextlib
import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch

from ... import _torch
from ...optimizers import numbers_of, state_of
from . import overrides, partial_step, record

Optimizer = torch.optim.Optimizer
_Cut = Callable[[int, torch.Tensor], torch.Tensor | None]  # Of the example with that number.
_Settings = list[dict[str, Any]]  # By group.


class Flaw(NamedTuple):
    why: str
    shown: bool  # Otherwise the trial could not tell.


class _Size(NamedTuple):
    most_elements: int
    steps: int
    overflows: bool = False


# Some change their ways after a warm-up, and some skip a step that has an infinity.
_SMALL = _Size(64, 120), _Size(64, 2, overflows=True)
_LARGE = _Size(1 << 17, 4)  # Above the sizes from which optimizers factor or quantize their state.


class _NoCollectives(_torch.DispatchMode):
    """Notes a collective, and raises before it is launched: the ranks' trials would not match."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            self.seen = True
            raise RuntimeError(f"{func} in a trial")
        return func(*args, **(kwargs or {}))


class Trial:
    """On tensors shaped like those of its parameters that have the given ids."""

    def __init__(self, optimizer: Optimizer, ids: Container[int]) -> None:
        self._optimizer, self._state = optimizer, state_of(optimizer)
        self._groups: _Settings = []
        self.examples: list[tuple[int, torch.Tensor]] = []  # With the number of each one's group.
        seen: Counter[str] = Counter()
        for group in optimizer.param_groups:
            examples = _ends([each for each in group["params"] if id(each) in ids])
            # There may be a group for each layer, and they differ only in their rates.
            flags = {k: bool(v) if isinstance(v, float) else v for k, v in group.items()}
            flags |= {"params": sorted(each.dim() for each in examples), "param_names": None}
            seen[like := repr(flags)] += 1
            if examples and seen[like] <= 2:
                self.examples += [(len(self._groups), each) for each in examples]
                self._groups.append({k: v for k, v in group.items() if k != "params"})
        self.examples *= 2 if len(self.examples) == 1 else 1

    def communicates(self) -> bool:
        """Ask it before any other trial."""
        draws = self._draw(_SMALL[0], self._device)
        # Any other error is for the other trials to report.
        mode = _NoCollectives()  # type: ignore[no-untyped-call]
        with self._apart_from_the_program(), contextlib.suppress(Exception), mode:
            self._train(draws, lambda _, draw: draw)
        return mode.seen

    def on_halves(self) -> Flaw | None:
        """As on flat shards."""
        why = "its update of one element depends on others, or on the shape"
        cuts: list[_Cut] = [
            lambda _, draw: draw.flatten()[: draw.numel() // 2],
            lambda _, draw: draw.flatten()[draw.numel() // 2 :],
        ]
        return self._compare(why, (_LARGE, *_SMALL), cuts)

    def apart(self, slack: float = 0.0) -> Flaw | None:
        """As on three owners, of which one has nothing. `slack` is a share of the update."""
        why = "its update of one parameter depends on others"
        cuts: list[_Cut] = [
            lambda number, draw: None if number % 2 else draw,
            lambda number, draw: draw if number % 2 else None,
            lambda number, draw: None,
        ]
        return self._compare(why, _SMALL, cuts, slack=slack)

    def in_parts(self) -> Flaw | None:
        """As `partial_step.Step` takes a step."""
        why = "it counts its steps in a place that all parameters share, or keeps a gradient"
        return self._compare(why, _SMALL[:1], [lambda _, draw: draw], step=_step_in_parts)

    def _compare(
        self,
        why: str,
        sizes: tuple[_Size, ...],
        cuts: list[_Cut],
        step: Callable[[Optimizer], object] | None = None,
        slack: float = 0.0,
    ) -> Flaw | None:
        for size in sizes:
            draws, undivided = self._draw(size, self._device), None
            try:
                with self._apart_from_the_program():
                    undivided, settings = self._train(draws, lambda _, draw: draw)
                    parts = [self._train(draws, cut, step) for cut in cuts]
                    joined = list(map(torch.cat, zip(*(weights for weights, _ in parts))))
                    if not _close(draws, undivided, joined, slack):
                        again, _ = self._train(draws, lambda _, draw: draw)
                        sure = _close(draws, undivided, again, 0.0)
                        return Flaw(why if sure else "its steps are random", sure)
            except Exception as error:
                if size.overflows:  # To refuse an infinity is no coupling.
                    continue
                where = "a copy" if undivided is None else "a part"
                raised = f"a trial on {where} of it raised {type(error).__name__}: {error}"
                return Flaw(raised, shown=undivided is not None)
            if key := self._note_keys(settings, [each for _, each in parts]):
                return Flaw(f"its {key!r} does not advance on a rank that has no parameter", True)
        return None

    @property
    def _device(self) -> torch.device:
        example = self.examples[0][1]
        return torch.device("cpu") if example.is_meta else example.device

    @contextlib.contextmanager
    def _apart_from_the_program(self) -> Iterator[None]:
        """It draws none of the program's random numbers, and compiles nothing for toy shapes."""
        devices = [] if self._device.type == "cpu" else [self._device]
        with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
            yield

    def _note_keys(self, settings: _Settings, divided: list[_Settings]) -> str | None:
        """Returns a key that differs only in the third of `divided`, which had no parameters."""
        known, stalled = record.record_of(self._optimizer), []
        added, logged = set(known.added_keys), set(known.logged_keys)
        for number, (before, after) in enumerate(zip(self._groups, settings)):
            added |= after.keys() - before.keys()
            for key, value in after.items():
                same = [each[number].get(key) == value for each in divided]
                if same == [True, True, False] and key not in logged:
                    stalled.append(key)
                elif not all(same):
                    logged.add(key)
        record.note(self._optimizer, added_keys=frozenset(added), logged_keys=frozenset(logged))
        return next(iter(stalled), None)

    def _draw(self, size: _Size, device: torch.device) -> list[torch.Tensor]:
        """For each example, its weights and then its gradients."""
        generator, draws = torch.Generator().manual_seed(0), []
        for number, (_, example) in enumerate(self.examples):
            shape = [max(each, 2) for each in example.shape] or [2]
            while math.prod(shape) > size.most_elements and max(shape) > 2:
                shape[shape.index(max(shape))] = -(-max(shape) // 2)
            draw = torch.randn(size.steps + 2, *shape, generator=generator, device="cpu")
            # A common direction lets a learnt rate grow. Scales that differ bring out any norm.
            draw[1:-1] += draw[-1]
            draw *= torch.logspace(-2, 2 - number % 2, math.prod(shape), device="cpu").view(shape)
            if size.overflows and not number:
                draw[1].view(-1)[0] = math.inf
            draws.append(draw[:-1].to(device))
        return draws

    def _train(
        self,
        draws: list[torch.Tensor],
        cut: _Cut,
        step: Callable[[Optimizer], object] | None = None,
    ) -> tuple[list[torch.Tensor], _Settings]:
        """The weights come back flat, and empty for the examples that `cut` leaves out."""
        trial, runs = self._copy(), {}
        for number, ((group, example), draw) in enumerate(zip(self.examples, draws)):
            if (start := cut(number, draw[0])) is not None:
                runs[number] = parameter = torch.nn.Parameter(start.clone())
                vars(parameter).update(vars(example))
                trial.param_groups[group]["params"].append(parameter)
                if state := self._first_state(example, parameter):
                    trial.state[parameter] = state
        for turn in range(1, len(draws[0])):
            for number, parameter in runs.items():
                parameter.grad = cut(number, draws[number][turn].clone())
            trial.step() if step is None else step(trial)
        weights = [
            runs[number].detach().flatten() if number in runs else draw.new_empty(0)
            for number, draw in enumerate(draws)
        ]
        return weights, [numbers_of(group, on_device=True) for group in trial.param_groups]

    def _copy(self) -> Optimizer:
        """With no parameters. An optimizer that it wraps shares the copy's groups."""
        groups = [{**copy.deepcopy(group), "params": []} for group in self._groups]
        for group in groups:  # A warm-up may start from a rate of zero, which would hide all.
            group |= {"lr": 0.1} if isinstance(group.get("lr"), (int, float)) else {}
        trial = partial_step.copy_over(self._optimizer, groups, None)
        shared = {id(self._optimizer.param_groups): groups, id(self._state): vars(trial)["state"]}
        shared |= {id(each): each for each in shared.values()}
        own = {key: value for key, value in vars(trial).items() if "hooks" not in key}
        shared |= {id(v): v for v in own.values() if isinstance(v, torch.distributed.ProcessGroup)}
        if (manager := overrides.manager_of(trial)) is not None:  # It may hold the model's modules.
            shared[id(manager)] = overrides.listing(manager, {})
        vars(trial).update({key: {} for key in vars(trial)}, **copy.deepcopy(own, shared))
        if inspect.ismethod(train := getattr(trial, "train", None)):
            train()  # A schedule-free one refuses to step before that.
        return trial

    def _first_state(self, example: torch.Tensor, parameter: torch.Tensor) -> dict[str, Any]:
        """Some optimizers make it in their constructor, or note there how to treat each one."""
        state: dict[str, Any] = {}
        for key, value in dict.get(self._state, example, {}).items():
            if isinstance(value, torch.Tensor) and value.dim() and value.shape == example.shape:
                state[key] = parameter.detach().abs().to(value.dtype)
            elif isinstance(value, (int, float, str)):
                state[key] = value
            elif isinstance(value, torch.Tensor) and not value.dim() and not value.is_meta:
                state[key] = value.clone()
            else:
                return {}
        return state


def _ends(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The smallest and the largest for each number of dimensions."""
    by_size = sorted(parameters, key=lambda each: (each.numel(), each.shape))
    ends = ({each.dim(): each for each in order} for order in (by_size, reversed(by_size)))
    return list({id(each): each for end in ends for each in end.values()}.values())


def _step_in_parts(optimizer: Optimizer) -> None:
    step = partial_step.Step(optimizer)
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            step.apply({number: [parameter]})
            parameter.grad.fill_(math.nan)  # Its memory may be an all-reduce's buffer.


def _close(
    draws: list[torch.Tensor],
    undivided: list[torch.Tensor],
    others: list[torch.Tensor],
    slack: float,
) -> bool:
    for draw, whole, other in zip(draws, undivided, others):
        start = draw[0].flatten()
        moved = (whole - start).abs()
        # Rounding may differ between a vector's lanes and its tail.
        allowed = 1e-4 * moved + 1e-6 * len(draw) ** 0.5 * (start.abs() + whole.abs())
        allowed += slack * moved.nan_to_num(0.0, 0.0).max()
        close = ((other - whole).abs() <= allowed) & whole.isfinite()
        if not (close | ~(other.isfinite() | whole.isfinite())).all():
            return False
    return True
