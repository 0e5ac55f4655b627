"""Python values as JSON, with their tensors kept elsewhere.

None, booleans, integers, finite floats and text stand for themselves. Any other value is an object
whose first key names its kind. What is no container or dense tensor is described by its
`__reduce_ex__`, and may name only what `torch.load(weights_only=True)` would look up.
"""

import copyreg
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from ... import _torch
from ...errors import InputError

Node = Any
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "size": torch.Size}
_KINDS = {kind: name for name, kind in _SEQUENCES.items()}


class Described(dict[str, Any]):
    """A node that is complete already, to be written as it is."""


def is_dense(value: object) -> bool:
    """Whether its dtype, shape and bytes are all there is to it."""
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_meta)
    )


def encode(
    value: object, put: Callable[[torch.Tensor], Node], get: Callable[[Node], torch.Tensor]
) -> Node:
    """`put` stores a dense tensor, and returns what `get` finds it by.

    An object is rebuilt once on trial, or a save that cannot be loaded might replace one that can.
    """
    encoder = _Encoder(put)
    node = encoder.node(value)
    if encoder.has_objects:
        try:
            decode(node, get, lambda _: None)
        except Exception as error:
            raise InputError(f"a value could be saved, but not loaded again: {error!r}") from error
    return node


def decode(node: Node, get: Callable[[Node], torch.Tensor], flat: Callable[[Node], object]) -> Any:
    """`get` undoes `put`. `flat` is given what each `Described(flat=...)` held."""
    return _Decoder(get, flat).value(node)


class _Encoder:
    def __init__(self, put: Callable[[torch.Tensor], Node]) -> None:
        self.has_objects = False
        self._put = put
        self._seen: dict[int, tuple[int, Node, object]] = {}  # Keeps each alive, and so its id.
        self._names: dict[int, str] = {}

    def node(self, value: Any) -> Node:
        kind = type(value)
        if value is None or kind in (bool, int, str, Described):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind in _KINDS:
            return {_KINDS[kind]: list(map(self.node, value))}
        if id(value) in self._seen:
            number, node, _ = self._seen[id(value)]
            node["id"] = number
            return {"same": number}
        node = {}
        self._seen[id(value)] = len(self._seen), node, value
        described = self._describe(value)
        node |= described | {key: node.pop(key) for key in list(node)}  # The kind goes first.
        return node

    def _describe(self, value: Any) -> Node:
        if type(value) is list:
            return {"list": list(map(self.node, value))}
        if type(value) is dict:
            return {"dict": self._pairs(value.items())}
        if is_dense(value) and not vars(value):
            node = {"tensor": self._put(value)}
            if not value.is_contiguous():
                node["strides"] = torch.empty_like(value, device="meta").stride()
            return node | ({"requires_grad": True} if value.requires_grad else {})
        if isinstance(value, torch.TypedStorage):
            return {"storage": self.node(_torch.untyped(value)), "dtype": self.node(value.dtype)}
        if isinstance(value, torch.UntypedStorage):
            octets = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
            return {"storage": self._describe(octets)}
        self._names = self._names or {id(each): n for n, each in _torch.safe_globals().items()}
        if id(value) in self._names:
            return {"name": self._names[id(value)]}
        return self._reduce(value)

    def _reduce(self, value: Any) -> Node:
        reducer: Any = copyreg.dispatch_table.get(type(value))
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(2)
        except Exception as error:
            raise _refusal(value) from error
        if isinstance(reduced, str):
            raise _refusal(value)
        padded: list[Any] = [*reduced, None, None, None]
        maker, arguments, state, items, pairs = padded[:5]
        how = "call"
        if getattr(maker, "__name__", None) == "__newobj__":
            how, maker, arguments = "new", arguments[0], arguments[1:]
        if id(maker) not in self._names:
            raise _refusal(value)
        self.has_objects = self.has_objects or type(value) is not OrderedDict
        return {
            how: self._names[id(maker)],
            "arguments": list(map(self.node, arguments)),
            "items": list(map(self.node, items or ())),
            "pairs": self._pairs(pairs or ()),
            "state": self.node(state),
        }

    def _pairs(self, pairs: Any) -> list[list[Node]]:
        return [[self.node(key), self.node(value)] for key, value in pairs]


class _Decoder:
    def __init__(self, get: Callable[[Node], torch.Tensor], flat: Callable[[Node], object]) -> None:
        self._get, self._flat = get, flat
        self._seen: dict[int | None, Any] = {}

    def value(self, node: Node) -> Any:
        if not isinstance(node, dict):
            return node
        kind, content = next(iter(node.items()))
        # It is noted before it is filled, since it may hold itself.
        value = self._seen[node.get("id")] = self._make(kind, content, node)
        for item in content if kind == "list" else node.get("items", ()):
            value.append(self.value(item))
        for key, item in content if kind == "dict" else node.get("pairs", ()):
            key = self.value(key)
            value[key] = self.value(item)
        if (state := self.value(node.get("state"))) is not None:
            _set_state(value, state)
        return value

    def _make(self, kind: str, content: Any, node: Node) -> Any:
        match kind:
            case "list":
                return []
            case "dict":
                return {}
            case "same":
                return self._seen[content]
            case "float":
                return float(content)
            case "bytes":
                return bytes.fromhex(content)
            case "flat":
                return self._flat(content)
            case "name":
                return _look_up(content)
            case "tensor":
                tensor = self._get(content)
                if "strides" in node:
                    tensor = tensor.new_empty_strided(tensor.shape, node["strides"]).copy_(tensor)
                return tensor.requires_grad_("requires_grad" in node)
            case "storage":
                inner = self.value(content)
                if "dtype" in node:
                    return _torch.typed(inner, self.value(node["dtype"]))
                return inner.untyped_storage()
            case "call" | "new":
                maker, arguments = _look_up(content), list(map(self.value, node["arguments"]))
                made = maker(*arguments) if kind == "call" else maker.__new__(maker, *arguments)
                _torch.check_rebuilt()
                return made
        return _SEQUENCES[kind](list(map(self.value, content)))


def _set_state(value: Any, state: Any) -> None:
    if hasattr(value, "__setstate__"):
        return value.__setstate__(state)  # type: ignore[no-any-return]
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(value).update(attributes)
    for name, each in slots.items():
        setattr(value, name, each)


def _look_up(name: str) -> Any:
    if (found := _torch.safe_globals().get(name)) is None:
        raise InputError(
            f"it holds a value made by {name}. If you trust that, give it to "
            "torch.serialization.add_safe_globals before loading"
        )
    return found


def _refusal(value: object) -> InputError:
    kind = value if isinstance(value, type) else type(value)
    return InputError(
        "expected only tensors and plain Python values in `extra`, the model's extra state and the "
        "optimizer's state and groups, since nothing else can be loaded safely: got "
        f"{kind.__module__}.{kind.__qualname__}, which torch.serialization.add_safe_globals has "
        "not allowed"
    )
