"""What transfers take from compute on a CPU. A GPU moves the bytes on streams of their own."""

import functools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...codecs import registry
from ...codecs.base import Codec
from ...codecs.quantizing import QuantizingCodec
from ...planning.profile import Profile
from ...runtime.probe import Speed
from ...transport.launchers import find_launch

_NUMEL, _FEW = 1 << 18, 1 << 10
_UNCACHED = 4  # A copy in a step finds neither side in the cache, and the one timed here does.
_CPU = torch.device("cpu")


def charged(profile: Profile, speeds: dict[str, Speed], world: int, codec: Codec) -> Profile:
    """The profile with the costs of an operation, and of copying, coding and sending a byte."""
    copied, coding = (each / (4 * _NUMEL) for each in _seconds(registry.quantizing(codec), _NUMEL))
    # An operation is received as well as launched, and both times its Python has left the cache.
    each_time = 2 * profile.launch_seconds
    if isinstance(codec, QuantizingCodec):
        each_time += _seconds(codec, _FEW)[1]
    sent = 0.0
    if _shares_cores(world):
        kind, speed = min(speeds.items())
        sent = speed.busy / speed.bytes_per_second * (1 if kind == "all_reduce" else 2)
    return replace(
        profile,
        launch_seconds=_UNCACHED * each_time,
        seconds_per_copied_byte=_UNCACHED * copied,
        seconds_per_coded_byte=coding,
        seconds_per_sent_byte=sent,
    )


def _shares_cores(world: int) -> bool:
    """Whether gloo's threads have no core of their own."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    launch = find_launch(os.environ)
    ranks_here = (launch and launch.local_world) or world
    return world > 1 and ranks_here * torch.get_num_threads() >= (cores or 1)


@functools.cache
def _seconds(codec: QuantizingCodec[Any], numel: int) -> tuple[float, float]:
    """Of a copy of that many floats, and of all the coding in an all-reduce."""
    values = torch.ones(1, numel, dtype=torch.float32, device=_CPU)
    target = torch.zeros_like(values)
    image = codec.lay_out([(0, 0, numel)], [False], 2)
    encoder, rows = codec.encoder(image, [values.shape], values.dtype, _CPU), image.empty(_CPU)

    def code() -> None:
        encoder.encode([values], rows)
        codec.recode(image.row, rows, torch.empty_like(rows[0]))
        encoder.decode([target], rows)

    return _least(lambda: target.copy_(values)), _least(code)


def _least(action: Callable[[], object]) -> float:
    samples = []
    for _ in range(3):
        began = time.perf_counter()
        action()
        samples.append(time.perf_counter() - began)
    return min(samples)
