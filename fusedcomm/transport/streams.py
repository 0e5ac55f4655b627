"""Streams and events. On a device without them, every call here does nothing.

Note [Crossing streams]
Memory that one stream produces and another consumes needs three things:
1. The producer wait: an event is recorded on the producing stream, by the thread that queued the
   work, and the side stream waits for it. Without it the side stream reads too early.
2. The consumer wait: whoever uses the result makes its own stream wait for the completion event.
3. The keep-alive: every tensor is referenced until the completion event has fired, or until the
   stream that allocated it has waited for that event. Without it the allocator hands the memory to
   new work while the side stream still uses it.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from ..errors import InputError

_POLL_SECONDS = 0.0001


class Event(Protocol):
    def query(self) -> bool: ...


def runtime(device: torch.device) -> Any:
    """The module with the device's streams and events, or None."""
    return torch.cuda if device.type == "cuda" else None


def adopt(device: torch.device) -> None:
    """Make `device` current in a thread of ours, which would otherwise open a context on GPU 0."""
    if (api := runtime(device)) is not None:
        api.set_device(device)


def drain(device: torch.device) -> None:
    """Block this thread until all the GPU's streams have finished. It has no deadline."""
    adopt(device)
    torch.cuda.synchronize(device)


def capturing() -> bool:
    """Whether this thread's current stream is being captured in a CUDA graph."""
    initialized: Any = torch.cuda.is_initialized
    return bool(initialized() and torch.cuda.is_current_stream_capturing())


def refuse_capture(what: str, why: str) -> None:
    """Call before anything is launched, so that the capture itself stays valid."""
    if capturing():
        raise InputError(f"{what} cannot be captured in a CUDA graph: {why}")


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A host tensor on `device`. The host does not wait, as it would in `tensor.to(device)`."""
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # Pinning opens a context on the current GPU.
        return tensor.pin_memory().to(device, non_blocking=True)


def current(device: torch.device) -> object:
    api = runtime(device)
    return None if api is None else api.current_stream(device)


def record(device: torch.device, stream: Any = None) -> Event | None:
    """An event behind all that is queued on `stream`, by default the current one."""
    if (api := runtime(device)) is None:
        return None
    event: Event = (stream or api.current_stream(device)).record_event()
    return event


def wait(device: torch.device, events: Iterable[Event | None]) -> None:
    """Make the current stream wait for the events. The host goes on."""
    if (api := runtime(device)) is not None:
        stream = api.current_stream(device)
        for event in events:
            if event is not None:
                stream.wait_event(event)


def on(device: torch.device, stream: object) -> AbstractContextManager[object]:
    """Make `stream`, from `current`, the current one for a block."""
    if (api := runtime(device)) is None:
        return contextlib.nullcontext()
    return _on(api, device, stream)


@contextlib.contextmanager
def _on(api: Any, device: torch.device, stream: object) -> Iterator[None]:
    # Alone, the stream's block would end by selecting the thread's earlier device. In a new thread
    # that is GPU 0, and selecting it opens a context there. The device's block ends without one.
    with api.device(device), api.stream(stream):
        yield


def lend(tensor: torch.Tensor) -> None:
    """Once it is freed, its memory is not reused until the current stream has caught up."""
    if tensor.device.type == "cuda":
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host, to be read once the current stream is known to have got this far."""
    if tensor.device.type != "cuda":
        return tensor.clone()
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


class Moment:
    """When the device reaches this point of the current stream."""

    def __init__(self, device: torch.device) -> None:
        self._host = time.perf_counter()
        self._event = None
        if (api := runtime(device)) is not None:
            self._event = api.Event(enable_timing=True)
            self._event.record(api.current_stream(device))

    def passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self, timeout: float, hopeless: Callable[[], object] = bool) -> bool:
        """Block the host until it has passed. Returns False if it gave up first."""
        deadline = time.monotonic() + timeout
        while not self.passed():
            if hopeless() or time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def seconds_since(self, earlier: "Moment") -> float:
        """Both must have passed."""
        if self._event is None or earlier._event is None:
            return self._host - earlier._host
        return float(earlier._event.elapsed_time(self._event)) / 1e3


class SideStream:
    """A stream of our own, at high priority so that its short kernels pass queued compute."""

    def __init__(self, device: torch.device) -> None:
        api = runtime(device)
        self._device = device
        self._stream = None if api is None else api.Stream(device, priority=-1)

    def current(self) -> AbstractContextManager[object]:
        return on(self._device, self._stream)
