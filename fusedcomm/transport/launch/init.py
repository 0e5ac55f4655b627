"""fc.init: joins whatever launch this process is part of."""

import atexit
import contextlib
import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from ...errors import FusedCommError
from ...units import parse_timeout
from ..backends import claims, communicators, gloo_groups
from ..backends.select import has_gloo
from ..control import network
from ..control.detector import detector_of
from ..control.progress import uncaught
from ..control.rendezvous import Rendezvous
from ..control.star import allow_descriptors
from ..launchers import Launch, find_launch, find_meeting_point, hides_gpus, on_one_machine
from ..peers import Peers, local_gpu
from . import attempts


def init(*, backend: str | None = None, timeout: float | timedelta = 600) -> torch.device:
    """Join the ranks started by torchrun, mpirun or srun, and return this rank's device.

    The backend is NCCL for GPU tensors and gloo for CPU tensors. Run alone, it makes no process
    group. If there is one already, it is left as it is. `timeout` bounds the group's collectives.
    """
    limit = timedelta(seconds=parse_timeout(timeout, "timeout"))
    launch = find_launch(os.environ)
    joined = dist.is_available() and dist.is_initialized()
    device = _choose_device(launch, joined)
    if joined or launch is None:
        return device
    address, port = find_meeting_point(os.environ, launch)
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=port)
    if backend is None:
        use_nccl = device.type == "cuda" and dist.is_nccl_available()
        if use_nccl and _too_few_gpus(launch):
            raise FusedCommError(
                f"{launch.local_world} ranks on this machine share {torch.cuda.device_count()} "
                'GPU(s), but NCCL needs one each: start fewer, or call fc.init(backend="gloo")'
            )
        backend = "cpu:gloo,cuda:nccl" if use_nccl else "gloo"
    # Left to itself, NCCL may bind to another GPU than ours: it guesses from the global rank.
    bound = device if device.type == "cuda" and "nccl" in backend else None
    if bound is not None and launch.local_rank == 0 and hides_gpus(os.environ):
        warnings.warn(
            "each rank of this srun sees only its own GPUs, as with --gpus-per-task. NCCL may then "
            "fail to connect the ranks of a machine, or go through host memory: ask for "
            "--gpus-per-node instead, or add --gpu-bind=none",
            stacklevel=2,
        )
    if not on_one_machine(launch, address) and (interface := network.for_gloo()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface.name)  # For later groups too.
    if launch.rank == 0:
        allow_descriptors(launch.world)
    store = attempts.fresh_store(launch, limit)
    with gloo_groups.lazily(launch.world):
        dist.init_process_group(
            backend, store=store, rank=launch.rank, world_size=launch.world, timeout=limit,
            device_id=bound,
        )  # fmt: skip
    atexit.register(_leave, os.getpid(), device, limit.total_seconds())
    if bound is not None:
        communicators.prepare_exit()
    peers = Peers.of(None)
    with detector_of(peers).call("fc.init"):
        if has_gloo(peers):
            gloo_groups.connect_neighbours(peers.group, limit.total_seconds())
    return device


def init_for_command() -> torch.device:
    """As `init`, but ranks that must share a GPU use gloo rather than fail."""
    return init(backend="gloo" if _too_few_gpus(find_launch(os.environ)) else None, timeout=300)


def _choose_device(launch: Launch | None, joined: bool) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    group = Peers.of(None).group
    if group is not None and (bound := group.bound_device_id) is not None:
        torch.cuda.set_device(bound)  # The group takes no other.
        return bound
    index = torch.cuda.current_device()
    if index == 0 and (launch or joined):  # Any other GPU is the user's own choice.
        index = local_gpu()
        torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _too_few_gpus(launch: Launch | None) -> bool:
    if launch is None or os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return False
    gpus = torch.cuda.device_count()
    # Slurm and wrappers for mpirun may show each rank just its own GPU. torchrun never does.
    if gpus == 1 and "CUDA_VISIBLE_DEVICES" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ:
        return False
    return 0 < gpus < (launch.local_world or 0)


def _leave(pid: int, device: torch.device, seconds: float) -> None:
    """gloo's threads can abort a process that exits with its group still up."""
    if pid != os.getpid() or not dist.is_initialized():
        return
    peers = Peers.of(None)
    if gloo_groups.is_lazy(peers.group) and not uncaught():
        with contextlib.suppress(RuntimeError, TimeoutError):  # Others may yet need the store.
            Rendezvous(peers, 0).leave(peers.world)
    if peers.uses_nccl(device):
        detector, failing = detector_of(peers), bool(uncaught()) or claims.spoilt(peers)
        communicators.leave(device, seconds, failing, lambda: detector.broken)
    else:
        dist.destroy_process_group()
