"""What the ranks do together around a block or at the end: fc.gathered, fc.join and fc.release."""

import contextlib
from collections.abc import Iterator

import torch

from .._torch import no_torch_function
from ..errors import FusedCommError, InputError
from ..optimizers import numbers_of, set_numbers
from ..runtime.program_order import ProgramOrderQueue
from ..runtime.session import Session
from ..runtime.work import Work
from . import placing
from .autotune import nodes
from .comm.sharing import broadcast, broadcast_weights
from .params import unsharded
from .params.guard import check_unchanged
from .params.param import ARRIVING, SUMMONED, Param
from .params.shards import check_apart
from .state import TrainingState

_REUNION_SECONDS = 30.0  # After a failure, how long a rank with shards waits for the others.
_ADVICE = "Build the model anew, and load a checkpoint."


@contextlib.contextmanager
def gathered(
    training: TrainingState, params: list[Param], read_only: bool = False
) -> Iterator[None]:
    """Unshard these for the block. What an outer block has unsharded is left to that one."""
    params = [p for p in params if p.placement != "local" and p.state is not SUMMONED]
    freed = [param for param in params if param.placement == "parameters"]
    subject = (
        f"fc.gathered of {len(params)} parameters, from {params[0].name if params else ''!r} on"
    )
    training.refuse_in_join("fc.gathered")
    training.deferred.synchronize()
    with no_torch_function(), torch.no_grad():
        training.schedule.prefetcher.free_unsharded(freed)
        training.queue.barrier(subject)
        for param in freed:
            param.parameter.data = training.shards.unshard(param)
            param.become(SUMMONED)
    training.hooks.access.note_summoned(freed)
    training.casts.follow(freed)
    try:
        with training.hooks.access.saving() if freed else contextlib.nullcontext():
            yield
        if read_only:
            return
        training.deferred.synchronize()
        with no_torch_function(), torch.no_grad():
            for param in params:
                check_unchanged(param, param.parameter, param.master_dtype)
            check_apart([param for param in params if param.shard is not None])
            training.queue.barrier(f"the end of {subject}")
            broadcast_weights(training.queue, params)
            for param in freed:
                training.shards.fill(param, param.parameter)
    finally:
        with no_torch_function():
            for param in freed:
                if param.state is SUMMONED:  # Unless the model was released in the block.
                    unsharded.empty_out(param)
            # Writes in the block are not lost, even if that is inside a pass.
            training.schedule.prefetcher.writes.begin(training.schedule.sharded)
            training.casts.follow(freed)


@contextlib.contextmanager
def keeping_own_edits(training: TrainingState, params: list[Param]) -> Iterator[None]:
    """Inside a read-only `gathered`, let each rank keep what it edits in its own part of these."""
    before = [(p, p.stepped.detach().clone()) for p in params if p.state is SUMMONED]
    yield
    with no_torch_function(), torch.no_grad():
        for param, old in before:
            if (shard := param.shard) is not None:  # Unless the model was released in the block.
                check_unchanged(param, param.parameter, param.master_dtype)
                new = training.shards.cut(param, param.parameter)
                shard.copy_(new.where(new != old, shard))  # An optimizer may have moved it.


@contextlib.contextmanager
def gathered_on_demand(training: TrainingState) -> Iterator[None]:
    """For code that all ranks run alike: a weight is unsharded from its first use to the end.

    Each rank keeps what the block writes to its own part.
    """
    with contextlib.ExitStack() as stack:

        def summon(params: list[Param]) -> None:
            stack.enter_context(gathered(training, params, read_only=True))
            stack.enter_context(keeping_own_edits(training, params))

        with training.hooks.access.outside_passes(summon):
            yield


def computing_loss(training: TrainingState) -> contextlib.AbstractContextManager[None]:
    """For code that all ranks run around a forward pass, and that may read a weight by itself."""
    return training.hooks.access.outside_passes(training.hooks.call_for)


@contextlib.contextmanager
def on_host(training: TrainingState, keep: bool) -> Iterator[None]:
    """For code that saves the model: on ranks that `keep` them, its weights are whole, on the CPU.

    Call it after a barrier. Edits are lost.
    """
    freed = [param for param in training.params if param.is_freed]
    try:
        with no_torch_function():
            for param in freed:
                whole = training.shards.unshard(param)
                if keep:
                    param.parameter.data = whole.cpu()
                    param.become(SUMMONED)
        yield
    finally:
        with no_torch_function():
            for param in freed:
                unsharded.empty_out(param)


@contextlib.contextmanager
def join(training: TrainingState) -> Iterator[None]:
    """See Note [Joining]."""
    log = training.schedule.join
    if log.active:
        raise InputError("fc.join is already open for this model")
    if split := next((param for param in training.params if param.split), None):
        raise InputError(
            f"fc.join: {split.name!r} is split over a mesh, whose ranks cannot stop one by one. "
            "Give every rank the same number of batches."
        )
    training.buffers.take_snapshot()
    training.buffers.restart()
    with log.opened():
        yield
        training.synchronize()
        _rejoin(training, outlasted=log.listen())


