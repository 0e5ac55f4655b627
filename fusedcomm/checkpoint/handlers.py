"""fc.save_checkpoint from a signal's handler: it saves a whole step, or refuses within seconds.

Note [Handlers]
A signal finds each rank somewhere else, perhaps holding a lock, and misses one that is blocked in a
collective. So nothing here launches or holds a barrier, and training can go on afterwards. The
ranks post their standings in the store, and the first to see all of them, or to tire of waiting,
decides for all. If they have the same step they write it together. If not, and the model is
replicated, the first rank with a whole step writes that alone. See Note [One step].
"""

import itertools
import weakref
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from .. import errors
from .._torch import neutral
from ..errors import DeadlineError, FusedCommError, InputError
from ..optimizers import Optimizer
from ..runtime import slow_io
from ..training.state import TrainingState
from ..transport.peers import name_ranks
from . import alone, background, groups, steps, survivor
from .background import OUTCOME
from .board import Board, polls
from .signals import Interruption
from .steps import Standing, Terms
from .storage import pointer
from .writing import Share

_ADVICE = "To save at any moment, set a flag in the handler, and save after the step."
_rounds: "weakref.WeakKeyDictionary[TrainingState, Iterator[int]]" = weakref.WeakKeyDictionary()


class _Entry(NamedTuple):
    """What a rank posts."""

    standing: Standing
    divided: bool  # Whether it knows that it lacks a part of the model or of its state.
    has_extra: bool


class _Verdict(NamedTuple):
    name: str  # Of the save.
    absent: list[int]  # Global ranks, as is the writer.
    writer: int | None = None  # The one that writes alone.
    terms: Terms = steps.ALONE
    refusal: tuple[str, str] | None = None  # The name of an error's class, and its message.


def save(
    training: TrainingState,
    optimizers: list[Optimizer],
    extra: object,
    folder: Path,
    interrupted: Interruption,
) -> bool:
    """See Note [Handlers]. Returns False, having done nothing, if the ranks have stopped."""
    session = training.session
    with neutral(training.device):
        with survivor.outliving(training):
            own = steps.standing(training, optimizers, steps.obstacle(training, interrupted))
        if survivor.cause_of(training) is not None:
            return False
        divided = own.obstacle is None and survivor.is_divided(training, optimizers)
        verdict = _muster(training, _Entry(own, divided, extra is not None))
        if verdict.absent and survivor.cause_of(training) is not None:
            return False
        board = background.board_of(session, folder / verdict.name)
        try:
            if verdict.refusal is not None:
                kind, why = verdict.refusal
                background.leave(session, board, session.peers.world - len(verdict.absent))
                raise getattr(errors, kind)(f"nothing was saved, since {why}. {_ADVICE}")
            _write(training, optimizers, extra, folder, verdict, board)
        finally:
            if verdict.absent:
                _end_routine_save(training)
    return True


def _muster(training: TrainingState, own: _Entry) -> _Verdict:
    """A rank that comes after the verdict takes the next round, and decides by itself."""
    session, peers = training.session, training.session.peers
    for number in _rounds.setdefault(training, itertools.count()):
        if not (board := Board(peers.group, f"{session.topic}/{number}")).peek("verdict"):
            break
    rank = session.ranks[peers.rank]
    board.post(str(rank), own)
    board.count("present", 1)
    found = None
    for _ in polls(2 * steps.patience(training)):
        found = board.peek("verdict")
        if found or board.count("present") == peers.world or board.lost or session.failure:
            break
    if found is None:
        posted = ((each, board.peek(str(each))) for each in session.ranks if each != rank)
        entries = {each: _Entry(Standing(*one[0]), *one[1:]) for each, one in posted if one}
        entries[rank] = own
        verdict = _decide(training, {r: entries[r] for r in session.ranks if r in entries})
        found = board.post("verdict", verdict)
    name, absent, writer, terms, refusal = found
    return _Verdict(name, absent, writer, Terms(*terms), refusal)


def _decide(training: TrainingState, entries: dict[int, _Entry]) -> _Verdict:
    standings = {rank: entry.standing for rank, entry in entries.items()}
    absent = [rank for rank in training.session.ranks if rank not in entries]
    verdict, terms = _Verdict(groups.new_name(training), absent), steps.terms_of(standings.values())
    divided = terms.has_local or any(entry.divided for entry in entries.values())
    error = steps.refusal(standings, divided)
    if error is None and not absent:
        return verdict._replace(terms=terms)
    # `extra` is rank 0's, and the others need not have been given one.
    needs_extra = any(entry.has_extra for entry in entries.values())
    able = [
        rank
        for rank, entry in entries.items()
        if entry.standing.obstacle is None and entry.has_extra == needs_extra
    ]
    if able and not divided:
        return verdict._replace(writer=able[0])
    error = error or DeadlineError(
        f"{name_ranks(absent)} did not save too within {2 * steps.patience(training):g} s of the "
        "signal, and each rank holds a part of this model or its optimizer"
    )
    return verdict._replace(refusal=(type(error).__name__, str(error)))


def _write(
    training: TrainingState,
    optimizers: list[Optimizer],
    extra: object,
    folder: Path,
    verdict: _Verdict,
    board: Board,
) -> None:
    session, save = training.session, folder / verdict.name
    earlier = background.under_way(training, folder)
    survivor.note_divided(training, verdict.terms.divided)
    try:
        if verdict.writer in (None, session.rank):
            share = Share(training, optimizers, extra, verdict.terms, copied=False, residuals=False)
            background.join(earlier)
        if verdict.writer == session.rank:
            alone.save(training, share, folder)
            board.post(OUTCOME, {})
        elif verdict.writer is not None:
            _await(training, board, OUTCOME)
        elif session.peers.rank == 0:
            board.post("begun", [pointer.begin(save, groups.inherited(training))])
        if verdict.writer is None:
            survivor.remember(folder, *_await(training, board, "begun"), save.name)
            pointer.check_visible(save)
    except Exception as error:
        outcome = board.post(OUTCOME, background.failure(session, error))
        if verdict.writer is None:
            pointer.discard(save)
        if outcome:
            raise InputError(f"the save to {folder} failed on {outcome['why']}") from error
    else:
        if verdict.writer is None:
            return background.Writer(training, share, save).run()
    background.leave(session, board, session.peers.world - len(verdict.absent))


def _await(training: TrainingState, board: Board, key: str) -> Any:
    """What another rank posts under the key, unless the save fails first."""
    limit = slow_io.disk_seconds(training.queue)
    for _ in polls(limit):
        cause = training.session.failure  # Read first: a rank posts before it exits.
        if outcome := board.peek(OUTCOME):
            raise FusedCommError(outcome["why"])
        if (found := board.peek(key)) is not None:
            return found
        if cause is not None or board.lost:
            raise FusedCommError(str(cause or "the process group's store is gone"))
    raise DeadlineError(f"another rank's disk took over {limit:g} s")


def _end_routine_save(training: TrainingState) -> None:
    """A rank that has called for a save outside a handler may be waiting for this call."""
    session = training.session
    if (training.queue.awaited or "").startswith("fc.save_checkpoint"):
        rank = session.rank
        error = FusedCommError(f"rank {rank} has saved from a signal's handler, and others outside")
        # On another thread: this one may have been interrupted in the same call.
        futures.wait([slow_io.start(lambda: session.fail(error))], steps.patience(training))
