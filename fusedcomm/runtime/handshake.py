"""Set-up: the ranks compare their terms, and a fault on one is raised on all."""

import contextlib
from collections.abc import Iterator, Sequence

from ..errors import DeadlineError, FusedCommError, MismatchError
from ..transport.control.detector import detector_of
from ..transport.control.rendezvous import Rendezvous
from ..transport.peers import Peers, first_difference, name_ranks

# How long a rank with bad input waits to tell the others, before it raises.
_DECLINE_SECONDS = 5.0
_KINDS_COMPARED = 8  # Or, where all ranks differ, each would read every other's terms.
_TOPIC = "set-up"


@contextlib.contextmanager
def rendezvous(peers: Peers, timeout: float, what: str) -> Iterator[Rendezvous]:
    """Call `compare` in it. If the store is lost, the error says which rank was."""
    detector = detector_of(peers)
    detector.reach(f"set-up, to {what}")
    try:
        yield Rendezvous(peers, timeout)
    except FusedCommError:
        raise
    except (RuntimeError, TimeoutError) as error:
        verdict = detector.accuse(_TOPIC, overdue=False) or "a rank has stopped"
        kind = DeadlineError if isinstance(error, TimeoutError) else FusedCommError
        raise kind(f"{verdict}. The store failed before all could {what}: {error}") from error


def compare(place: Rendezvous, terms: Sequence[tuple[str, str]], what: str) -> None:
    """Wait for all ranks, and raise unless their (subject, value) pairs match."""
    peers, detector = place.peers, detector_of(place.peers)
    ranks = peers.global_ranks()
    place.offer("terms", terms)
    gave_up = place.attend(lambda: detector.lost)
    if place.ask("check", ["problem"]):
        error: FusedCommError = MismatchError(place.ask("get", "problem").decode())
    elif gave_up is None:
        offers = place.offers("terms", _KINDS_COMPARED)
        if all(each is offers[0] for each in offers.values()):
            return
        described = [[(subject, value) for subject, value in each] for each in offers.values()]
        difference = first_difference(described, [ranks[rank] for rank in offers])
        error = MismatchError(f"cannot {what}, since the ranks differ: {difference}")
    elif peers.rank in gave_up.absent or not gave_up.absent:
        error = DeadlineError(f"rank {ranks[gave_up.rank]} gave up waiting for this rank to {what}")
        if gave_up.absent and not gave_up.overdue:  # It had heard that another is lost.
            verdict = detector.accuse(_TOPIC, overdue=False)
            error = FusedCommError(f"{verdict}. So {error}") if verdict else error
    else:
        absent = [ranks[rank] for rank in gave_up.absent]
        verdict = detector.accuse(_TOPIC, overdue=True, suspects=absent)
        text = f"{verdict}. " * bool(verdict) + f"{name_ranks(absent)} did not {what}"
        late = DeadlineError(f"{text} within {place.timeout:g} s")
        error = late if gave_up.overdue else FusedCommError(text)
    place.leave(peers.world - len(gave_up.absent if gave_up else ()))
    raise error


def agree(peers: Peers, terms: Sequence[tuple[str, str]], timeout: float, what: str) -> None:
    """A rendezvous that only compares."""
    with rendezvous(peers, timeout, what) as place:
        compare(place, terms, what)


def decline(peers: Peers, error: Exception, what: str) -> None:
    """In place of `agree`, tell the others why this rank cannot."""
    rank, where = peers.global_ranks()[peers.rank], detector_of(peers).whereabouts()
    problem = f"rank {rank} could not {what}: {error}{where}".encode(errors="backslashreplace")
    with contextlib.suppress(FusedCommError), rendezvous(peers, _DECLINE_SECONDS, what) as place:
        place.ask("compare_set", "problem", "", problem)
        gave_up = place.attend(bool)
        place.leave(peers.world - len(gave_up.absent if gave_up else ()))
