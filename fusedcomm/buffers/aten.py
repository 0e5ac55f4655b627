"""Pack and unpack with torch's own operators, for the CPU and for GPUs without Triton."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..kernels.table import PADDING
from .layout import Layout

# From here up, a call of its own that scales as it copies beats a second pass over the memory.
_LARGE = 8192
# Elements that a temporary may hold.
_CHUNK = 1 << 20


class _Views(NamedTuple):
    """One buffer, cut to fit the segments."""

    flat: torch.Tensor
    small: list[torch.Tensor]
    small_runs: list[torch.Tensor]
    other: list[torch.Tensor]  # In the tensor's shape if the segment is all of it, else 1-D.


class AtenCopier:
    """Whole small tensors go through one foreach call, and the others one by one."""

    def __init__(
        self,
        layout: Layout,
        shapes: Sequence[torch.Size],
        dtypes: Sequence[torch.dtype],
        flat_dtype: torch.dtype,
        keep_views: bool,
    ) -> None:
        self._layout = layout
        self._shapes = shapes
        self._keep_views = keep_views
        self._kept: _Views | None = None
        self._small: list[int] = []  # Positions among the segments, as are the others.
        self._other: list[int] = []
        self._runs: list[list[int]] = []
        for position, (index, _, length, offset) in enumerate(layout.segments):
            if (
                index == PADDING
                or length >= _LARGE
                or length != shapes[index].numel()
                or dtypes[index] != flat_dtype
            ):
                self._other.append(position)
                continue
            self._small.append(position)
            if self._runs and self._runs[-1][1] == offset:
                self._runs[-1][1] += length
            else:
                self._runs.append([offset, offset + length])
        self._small_tensors = [layout.segments[position].tensor for position in self._small]
        self._all_small = self._small_tensors == list(range(len(shapes)))

    def pack(
        self, tensors: Sequence[torch.Tensor | None], flat: torch.Tensor, scale: float, gaps: bool
    ) -> None:
        """`gaps` says whether any of the tensors is None."""
        views = self._views(flat)
        sources, targets = self._small_pairs(tensors, views, gaps)
        _copy_all(targets, sources)
        if scale != 1.0:
            for run in views.small_runs:
                _real(run).mul_(scale)
        if gaps:  # After the product, which could turn a zero into -0 or NaN.
            for index, view in zip(self._small_tensors, views.small):
                if tensors[index] is None:
                    _zero(view)
        for position, view in zip(self._other, views.other):
            index, start, _, _ = self._layout.segments[position]
            tensor = None if index == PADDING else tensors[index]
            if tensor is None:
                _zero(view)
            else:
                for part, place in _pair(tensor, start, view):
                    _convert(place, part, scale)

    def unpack(
        self, tensors: Sequence[torch.Tensor | None], flat: torch.Tensor, scale: float, gaps: bool
    ) -> None:
        views = self._views(flat)
        targets, sources = self._small_pairs(tensors, views, gaps)
        if scale == 1.0:
            _copy_all(targets, sources)
        else:
            for target, source in zip(targets, sources):
                _convert(target, source, scale)
        for position, view in zip(self._other, views.other):
            index, start, _, _ = self._layout.segments[position]
            if index != PADDING and (tensor := tensors[index]) is not None:
                for part, place in _pair(tensor, start, view):
                    _convert(part, place, scale)

    def parts_of(self, tensors: Sequence[torch.Tensor | None]) -> Iterator[torch.Tensor]:
        """Views of all that an unpack writes."""
        for index, start, length, _ in self._layout.segments:
            if index != PADDING and (tensor := tensors[index]) is not None:
                yield from _boxes(tensor, start, start + length)

    def _small_pairs(
        self, tensors: Sequence[torch.Tensor | None], views: _Views, gaps: bool
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        chosen = tensors if self._all_small else [tensors[index] for index in self._small_tensors]
        if not gaps:
            return chosen, views.small  # type: ignore[return-value]
        places = [view for tensor, view in zip(chosen, views.small) if tensor is not None]
        return [tensor for tensor in chosen if tensor is not None], places

    def _views(self, flat: torch.Tensor) -> _Views:
        kept = self._kept
        if kept is not None and kept.flat is flat:
            return kept
        pieces = list(flat.split_with_sizes([segment.length for segment in self._layout.segments]))
        for position, (index, _, length, _) in enumerate(self._layout.segments):
            shape = (length,) if index == PADDING else self._shapes[index]
            if len(shape) != 1 and length == math.prod(shape):
                pieces[position] = pieces[position].view(shape)
        views = _Views(
            flat,
            [pieces[position] for position in self._small],
            [flat[start:stop] for start, stop in self._runs],
            [pieces[position] for position in self._other],
        )
        if self._keep_views:
            self._kept = views
        return views


def measure(parts: Iterator[torch.Tensor], stats: torch.Tensor) -> None:
    """Write the sum of squares of the parts and their non-finite flag, as the kernel does."""
    stats.zero_()
    for values in _batches(parts):
        wide = values if values.dtype == torch.float64 else values.float()
        stats[0] += wide.square().sum()
        extremes = torch.stack(torch.aminmax(wide))
        stats[1] = torch.maximum(stats[1], ~extremes.isfinite().all())


def _batches(parts: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
    waiting: list[torch.Tensor] = []
    count = 0
    for part in parts:
        for chunk in _real(part.resolve_conj()).reshape(-1).split(_CHUNK):
            if chunk.numel() >= _LARGE:
                yield chunk
                continue
            waiting.append(chunk)
            count += chunk.numel()
            if count >= _CHUNK:
                yield torch.cat(waiting)
                waiting, count = [], 0
    if count:
        yield torch.cat(waiting)


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if not targets:
        return
    if targets[0].is_cpu or targets[0].dtype in (torch.float16, torch.bfloat16, torch.float32):
        torch._foreach_copy_(targets, sources)
    else:  # The GPU's foreach kernel lacks some dtypes.
        for target, source in zip(targets, sources):
            target.copy_(source)


def _zero(view: torch.Tensor) -> None:
    view.view(-1).view(torch.uint8).zero_()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _convert(target: torch.Tensor, source: torch.Tensor, scale: float) -> None:
    """`target = source * scale`, with the product in fp32 or wider."""
    if scale == 1.0:
        target.copy_(source)
    elif source.is_complex():
        # Each part on its own: a complex product would turn an infinity into NaN.
        target.copy_(source)
        _real(target.conj() if target.is_conj() else target).mul_(scale)
    elif source.dtype == target.dtype or source.itemsize > target.itemsize:
        torch.mul(source, scale, out=target)
    elif target.itemsize > source.itemsize:
        target.copy_(source).mul_(scale)
    else:  # Between fp16 and bf16, neither of which holds the other.
        target.copy_(source.float().mul_(scale))


def _pair(
    tensor: torch.Tensor, start: int, view: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching views of the tensor from element `start` on, and of its place in the buffer."""
    length = view.numel()
    if length == tensor.numel():
        yield tensor, view
        return
    done = 0
    for box in _boxes(tensor, start, start + length):
        count = box.numel()
        place = view if count == length else view[done : done + count]
        yield box, place if box.dim() == 1 else place.view(box.shape)
        done += count


def _boxes(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that hold a row-major range of the tensor, in order. Nothing is copied."""
    if start == stop:
        return
    if stop - start == tensor.numel():
        yield tensor
    elif tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
    else:
        row = math.prod(tensor.shape[1:])
        first, last = -(-start // row), stop // row
        if first > last:
            yield from _boxes(tensor[last], start - last * row, stop - last * row)
            return
        if start % row:
            yield from _boxes(tensor[first - 1], start % row, row)
        if first < last:
            yield tensor[first:last]
        if stop % row:
            yield from _boxes(tensor[last], 0, stop % row)
