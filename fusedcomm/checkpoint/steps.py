"""Whether a rank has a whole step, and whether the ranks have the same one.

Note [One step]
The ranks write parts of one save, so all must be at the same step. Equal counts of transfers do not
show that: a step of replicated weights makes none. So the ranks compare their counts of steps, and
checksums of what they keep alike. If those differ, any one rank of a replicated model still has a
whole step, and writes all of it. Shards of different steps fit no step, and are refused.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from .._torch import no_torch_function
from ..buffers import bits
from ..errors import FusedCommError, MismatchError
from ..optimizers import INDEPENDENT, Optimizer, own_class, state_of
from ..runtime.work import Work
from ..training.state import TrainingState
from ..transport import streams
from ..transport.peers import by_value
from ..trees import tensors_in
from .board import polls
from .signals import Interruption
from .storage import parts, subclasses, values

_PATIENCE_SECONDS = 3.0


class Standing(NamedTuple):
    """What one rank tells the others before a save."""

    obstacle: str | None  # Why it has no whole step.
    step: str
    has_local: bool = False
    weights: str = ""  # A checksum of its replicated weights,
    state: str = ""  # and one of their state in optimizers that may deal it out among the ranks.


class Terms(NamedTuple):
    """Who writes what of a save. See Note [One step]."""

    alone: bool = False  # One rank writes everything, and waits for no other.
    alike: bool = True  # The ranks have the same replicated weights, and share their writing.
    has_local: bool = False  # Some rank has "local" tensors.
    own_state: bool = False  # Each rank writes what it has of the replicated weights' state.

    @property
    def divided(self) -> bool:
        return self.has_local or self.own_state


ALONE = Terms(alone=True, alike=False)


def standing(
    training: TrainingState, optimizers: list[Optimizer], obstacle: str | None
) -> Standing:
    """Unless there is an obstacle, no step is deferred."""
    own = Standing(obstacle, training.step_label, bool(local_ids(training)))
    if obstacle is not None or training.session.peers.world == 1:
        return own
    with no_torch_function():
        replicated = [p.parameter for p in training.params if p.placement == "none" and not p.split]
        states = [state_of(each) for each in optimizers if may_deal_state(each)]
        state = checksum(each.get(tensor, {}) for each in states for tensor in replicated)
        return own._replace(weights=checksum([replicated]), state=state)


def terms_of(standings: Iterable[Standing]) -> Terms:
    _, steps, has_local, weights, states = map(set, zip(*standings))
    alike = len(steps) == len(weights) == 1
    return Terms(False, alike, any(has_local), alike and len(states) > 1)


def refusal(standings: Mapping[int, Standing], divided: bool) -> FusedCommError | None:
    """Why these ranks, by their global numbers, cannot write one step together.

    `divided` is whether each holds a part that no other has.
    """
    for rank, each in standings.items():
        if each.obstacle is not None:
            return FusedCommError(f"rank {rank} has no whole step: {each.obstacle}")
    if divided and len(set(steps := [each.step for each in standings.values()])) > 1:
        return MismatchError(
            f"the ranks hold parts of different steps: the count of optimizer.step() is "
            f"{by_value(steps, standings)}"
        )
    return None


def obstacle(training: TrainingState, interrupted: Interruption | None) -> str | None:
    """Why this rank has no whole step. Under a handler, it gives a deferred one a moment."""
    progress = training.progress
    if progress.cut_short:
        return "an exception has cut an optimizer's step short"
    if interrupted is None:
        return None
    if interrupted.obstacle is not None:
        return interrupted.obstacle
    if progress.in_join:
        return "the signal came inside fc.join"
    if progress.between_optimizers:
        return "the signal came after one optimizer's step, and before another's"
    if progress.in_flight:
        if interrupted.ours or not _has_arrived(training):
            return "its last step is waiting for other ranks"
        training.flush()
    if not streams.Moment(training.device).wait(patience(training)):
        return "its device is waiting for other ranks"
    return None


def patience(training: TrainingState) -> float:
    """How long a handler waits for what is in flight. Other ranks' handlers may hold it up."""
    return min(_PATIENCE_SECONDS, training.session.timeout / 4)


def check_no_abort(training: TrainingState) -> None:
    """Call it after reading state. An aborted NCCL collective lets the GPU run on with garbage."""
    session = training.session
    if not session.peers.uses_nccl(training.device):
        return
    if session.failure is None:
        streams.Moment(training.device).wait(session.timeout)
    if (failure := session.failure) is not None:
        raise type(failure)(
            f"{str(failure).removesuffix('.')}. No state is handed out after that on NCCL, since "
            "the GPU may have computed it from an aborted collective."
        )


def local_ids(training: TrainingState) -> set[int]:
    """Of the parameters and buffers that are this rank's own."""
    named = (*training.model.named_parameters(), *training.model.named_buffers())
    placed = {id(param.parameter) for param in training.params if param.placement == "local"}
    return placed | {id(tensor) for name, tensor in named if training.is_local(name)}


def may_deal_state(optimizer: Optimizer) -> bool:
    """Whether it might step each parameter on one rank only, as distributed Muons do."""
    return own_class(optimizer) not in INDEPENDENT


def is_divided(training: TrainingState, optimizers: list[Optimizer]) -> bool:
    """Whether, as far as this rank can tell, others hold a part of the model or of its state."""
    if training.session.peers.world == 1:
        return False
    if training.has_shards or training.has_splits or local_ids(training) or training.has_local:
        return True
    fired = {id(param.parameter) for param in training.reached()}
    for optimizer in filter(may_deal_state, optimizers):
        state = state_of(optimizer)
        for group in optimizer.param_groups:
            used = (each for each in group["params"] if id(each) in fired)
            if len({bool(state.get(each)) for each in used}) > 1:
                return True
    return False


def checksum(holders: Iterable[Any]) -> str:
    """Of the tensors in these lists or dicts. Sums of integers are exact in any order."""
    sums: list[object] = []
    for holder in holders:
        sums.append(None)
        for outer in tensors_in([holder]):
            tensors = subclasses.inner(outer.data if isinstance(outer, nn.Parameter) else outer)
            sums += [bits.checksum(each).item() for each in filter(values.is_dense, tensors)]
    return parts.digest(repr(sums).encode())


def _has_arrived(training: TrainingState) -> bool:
    """Whether every transfer has, or never will, so that a flush takes no waiting."""
    session, last = training.session, training.queue.last
    waits = polls(patience(training))
    return not isinstance(last, Work) or any(last.complete or session.failure for _ in waits)
