"""What the ranks do together around a block or at the end: fc.gathered, fc.join and fc.release."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._torch import no_torch_function
from ..errors import FusedCommError, InputError
from ..runtime.program_order import ProgramOrderQueue
from ..runtime.session import Session
from ..runtime.work import Work
from .autotune import nodes
from .comm.reduce import Gather, Range, Reduce, check_unchanged
from .grads.calls import Edit
from .params import unsharded
from .params.param import ARRIVING, SUMMONED, Param, numbers_of
from .params.shards import check_apart
from .schedule.model_buffers import broadcast
from .state import TrainingState

_REUNION_SECONDS = 30.0  # After a failure, how long a rank with shards waits for the others.
_ADVICE = "Build the model anew, and load a checkpoint."


@contextlib.contextmanager
def gathered(
    training: TrainingState, params: list[Param], read_only: bool = False
) -> Iterator[None]:
    """What an outer block holds already is left to that one."""
    params = [p for p in params if p.placement != "local" and p.state is not SUMMONED]
    freed = [param for param in params if param.placement == "parameters"]
    subject = (
        f"fc.gathered of {len(params)} parameters, from {params[0].name if params else ''!r} on"
    )
    training.runner.joining.refuse("fc.gathered")
    training.pending.synchronize()
    with no_torch_function(), torch.no_grad():
        training.runner.drop_wholes(freed)
        training.queue.barrier(subject)
        for param in freed:
            assert param.shard is not None
            param.parameter.data = training.shards.join(param, param.shard)
            param.become(SUMMONED)
    training.passes.note_held(freed)
    training.casts.follow(freed)
    try:
        with training.passes.saving() if freed else contextlib.nullcontext():
            yield
        if read_only:
            return
        training.pending.synchronize()
        with no_torch_function(), torch.no_grad():
            for param in params:
                check_unchanged(param, param.parameter, param.master_dtype)
            check_apart([param for param in params if param.shard is not None])
            training.queue.barrier(f"the end of {subject}")
            broadcast(training.queue, [param.parameter for param in params])
            for param in freed:
                assert param.shard is not None
                param.shard.copy_(training.shards.cut(param.parameter))
    finally:
        with no_torch_function():
            for param in freed:
                if param.state is SUMMONED:  # Unless the model was released in the block.
                    unsharded.empty_out(param)
            training.runner.forget_writes()
            training.casts.follow(freed)


@contextlib.contextmanager
def join(training: TrainingState) -> Iterator[None]:
    """See Note [Joining]."""
    joining, agreement = training.runner.joining, training.agreement
    if joining.active:
        raise InputError("fc.join is already open for this model")
    training.buffers.take_snapshot()
    training.buffers.restart()
    joining.reset(active=True)
    try:
        yield
        training.synchronize()
        joining.active, joining.listening, agreement.abstains = False, True, True
        outlasted = False  # Whether any rank went on after this one.
        while (action := joining.listen()) is not None:
            outlasted = True
            with no_torch_function(), torch.no_grad():
                _follow(training, *action)
        _rejoin(training, outlasted)
    finally:
        joining.reset(active=False)
        agreement.abstains = False


def _follow(
    training: TrainingState, action: str, details: list[Any], zeroed: list[tuple[int, bool]]
) -> None:
    runner, stepper, params = training.runner, training.stepper, training.params
    for index, set_to_none in zeroed:
        stepper.scattered.zero([params[index]], set_to_none)
    if action == "the buffers":
        training.buffers.share(runner.joining.source)
    elif action == "a backward pass":
        training.pending.synchronize()
        for param in params:
            if param.shard is None and param.placement != "local":
                param.parameter.grad = None
    elif action in ("a gather", "a reduction"):
        ranges = [Range(params[index], start, stop) for index, start, stop in details[0]]
        extra, turn, at_once = (0, 0, False) if action == "a gather" else details[1:]
        operation = runner.cached(action == "a gather", ranges, extra, again=bool(turn))
        if isinstance(operation, Gather):
            operation.send({}, details[1])
        elif isinstance(operation, Reduce):
            operation.at_once = at_once
            runner.reduce(operation, [None] * len(operation.params), turn)
    elif action == "the end of backward":
        runner.free_staging(0)
        stepper.end_backward()
        training.pending.synchronize()
    elif action == "norms":
        stepper.scattered.spread.send([details[0]], details[1])
    elif action == "an edit":
        edit = Edit(details[1], tuple(details[2]))
        stepper.scattered.change([params[index] for index in details[0]], edit)
    elif action == "a step":
        optimizer = list(stepper.sharded)[details[0]]
        _set_numbers(optimizer, details[1])
        with _only_shared(training):
            optimizer.step()


@contextlib.contextmanager
def _only_shared(training: TrainingState) -> Iterator[None]:
    """A local parameter must not be stepped again by this rank's last gradient."""
    kept = [(p.parameter, p.parameter.grad) for p in training.params if p.placement == "local"]
    for parameter, _ in kept:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in kept:
            parameter.grad = gradient


