"""The five collectives. Each checks, agrees, allocates and delivers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

import torch

from ..buffers.checks import Tensors
from ..errors import InputError, MismatchError
from ..transport.peers import Group, by_value
from . import codec, forms, packing
from .call import Call
from .forms import NO_FORM, Container, Form, Several, rows_of

Device: TypeAlias = torch.device | str | int | None
_Messages: TypeAlias = Iterable[torch.Tensor | None]


@overload
def all_to_all(
    tensors: _Messages, *, group: Group = None, empty: Literal["keep", "drop"] = "keep"
) -> list[torch.Tensor]: ...
@overload
def all_to_all(
    tensors: _Messages, *, group: Group = None, empty: Literal["none"]
) -> list[torch.Tensor | None]: ...
def all_to_all(tensors: _Messages, *, group: Group = None, empty: str = "keep") -> Sequence[Any]:
    """Send `tensors[i]` to the group's i-th rank, and return what each rank sent to this one.

    None sends no rows. A result without rows is kept, made None or dropped, as `empty` says.
    """
    with Call("fc.ragged.all_to_all", group) as call:
        with call.checking():
            if empty not in ("keep", "none", "drop"):
                raise InputError(f'empty: expected "keep", "none" or "drop", got {empty!r}')
            messages, own = forms.checked_messages(tensors, call.world)
        sends = [[] if message is None else [message] for message in messages]
        told = call.agree(sends=sends, each=[(own, sum(map(rows_of, sent))) for sent in sends])
        form = forms.common_form([entry[0] for entry in told], call.ranks, "the tensors are")
        like = next((m for m in messages if m is not None and m.shape != (0,)), None)
        parts = _parts(form, [entry[1] for entry in told], call.home(form, like))
        call.start(sends, [[part] for part in parts], form)()
    if empty == "drop":
        return [form.restore(part) for part in parts if len(part)]
    return [form.restore(part) if empty == "keep" or len(part) else None for part in parts]


def all_gather(tensor: torch.Tensor, *, group: Group = None) -> list[torch.Tensor]:
    """Every rank's tensor, in rank order."""
    with Call("fc.ragged.all_gather", group) as call:
        with call.checking():
            own = forms.checked(tensor, "the tensor")
        return all_gather_in(call, own)


def all_gather_in(call: Call, own: torch.Tensor) -> list[torch.Tensor]:
    told = call.agree((Form.of(own), rows_of(own)), [[own]] * call.world)
    form = forms.common_form([entry[0] for entry in told], call.ranks, "the tensor is")
    parts = _parts(form, [entry[1] for entry in told], call.home(form, own))
    call.all_gather(own, parts, form)
    return [form.restore(part) for part in parts]


def broadcast(
    tensors: Tensors | None = None, src: int = 0, *, group: Group = None, device: Device = None
) -> Any:
    """Return the tensor, list or dict of global rank `src`. What other ranks pass is not read.

    `src` gets its own tensors back, detached. The others get them on their own device of the same
    type. `device` overrides both.
    """
    with Call("fc.ragged.broadcast", group) as call:
        with call.checking():
            root, device = call.root(src, "src"), forms.checked_device(device)
            items, facts = _source(tensors) if call.rank == root else ([], None)
        container, described = _read(call.agree(facts, [items] * call.world)[root])
        if call.rank != root:
            items = [f.restore(f.new(rows, device or call.home(f))) for f, rows in described]
        call.broadcast(items, root, _first(described))
    return container.hold([item.to(device) for item in items] if device else items)


def scatter(
    tensors: Tensors | None = None, src: int = 0, *, group: Group = None, device: Device = None
) -> Any:
    """Return this rank's rows of the tensor, list or dict of global rank `src`.

    Each tensor is split as by `torch.tensor_split`. Other arguments are as in `broadcast`.
    """
    with Call("fc.ragged.scatter", group) as call:
        with call.checking():
            root, device = call.root(src, "src"), forms.checked_device(device)
            items, facts = _source(tensors, split=True) if call.rank == root else ([], None)
            shards = [item.tensor_split(call.world) for item in items]
        sends = [[each[peer] for each in shards] for peer in range(call.world)]
        container, described = _read(call.agree(facts, sends)[root])
        form = _first(described)
        device = device or call.home(form, items[0] if items else None)
        own = [f.new(shard_rows(rows, call.world)[call.rank], device) for f, rows in described]
        call.start(sends, only(root, own, call.world), form)()
    return container.hold(own)


