"""A GPU that runs nothing: Triton's driver and `kernels/gpu.py`, as recorders.

The launcher itself is unchanged. CPU tensors stand in for device memory.
"""

import contextlib
import weakref
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from fusedcomm.buffers import copier, flatten, path
from fusedcomm.codecs.integers import codec
from fusedcomm.kernels import gpu, launch, launch_codes, quantize

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Upload(NamedTuple):
    stream: int
    address: int
    tensor: weakref.ref  # Dead once the launcher has let go of it.


class Launch(NamedTuple):
    programs: int
    stream: int
    kernel: Any  # Triton's CompiledKernel.
    arguments: dict  # By name, with a tensor as its address.


class Runtime:
    """What `kernels/gpu.py` would do. Tests set `stream` and `in_capture`."""

    def __init__(self):
        self.nvidia = True
        self.stream = 0
        self.in_capture = False
        self.selected = False
        self.recording = True
        self.uploads = []

    def select(self, device):
        previous, self.selected = self.selected, True
        return previous

    def restore(self, previous):
        self.selected = previous

    def stream_id(self, device):
        return self.stream

    def is_nvidia(self):
        return self.nvidia

    def capturing(self):
        return self.in_capture

    def upload(self, array, device):
        assert not self.in_capture, "a graph would replay this upload from freed host memory"
        tensor = torch.from_numpy(array).clone()
        if self.recording:
            self.uploads.append(Upload(self.stream, tensor.data_ptr(), weakref.ref(tensor)))
        return tensor


class Driver:
    """The part of Triton's driver that a launch uses."""

    def __init__(self, target, runtime):
        self.runtime = runtime
        self.launches = []
        self._target = target
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 48 << 10},
            load_binary=lambda *_: ("module", "function", 0, 0, 1024),
            unload_module=lambda module: None,
        )

    @property
    def kernels(self):
        """Every variant compiled for this target so far."""
        functions = launch.move, quantize.code, quantize.recode
        return [each for f in functions for each in f.device_caches[self._target][0].values()]

    def get_current_device(self):
        return self._target  # Triton keys its kernels by device.

    def get_current_target(self):
        return TARGETS[self._target]

    def get_current_stream(self, device):
        return self.runtime.stream

    def launcher_cls(self, source, metadata):
        # Triton keeps this with the kernel, which outlives any one driver.
        return lambda *args: driver.active.record(source, *args)

    def record(self, source, x, y, z, stream, function, metadata, extra, enter, leave, *args):
        if not self.runtime.recording:
            return
        assert self.runtime.selected, "launched without selecting the device"
        assert (y, z) == (1, 1)
        (kernel,) = (kernel for kernel in self.kernels if kernel.src is source)
        values = [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args]
        arguments = dict(zip(source.fn.arg_names, values, strict=True))
        self.launches.append(Launch(x, stream, kernel, arguments))


@contextlib.contextmanager
def stub_runtime():
    """Send CPU tensors down the Triton path, with empty caches. Yields the `Runtime`."""
    runtime = Runtime()
    calls = ("select", "restore", "stream_id", "is_nvidia", "capturing", "upload")
    with (
        mock.patch.multiple(gpu, **{name: getattr(runtime, name) for name in calls}),
        mock.patch.object(path, "uses_triton", lambda device: device.type == "cpu"),
        mock.patch.object(copier, "_compiled", set()),
        mock.patch.object(codec, "_compiled", set()),
        mock.patch.object(launch_codes, "_recoders", {}),
        mock.patch.object(flatten, "_known", []),
        mock.patch.object(launch, "_held_for_graphs", {}),
    ):
        yield runtime


@contextlib.contextmanager
def stub_driver(target="sm_90"):
    """Compile for one of TARGETS, and record the launches. Yields the `Driver`."""
    with stub_runtime() as runtime:
        runtime.nvidia = TARGETS[target].backend == "cuda"
        stub = Driver(target, runtime)
        with mock.patch.object(driver, "_active", stub):
            try:
                yield stub
            finally:
                for kernel in stub.kernels:
                    kernel.module = None  # Or Triton would ask a real driver to unload it.
