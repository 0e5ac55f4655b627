"""One rank's tensors as a safetensors file, with a digest of every block in its header.

The library writes it. It is read here, straight into the tensor that is wanted, so that each block
is verified while it is in the cache, and a bad disk gives an error where a mapping gives SIGBUS.
"""

import contextlib
import ctypes
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import torch
import xxhash

from ... import jsonfile
from ...errors import InputError

_BLOCK_BYTES = 1 << 20
_DIGITS = 16
# Any other dtype is stored as its bytes.
_NATIVE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|float8_(e4m3fn|e5m2)")


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def file_of(save: Path, rank: int) -> Path:
    return save / f"rank-{rank}.safetensors"


def write(file: Path, tensors: dict[str, torch.Tensor], mode: int) -> dict[str, Any]:
    """Contiguous host tensors. Returns what `Part` needs to verify the file, once it is on disk."""
    specs, digests = {}, {}
    for key, tensor in tensors.items():
        name, shape, data = dtype_name(tensor.dtype), list(tensor.shape), _memory(tensor)
        if not _NATIVE.fullmatch(name):
            name, shape = "uint8", [len(data)]
        specs[key] = safetensors.TensorSpec(
            dtype=name, shape=shape, data_ptr=tensor.data_ptr() or 1, data_len=len(data)
        )
        starts = range(0, len(data), _BLOCK_BYTES)
        digests[key] = "".join(digest(data[at : at + _BLOCK_BYTES]) for at in starts)
    try:
        safetensors.serialize_file(specs, file, digests or None)
    except safetensors.SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(file)) from error
        raise
    with open(file, "r+b") as stream:
        with contextlib.suppress(OSError):  # Not every file system has modes.
            file.chmod(mode)  # The library makes it for its owner alone.
        try:
            os.fsync(stream.fileno())  # On a network, only this may find the disk full.
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(file)) from error
        size = os.fstat(stream.fileno()).st_size
        return {"bytes": size, "header": digest(_header(stream, size))}


class Part:
    """Making it verifies the file's size and header."""

    def __init__(self, file: Path, expected: dict[str, Any]) -> None:
        self._file = file
        try:
            with open(file, "rb") as stream:
                if (size := os.fstat(stream.fileno()).st_size) != expected["bytes"]:
                    raise damaged(file, f"it has {size} bytes, not {expected['bytes']}")
                header = _header(stream, size)
        except OSError as error:
            raise unreadable(file, error) from error
        if digest(header) != expected["header"]:
            raise damaged(file, "its header is not the one that was saved")
        self._start, self._entries = len(header), jsonfile.parse(header[8:])

    def read(self, key: str, skipped: int, out: torch.Tensor) -> None:
        """Fill a contiguous host tensor with the elements of `key`, after the first `skipped`."""
        begin, end = self._entries[key]["data_offsets"]
        digests, target = self._entries["__metadata__"][key], _memory(out)
        start = skipped * out.itemsize
        stop = start + len(target)
        if stop > end - begin:
            raise damaged(self._file, f"{key!r} is shorter than the index says")
        try:
            with open(self._file, "rb") as stream:
                for number in range(start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES)):
                    low = number * _BLOCK_BYTES
                    high = min(low + _BLOCK_BYTES, end - begin)
                    inside = start <= low and high <= stop
                    block = target[low - start : high - start] if inside else _scratch(high - low)
                    stream.seek(self._start + begin + low)
                    whole = stream.readinto(block) == len(block)
                    if not (whole and digests.startswith(digest(block), number * _DIGITS)):
                        raise damaged(self._file, f"bytes {low} to {high} of {key!r} have changed")
                    if not inside:
                        first, last = max(low, start), min(high, stop)
                        target[first - start : last - start] = block[first - low : last - low]
        except OSError as error:
            raise unreadable(self._file, error) from error


def damaged(file: Path, how: object) -> InputError:
    return InputError(f"{file} is damaged: {how}")


def unreadable(file: Path, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{file} is missing")
    return InputError(f"{file} cannot be read: {error.strerror or error}")


def _header(stream: BinaryIO, size: int) -> bytes:
    length = stream.read(8)
    # The format's own limit, so that a damaged length does not ask for all of memory.
    return length + stream.read(min(int.from_bytes(length, "little"), size, 10**8))


def _scratch(size: int) -> memoryview:
    return memoryview(bytearray(size))


def _memory(tensor: torch.Tensor) -> memoryview:
    """Valid while the tensor lives. `numpy()` would forbid its storage ever to be resized."""
    if not tensor.nbytes:
        return _scratch(0)
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
