"""Words a session's failure, so that it begins with the rank at fault."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import DeadlineError, FusedCommError, MismatchError
from ..transport.control.detector import FailureDetector
from ..transport.control.progress import describe
from ..transport.control.star import Message
from .engine import BackendError

_KINDS = {kind.__name__: kind for kind in (FusedCommError, MismatchError, DeadlineError)}


class Overdue(DeadlineError):
    """A wait for these global ranks has run out."""

    def __init__(self, text: str, ranks: Iterable[int]) -> None:
        super().__init__(text)
        self.ranks = list(ranks)


class HungUp(BackendError):
    """A control connection has closed, with no reason given."""


class Failure(NamedTuple):
    error: FusedCommError
    verdict: str | None = None  # The part that names a rank.

    def message(self) -> Message:
        return {"fail": str(self.error), "type": type(self.error).__name__, "verdict": self.verdict}

    @classmethod
    def of(cls, message: Message) -> "Failure":
        return cls(_KINDS.get(message["type"], FusedCommError)(message["fail"]), message["verdict"])


def explain(error: BaseException, detector: FailureDetector, topic: str) -> Failure:
    """If the fault may be another rank's, this calls the roll."""
    text, verdict, rank = str(error), None, detector.rank
    kind = type(error) if isinstance(error, FusedCommError) else FusedCommError
    if isinstance(error, (BackendError, DeadlineError)):
        overdue = isinstance(error, DeadlineError)
        kind = DeadlineError if overdue else FusedCommError
        if verdict := detector.accuse(topic, overdue, getattr(error, "ranks", ())):
            text = verdict if isinstance(error, HungUp) else f"{verdict}. Rank {rank} saw: {text}"
        elif not overdue and not isinstance(error, HungUp):
            where = detector.whereabouts()
            text = f"rank {rank} has stopped{where}, though no other rank is lost: {text}"
    elif not isinstance(error, FusedCommError):
        text = verdict = f"rank {rank} raised {describe(error)}{detector.whereabouts()}"
    elif re.match(rf"rank {rank}\b", text):
        text = verdict = text.removesuffix(detector.whereabouts()) + detector.whereabouts()
    elif detector.alone or isinstance(error, MismatchError) or text.startswith("rank "):
        return Failure(error, detector.verdict if text == detector.verdict else None)
    else:
        text = verdict = f"rank {rank} failed: {text}{detector.whereabouts()}"
    failure = kind(text)
    wrapped = isinstance(error, (FusedCommError, BackendError))
    failure.__cause__ = error.__cause__ if wrapped else error
    return Failure(failure, verdict)
