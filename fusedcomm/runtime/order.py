"""What a session asks of the agreed and the planned order."""

from ..transport.control.star import Message
from .engine import Transfer


class Order:
    """Decides what the engine launches. The scheduler thread calls these, but for `finished`."""

    poll_seconds = 0.002
    """How often the completion thread asks a GPU whether a transfer has finished."""

    cancels_cleanly = False
    """Whether rank 0 can stop all ranks at the same launch, which leaves NCCL usable."""

    exit_seconds: float | None = 5.0
    """How long an exiting process waits for work that makes no progress; None for the timeout."""

    def receive(self, rank: int, message: Message) -> None:
        """A message from a rank, perhaps this one."""

    def finished(self, transfer: Transfer) -> None:
        """Credit has returned. Runs on the completion thread."""

    def advance(self) -> float | None:
        """Do what can be done. Returns how soon to call again even if nothing happens."""
        return None

    def standing(self) -> tuple[bool, int]:
        """Whether it waits for other ranks, and how many barriers it has come to.

        Any thread may ask, and it takes no lock.
        """
        return False, 0

    def drained(self) -> bool:
        """Whether everything asked of this rank has been launched or refused."""
        return True

    def abandon(self) -> None:
        """The session has stopped: drop what will never be launched."""
