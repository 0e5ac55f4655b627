"""Checks the tensors that users pass, and describes them to ranks that have not seen them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from ..buffers import checks, pages
from ..errors import InputError, MismatchError
from ..transport.peers import by_value
from . import codec

Several: TypeAlias = torch.Tensor | list[torch.Tensor] | dict[Any, torch.Tensor]


class Form(NamedTuple):
    """It travels as JSON. A 0-d tensor counts as one row, and has None for `trailing`."""

    dtype: str
    trailing: list[int] | None
    device: str
    blank: bool  # The shape is (0,). As in torch.cat, such a tensor fits any other.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        shape = tensor.shape
        trailing = list(shape[1:]) if shape else None
        return cls(str(tensor.dtype), trailing, tensor.device.type, shape == (0,))

    def __str__(self) -> str:
        shape = "" if self.trailing is None else ", ".join(["*", *map(str, self.trailing)])
        return f"(shape ({shape}), {self.dtype}, {self.device})"

    def new(self, rows: int, device: torch.device) -> torch.Tensor:
        dtype = getattr(torch, self.dtype.removeprefix("torch."))
        return pages.empty((rows, *(self.trailing or ())), dtype, device)

    def restore(self, piece: torch.Tensor) -> torch.Tensor:
        """Make a 0-d tensor of the one row that it travelled as."""
        return piece.view(()) if self.trailing is None and len(piece) else piece


NO_FORM = Form("torch.float32", [], "", True)


def rows_of(tensor: torch.Tensor) -> int:
    return tensor.shape[0] if tensor.dim() else 1


def checked(tensor: Any, label: str) -> torch.Tensor:
    if problem := checks.flaw(tensor, written=False):
        raise InputError(f"{label}: {problem}")
    plain = type(tensor) is torch.Tensor and not tensor.requires_grad
    result: torch.Tensor = tensor if plain else tensor.detach()
    return result


def common_form(forms: Sequence[Sequence[Any]], ranks: Sequence[int], subject: str) -> Form:
    """The form that the ranks share, given what each has sent. Raises if there is none."""
    known = {rank: Form(*form) for rank, form in zip(ranks, forms)}
    telling = {rank: form for rank, form in known.items() if not form.blank}
    if not telling:
        return next((form for form in known.values() if form.device), NO_FORM)
    first = next(iter(telling.values()))
    if any(form != first for form in telling.values()):
        raise MismatchError(f"the ranks differ: {subject} {by_value(telling.values(), telling)}")
    return first


def checked_messages(tensors: Any, world: int) -> tuple[list[torch.Tensor | None], Form]:
    """The argument of all_to_all, and the form that its tensors share."""
    if isinstance(tensors, (torch.Tensor, Mapping, str)) or not isinstance(tensors, Iterable):
        raise InputError(f"expected a list of one tensor per rank, got {type(tensors).__name__}")
    messages = [t if t is None else checked(t, f"tensor {i}") for i, t in enumerate(tensors)]
    if len(messages) != world:
        raise InputError(f"expected one tensor per rank, {world} in all, got {len(messages)}")
    given = [(index, tensor) for index, tensor in enumerate(messages) if tensor is not None]
    telling = [(index, tensor) for index, tensor in given if tensor.shape != (0,)]
    if not telling:
        return messages, Form.of(given[0][1]) if given else NO_FORM
    position, first = telling[0]
    traits = first.dtype, first.device, first.dim(), first.shape[1:]
    for index, tensor in telling[1:]:
        if (tensor.dtype, tensor.device, tensor.dim(), tensor.shape[1:]) != traits:
            expected, got = (Form.of(t)._replace(device=str(t.device)) for t in (first, tensor))
            raise InputError(f"tensor {index}: expected {expected} as tensor {position}, got {got}")
    return messages, Form.of(first)


class Container(NamedTuple):
    """What held the tensors, so that results can be held the same way. It travels as JSON."""

    kind: str
    keys: list[Any]  # Encoded, and only of a dict.

    def label(self, index: int) -> str:
        if self.kind == "a dict":
            return f"tensor {codec.decode(self.keys[index])!r}"
        return "the tensor" if self.kind == "a tensor" else f"tensor {index}"

    def hold(self, tensors: list[torch.Tensor]) -> Several:
        if self.kind == "a dict":
            return dict(zip(map(codec.decode, self.keys), tensors))
        return tensors[0] if self.kind == "a tensor" else tensors


def checked_several(tensors: Any) -> tuple[list[torch.Tensor], Container]:
    """A tensor, or an iterable or dict of tensors on one device."""
    if isinstance(tensors, torch.Tensor):
        return [checked(tensors, "the tensor")], Container("a tensor", [])
    if tensors is None or hasattr(tensors, "__array__"):  # numpy would be taken row by row.
        name = "None" if tensors is None else type(tensors).__name__
        raise InputError(f"expected a tensor, or an iterable or dict of tensors, got {name}")
    items, keys = checks.as_list(tensors)
    items = [checked(item, checks.label(index, keys)) for index, item in enumerate(items)]
    if items:
        checks.check_one_device(items, keys, items[0].device)
    if keys is None:
        return items, Container(f"a list of {len(items)}", [])
    return items, Container("a dict", [codec.encode(key, "a key") for key in keys])


def checked_device(device: Any) -> torch.device | None:
    if device is None:
        return None
    try:
        probe = torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"device: cannot use {device!r}: {error}") from None
    if probe.is_meta:
        raise InputError("device: expected one that holds data, got the meta device")
    return probe.device
