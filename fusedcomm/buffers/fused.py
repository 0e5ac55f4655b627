"""FusedBuffer: one flat tensor that a fixed set of tensors is packed into and unpacked from."""

import functools
import numbers
from collections.abc import Iterable
from itertools import pairwise

import torch

from ..errors import InputError
from ..kernels.table import FLOATS
from ..units import parse_bytes
from . import checks, layout
from .checks import Checked, Keys, Tensors
from .copier import Copier, precompile
from .placement import Placement

_PARTITIONS_KEPT = 1024


class FusedBuffer:
    """Storage and layout for packing `tensors`, and any others of the same shapes and dtypes.

    Elements lie in row-major order whatever the strides, with no gaps. `dtype` is the buffer's:
    by default the tensors' own, or for a mix of floating-point types the narrowest that holds all.

    With `shards=n` the order is rank-major, as `reduce_scatter` reads and `all_gather` writes: each
    tensor is cut into n equal shards, padded with zeros, and the r-th of n equal parts of `flat`
    holds shard r of every tensor.

    The buffer keeps no reference to `tensors`, and holds zeros until the first `pack`.
    """

    def __init__(
        self, tensors: Tensors, dtype: torch.dtype | None = None, *, shards: int = 1
    ) -> None:
        items, self._keys = checks.as_list(tensors)
        if not items:
            raise InputError("expected at least one tensor, got none")
        if type(shards) is not int or shards < 1:
            raise InputError(f"shards: expected a positive integer, got {shards!r}")
        checks.check_each(items, self._keys, written=False)
        device = items[0].device
        checks.check_one_device(items, self._keys, device)
        self._signature = checks.Signature(items)
        dtype = _buffer_dtype(self._signature.dtypes, dtype, self._keys)
        numels = [tensor.numel() for tensor in items]
        shard = layout.in_order(layout.whole(layout.shard_numel(n, shards) for n in numels))
        self._layout = layout.rank_major(shard, numels, shards)
        self._shards = shards
        with torch.inference_mode(False):
            self._flat = torch.empty(self._layout.numel, dtype=dtype, device=device)
            if self._layout.numel:
                self._flat.view(torch.uint8).zero_()
            self._stats = torch.zeros(2, dtype=torch.float64, device=device)
        self._measured = False
        self._whole = self._copier(self._layout), self._flat
        self._partitions: dict[tuple[int, int], tuple[Copier, torch.Tensor]] = {}
        self._placement = Placement(self._flat, numels if shards == 1 else None)
        precompile(self._signature.dtypes, dtype, device)
        if _is_scalable(dtype):
            precompile(self._signature.dtypes, dtype, device, stats=True)

    @property
    def flat(self) -> torch.Tensor:
        """The 1-D storage."""
        return self._flat

    @functools.cached_property
    def views(self) -> tuple[torch.Tensor, ...]:
        """One view of `flat` per tensor, in that tensor's shape."""
        if self._shards > 1:
            raise InputError("a buffer with shards has no views: each tensor lies in pieces")
        shapes = self._signature.shapes
        pieces = self._flat.split_with_sizes([shape.numel() for shape in shapes])
        return tuple(piece.view(shape) for piece, shape in zip(pieces, shapes))

    @property
    def sum_of_squares(self) -> torch.Tensor:
        """Of the values that the last call wrote, given `stats=True`. 0-d, on the device."""
        return self._last_stats()[0].clone()

    @property
    def non_finite(self) -> torch.Tensor:
        """Whether the last call, given `stats=True`, wrote an infinity or a NaN. 0-d bool."""
        return self._last_stats()[1] != 0

    def pack(
        self,
        tensors: Tensors,
        scale: float = 1.0,
        *,
        partition: torch.Tensor | None = None,
        stats: bool = False,
    ) -> torch.Tensor:
        """Write `tensors * scale` into the buffer, and return `flat`.

        With `partition`, a view from `split`, only that part is written.
        """
        items, checked = self._check(tensors, scale, stats, written=False)
        copier, flat = self._whole if partition is None else self._partition(partition)
        copier.pack(items, flat, float(scale), self._stats if stats else None, checked)
        self._measured = stats
        return self._flat

    def unpack(
        self,
        tensors: Tensors,
        scale: float = 1.0,
        *,
        partition: torch.Tensor | None = None,
        stats: bool = False,
    ) -> None:
        """Write `flat * scale` into the tensors; with `partition`, only the elements in it."""
        items, checked = self._check(tensors, scale, stats, written=True)
        copier, flat = self._whole if partition is None else self._partition(partition)
        copier.unpack(items, flat, float(scale), self._stats if stats else None, checked)
        self._measured = stats

    def split(
        self, max_bytes: int | str | None = None, *, weights: Iterable[float] | None = None
    ) -> list[torch.Tensor]:
        """1-D views that tile `flat`: equal ones of at most `max_bytes`, or one per weight."""
        flat = self._flat
        if weights is not None and max_bytes is None:
            bounds = layout.weighted_bounds(flat.numel(), weights)
        elif max_bytes is not None and weights is None:
            most = parse_bytes(max_bytes, "max_bytes") // flat.itemsize
            if not most:
                raise InputError(
                    f"max_bytes: expected at least one element, {flat.itemsize} bytes, "
                    f"got {max_bytes}"
                )
            bounds = layout.even_bounds(flat.numel(), most)
        else:
            raise InputError("split takes either max_bytes or weights")
        return [flat[start:stop] for start, stop in pairwise(bounds)]

    def __repr__(self) -> str:
        flat = self._flat
        count = len(self._signature.shapes)
        return f"FusedBuffer({count} tensors, {flat.numel()} x {flat.dtype} on {flat.device})"

    def _copier(self, part: layout.Layout) -> Copier:
        made = self._signature
        return Copier(
            part, made.shapes, made.dtypes, self._flat.dtype, made.device, keep_views=True
        )

    def _partition(self, view: torch.Tensor) -> tuple[Copier, torch.Tensor]:
        flat = self._flat
        if (
            checks.flaw(view, written=False)
            or view.untyped_storage().data_ptr() != flat.data_ptr()
            or view.dtype != flat.dtype
            or not view.is_contiguous()
        ):
            raise InputError("partition: expected a contiguous view of this buffer, as from split")
        start = int(view.storage_offset())
        bounds = start, start + view.numel()
        if bounds not in self._partitions:
            if len(self._partitions) >= _PARTITIONS_KEPT:
                self._partitions.clear()
            copier = self._copier(self._layout.window(*bounds))
            self._partitions[bounds] = copier, flat[bounds[0] : bounds[1]]
        return self._partitions[bounds]

    def _last_stats(self) -> torch.Tensor:
        if not self._measured:
            raise InputError("the last pack or unpack was not given stats=True")
        return self._stats

    def _check(
        self, tensors: Tensors, scale: float, stats: bool, *, written: bool
    ) -> tuple[list[torch.Tensor], Checked]:
        if type(scale) is not float and not isinstance(scale, numbers.Real):
            raise InputError(f"scale: expected a Python number, got {type(scale).__name__}")
        dtype = self._flat.dtype
        if (scale != 1.0 or stats) and not _is_scalable(dtype):
            raise InputError(f"scale and stats need a float of 16 bits or more, got {dtype}")
        items, keys = checks.as_list(tensors)
        if keys is not None and self._keys is not None and keys != self._keys:
            items, keys = self._in_own_order(items, keys), self._keys
        strides = self._signature.check(items, keys, written=written)
        addresses = self._placement.addresses(items, keys, strides, written=written)
        return items, Checked(strides, addresses)

    def _in_own_order(
        self, items: list[torch.Tensor], keys: Iterable[object]
    ) -> list[torch.Tensor]:
        given, own = dict(zip(keys, items)), self._keys or ()
        if given.keys() != set(own):
            raise InputError(
                "expected the keys that the buffer was made with; "
                f"missing {[key for key in own if key not in given]}, "
                f"unknown {[key for key in given if key not in own]}"
            )
        return [given[key] for key in own]


def _is_scalable(dtype: torch.dtype) -> bool:
    return dtype in FLOATS or dtype.is_complex


def _buffer_dtype(dtypes: list[torch.dtype], wanted: torch.dtype | None, keys: Keys) -> torch.dtype:
    if wanted is None:
        floats = [dtype for dtype in set(dtypes) if dtype in FLOATS]
        wanted = functools.reduce(torch.promote_types, floats) if floats else dtypes[0]
    elif not isinstance(wanted, torch.dtype):
        raise InputError(f"dtype: expected a torch.dtype, got {wanted!r}")
    for index, dtype in enumerate(dtypes):
        if dtype != wanted and not (dtype in FLOATS and wanted in FLOATS):
            raise InputError(
                f"{checks.label(index, keys)}: expected {wanted}, got {dtype}; only fp16, bf16, "
                "fp32 and fp64 are cast, so give other dtypes a buffer each"
            )
    return wanted
