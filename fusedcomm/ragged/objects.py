"""fc.ragged.gather_object."""

from typing import Any

from ..transport.backends.uneven import as_tensor
from ..transport.peers import Group
from . import codec
from .call import Call
from .collectives import gather_in
from .forms import Container


def gather_object(obj: object, dst: int = 0, *, group: Group = None) -> list[Any] | None:
    """Return every rank's `obj` on global rank `dst`, and None elsewhere. Nothing is pickled.

    `obj` is None, a number, a string, bytes, or a list, tuple or dict of those.
    """
    with Call("fc.ragged.gather_object", group) as call:
        with call.checking():
            root = call.root(dst, "dst")
            text = as_tensor(bytearray(codec.encode(obj, "obj"), "ascii"))
        gathered = gather_in(call, [text], Container("a tensor", []), root)
    if gathered is None:
        return None
    [(joined, lengths)] = gathered
    return [codec.decode(part.numpy().tobytes()) for part in joined.split_with_sizes(lengths)]
