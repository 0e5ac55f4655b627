"""Runs the real launcher and kernel on CPU tensors, in Triton's interpreter.

Left alone, the interpreter truncates where a GPU rounds to bf16, and believes any alignment hint.
Both are corrected here. Its patches to Triton last for one launch, so compiled tests can share
the process.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fusedcomm.kernels import launch, quantize
from tests.support.stub_driver import stub_runtime

_BUILDER = interpreter.interpreter_builder


class Interpreted:
    """Stands where a compiled kernel would, and counts what it does."""

    def __init__(self, kernel):
        self._kernel = interpreter.InterpretedFunction(kernel.fn)
        self.launches = 0
        self.aligned_pointers = 0
        self.reads = None  # Set to a list to collect the address of every word loaded.
        self.last_programs = None  # Set to run only so many, from the end of the grid.

    def __getitem__(self, grid):
        def run(*args, **kwargs):
            self.launches += 1
            skipped = grid[0] - self.last_programs if self.last_programs else 0
            with self._patched(grid[0], skipped):
                self._kernel[(grid[0] - skipped,)](*args, **kwargs)

        return run

    @contextlib.contextmanager
    def _patched(self, programs, skipped):
        load = _BUILDER.create_masked_load

        def shifted_index(x, y, z):
            _BUILDER.grid_dim, _BUILDER.grid_idx = (programs, 1, 1), (x + skipped, y, z)

        def watched_load(pointers, mask, *args, **kwargs):
            if self.reads is not None:
                self.reads.append(pointers.data[mask.data.astype(bool)].ravel())
            return load(pointers, mask, *args, **kwargs)

        def checked_hint(handle, name, values):
            assert name == "tt.divisibility", f"a hint that is not checked: {name}"
            assert not (handle.data % values[0]).any(), "false tl.multiple_of"
            self.aligned_pointers += 1

        with (
            mock.patch.object(_BUILDER, "set_grid_idx", shifted_index),
            mock.patch.object(_BUILDER, "create_masked_load", watched_load),
            mock.patch.object(interpreter.TensorHandle, "set_attr", checked_hint),
            mock.patch.object(interpreter, "_convert_float", _convert_float),
            mock.patch.object(JITFunction, "__call__", _call_interpreted),
            np.errstate(all="ignore"),
        ):
            # Triton patches what the kernel's module sees, but tl.sum and its kin see tl.core.
            core = interpreter._patch_lang(SimpleNamespace(__globals__={"core": tl.core}))
            try:
                yield
            finally:
                core.restore()


@contextlib.contextmanager
def interpreted():
    """Send CPU tensors down the Triton path. Yields the kernel, an `Interpreted`."""
    kernel = Interpreted(launch.move)
    with stub_runtime(), mock.patch.object(launch, "move", kernel):
        yield kernel


@contextlib.contextmanager
def codes_interpreted():
    """The same for the int8 and int4 wires. Yields their two kernels."""
    kernels = {name: Interpreted(getattr(quantize, name)) for name in ("code", "recode")}
    with interpreted(), mock.patch.multiple(quantize, **kernels):
        yield SimpleNamespace(**kernels)


def _call_interpreted(function, *args, **kwargs):
    known = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
    return (known or interpreter.InterpretedFunction(function.fn).rewrite())(*args, **kwargs)


def _convert_float(values, source, target, rounding_mode):
    """Between fp32 and bf16, to nearest even. Not by torch, which is what we compare with."""
    if (source, target) == (tl.bfloat16, tl.float32):
        return values.view(np.uint16).astype(np.uint32) << 16
    assert (source, target) == (tl.float32, tl.bfloat16), f"unchecked cast: {source} to {target}"
    bits = values.view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)
