"""Warnings about one model, such as that its loop costs it the overlap."""

import warnings


class Notices:
    """Gives each warning once."""

    def __init__(self, overlap_forward: bool) -> None:
        self.said: set[str] = set()
        self.overlap_forward = overlap_forward

    def say(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(f"fusedcomm: {message}", stacklevel=2)

    def lose_overlap(self, reason: str) -> None:
        if self.overlap_forward:
            self.say(f"overlap_forward is given up, since {reason}")