@overload
def gather(tensors: torch.Tensor, dst: int = 0, *, group: Group = None) -> torch.Tensor | None: ...
@overload
def gather(
    tensors: Mapping[Any, torch.Tensor], dst: int = 0, *, group: Group = None
) -> dict[Any, torch.Tensor] | None: ...
@overload
def gather(
    tensors: Iterable[torch.Tensor], dst: int = 0, *, group: Group = None
) -> list[torch.Tensor] | None: ...
def gather(tensors: Tensors, dst: int = 0, *, group: Group = None) -> Several | None:
    """Return all ranks' rows, joined in rank order, on global rank `dst`, and None elsewhere.

    A list or dict is gathered tensor by tensor, in one exchange. Dicts are matched by key.
    """
    with Call("fc.ragged.gather", group) as call:
        with call.checking():
            root = call.root(dst, "dst")
            items, given = forms.checked_several(tensors)
        order = list(range(len(items)))
        if given.keys:
            order.sort(key=given.keys.__getitem__)
        container = Container(given.kind, sorted(given.keys))
        gathered = gather_in(call, [items[index] for index in order], container, root)
    if gathered is None:
        return None
    by_index = dict(zip(order, gathered))
    return given.hold([by_index[index][0] for index in range(len(items))])


def gather_in(
    call: Call, items: list[torch.Tensor], container: Container, root: int
) -> list[tuple[torch.Tensor, list[int]]] | None:
    """On `root`, each joined tensor, with the number of rows that each rank gave."""
    sends = only(root, items, call.world)
    told = call.agree((container, _describe(items)), sends)
    if any(entry[0] != told[0][0] for entry in told):
        held = [Container(*entry[0]) for entry in told]
        names = (f"{c.kind} of {[*map(codec.decode, c.keys)]}" if c.keys else c.kind for c in held)
        raise MismatchError(f"the ranks differ: the input is {by_value(names, call.ranks)}")
    described = []
    for index, column in enumerate(zip(*(entry[1] for entry in told))):
        subject = f"{container.label(index)} is"
        form = forms.common_form([each[0] for each in column], call.ranks, subject)
        described.append((form, [each[1] for each in column]))
    if len({form.device for form, _ in described if not form.blank}) > 1:
        raise MismatchError("the ranks differ: their tensors are on different types of device")
    leading = _first(described)
    if call.rank != root:
        call.start(sends, [[]] * call.world, leading)()
        return None
    device = call.home(leading, items[0] if items else None)
    joined = [(form.new(sum(rows), device), rows) for form, rows in described]
    shards = [whole.split_with_sizes(rows) for whole, rows in joined]
    call.start(sends, [[each[peer] for each in shards] for peer in range(call.world)], leading)()
    return joined


def shard_rows(rows: int, world: int) -> list[int]:
    """As `torch.tensor_split` deals them."""
    each, extra = divmod(rows, world)
    return [each + (rank < extra) for rank in range(world)]


def only(peer: int, message: packing.Pieces, world: int) -> list[packing.Pieces]:
    return [message if rank == peer else [] for rank in range(world)]


def _parts(form: Form, rows: list[int], device: torch.device) -> Sequence[torch.Tensor]:
    """One buffer, so that NCCL can fill it, cut so that each part has a version counter of its own.

    With a shared one, writing to one part would spoil a backward pass through another.
    """
    return form.new(sum(rows), device).unsafe_split_with_sizes(rows)


def _describe(items: list[torch.Tensor]) -> list[tuple[Form, int]]:
    return [(Form.of(item), rows_of(item)) for item in items]


def _source(tensors: Tensors | None, split: bool = False) -> tuple[list[torch.Tensor], object]:
    items, container = forms.checked_several(tensors)
    for index, item in enumerate(items):
        if split and not item.dim():
            raise InputError(f"{container.label(index)}: expected rows to split, got a 0-d tensor")
    return items, (container, _describe(items))


def _read(facts: Any) -> tuple[Container, list[tuple[Form, int]]]:
    container, described = facts
    return Container(*container), [(Form(*form), rows) for form, rows in described]


def _first(described: Sequence[tuple[Form, object]]) -> Form:
    """The form whose device picks the backend: the first that is not blank, if there is one."""
    return min((form for form, _ in described), key=lambda form: form.blank, default=NO_FORM)
