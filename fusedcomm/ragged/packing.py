"""Turns pieces of any dtypes and strides into one run of bytes with no gaps, and back."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from ..buffers import pages
from ..buffers.checks import is_lazy
from ..buffers.copier import Copier, precompile
from ..buffers.layout import in_order, whole

Pieces: TypeAlias = Sequence[torch.Tensor]
"""Tensors on one device, none of which needs a gradient."""

# Moved as integers, every dtype keeps its bits, even those that torch cannot copy.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def size_of(pieces: Pieces) -> int:
    return sum([piece.nbytes for piece in pieces])


def pack(pieces: Pieces, device: torch.device) -> torch.Tensor:
    """The pieces' bytes on `device`. They may be the pieces' own memory, so only read them."""
    pieces = [piece for piece in pieces if piece.numel()]
    if not pieces:
        return torch.empty(0, dtype=torch.uint8, device=device)
    flat = _own_bytes(pieces)
    if flat is None:
        flat = pages.empty((size_of(pieces),), torch.uint8, pieces[0].device)
        copier, words = _copier(pieces)
        copier.pack(words, flat.view(words[0].dtype))
    return flat.to(device)


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target` is contiguous, and has as many elements as `source`, of the same dtype."""
    if not source.numel():
        return
    if source.itemsize in _WORDS and not is_lazy(source):
        word = _WORDS[source.itemsize]
        target, source = target.view(word), source.view(word)
    target.view(source.shape).copy_(source)


class Landing:
    """Bytes on `device` to receive into, for contiguous pieces: their own memory if it can be."""

    def __init__(self, pieces: Pieces, device: torch.device) -> None:
        self._pieces = [piece for piece in pieces if piece.numel()]
        self._own = _own_bytes(self._pieces) if self._pieces else None
        if self._own is not None and self._own.device == device:
            self.flat = self._own
            return
        self.flat = pages.empty((size_of(self._pieces),), torch.uint8, device)
        if self._own is None and self._pieces:
            word = _word(self._pieces)
            precompile([word], word, self._pieces[0].device)

    def settle(self) -> None:
        """Call once `flat` is filled."""
        if self.flat is not self._own:
            unpack(self._pieces, self.flat)


def unpack(pieces: Pieces, flat: torch.Tensor) -> None:
    """The pieces are contiguous. `flat` may be on another device."""
    pieces = [piece for piece in pieces if piece.numel()]
    if not pieces:
        return
    if (own := _own_bytes(pieces)) is not None:
        own.copy_(flat)
        return
    copier, words = _copier(pieces)
    copier.unpack(words, flat.to(pieces[0].device).view(words[0].dtype))


def _own_bytes(pieces: Pieces) -> torch.Tensor | None:
    """A view of all the pieces, if they follow each other in one storage, as after a `split`."""
    first = pieces[0]
    start = stop = first.data_ptr()
    for piece in pieces:
        if piece.data_ptr() != stop or not piece.is_contiguous() or is_lazy(piece):
            return None
        stop += piece.nbytes
    if len(pieces) == 1:
        return _line(first).view(torch.uint8)
    offset = first.storage_offset() * first.itemsize
    if offset + stop - start > first.untyped_storage().nbytes():
        return None  # Neighbours by chance.
    return _line(first).view(torch.uint8).as_strided((stop - start,), (1,), offset)


def _word(pieces: Pieces) -> torch.dtype:
    return _WORDS[min(8, *(piece.itemsize for piece in pieces))]


def _copier(pieces: Pieces) -> tuple[Copier, list[torch.Tensor]]:
    """One launch serves mixed dtypes, since it sees them all as the narrowest."""
    word = _word(pieces)
    words = [_as_words(piece, word) for piece in pieces]
    return Copier.of(in_order(whole(each.numel() for each in words)), words, word), words


def _as_words(piece: torch.Tensor, word: torch.dtype) -> torch.Tensor:
    if is_lazy(piece):
        piece = piece.resolve_conj().resolve_neg()
    if piece.itemsize == word.itemsize:
        return piece.view(word)
    if not piece.is_contiguous():  # Following strides a byte at a time would cost more.
        piece = piece.view(_WORDS.get(piece.itemsize, piece.dtype)).contiguous()
    return _line(piece).view(word)


def _line(piece: torch.Tensor) -> torch.Tensor:
    """Unlike `view(-1)`, this gives a stride of 1 even to a single element."""
    return piece.as_strided((piece.numel(),), (1,))