def _rejoin(training: TrainingState, outlasted: bool) -> None:
    """All ranks take what the last one to run out has."""
    joining, queue, stepper = training.runner.joining, training.queue, training.stepper
    training.synchronize()
    training.agreement.check(wait=True)
    own = None
    if not outlasted:
        settings = [
            [numbers_of(g, on_device=True) for g in o.param_groups] for o in training.optimizers
        ]
        with no_torch_function():
            having = [p.index for p in training.params if p.parameter.grad is not None]
        own = [settings, list(joining.zeroed.items()), having]
    answer = queue.barrier("leaving fc.join", own, flag=outlasted)
    settings, zeroed, having = answer.value
    with no_torch_function(), torch.no_grad():
        alike = [p for p in training.params if p.shard is None and p.placement != "local"]
        if outlasted:
            for index, set_to_none in zeroed:
                stepper.scattered.zero([training.params[index]], set_to_none)
            for optimizer, numbers in zip(training.optimizers, settings):
                _set_numbers(optimizer, numbers)
        training.buffers.share(answer.source)
        training.buffers.restart()
        if answer.flagged:
            graded = [param for param in alike if param.index in set(having)]
            for param in alike if outlasted else ():
                param.parameter.grad = unsharded.empty(param) if param in graded else None
            tensors = [p.parameter for p in alike] + [p.parameter.grad for p in graded]
            broadcast(queue, tensors, answer.source)  # type: ignore[arg-type]
            training.share_optimizer_state(answer.source)
            training.agreement.steps = training.agreement.passes = training.runner.trace = 0
            if training.runner.recorder is not None:
                training.restart()


def _set_numbers(optimizer: torch.optim.Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, numbers in zip(optimizer.param_groups, settings):
        for key, value in numbers.items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].fill_(value)
            else:
                group[key] = tuple(value) if isinstance(group.get(key), tuple) else value


def release(training: TrainingState, state_on_cpu: bool) -> None:
    """After a failure it needs no other rank, unless there are shards to gather.

    It then refuses a model that may hold half a step, and leaves that as it is.
    """
    session, failed = training.session, False
    if training.runner.joining.active:
        raise InputError("fc.release: expected a call after the block of fc.join, not inside it")
    try:
        training.synchronize()
        training.buffers.take_snapshot()
        training.agreement.check(wait=True)
        training.queue.barrier("fc.release")
    except FusedCommError:
        if session.failure is None and session.stopped is None:
            raise
        failed = True
    with no_torch_function(), torch.no_grad():
        sharded = [param for param in training.params if param.shard is not None]
        doubt = training.pending.undo.in_doubt if failed else None
        if failed and sharded:
            session = _reunite(training, doubt)
        elif doubt is not None:
            raise _half_a_step(f"{doubt} on this rank")
        training.make_whole(sharded, state_on_cpu=state_on_cpu)
        if sharded and isinstance(last := training.shards.queue.last, Work):
            last.wait_complete()
        training.close(in_doubt=failed)
    for each in {session, training.session}:
        with contextlib.suppress(
            FusedCommError
        ):  # A peer may have gone since; we have all of ours.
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
    training.shards.queue = queue = ProgramOrderQueue(session)
    session.start(queue)
    nodes.lay_shards(session, training.device, training.options.shard_ranks)
    last = training.queue.last
    if isinstance(last, Work) and old.peers.uses_nccl(training.device) and not last.complete:
        doubt = doubt or "the GPU has run on behind a transfer that never arrived"
    doubts = queue.barrier(f"fc.release after {training.agreement.steps} steps", doubt, gather=True)
    if found := [f"{each} on rank {rank}" for rank, each in zip(old.ranks, doubts.value) if each]:
        training.shards.queue = training.queue
        with contextlib.suppress(FusedCommError):
            session.close()
        raise _half_a_step(found[0])
    return session
