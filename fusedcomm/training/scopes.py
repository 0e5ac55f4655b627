"""What the ranks do together around a block or at the end: fc.gathered, fc.join and fc.release."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._torch import unguarded
from ..errors import FusedCommError, InputError
from ..runtime.replay import Replay
from ..runtime.session import Session
from ..runtime.ticket import Ticket
from . import nodes, wholes
from .grad_calls import Edit
from .model_buffers import broadcast
from .ops import Gather, Range, Reduce, check_unchanged
from .parallel import Parallel
from .params import ARRIVING, HELD, Param, numbers_of
from .shards import check_apart

_REUNION_SECONDS = 30.0  # After a failure, how long a rank with shards waits for the others.
_ADVICE = "Build the model anew, and load a checkpoint."


@contextlib.contextmanager
def gathered(parallel: Parallel, params: list[Param], read_only: bool = False) -> Iterator[None]:
    """What an outer block holds already is left to that one."""
    params = [p for p in params if p.placement != "local" and p.state is not HELD]
    freed = [param for param in params if param.placement == "parameters"]
    subject = (
        f"fc.gathered of {len(params)} parameters, from {params[0].name if params else ''!r} on"
    )
    parallel.runner.joining.refuse("fc.gathered")
    parallel.pending.synchronize()
    with unguarded(), torch.no_grad():
        parallel.runner.drop_wholes(freed)
        parallel.replay.meet(subject)
        for param in freed:
            assert param.shard is not None
            param.parameter.data = parallel.shards.join(param, param.shard)
            param.become(HELD)
    parallel.passes.note_held(freed)
    parallel.casts.follow(freed)
    try:
        with parallel.passes.saving() if freed else contextlib.nullcontext():
            yield
        if read_only:
            return
        parallel.pending.synchronize()
        with unguarded(), torch.no_grad():
            for param in params:
                check_unchanged(param, param.parameter, param.master_dtype)
            check_apart([param for param in params if param.shard is not None])
            parallel.replay.meet(f"the end of {subject}")
            broadcast(parallel.replay, [param.parameter for param in params])
            for param in freed:
                assert param.shard is not None
                param.shard.copy_(parallel.shards.cut(param.parameter))
    finally:
        with unguarded():
            for param in freed:
                if param.state is HELD:  # Unless the model was released in the block.
                    wholes.empty_out(param)
            parallel.runner.forget_writes()
            parallel.casts.follow(freed)


@contextlib.contextmanager
def join(parallel: Parallel) -> Iterator[None]:
    """See Note [Joining]."""
    joining, agreement = parallel.runner.joining, parallel.agreement
    if joining.active:
        raise InputError("fc.join is already open for this model")
    parallel.buffers.take_snapshot()
    parallel.buffers.restart()
    joining.reset(active=True)
    try:
        yield
        parallel.synchronize()
        joining.active, joining.listening, agreement.abstains = False, True, True
        outlasted = False  # Whether any rank went on after this one.
        while (action := joining.listen()) is not None:
            outlasted = True
            with unguarded(), torch.no_grad():
                _follow(parallel, *action)
        _rejoin(parallel, outlasted)
    finally:
        joining.reset(active=False)
        agreement.abstains = False


def _follow(
    parallel: Parallel, action: str, details: list[Any], zeroed: list[tuple[int, bool]]
) -> None:
    runner, stepper, params = parallel.runner, parallel.stepper, parallel.params
    for index, set_to_none in zeroed:
        stepper.scattered.zero([params[index]], set_to_none)
    if action == "the buffers":
        parallel.buffers.share(runner.joining.source)
    elif action == "a backward pass":
        parallel.pending.synchronize()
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
        parallel.pending.synchronize()
    elif action == "norms":
        stepper.scattered.spread.send([details[0]], details[1])
    elif action == "an edit":
        edit = Edit(details[1], tuple(details[2]))
        stepper.scattered.change([params[index] for index in details[0]], edit)
    elif action == "a step":
        optimizer = list(stepper.sharded)[details[0]]
        _set_numbers(optimizer, details[1])
        with _only_shared(parallel):
            optimizer.step()


@contextlib.contextmanager
def _only_shared(parallel: Parallel) -> Iterator[None]:
    """A local parameter must not be stepped again by this rank's last gradient."""
    kept = [(p.parameter, p.parameter.grad) for p in parallel.params if p.placement == "local"]
    for parameter, _ in kept:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in kept:
            parameter.grad = gradient


