"""Pack and unpack with torch's own operators, for the CPU and for GPUs without Triton."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import _torch
from ..kernels.table import PADDING
from .bits import SAME_SIZED_INTEGER
from .checks import Checked, Strides
from .layout import Layout, in_order
from .rows import Rows

# From here up, a call of its own that scales as it copies beats a second pass over the memory.
_LARGE = 8192
# Elements that a temporary may hold.
_CHUNK = 1 << 20


class _Scale(NamedTuple):
    """A factor as 0-d tensors. torch would make one from a float anew for every product."""

    single: torch.Tensor
    double: torch.Tensor

    @classmethod
    def of(cls, scale: float) -> "_Scale | None":
        if scale == 1.0:
            return None
        double = torch.tensor(scale, dtype=torch.float64, device="cpu")
        return cls(double.float(), double)

    def to_match(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.double if tensor.dtype == torch.float64 else self.single

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        # Each part of a complex number on its own: a complex product turns an infinity into NaN.
        parts = _real(tensor.conj() if tensor.is_conj() else tensor)
        parts.mul_(self.to_match(parts))
        return tensor


class _Views(NamedTuple):
    """One buffer, cut to fit the segments."""

    flat: torch.Tensor
    small: list[torch.Tensor]
    small_runs: list[torch.Tensor]
    other: list[torch.Tensor]  # In the tensor's shape if the segment is all of it, else 1-D.


class _Stage(NamedTuple):
    """A temporary that holds the small segments end to end, in their tensors' dtype."""

    memory: torch.Tensor
    small: list[torch.Tensor]
    small_runs: Sequence[torch.Tensor]


