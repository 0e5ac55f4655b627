"""Reductions on the int8 wire.

Note [Codes]
Codes cannot be added on their way. So each rank is sent its own row from every rank, and adds them
in fp32. For an all-reduce it codes the sum again, and the rows are gathered. A value is rounded
twice, however many ranks there are, and all ranks decode the same bytes.
"""

import functools
from collections.abc import Sequence

import torch

from ...buffers import layout
from ...errors import InputError
from ...kernels.codes import DTYPES, Row
from ...transport.collective import Collective, Sequel
from ...transport.routes import Route
from . import blocks
from .quantizer import Quantizer, recode

Tensor = torch.Tensor
_CODERS_KEPT = 256


def is_wanted(wire_dtype: object) -> bool:
    if wire_dtype is not None and wire_dtype is not torch.int8:
        raise InputError(f"wire_dtype: expected torch.int8 or None, got {wire_dtype!r}")
    return wire_dtype is not None


def flaw(op: str, dtype: torch.dtype) -> str | None:
    """Why the wire cannot serve; None if it can."""
    if op not in ("sum", "avg"):
        return f'expected op "sum" or "avg" with wire_dtype=torch.int8, got "{op}"'
    if dtype not in DTYPES:
        return f"expected float32, bfloat16 or float16 with wire_dtype=torch.int8, got {dtype}"
    return None


def add_up(
    route: Route,
    row: Row,
    rows: Tensor,
    own: Tensor | None,
    sums: Tensor | None = None,
    errors: Tensor | None = None,
    then: Sequel | None = None,
    received: Tensor | None = None,
) -> Collective:
    """The first half of Note [Codes]. The outputs are those of `recode`."""
    arrived = torch.empty_like(rows) if received is None else received

    def add() -> Collective | None:
        recode(row, arrived, own, sums, errors)
        return then() if then else None

    return route.exchange(rows, arrived, add)


class Reduction:
    """One all-reduce of spans of tensors, in place. Its memory belongs to the current stream."""

    def __init__(
        self, tensors: Sequence[Tensor | None], coder: Quantizer, route: Route, op: str
    ) -> None:
        self._tensors, self._coder = tensors, coder
        self._rows = rows = coder.image.empty(coder.device)
        coder.encode(tensors, rows, 1 / route.world if op == "avg" else 1.0)
        gather = functools.partial(route.all_gather, rows)
        self.collective = add_up(route, coder.image.row, rows, rows[route.place], then=gather)

    def drain(self) -> None:
        self._coder.decode(self._tensors, self._rows)


@functools.lru_cache(maxsize=_CODERS_KEPT)
def dealing(
    shapes: tuple[torch.Size, ...],
    spans: tuple[layout.Span, ...],
    dtype: torch.dtype,
    device: torch.device,
    world: int,
) -> Quantizer:
    """The coder of an all-reduce."""
    image = blocks.dealt(spans, list(map(blocks.is_exact, shapes)), world)
    return Quantizer(image, shapes, dtype, device)
