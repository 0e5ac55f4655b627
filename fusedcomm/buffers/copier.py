"""Moves the segments of one layout, by whichever path the device has."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch.autograd.graph import increment_version

from .. import _torch
from ..errors import InputError
from ..kernels import gpu
from ..kernels.table import Geometry
from . import path
from .aten import AtenCopier, measure
from .checks import Checked, Strides, is_freed, is_lazy, strides_of
from .layout import Layout, Order, in_order, whole
from .placement import LOW_ADDRESS

if TYPE_CHECKING:
    from ..kernels.launch import Launcher

_STRIDE_SETS_KEPT = 4
_compiled: set[tuple[frozenset[torch.dtype], torch.dtype, torch.device, bool]] = set()
_Launcher = TypeVar("_Launcher")


class Counted(Generic[_Launcher]):
    """Tensors of fixed shapes and dtypes, and a kernel's launcher for each set of their strides."""

    def __init__(
        self,
        shapes: Sequence[torch.Size],
        dtypes: Sequence[torch.dtype],
        device: torch.device,
        orders: Sequence[Order | None] | None,
    ) -> None:
        self._orders = {} if orders is None else _checked_orders(orders, shapes)
        if self._orders:
            shapes = [torch.Size(self._permuted(*each)) for each in enumerate(shapes)]
        self.shapes = shapes
        self._dtypes = dtypes
        self._triton = path.uses_triton(device)
        self._launchers: list[tuple[Strides, _Launcher]] = []

    def as_counted(self, tensors: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        """Views of the tensors whose row-major order is the one that the segments count in."""
        if not self._orders:
            return tensors
        views = list(tensors)
        for index, order in self._orders.items():
            if (tensor := views[index]) is not None:
                views[index] = tensor.permute(order)
        return views

    def _new_launcher(self, geometry: list[Geometry], flat: torch.Tensor) -> _Launcher:
        raise NotImplementedError

    def _launcher(
        self, tensors: Sequence[torch.Tensor | None], flat: torch.Tensor, checked: Checked | None
    ) -> tuple[_Launcher, list[int]] | None:
        """With the tensors' addresses. None unless a kernel can take them."""
        if not self._triton:
            return None
        strides, addresses = checked or Checked(strides_of(tensors), _addresses(tensors))
        if strides is None:
            return None
        for position, (known, launcher) in enumerate(self._launchers):
            if known is strides:
                return launcher, addresses
            if known == strides:
                self._launchers[position] = strides, launcher  # The next look is by identity.
                return launcher, addresses
        if () in strides:  # An absent tensor fits any table.
            for known, launcher in self._launchers:
                if all(not given or given == own for given, own in zip(strides, known)):
                    return launcher, addresses
        counted = map(self._permuted, count(), strides) if self._orders else strides
        launcher = self._new_launcher(list(map(Geometry, self._dtypes, self.shapes, counted)), flat)
        self._launchers = [(strides, launcher), *self._launchers[: _STRIDE_SETS_KEPT - 1]]
        return launcher, addresses

    @staticmethod
    def _ran(ran: bool) -> bool:
        if not ran:
            warnings.warn(
                "the kernel cannot be captured in a CUDA graph for addresses that it has not seen, "
                "so torch's operators are, which is slower; first make the same call outside the "
                "capture",
                stacklevel=5,
            )
        return ran

    def _permuted(self, index: int, values: tuple[int, ...]) -> tuple[int, ...]:
        """A tensor's sizes or strides in its order. An absent tensor has no strides."""
        order = self._orders.get(index)
        return tuple(values[dim] for dim in order) if order and values else values


class Copier(Counted["Launcher"]):
    """Packs and unpacks tensors of given shapes and dtypes. It trusts its caller on both.

    A tensor may be None: zeros are packed for it, and nothing is unpacked. `flat` is contiguous,
    with `layout.numel` elements. `stats` is two float64 values on the device, which receive the sum
    of squares of the values written, and 1 if any is not finite. With `keep_views`, the copier
    holds on to the last `flat`, which saves the ATen path cutting it again.

    With `orders`, the segments of a tensor that has one count the elements of
    `tensor.permute(order)`, whatever its strides. Shapes and tensors are still given unpermuted.
    A tensor whose `storage_order` it is moves as a contiguous one does.
    """

    def __init__(
        self,
        layout: Layout,
        shapes: Sequence[torch.Size],
        dtypes: Sequence[torch.dtype],
        flat_dtype: torch.dtype,
        device: torch.device,
        *,
        keep_views: bool = False,
        orders: Sequence[Order | None] | None = None,
    ) -> None:
        super().__init__(shapes, dtypes, device, orders)
        self.layout = layout
        self._flat_dtype = flat_dtype
        self._keep_views = keep_views

    @classmethod
    def of(
        cls,
        layout: Layout,
        tensors: Sequence[torch.Tensor],
        flat_dtype: torch.dtype,
        *,
        keep_views: bool = False,
        orders: Sequence[Order | None] | None = None,
    ) -> "Copier":
        shapes, dtypes = [t.shape for t in tensors], [t.dtype for t in tensors]
        device = tensors[0].device
        return cls(layout, shapes, dtypes, flat_dtype, device, keep_views=keep_views, orders=orders)

    def pack(
        self,
        tensors: Sequence[torch.Tensor | None],
        flat: torch.Tensor,
        scale: float = 1.0,
        stats: torch.Tensor | None = None,
        checked: Checked | None = None,
    ) -> None:
        if not (self._triton and self._launch(tensors, flat, True, scale, stats, checked)):
            gaps = checked is None and any(tensor is None for tensor in tensors)
            with unrecorded():
                views = self.as_counted(tensors)
                self._aten.pack(views, flat, scale, gaps, None if self._orders else checked)
                if stats is not None:
                    measure(iter([flat]), stats)
        increment_version(flat)

    def unpack(
        self,
        tensors: Sequence[torch.Tensor | None],
        flat: torch.Tensor,
        scale: float = 1.0,
        stats: torch.Tensor | None = None,
        checked: Checked | None = None,
    ) -> None:
        gaps = checked is None and any(tensor is None for tensor in tensors)
        if not (self._triton and self._launch(tensors, flat, False, scale, stats, checked)):
            with unrecorded():
                views = self.as_counted(tensors)
                self._aten.unpack(views, flat, scale, gaps, None if self._orders else checked)
                if stats is not None:
                    measure(self._aten.parts_of(views), stats)
        # Autograd must see the write, or it would use a saved tensor that has changed.
        increment_version([t for t in tensors if t is not None] if gaps else tensors)  # type: ignore[arg-type]

    def own_memory(self, tensors: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        """The first tensor's memory as the flat buffer, if the layout is one range of it."""
        tensor, segments = self.as_counted(tensors)[0], self.layout.segments
        if tensor is None or not tensor.is_contiguous() or is_lazy(tensor):
            return None
        first = segments[0].start
        if any(index or start - offset != first for index, start, _, offset in segments):
            return None
        return tensor.as_strided((self.layout.numel,), (1,), tensor.storage_offset() + first)

    @cached_property
    def _aten(self) -> AtenCopier:
        return AtenCopier(
            self.layout, self.shapes, self._dtypes, self._flat_dtype, self._keep_views
        )

    def _launch(
        self,
        tensors: Sequence[torch.Tensor | None],
        flat: torch.Tensor,
        pack: bool,
        scale: float,
        stats: torch.Tensor | None,
        checked: Checked | None,
    ) -> bool:
        """Returns whether the kernel could do the job."""
        if (found := self._launcher(tensors, flat, checked)) is None:
            return False
        launcher, addresses = found
        return self._ran(
            launcher.run(addresses, flat.data_ptr(), pack=pack, scale=scale, stats=stats)
        )

    def _new_launcher(self, geometry: list[Geometry], flat: torch.Tensor) -> "Launcher":
        return path.new_launcher(self.layout.segments, geometry, flat.dtype, flat.device)


def _checked_orders(
    orders: Sequence[Order | None], shapes: Sequence[torch.Size]
) -> dict[int, Order]:
    """A wrong order would send the kernel outside the tensor."""
    if len(orders) != len(shapes):
        raise InputError(f"orders: expected {len(shapes)}, one per tensor, got {len(orders)}")
    given = {index: tuple(order) for index, order in enumerate(orders) if order is not None}
    for index, order in given.items():
        if sorted(order) != list(range(len(shapes[index]))):
            raise InputError(
                f"tensor {index}: expected an order of {len(shapes[index])} dimensions, got {order}"
            )
    return given


@contextmanager
def unrecorded() -> Iterator[None]:
    """Write to any tensor, even a leaf that needs a gradient or one made in inference mode.

    Version counters are left to the caller, who bumps them all at once for less.
    """
    with torch.inference_mode(), _torch.without_version_counts():
        yield


def _addresses(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    if min(addresses, default=0) < LOW_ADDRESS:
        for address, tensor in zip(addresses, tensors):
            if address < LOW_ADDRESS and tensor is not None and is_freed(tensor, address):
                raise InputError(f"the storage of a tensor of shape {tuple(tensor.shape)} is freed")
    return addresses


def precompile(
    dtypes: Iterable[torch.dtype],
    flat_dtype: torch.dtype,
    device: torch.device,
    *,
    stats: bool = False,
) -> None:
    """Compile and load the kernels now: loading one can deadlock with a running collective.

    They serve every copier whose tensors have just this set of dtypes.
    """
    key = (frozenset(dtypes), flat_dtype, device, stats)
    if key in _compiled or not path.uses_triton(device) or gpu.capturing():
        return
    tensors = [torch.empty(1, dtype=dtype, device=device) for dtype in key[0]]
    flat = torch.empty(len(tensors), dtype=flat_dtype, device=device)
    copier = Copier.of(in_order(whole([1] * len(tensors))), tensors, flat_dtype)
    totals = torch.empty(2, dtype=torch.float64, device=device) if stats else None
    copier.pack(tensors, flat, stats=totals)
    copier.unpack(tensors, flat, stats=totals)
    _compiled.add(key)
