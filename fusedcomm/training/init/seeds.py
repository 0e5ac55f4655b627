"""Gives each part of a split parameter random values of its own.

torch does that on GPUs. On the CPU each rank draws from its own generator, so ranks that are seeded
alike would fill their parts alike, and those neurons would stay copies of each other for good.
"""

from typing import Any

import torch

from ... import _torch
from ...transport import meshes
from ...transport.meshes import DTensor


class SeedsByPart(_torch.DispatchMode):
    """Within it, the generators of ranks that are seeded alike stay in step."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        random = torch.Tag.nondeterministic_seeded in func.tags
        if not (random and args and type(args[0]) is DTensor and meshes.split_dimensions(args[0])):
            return func(*args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
        before = generator.get_state()
        generator.manual_seed(seed + meshes.part_number(args[0]))
        try:
            return func(*args, **kwargs)
        finally:
            generator.set_state(before)