def _rejoin(parallel: Parallel, outlasted: bool) -> None:
    """All ranks take what the last one to run out has."""
    joining, replay, stepper = parallel.runner.joining, parallel.replay, parallel.stepper
    parallel.synchronize()
    parallel.agreement.check(wait=True)
    own = None
    if not outlasted:
        settings = [
            [numbers_of(g, on_device=True) for g in o.param_groups] for o in parallel.optimizers
        ]
        with unguarded():
            having = [p.index for p in parallel.params if p.parameter.grad is not None]
        own = [settings, list(joining.zeroed.items()), having]
    answer = replay.meet("leaving fc.join", own, flag=outlasted)
    settings, zeroed, having = answer.value
    with unguarded(), torch.no_grad():
        alike = [p for p in parallel.params if p.shard is None and p.placement != "local"]
        if outlasted:
            for index, set_to_none in zeroed:
                stepper.scattered.zero([parallel.params[index]], set_to_none)
            for optimizer, numbers in zip(parallel.optimizers, settings):
                _set_numbers(optimizer, numbers)
        parallel.buffers.share(answer.source)
        parallel.buffers.restart()
        if answer.flagged:
            graded = [param for param in alike if param.index in set(having)]
            for param in alike if outlasted else ():
                param.parameter.grad = wholes.empty(param) if param in graded else None
            tensors = [p.parameter for p in alike] + [p.parameter.grad for p in graded]
            broadcast(replay, tensors, answer.source)  # type: ignore[arg-type]
            parallel.share_optimizer_state(answer.source)
            parallel.agreement.steps = parallel.agreement.passes = parallel.runner.trace = 0
            if parallel.runner.recorder is not None:
                parallel.restart()


def _set_numbers(optimizer: torch.optim.Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, numbers in zip(optimizer.param_groups, settings):
        for key, value in numbers.items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].fill_(value)
            else:
                group[key] = tuple(value) if isinstance(group.get(key), tuple) else value


def release(parallel: Parallel, state_on_cpu: bool) -> None:
    """After a failure it needs no other rank, unless there are shards to gather.

    It then refuses a model that may hold half a step, and leaves that as it is.
    """
    session, failed = parallel.session, False
    if parallel.runner.joining.active:
        raise InputError("fc.release: expected a call after the block of fc.join, not inside it")
    try:
        parallel.synchronize()
        parallel.buffers.take_snapshot()
        parallel.agreement.check(wait=True)
        parallel.replay.meet("fc.release")
    except FusedCommError:
        if session.failure is None and session.stopped is None:
            raise
        failed = True
    with unguarded(), torch.no_grad():
        sharded = [param for param in parallel.params if param.shard is not None]
        doubt = parallel.pending.undo.in_doubt if failed else None
        if failed and sharded:
            session = _reunite(parallel, doubt)
        elif doubt is not None:
            raise _half_a_step(f"{doubt} on this rank")
        parallel.make_whole(sharded, state_on_cpu=state_on_cpu)
        if sharded and isinstance(last := parallel.shards.replay.last, Ticket):
            last.wait_complete()
        parallel.close(in_doubt=failed)
    for each in {session, parallel.session}:
        with contextlib.suppress(
            FusedCommError
        ):  # A peer may have gone since; we have all of ours.
            each.close()


def _half_a_step(doubt: str) -> FusedCommError:
    return FusedCommError(
        f"fc.release: {doubt}, so the weights may not be those of a whole step. {_ADVICE}"
    )


def _reunite(parallel: Parallel, doubt: str | None) -> Session:
    """New connections, over which the shards can be gathered if every rank is still there."""
    old = parallel.session
    if any(param.state is ARRIVING and param.shard is not None for param in parallel.params):
        raise FusedCommError(
            f"fc.release: the weights were being gathered when the ranks stopped. {_ADVICE}"
        )
    try:
        session = Session(old.peers, min(old.timeout, _REUNION_SECONDS), [], what="call fc.release")
    except FusedCommError as error:
        raise FusedCommError(
            f"fc.release needs the shards of every rank, but {error}. {_ADVICE}"
        ) from error
    parallel.shards.replay = replay = Replay(session)
    session.start(replay)
    nodes.lay_shards(session, parallel.device, parallel.options.shard_ranks)
    last = parallel.replay.last
    if isinstance(last, Ticket) and old.peers.uses_nccl(parallel.device) and not last.complete:
        doubt = doubt or "the GPU has run on behind a transfer that never arrived"
    doubts = replay.meet(f"fc.release after {parallel.agreement.steps} steps", doubt, gather=True)
    if found := [f"{each} on rank {rank}" for rank, each in zip(old.ranks, doubts.value) if each]:
        parallel.shards.replay = parallel.replay
        with contextlib.suppress(FusedCommError):
            session.close()
        raise _half_a_step(found[0])
    return session
