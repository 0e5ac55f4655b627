"""Reads the variables that torchrun, mpirun and srun set. It does not import torch."""

import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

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
_JOB = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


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
    """Where rank 0 listens. Only torchrun says so itself."""
    job = " ".join(environment.get(name, "") for name in _JOB)
    port = environment.get("MASTER_PORT") or str(20000 + zlib.crc32(job.encode()) % 10000)
    if address := environment.get("MASTER_ADDR"):
        return address, port
    if launch.world in (1, launch.local_world) or environment.get("SLURM_STEP_NUM_NODES") == "1":
        return "127.0.0.1", port
    if nodes := environment.get("SLURM_STEP_NODELIST"):
        # The first of "gpu[03-05,09]-a,login1" is "gpu03-a".
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0], port
    raise FusedCommError(
        "the ranks may be on several machines, and nothing says which has rank 0: set MASTER_ADDR "
        "to its name on all of them (with Open MPI: mpirun -x MASTER_ADDR=name)"
    )


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise InputError(f"{name}: expected a whole number, got {text!r}") from None
