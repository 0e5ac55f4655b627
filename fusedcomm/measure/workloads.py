"""Sets of tensors to measure on."""

from collections.abc import Callable

import torch

from ..errors import InputError
from ..planning.architectures import ARCHITECTURES, Parameters


def _small() -> Parameters:
    return {f"small.{index}": (256,) for index in range(2000)}


WORKLOADS: dict[str, Callable[[], Parameters]] = {**ARCHITECTURES, "2000x256": _small}


def make_tensors(
    workload: str, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> list[torch.Tensor]:
    """One allocation per tensor, as gradients have, with the same values in (-1, 1) every time."""
    if workload not in WORKLOADS:
        raise InputError(f"workload: expected one of {', '.join(WORKLOADS)}, got {workload!r}")
    shapes = list(WORKLOADS[workload]().values())
    generator = torch.Generator(device).manual_seed(0)
    return [
        torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1, generator=generator)
        for shape in shapes
    ]
