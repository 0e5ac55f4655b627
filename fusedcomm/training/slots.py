"""What training keeps about each parameter, and which models it accepts."""

from dataclasses import dataclass

import torch
from torch import nn

from ..buffers import checks
from ..errors import InputError
from ..kernels.table import FLOATS
from ..transport.fused import describe_tensor


@dataclass(eq=False, slots=True)
class Slot:
    """One parameter. A tied one has a single slot, under its first name."""

    name: str
    parameter: nn.Parameter
    shape: torch.Size
    dtype: torch.dtype
    trainable: bool
    module: int  # Which module holds it.
    fired: int = 0  # How often this backward has added to its gradient,
    firings: int = 0  # and the most that any observed one did.
    stream: object = None  # Where it last did.

    @property
    def numel(self) -> int:
        return self.shape.numel()

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def collect_slots(model: nn.Module, meta_allowed: bool) -> list[Slot]:
    """The parameters that have elements, in registration order."""
    slots: dict[int, Slot] = {}
    for number, (prefix, module) in enumerate(model.named_modules()):
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if problem := _flaw(parameter, module, meta_allowed):
                raise InputError(f"parameter {name!r}: {problem}")
            if parameter.numel() and id(parameter) not in slots:
                traits = parameter.shape, parameter.dtype, parameter.requires_grad
                slots[id(parameter)] = Slot(name, parameter, *traits, number)
    found = list(slots.values())
    if not any(slot.trainable for slot in found):
        raise InputError("expected a model with a parameter that requires a gradient, got none")
    placed = [slot for slot in found if not slot.parameter.is_meta]
    for slot in placed:
        if slot.parameter.device != placed[0].parameter.device:
            raise InputError(
                f"parameter {slot.name!r}: expected device {placed[0].parameter.device}, like "
                f"{placed[0].name!r}, got {slot.parameter.device}"
            )
    return found


def _flaw(parameter: nn.Parameter, module: nn.Module, meta_allowed: bool) -> str | None:
    if nn.parameter.is_lazy(parameter):
        return "expected a shape; run a lazy module once before fc.parallelize"
    if parameter.is_meta and not meta_allowed:
        return 'expected data; only shard="parameters" takes a model on the meta device'
    if not parameter.is_meta and (problem := checks.flaw(parameter, written=True)):
        return problem
    if not parameter.requires_grad:
        return None
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
        return "sparse gradients are not supported; build its module with sparse=False"
    if parameter.dtype not in FLOATS and not parameter.is_complex():
        return f"expected a float of 16 bits or more to train, got {parameter.dtype}"
    if getattr(parameter, "grad_dtype", parameter.dtype) != parameter.dtype:
        return f"expected a grad_dtype of {parameter.dtype}, got {parameter.grad_dtype}"
    return None


def describe_model(model: nn.Module, slots: list[Slot], buffers: bool) -> list[tuple[str, str]]:
    """What must be the same on every rank."""

    def describe(tensor: torch.Tensor) -> str:
        frozen = ", frozen" if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else ""
        return describe_tensor(tensor.shape, tensor.dtype, tensor.device.type) + frozen

    terms = [(f"parameter {slot.name!r}", describe(slot.parameter)) for slot in slots]
    if buffers:
        terms += [(f"buffer {name!r}", describe(each)) for name, each in model.named_buffers()]
    return terms