def _rejoin(training: TrainingState, outlasted: bool) -> None:
    """All ranks take what the last one to run out has."""
    schedule, queue = training.schedule, training.queue
    training.synchronize()
    schedule.consistency.check(wait=True)
    own = None
    if not outlasted:
        settings = [
            [numbers_of(g, on_device=True) for g in o.param_groups] for o in training.optimizers
        ]
        with no_torch_function():
            having = [p.index for p in training.params if p.parameter.grad is not None]
        own = [settings, schedule.join.unsent, having]
    answer = queue.barrier("leaving fc.join", own, flag=outlasted)
    settings, unsent, having = answer.value
    with no_torch_function(), torch.no_grad():
        alike = [p for p in training.params if p.shard is None and p.placement != "local"]
        if outlasted:
            schedule.join.replay(unsent)
            for optimizer, numbers in zip(training.optimizers, settings):
                set_numbers(optimizer, numbers)
        training.buffers.share(answer.source)
        training.buffers.restart()
        if answer.flagged:
            graded = [param for param in alike if param.index in set(having)]
            for param in alike if outlasted else ():
                param.parameter.grad = unsharded.empty(param) if param in graded else None
            tensors = [p.parameter for p in alike] + [p.parameter.grad for p in graded]
            broadcast(queue, tensors, answer.source)  # type: ignore[arg-type]
            placing.share_optimizer_state(training.stepper, answer.source)
            schedule.consistency.restart_counts()
            if schedule.recorder.recording:
                training.tuner.restart()


def release(training: TrainingState, state_on_cpu: bool, keep_shards: bool) -> None:
    """Make the model plain. After a failure that needs no other rank, unless there are shards.

    It then refuses a model that may hold half a step, and leaves that as it is. For `keep_shards`,
    see Note [Handover].
    """
    session, failed = training.session, False
    if training.schedule.join.active:
        raise InputError("fc.release: expected a call after the block of fc.join, not inside it")
    try:
        training.synchronize()
        training.buffers.take_snapshot()
        training.schedule.consistency.check(wait=True)
        training.queue.barrier("fc.release")
    except FusedCommError:
        if session.failure is None and session.stopped is None:
            raise
        failed = True
    with no_torch_function(), torch.no_grad():
        sharded = [param for param in training.params if param.shard is not None]
        doubt = training.deferred.undo.in_doubt if failed else None
        if failed and sharded:
            session = _reunite(training, doubt)
        elif doubt is not None:
            raise _half_a_step(f"{doubt} on this rank")
        kept = [param for param in sharded if keep_shards and param.is_freed and not param.twin]
        placing.hand_over(training.stepper, kept)
        rest = [param for param in sharded if param.shard is not None]
        placing.unshard(training.stepper, rest, state_on_cpu=state_on_cpu)
        if sharded and isinstance(last := training.shards.queue.last, Work):
            last.wait_complete()
        training.close(in_doubt=failed)
    for each in {session, training.session}:
        # A peer may have gone since, but this rank has all that it needs.
        with contextlib.suppress(FusedCommError):
            each.close()


def _half_a_step(doubt: str) -> FusedCommError:
    return FusedCommError(
        f"fc.release: {doubt}, so the weights may not be those of a whole step. {_ADVICE}"
    )


def _reunite(training: TrainingState, doubt: str | None) -> Session:
    """New connections, over which the shards can be gathered if every rank is still there."""
    old = training.session
    if any(param.state is ARRIVING and param.shard is not None for param in training.params):
        raise FusedCommError(
            f"fc.release: the weights were being gathered when the ranks stopped. {_ADVICE}"
        )
    try:
        session = Session(old.peers, min(old.timeout, _REUNION_SECONDS), [], what="call fc.release")
    except FusedCommError as error:
        raise FusedCommError(
            f"fc.release needs the shards of every rank, but {error}. {_ADVICE}"
        ) from error
    training.shards.reconnect(queue := ProgramOrderQueue(session))
    session.start(queue, training.options.mesh.beside)
    nodes.lay_shards(session, training.params, training.options.shard_ranks)
    last = training.queue.last
    if isinstance(last, Work) and old.peers.uses_nccl(training.device) and not last.complete:
        doubt = doubt or "the GPU has run on behind a transfer that never arrived"
    doubts = queue.barrier(
        f"fc.release after {training.schedule.consistency.steps} steps", doubt, gather=True
    )
    if found := [f"{each} on rank {rank}" for rank, each in zip(old.ranks, doubts.value) if each]:
        training.shards.reconnect(training.queue)
        with contextlib.suppress(FusedCommError):
            session.close()
        raise _half_a_step(found[0])
    return session
