"""fc.Scheduler: checks what users submit, and hands it to the order in use."""

import itertools
import os
import weakref
from collections.abc import Iterable
from datetime import timedelta
from types import TracebackType
from typing import Self

import torch

from ..buffers import checks
from ..buffers.checks import Tensors
from ..buffers.copier import precompile
from ..codecs import registry
from ..errors import InputError
from ..planning.plan import Plan
from ..runtime.handshake import decline
from ..runtime.session import Session
from ..runtime.timeline import Window, profiled
from ..runtime.variables import parse_path, parse_plan, setting
from ..transport import streams
from ..transport.collective import Kind, Op, op_flaw, op_name
from ..transport.control.progress import describe
from ..transport.peers import Group, Peers
from .agreed import AgreedOrder
from .arguments import check_pairs, read_priority, read_weights
from .handle import Book, Callback, Handle, Job
from .planned import PlannedOrder
from .settings import Settings, Size
from .spec import is_unnamed, spec_of

_NO_GRAPHS = "it launches on streams of its own; fc.all_reduce and fc.broadcast can be"


class Scheduler:
    """Runs collectives in the background, most urgent first, in an order that all ranks agree on.

    Every rank of `group` creates one, with the same settings. Each may then submit in any order
    and from any thread: collectives are matched by name. On NCCL, another collective call raises
    while a handle is outstanding, unless there is a `plan`.

    Args:
        partition_bytes: Larger tensors are cut into equal partitions of at most this.
        credit_bytes: The most that is in flight at once, and so the most that an urgent tensor
            waits behind.
        fusion_bytes: Small tensors that are ready travel together, up to this; 0 turns it off.
        timeout: Seconds that a name may wait for the other ranks, or a transfer may take. By
            default, the group's.
        timeline: Where to write a trace for Perfetto.
        timeline_steps: Trace only these, as in range(10, 20). A step ends when the first name that
            was submitted comes round again.
        timeline_bytes: The trace stops at this size.
        pattern: "all_reduce", or "parameter_server" to reduce each partition on an owner rank.
        plan: A plan, or its file, to replay in place of sizes and priorities. Each step submits
            each of its parameters by name, and the ranks exchange no control messages.

    A size is bytes, text such as "4MiB", or "auto" to tune it while the program runs. A setting
    left out comes from its variable, such as FUSEDCOMM_PARTITION_BYTES, or has a default.
    """

    def __init__(
        self,
        group: Group = None,
        *,
        partition_bytes: Size = None,
        credit_bytes: Size = None,
        fusion_bytes: Size = None,
        timeout: float | str | timedelta | None = None,
        timeline: str | os.PathLike[str] | None = None,
        timeline_steps: range | str | None = None,
        timeline_bytes: int | str | None = None,
        pattern: str | None = None,
        plan: Plan | str | os.PathLike[str] | None = None,
    ) -> None:
        self._peers = peers = Peers.of(group)
        try:
            streams.refuse_capture("fc.Scheduler", _NO_GRAPHS)
            settings = Settings.read(partition_bytes, credit_bytes, fusion_bytes, pattern, timeout)
            path = setting("timeline", timeline, parse_path)
            window = Window.read(timeline_steps, timeline_bytes)
            plan = setting("plan", plan, parse_plan)
        except InputError as error:
            decline(peers, error, "create the scheduler")
            raise
        device = peers.main_device()
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            precompile([dtype], dtype, device)
        terms = [(name, str(value)) for name, value in settings._asdict().items()]
        terms.append(("the plan", plan.fingerprint if plan else "None"))
        self._session = session = Session(peers, settings.timeout, terms, path, window=window)
        self._book = Book(session)
        self._order: AgreedOrder | PlannedOrder = (
            PlannedOrder(session, self._book, plan)
            if plan
            else AgreedOrder(session, self._book, settings)
        )
        self._numbers = itertools.count()
        self._gpu: torch.device | None = None
        session.start(self._order)
        weakref.finalize(self, session.request_close).atexit = False
        if isinstance(self._order, AgreedOrder) and settings.automatic():
            self._order.start_tuning(device)

    def all_reduce(
        self,
        tensors: Tensors,
        op: Op = "sum",
        *,
        name: str | None = None,
        priority: float = 0,
        weights: Iterable[float] | None = None,
        immediate: bool = False,
        callback: Callback | None = None,
        wire_dtype: torch.dtype | None = None,
    ) -> Handle:
        """Reduce the tensors across the ranks, in place.

        Args:
            name: Matches this call with the other ranks'. Calls without one match by their order.
            priority: The lowest number goes first.
            weights: Cut into one partition per weight, rather than by `partition_bytes`.
            immediate: Go whole as soon as every rank has submitted, past the queue and the credit.
            callback: See `Handle.add_done_callback`.
            wire_dtype: torch.int8 or torch.int4 sends a sum or an average in that many bits.
        """
        options = name, priority, weights, immediate, callback
        return self._submit("all_reduce", tensors, None, op, None, *options, wire_dtype)

    def broadcast(
        self,
        tensors: Tensors,
        src: int = 0,
        *,
        name: str | None = None,
        priority: float = 0,
        weights: Iterable[float] | None = None,
        immediate: bool = False,
        callback: Callback | None = None,
    ) -> Handle:
        """Give every rank the values of global rank `src`, in place."""
        options = name, priority, weights, immediate, callback
        return self._submit("broadcast", tensors, None, "sum", src, *options)

    def reduce_scatter(
        self,
        output: Tensors,
        input: Tensors,
        op: Op = "sum",
        *,
        name: str | None = None,
        priority: float = 0,
        weights: Iterable[float] | None = None,
        immediate: bool = False,
        callback: Callback | None = None,
        wire_dtype: torch.dtype | None = None,
    ) -> Handle:
        """Reduce `input`, and leave its r-th equal part in `output` on rank r.

        `input` has the elements of `output` times the world size. Lists are taken pair by pair.
        """
        options = name, priority, weights, immediate, callback
        return self._submit("reduce_scatter", output, input, op, None, *options, wire_dtype)

    def all_gather(
        self,
        output: Tensors,
        input: Tensors,
        *,
        name: str | None = None,
        priority: float = 0,
        weights: Iterable[float] | None = None,
        immediate: bool = False,
        callback: Callback | None = None,
    ) -> Handle:
        """Join every rank's `input` in `output`, in rank order. Sizes mirror `reduce_scatter`."""
        options = name, priority, weights, immediate, callback
        return self._submit("all_gather", input, output, "sum", None, *options)

    @property
    def sizes(self) -> dict[str, int]:
        """The partition, credit and fusion bytes in use. A plan uses none."""
        return self._order.sizes._asdict() if isinstance(self._order, AgreedOrder) else {}

    @property
    def tuning(self) -> bool:
        """Whether an "auto" size may still change."""
        return isinstance(self._order, AgreedOrder) and self._order.tuning

    def counters(self) -> dict[str, int]:
        """This rank's totals so far. Bytes count whole buffers, not what crosses the wire."""
        engine = self._session.engine
        return {
            "submitted": self._book.opened,
            "completed": self._book.completed,
            "collectives": engine.launched,
            "bytes": engine.launched_bytes,
            "bytes_in_flight": engine.bytes_in_flight,
            "peak_bytes_in_flight": engine.peak_bytes,
            "control_messages": self._session.mailbox.sent,
        }

    def close(self, *, cancel: bool = False) -> None:
        """Finish what was submitted, or with `cancel` give it up, and stop the threads.

        Raises an error that no handle has raised yet. Calling it again does nothing.
        """
        self._close("its scheduler was closed with cancel=True" if cancel else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(None if error is None else f"it raised {describe(error)}")

    def _close(self, cancel: str | None) -> None:
        try:
            self._session.close(cancel)
            if cancel is None and self._book.unseen:
                raise next(iter(self._book.unseen.values()))
        finally:
            self._book.unseen.clear()

    def _submit(
        self,
        kind: Kind,
        local: Tensors,
        whole: Tensors | None,
        op: Op,
        src: int | None,
        name: str | None,
        priority: float,
        weights: Iterable[float] | None,
        immediate: bool,
        callback: Callback | None,
        wire_dtype: torch.dtype | None = None,
    ) -> Handle:
        if name is not None and (not isinstance(name, str) or is_unnamed(name)):
            raise InputError(f'name: expected text other than "#" and a number, got {name!r}')
        # The number is used up even if the call is refused, or later ones would match wrongly.
        name = f"#{next(self._numbers)}" if name is None else name
        try:
            streams.refuse_capture("a scheduled collective", _NO_GRAPHS)
            op = op_name(op)
            root = 0 if src is None else self._peers.from_global(src, "src")
            tensors, rows = self._check(kind, local, whole, op)
            codec = registry.find(wire_dtype)
            if isinstance(self._order, PlannedOrder):
                codec = self._order.codec_of(name, kind, codec)
            for index, tensor in enumerate(tensors) if codec.wire_dtype else ():
                if problem := codec.refusal(op, tensor.dtype):
                    raise InputError(f"tensor {index}: {problem}")
            if type(priority) is not int:
                priority = read_priority(priority)
            if weights is not None:
                weights = read_weights(weights)
            if callback is not None and not callable(callback):
                raise InputError(f"callback: expected a function, got {type(callback).__name__}")
        except InputError as error:
            raise InputError(f"{name!r}: {error}") from None
        device = tensors[0].device if tensors else torch.device("cpu")
        traits = tuple([(t.dtype, torch.Size([t.numel()]) if rows else t.shape) for t in tensors])
        device_type = device.type
        spec = spec_of(
            kind, op, root, device_type, traits, weights, bool(immediate), codec.spec.name
        )
        if device_type != "cpu":
            for run in spec.runs:
                precompile([run.dtype], run.dtype, device)
                codec.precompile(run.dtype, device)
        with profiled("submit", name):
            job = Job(name, spec, priority, device, tensors, rows)
            handle = Handle(self._book, job)
            if callback is not None:
                handle.add_done_callback(callback)
            self._order.submit(job)
        return handle

    def _check(
        self, kind: Kind, local: Tensors, whole: Tensors | None, op: str
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        tensors, keys = checks.as_list(local)
        checks.check_each(tensors, keys, written=kind != "all_gather")
        if not tensors and whole is None:
            return [], []
        if op != "sum":
            for index, tensor in enumerate(tensors):
                if problem := op_flaw(op, tensor.dtype):
                    raise InputError(f"{checks.label(index, keys)}: {problem}")
        if tensors and not tensors[0].is_cpu:
            self._check_gpu(tensors[0].device)
        if len(tensors) > 1:
            checks.check_one_device(tensors, keys, tensors[0].device)
        if whole is None:
            return list(checks.without_repeats(tensors, keys) if len(tensors) > 1 else tensors), []
        rows, _ = checks.as_list(whole)
        check_pairs(kind, tensors, rows, keys, self._peers)
        return list(tensors), list(rows)

    def _check_gpu(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise InputError(f"expected tensors on the CPU or a CUDA device, got {device}")
        self._gpu = self._gpu or device
        if device != self._gpu:
            raise InputError(f"expected device {self._gpu}, this scheduler's GPU, got {device}")
