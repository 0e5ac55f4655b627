"""A process group as the rest of the package sees it. With none, it is a world of one."""

import contextlib
import operator
import os
import weakref
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from .. import _torch
from ..errors import InputError
from .launchers import find_launch

Group: TypeAlias = "dist.ProcessGroup | None"

_USUAL_TIMEOUT = 600.0
_gpus: "weakref.WeakKeyDictionary[object, torch.device]" = weakref.WeakKeyDictionary()


class Peers(NamedTuple):
    group: Group
    rank: int  # Within the group, as is every rank in this package unless it says global.
    world: int

    @classmethod
    def of(cls, group: Group) -> "Peers":
        if group is None:
            if not (dist.is_available() and dist.is_initialized()):
                return cls(None, 0, 1)
            group = dist.group.WORLD
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise InputError(f"group: rank {dist.get_rank()} is not a member of it")
        if not isinstance(group, dist.ProcessGroup):
            raise InputError(f"group: expected a ProcessGroup or None, got {type(group).__name__}")
        return cls(group, group.rank(), group.size())

    def global_ranks(self) -> list[int]:
        return [0] if self.group is None else dist.get_process_group_ranks(self.group)

    def from_global(self, rank: int, what: str) -> int:
        """The rank within the group of the global rank that a user gave as `what`."""
        members = self.global_ranks()
        try:
            return members.index(operator.index(rank))
        except (TypeError, ValueError):
            raise InputError(
                f"{what}: expected one of the group's {name_ranks(members)}, got {rank!r}"
            ) from None

    def backends(self) -> dict[str, str]:
        """The backend's name for each type of device."""
        if self.group is None:
            return {}
        pairs = (entry.partition(":") for entry in dist.get_backend_config(self.group).split(","))
        return {device: backend for device, _, backend in pairs}

    def has_nccl(self) -> bool:
        """Whether it has a GPU backend other than gloo."""
        return self.backends().get("cuda", "gloo") != "gloo"

    def uses_nccl(self, device: torch.device) -> bool:
        """NCCL stands for any GPU backend but gloo: torch has several, under several names."""
        return device.type != "cpu" and self.backends().get(device.type, "gloo") != "gloo"

    def connected(self) -> bool:
        """Whether NCCL has a communicator: torch may leave that to the first collective."""
        assert self.group is not None
        return _torch.has_communicator(self.group)

    def timeout(self) -> float:
        """The seconds that the group allows a collective: on NCCL if it has that."""
        kind = "cuda" if self.has_nccl() else "cpu"
        with contextlib.suppress(AttributeError, RuntimeError):  # MPI, for one, has none.
            if self.group is not None:
                return _torch.timeout_of(self.group, torch.device(kind)).total_seconds()
        return _USUAL_TIMEOUT

    def known_gpu(self) -> torch.device | None:
        """The one that the group is bound to, or that its tensors have come from."""
        return None if self.group is None else self.group.bound_device_id or _gpus.get(self.group)

    def main_device(self) -> torch.device:
        """Where the group's own collectives run: this rank's GPU under NCCL, or else the CPU."""
        if torch.cuda.is_available() and self.uses_nccl(torch.device("cuda")):
            return self.compute_device()
        return torch.device("cpu")

    def compute_device(self) -> torch.device:
        """Where a model belongs that is on no device yet: this rank's GPU, if it has one."""
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if self.group is None:
            return torch.device("cuda", torch.cuda.current_device())
        # A bound group takes no other GPU, and binding it does not make that one current.
        return self.known_gpu() or torch.device(
            "cuda", torch.cuda.current_device() or _likely_gpu()
        )

    def use(self, device: torch.device) -> None:
        """The group's tensors travel over NCCL from here, so calls without any should as well.

        torch keeps a communicator per GPU. A rank that turned to another GPU would wait to make a
        new one, with peers that are content with theirs.
        """
        if self.group is not None and device.type == "cuda":
            if (bound := self.group.bound_device_id) not in (None, device):
                raise InputError(
                    f"expected tensors on {bound}, to which the NCCL group is bound, got {device}. "
                    "Give init_process_group that GPU as device_id, or call fc.init."
                )
            _gpus[self.group] = device


def local_gpu() -> int:
    """The GPU of this rank's place on its machine. A launcher may show each rank just its own."""
    launch = find_launch(os.environ)
    if launch is not None and launch.local_rank is not None:
        return launch.local_rank % torch.cuda.device_count()
    return (dist.get_rank() if launch is None else launch.rank) % torch.cuda.device_count()


def _likely_gpu() -> int:
    """GPU 0 is current, which it also is if the program never chose: see what it has opened."""
    local = local_gpu()
    if _torch.has_context(local):
        return local
    opened = filter(_torch.has_context, range(torch.cuda.device_count()))
    return max(opened, key=torch.cuda.memory_reserved, default=local)


def distances(world: int) -> list[int]:
    """1, 2, 4 and so on. Any rank is reached from any other in that many hops at most."""
    return [1 << power for power in range((world - 1).bit_length())]


def neighbours(rank: int, world: int) -> list[int]:
    """The ranks at those distances, either way round the ring."""
    return sorted({(rank + sign * step) % world for step in distances(world) for sign in (1, -1)})


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1" or "ranks 0, 2-7"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def by_value(values: Iterable[object], ranks: Iterable[int]) -> str:
    """As in "4 on ranks 0, 1; 5 on rank 2"."""
    holders: dict[str, list[int]] = {}
    for value, rank in zip(values, ranks):
        holders.setdefault(str(value), []).append(rank)
    return "; ".join(f"{value} on {name_ranks(group)}" for value, group in holders.items())


def first_difference(described: list[list[tuple[str, str]]], ranks: list[int]) -> str | None:
    """Given each rank's (subject, value) pairs, the first that differs, with each rank's value."""
    for position in range(max(map(len, described))):
        entries = [own[position] if position < len(own) else None for own in described]
        if all(entry == entries[0] for entry in entries):
            continue
        subjects = {entry[0] for entry in entries if entry}
        if len(subjects) == 1:
            values = (entry[1] if entry else "absent" for entry in entries)
            return f"{subjects.pop()} is {by_value(values, ranks)}"
        return by_value((f"{e[0]} is {e[1]}" if e else "nothing" for e in entries), ranks)
    return None
