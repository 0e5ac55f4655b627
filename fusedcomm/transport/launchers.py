"""Reads the variables that torchrun, mpirun and srun set. It does not import torch.

Note [Whose step]
In a Slurm job, mpirun reaches other machines through srun, and the ranks there inherit that step's
variables. Open MPI leaves its own machine out of the step: ranks on it have no such variables, and
the others' name the wrong first node. MPICH's step covers all its machines, in the order of ranks.
"""

import contextlib
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from ..errors import FusedCommError, InputError

# Per launcher, the variables for rank, world size, local rank and ranks on this machine. The
# innermost launcher comes first: torchrun may run under mpirun, and either under srun. Slurm's
# step size is used because a batch script has SLURM_NTASKS though it is a single process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
)
# What tells one job from another, to give each a port of its own.
_JOB = ("SLURM_JOB_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_Starter: TypeAlias = Literal["Open MPI", "MPICH", "srun"]


class Launch(NamedTuple):
    rank: int
    world: int
    local_rank: int | None
    local_world: int | None


def find_launch(environment: Mapping[str, str]) -> Launch | None:
    for names in _LAUNCHERS:
        rank, world, local_rank, local_world = (_number(environment, name) for name in names)
        if rank is None or world is None:
            continue
        if not 0 <= rank < world:
            raise InputError(f"{names[0]}: expected 0 to {world - 1} ({names[1]} - 1), got {rank}")
        if local_rank is None:
            local_rank = _number(environment, "SLURM_LOCALID")
        return Launch(rank, world, local_rank, local_world)
    return None


def find_meeting_point(environment: Mapping[str, str], launch: Launch) -> tuple[str, str]:
    """Where rank 0 listens. Only torchrun says so itself. See Note [Whose step]."""
    starter = _starter(environment)
    port = environment.get("MASTER_PORT") or _port(environment, starter)
    if address := environment.get("MASTER_ADDR"):
        return address, port
    one_node = environment.get("SLURM_STEP_NUM_NODES") == "1"
    if launch.world in (1, launch.local_world) or (one_node and starter == "srun"):
        return "127.0.0.1", port
    nodes = environment.get("SLURM_STEP_NODELIST")
    if nodes and not one_node and starter != "Open MPI":
        # The first of "gpu[03-05,09]-a,login1" is "gpu03-a".
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0], port
    raise FusedCommError(
        "the ranks may be on several machines, and nothing says which has rank 0: set MASTER_ADDR "
        "to its name on all of them (with Open MPI: mpirun -x MASTER_ADDR=name)"
    )


def on_one_machine(launch: Launch | None, meeting_host: str | None) -> bool:
    """Whether all ranks of the job are. A launcher that knows has the last word.

    Otherwise it follows from where they meet: another machine cannot reach this one's loopback.
    """
    if launch is not None and launch.local_world is not None:
        return launch.local_world == launch.world
    return meeting_host in ("localhost", "127.0.0.1", "::1") or bool(launch and launch.world == 1)


def hides_gpus(environment: Mapping[str, str]) -> bool:
    """Whether srun shows this rank only some of the GPUs that ranks on its machine use."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if not visible or _starter(environment) != "srun":
        return False
    tasks, nodes, gpus = (
        _number(environment, f"SLURM_{name}") or 0
        for name in ("STEP_NUM_TASKS", "STEP_NUM_NODES", "GPUS_ON_NODE")
    )
    return tasks > nodes and len(visible.split(",")) < gpus


def _starter(environment: Mapping[str, str]) -> _Starter:
    """What started the ranks, or the torchrun above them. With none, srun's rules do no harm."""
    if "OMPI_COMM_WORLD_SIZE" in environment:
        return "Open MPI"
    return "MPICH" if "MPI_LOCALNRANKS" in environment else "srun"  # srun may set PMI_RANK too.


def _port(environment: Mapping[str, str], starter: _Starter) -> str:
    """One that all ranks of a job arrive at, and another job most likely does not."""
    job = [environment.get(name, "") for name in _JOB]
    if starter == "srun":
        job.append(environment.get("SLURM_STEP_ID", ""))
    elif starter == "MPICH":
        job.append(_mpich_job() or environment.get("SLURM_STEP_ID", ""))
    return str(20000 + zlib.crc32(" ".join(job).encode()) % 10000)


def _mpich_job() -> str | None:
    """No variable names an MPICH job, but the proxy above a rank is told where mpirun listens."""
    pid = os.getppid()
    with contextlib.suppress(OSError):  # No /proc, or no process above.
        while True:
            words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if words[0].endswith(b"hydra_pmi_proxy") and b"--control-port" in words:
                return os.fsdecode(words[words.index(b"--control-port") + 1])
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise InputError(f"{name}: expected a whole number, got {text!r}") from None
