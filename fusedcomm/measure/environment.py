"""The hardware and versions that a result was measured on."""

import contextlib
import importlib.metadata
import os
import platform
import re
import socket
import warnings
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import __version__
from ..buffers.path import path_name
from ..errors import FusedCommError
from ..transport.peers import Peers, by_value
from .together import gather

# Named one by one, since the output is for pasting and other variables may hold secrets.
_VARIABLES = re.compile(
    r"FUSEDCOMM_\w+|GLOO_SOCKET_IFNAME|CUDA_LAUNCH_BLOCKING|TRITON_INTERPRET|NCCL_(ALGO|PROTO|NET"
    r"|DEBUG|SOCKET_IFNAME|IB_HCA|(IB|P2P|SHM)_DISABLE|(NVLS|MULTI_RANK_GPU)_ENABLE)"
)


def describe(device: torch.device, link: str | None = None) -> dict[str, Any]:
    """Of all ranks. A value that differs among them becomes text that says who has which."""
    ranks = gather(_own(device))
    hosts = {each.pop("host") for each in ranks}
    described: dict[str, Any] = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "ranks": len(ranks),
        "machines": len(hosts),
        "link": link,
    }
    for key, first in ranks[0].items():
        values = [each.get(key) for each in ranks]
        same = values.count(first) == len(values)
        described[key] = first if same else by_value(values, range(len(values)))
    return described


def versions() -> dict[str, str | None]:
    nccl = None
    if torch.cuda.is_available() and dist.is_nccl_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return {
        "fusedcomm": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": _installed("triton") or _installed("pytorch-triton"),
        "cuda": torch.version.cuda or torch.version.hip,
        "nccl": nccl,
    }


def _own(device: torch.device) -> dict[str, Any]:
    gpu = None
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        gpu = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    variables = sorted(filter(_VARIABLES.fullmatch, os.environ))
    return {
        "host": socket.gethostname(),
        "device": device.type,
        "backend": "NCCL" if Peers.of(None).uses_nccl(device) else "gloo",
        "path": _path(device),
        "gpu": gpu,
        "driver": _find("/proc/driver/nvidia/version", r"\s(\d{3,}\.[\d.]+)\s"),
        "cpu": _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine(),
        "cores": cores,
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.release()}",
        **versions(),
        "variables": " ".join(f"{name}={os.environ[name]}" for name in variables),
    }


def _path(device: torch.device) -> str:
    """With the reason, if Triton was tried and failed."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            name = path_name(device)
        except FusedCommError as error:
            return f"none ({error})"
    reasons = [str(each.message) for each in caught if "fusedcomm" in str(each.message)]
    return f"{name} ({reasons[0]})" if reasons else name


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _find(path: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(pattern, Path(path).read_text()):
            return found[1]
    return None