class AtenCopier:
    """Small segments go by address or through one foreach call, and the others one by one.

    Of several dtypes, only the commonest counts as small. If the buffer has another, the small
    segments are cast together, by way of a temporary.
    """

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
        self._kept_stage: _Stage | None = None
        self._small: list[int] = []  # Positions among the segments, as are the others.
        self._other: list[int] = []
        self._runs: list[list[int]] = []
        counts = Counter(
            dtypes[s.tensor] for s in layout.segments if s.tensor != PADDING and s.length < _LARGE
        )
        self._small_dtype = max(counts, key=counts.__getitem__, default=flat_dtype)
        self._casts = self._small_dtype != flat_dtype
        for position, (index, _, length, offset) in enumerate(layout.segments):
            if index == PADDING or length >= _LARGE or dtypes[index] != self._small_dtype:
                self._other.append(position)
                continue
            self._small.append(position)
            if self._runs and self._runs[-1][1] == offset:
                self._runs[-1][1] += length
            else:
                self._runs.append([offset, offset + length])
        small = [layout.segments[position] for position in self._small]
        self._small_tensors = [segment.tensor for segment in small]
        self._starts = [None if s.length == shapes[s.tensor].numel() else s.start for s in small]
        whole = self._starts.count(None) == len(small)
        self._all_small = whole and self._small_tensors == list(range(len(shapes)))
        self._rows: list[tuple[Strides, bool, Rows, list[int]]] = []

    def pack(
        self,
        tensors: Sequence[torch.Tensor | None],
        flat: torch.Tensor,
        scale: float,
        gaps: bool,
        checked: Checked | None,
    ) -> None:
        """`gaps` says whether any of the tensors is None."""
        views, factor = self._views(flat, self._left_by_rows(checked, flat)), _Scale.of(scale)
        stage = self._stage(views) if self._casts else None
        rest = self._move_rows(checked, flat, stage, pack=True)
        sources, targets = self._small_pairs(tensors, (stage or views).small, gaps, rest)
        _copy_all(targets, sources)
        if stage:
            for run, staged in zip(views.small_runs, stage.small_runs):
                if factor and staged.itemsize > run.itemsize:  # Or the product needs a temporary.
                    run.copy_(factor.apply(staged))
                else:
                    _convert(run, staged, factor)
        elif factor:
            for run in views.small_runs:
                factor.apply(run)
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
                    _convert(place, part, factor)

    def unpack(
        self,
        tensors: Sequence[torch.Tensor | None],
        flat: torch.Tensor,
        scale: float,
        gaps: bool,
        checked: Checked | None,
    ) -> None:
        factor = _Scale.of(scale)
        views, stage = (
            self._views(flat, None if factor else self._left_by_rows(checked, flat)),
            None,
        )
        if self._casts:
            stage = self._stage(views)
            for run, staged in zip(views.small_runs, stage.small_runs):
                _convert(staged, run, factor)
        elif factor and views.small:  # The buffer must stay as it is.
            stage = self._stage(views)
            factor.apply(torch.cat(views.small_runs, out=stage.memory))
        rest = self._move_rows(checked, flat, stage, pack=False)
        _copy_all(*self._small_pairs(tensors, (stage or views).small, gaps, rest))
        for position, view in zip(self._other, views.other):
            index, start, _, _ = self._layout.segments[position]
            if index != PADDING and (tensor := tensors[index]) is not None:
                for part, place in _pair(tensor, start, view):
                    _convert(part, place, factor)

    def parts_of(self, tensors: Sequence[torch.Tensor | None]) -> Iterator[torch.Tensor]:
        """Views of all that an unpack writes."""
        for index, start, length, _ in self._layout.segments:
            if index != PADDING and (tensor := tensors[index]) is not None:
                yield from _boxes(tensor, start, start + length)

    def _move_rows(
        self, checked: Checked | None, flat: torch.Tensor, stage: _Stage | None, *, pack: bool
    ) -> list[int] | None:
        """Returns which of the small segments are still to be moved, or None for all."""
        if checked is None or checked.strides is None or not _by_address(flat):
            return None
        *_, rows, rest = self._rows_for(checked.strides, stage is not None)
        if not rows.taken:
            return None
        rows.move(checked.addresses, (stage.memory if stage else flat).data_ptr(), pack=pack)
        return rest

    def _left_by_rows(self, checked: Checked | None, flat: torch.Tensor) -> list[int] | None:
        """The small segments that need a view, if that is few of them and no views are kept."""
        if self._keep_views or self._casts or checked is None or checked.strides is None:
            return None
        if not _by_address(flat):
            return None
        *_, rows, rest = self._rows_for(checked.strides, False)
        return rest if len(rest) < len(rows.taken) else None

    def _rows_for(self, strides: Strides, staged: bool) -> tuple[Strides, bool, Rows, list[int]]:
        for known in self._rows:
            if known[0] is strides and known[1] == staged:
                return known
        small = tuple(self._layout.segments[position] for position in self._small)
        if staged:
            small = in_order((s.tensor, s.start, s.start + s.length) for s in small).segments
        dense = [s for s in small if _is_row_major(self._shapes[s.tensor], strides[s.tensor])]
        rows = Rows(dense, [shape.numel() for shape in self._shapes], self._small_dtype.itemsize)
        rest = [n for n, segment in enumerate(small) if segment.offset not in rows.taken]
        # Pack's, and unpack's with and without a scale.
        self._rows = [(strides, staged, rows, rest), *self._rows[:2]]
        return self._rows[0]

    def _stage(self, views: _Views) -> _Stage:
        if self._kept_stage is not None:
            return self._kept_stage
        sizes = [view.numel() for view in views.small]
        memory = views.flat.new_empty(sum(sizes), dtype=self._small_dtype)
        pieces = zip(memory.split_with_sizes(sizes), views.small)
        stage = _Stage(
            memory,
            [own if view.dim() == 1 else own.view(view.shape) for own, view in pieces],
            memory.split_with_sizes([stop - start for start, stop in self._runs]),
        )
        # On a GPU the next call could come on another stream, while this one still reads.
        if self._keep_views and memory.is_cpu:
            self._kept_stage = stage
        return stage

    def _small_pairs(
        self,
        tensors: Sequence[torch.Tensor | None],
        places: list[torch.Tensor],
        gaps: bool,
        rest: list[int] | None,
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Matching lists: the tensors or parts of them, and their places."""
        if self._all_small and rest is None and not gaps:
            return tensors, places  # type: ignore[return-value]
        parts, matches = [], []
        for n in range(len(places)) if rest is None else rest:
            tensor, start = tensors[self._small_tensors[n]], self._starts[n]
            if tensor is None:
                continue
            if start is None:
                parts.append(tensor)
                matches.append(places[n])
                continue
            for part, place in _pair(tensor, start, places[n]):
                parts.append(part)
                matches.append(place)
        return parts, matches

    def _views(self, flat: torch.Tensor, only: list[int] | None) -> _Views:
        """Of the small segments, those not in `only` get the whole buffer as a placeholder."""
        kept, segments = self._kept, self._layout.segments
        if kept is not None and kept.flat is flat:
            return kept
        if only is None:
            wanted: Sequence[int] = range(len(segments))
            pieces = list(flat.split_with_sizes([segment.length for segment in segments]))
        else:
            wanted, pieces = [*self._other, *(self._small[n] for n in only)], [flat] * len(segments)
        for position in wanted:
            index, _, length, offset = segments[position]
            if only is not None:
                pieces[position] = flat[offset : offset + length]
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


def _by_address(flat: torch.Tensor) -> bool:
    """Whatever records operators would miss a move by address."""
    return flat.is_cpu and not _torch.count_modes()


def measure(parts: Iterator[torch.Tensor], stats: torch.Tensor) -> None:
    """Write the sum of squares of the parts and their non-finite flag, as the kernel does."""
    stats.zero_()
    for values in _batches(parts):
        # One temporary at a time, or malloc returns them to the system after every call.
        squares = (values.square() if values.itemsize >= 4 else values.float().square_()).sum()
        stats[0] += squares
        if values.is_cpu and math.isfinite(squares):  # Then so is every value.
            continue
        extremes = torch.stack(torch.aminmax(values))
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
    first = targets[0]
    try:
        if first.is_cpu or first.dtype == torch.float32 or first.itemsize > 8:
            _torch.foreach_copy_(targets, sources)
        else:  # The GPU's foreach kernel lacks some dtypes, and rewrites a 16-bit NaN.
            bits = SAME_SIZED_INTEGER[first.itemsize]
            _torch.foreach_copy_([t.view(bits) for t in targets], [t.view(bits) for t in sources])
    except RuntimeError:  # A conjugate or negative view, refused before anything is written.
        for target, source in zip(targets, sources):
            target.copy_(source)


def _is_row_major(shape: torch.Size, strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _zero(view: torch.Tensor) -> None:
    view.view(-1).view(torch.uint8).zero_()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _convert(target: torch.Tensor, source: torch.Tensor, factor: _Scale | None) -> None:
    """`target = source * factor`, with the product in fp32 or wider."""
    if factor is None:
        target.copy_(source)
    elif source.is_complex() or target.itemsize > source.itemsize:
        factor.apply(target.copy_(source))
    elif source.dtype == target.dtype or source.itemsize > target.itemsize:
        torch.mul(source, factor.to_match(source), out=target)
    else:  # Between fp16 and bf16, neither of which holds the other.
        target.copy_(factor.apply(source.float()))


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
