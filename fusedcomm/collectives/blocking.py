"""The blocking collectives: fc.all_reduce, fc.broadcast and fc.average_gradients.

Note [First use]
Comparing arguments makes the hosts wait for each other, which would stall a GPU in every step. So
on NCCL a call is compared only when it is new: when its arguments have not yet followed those of
the call before. Ranks that agree have the same history, and find the same calls new. A rank that
departs from it launches nothing, so no buffers of different sizes are reduced together.
"""

import functools
import hashlib
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..buffers import checks
from ..buffers.checks import Keys, Tensors
from ..buffers.overlap import overlapping_pairs
from ..codecs import registry
from ..errors import InputError, MismatchError
from ..transport import streams
from ..transport.backends.select import backend_for, device_for_notes, gather_json, has_gloo
from ..transport.collective import Backend, Collective, Op, op_flaw, op_name
from ..transport.control.detector import detector_of
from ..transport.peers import Group, Peers, first_difference
from ..transport.routes import StagedBackend
from ..units import parse_bytes
from .buckets import Bucket, Traits, all_reduce_buckets, broadcast_buckets, plan_buckets

_LISTS_KEPT = 16
# Lists that passed the checks, newest first. Replaced whole, so that threads need no lock.
_passed: list[tuple[Callable[..., bool], Traits]] = []
_SUCCESSIONS_KEPT = 4096


class _History:
    """Which calls have followed which on one group. See Note [First use]."""

    def __init__(self) -> None:
        self.last: int | None = None
        self._seen: set[tuple[int | None, int]] = set()

    def is_new(self, digest: int) -> bool:
        return digest != self.last and (self.last, digest) not in self._seen

    def add(self, digest: int) -> None:
        if len(self._seen) >= _SUCCESSIONS_KEPT:
            self._seen.clear()
        self._seen.add((self.last, digest))
        self.last = digest


_histories: "weakref.WeakKeyDictionary[object, _History]" = weakref.WeakKeyDictionary()


class _Call(NamedTuple):
    """A call whose arguments are good, on this rank and, if they were compared, on the others."""

    tensors: list[torch.Tensor]
    buckets: list[Bucket]
    backends: dict[torch.device, Backend]
    root: int
    compared: bool


def all_reduce(
    tensors: Tensors,
    op: Op = "sum",
    *,
    group: Group = None,
    bucket_bytes: int | str | None = None,
    check: bool | None = None,
    wire_dtype: torch.dtype | None = None,
) -> None:
    """Reduce every tensor across the ranks, in place and in its own dtype.

    Extra memory is a few buckets of `bucket_bytes`. With `check`, the ranks first compare their
    arguments, and all raise if they differ. By default they do so in every call, but on NCCL only
    in one that is new. `wire_dtype=torch.int8` sends a sum or an average of floats in a byte for
    each element, which is about 1% off, and `torch.int4` in half a byte, 12% off.
    """
    peers = Peers.of(group)
    with detector_of(peers).call("fc.all_reduce"):
        call = _prepare(peers, tensors, bucket_bytes, check, op=op, wire_dtype=wire_dtype)
        all_reduce_buckets(call.buckets, call.tensors, call.backends)


def broadcast(
    tensors: Tensors,
    src: int = 0,
    *,
    group: Group = None,
    bucket_bytes: int | str | None = None,
    check: bool | None = None,
) -> None:
    """Give every rank the values of global rank `src`, in place. Options are as in `all_reduce`."""
    peers = Peers.of(group)
    with detector_of(peers).call("fc.broadcast"):
        call = _prepare(peers, tensors, bucket_bytes, check, src=src)
        is_source = call.root == peers.rank
        broadcast_buckets(call.buckets, call.tensors, call.backends, call.root, is_source)


def average_gradients(
    parameters: Tensors,
    *,
    group: Group = None,
    bucket_bytes: int | str | None = None,
    check: bool | None = None,
    wire_dtype: torch.dtype | None = None,
) -> None:
    """Replace each parameter's `.grad` by its average over the ranks.

    As with DDP, a gradient that only some ranks have counts as zero on the others, and one that no
    rank has stays None. Options are as in `all_reduce`.
    """
    peers = Peers.of(group)
    with detector_of(peers).call("fc.average_gradients"):
        call = _prepare(
            peers, parameters, bucket_bytes, check, op="avg", gradients=True, wire_dtype=wire_dtype
        )
        if not call.tensors:
            return
        owners = call.tensors
        for owner in _used_elsewhere(peers, call):
            owner.grad = torch.zeros_like(owner, dtype=_grad_dtype(owner))
        gradients = [owner.grad for owner in owners]
        _separate(owners, gradients)
        all_reduce_buckets(call.buckets, gradients, call.backends)


def _used_elsewhere(peers: Peers, call: _Call) -> list[torch.Tensor]:
    """The parameters that have no gradient on this rank, but have one on another.

    Whether `.grad` stays None must be known on return, so a rank that lacks one waits for its GPU,
    once. Where the hosts meet anyway, the flags go between them, and none waits for a GPU.
    """
    if peers.world == 1:
        return []
    owners, device = call.tensors, call.tensors[0].device
    if has_gloo(peers) and (call.compared or not peers.uses_nccl(device)):
        device = torch.device("cpu")
    own = [owner.grad is not None for owner in owners]
    if complete := all(own):
        flags = torch.ones(len(own), dtype=torch.uint8, device=device)
    else:
        flags = streams.upload(torch.tensor(own, dtype=torch.uint8, device="cpu"), device)
    backend_for(peers, device).start(Collective("all_reduce", flags, op="max"))()
    if complete:
        return []
    return [owner for owner, here, used in zip(owners, own, flags.tolist()) if used and not here]


def _grad_dtype(parameter: torch.Tensor) -> torch.dtype:
    if parameter.grad is not None:
        return parameter.grad.dtype
    return (
        getattr(parameter, "grad_dtype", None) if parameter.is_leaf else None
    ) or parameter.dtype


def _separate(owners: list[torch.Tensor], gradients: list[torch.Tensor | None]) -> None:
    """Give its own memory to a gradient that shares another's, or it would be averaged twice."""
    present = [index for index, gradient in enumerate(gradients) if gradient is not None]
    dense = [gradient for gradient in gradients if gradient is not None]
    for shared in {present[second] for _, second in overlapping_pairs(dense)}:
        gradients[shared] = owners[shared].grad = dense[present.index(shared)].clone()


def _prepare(
    peers: Peers,
    tensors: Tensors,
    bucket_bytes: int | str | None,
    check: bool | None,
    *,
    op: Op = "sum",
    src: int | None = None,
    gradients: bool = False,
    wire_dtype: torch.dtype | None = None,
) -> _Call:
    given, keys = checks.as_list(tensors)
    first = next((item.device for item in given if isinstance(item, torch.Tensor)), None)
    history = None
    if check is None and peers.world > 1:
        check = not peers.uses_nccl(first or peers.main_device())
        if not check and not streams.capturing():
            history = _histories.setdefault(peers.group, _History())
    check = bool(check) and peers.world > 1
    call = "average_gradients" if gradients else "all_reduce" if src is None else "broadcast"
    try:
        name = op_name(op)
        root = 0 if src is None else peers.from_global(src, "src")
        size = None if bucket_bytes is None else parse_bytes(bucket_bytes, "bucket_bytes")
        if size == 0:
            raise InputError("bucket_bytes: expected a positive size, got 0")
        items, traits = (_trained if gradients else _distinct)(given, keys, name)
        codec = registry.find(wire_dtype)
        for index, (_, dtype, _) in enumerate(traits) if wire_dtype else ():
            if problem := codec.refusal(name, dtype):
                at = next(at for at, each in enumerate(given) if each is items[index])
                raise InputError(f"{checks.label(at, keys)}: {problem}")
        if streams.capturing():
            _check_capture(peers, f"fc.{call}", items, check, gradients)
        buckets = plan_buckets(traits, size, codec, name, peers.rank, peers.world)
        backends: dict[torch.device, Backend] = {
            device: StagedBackend(backend_for(peers, device))
            for device in {each[2] for each in traits}
        }
    except InputError as error:
        compared = check or (history is not None and history.last is None)
        if compared and (has_gloo(peers) or not streams.capturing()):
            _compare(peers, (), (), refusal=str(error))
        raise
    settings = ("the call", call), ("op", name), ("src", src), ("bucket_bytes", size)
    terms = *settings, ("wire_dtype", wire_dtype)
    if check:
        _compare(peers, terms, traits)
    elif history is not None:
        if history.is_new(digest := _describe(terms, traits)[1]):
            _compare(peers, terms, traits)
        history.add(digest)
    return _Call(items, buckets, backends, root, check)


def _check_capture(
    peers: Peers, call: str, items: list[torch.Tensor], check: bool, gradients: bool
) -> None:
    """A replay repeats what the GPU did, and nothing that the host did."""
    devices = {item.device for item in items}
    if any(each.type != "cuda" for each in devices):
        streams.refuse_capture(call, "a replay would leave out its tensors on the CPU")
    if peers.world == 1:
        return
    if not all(map(peers.uses_nccl, devices)):
        streams.refuse_capture(call, "gloo works on the host; use a group with NCCL")
    if check:
        streams.refuse_capture(call, "with check=True, the hosts compare the arguments")
    if gradients and any(item.grad is None for item in items):
        why = "a parameter has no gradient, so the host must ask the other ranks; leave it out"
        streams.refuse_capture(call, why)
    if devices and not peers.connected():
        why = "NCCL has yet to connect; make the same call once before the capture"
        streams.refuse_capture(call, why)


def _distinct(items: list[torch.Tensor], keys: Keys, op: str) -> tuple[list[torch.Tensor], Traits]:
    """The checked tensors, each once."""
    global _passed
    traits = next((traits for matches, traits in _passed if matches(*items)), None)
    if traits is None:
        checks.check_each(items, keys, written=True)
        traits = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in items)
        _passed = [(checks.matcher(items), traits), *_passed[: _LISTS_KEPT - 1]]
    elif 0 in map(torch.Tensor.data_ptr, items):
        checks.check_each(items, keys, written=True)
    if any(op_flaw(op, dtype) for dtype in {each[1] for each in traits}):
        for index, (_, dtype, _) in enumerate(traits):
            if problem := op_flaw(op, dtype):
                raise InputError(f"{checks.label(index, keys)}: {problem}")
    distinct = checks.without_repeats(items, keys)
    if distinct is not items:
        traits = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in distinct)
    return distinct, traits


def _trained(items: list[torch.Tensor], keys: Keys, op: str) -> tuple[list[torch.Tensor], Traits]:
    """The parameters that can have a gradient, each once, and what their gradients are like."""
    owners = {}
    for index, parameter in enumerate(items):
        if not isinstance(parameter, torch.Tensor):
            problem = checks.flaw(parameter, written=False)
            raise InputError(f"{checks.label(index, keys)}: {problem}")
        gradient = parameter.grad
        if gradient is None and not parameter.requires_grad:
            continue
        if gradient is not None and (
            problem := checks.flaw(gradient, written=True) or op_flaw(op, gradient.dtype)
        ):
            raise InputError(f"the gradient of {checks.label(index, keys)}: {problem}")
        owners[id(parameter)] = parameter
    if not items:
        raise InputError("expected parameters, got none; was a generator used up earlier?")
    trained = list(owners.values())
    return trained, tuple((each.shape, _grad_dtype(each), each.device) for each in trained)


def _compare(
    peers: Peers,
    settings: tuple[tuple[str, object], ...],
    traits: Traits,
    refusal: str | None = None,
) -> None:
    """Raise on every rank but a refusing one, unless all have the same arguments."""
    described, digest = _describe(settings, traits)
    device = device_for_notes(peers)
    own = torch.tensor([digest if refusal is None else -1], device=device)
    digests = torch.empty(peers.world, 1, dtype=own.dtype, device=device)
    backend_for(peers, device).start(Collective("all_gather", own, digests))()
    if refusal is None and digests.flatten().tolist() == [digest] * peers.world:
        return
    everyone = gather_json(peers, [refusal, described])
    if refusal is not None:
        return
    ranks = peers.global_ranks()
    for rank, (problem, _) in zip(ranks, everyone):
        if problem is not None:
            raise MismatchError(f"rank {rank} was given bad input: {problem}")
    difference = first_difference([list(map(tuple, each)) for _, each in everyone], ranks)
    raise MismatchError(f"the ranks differ: {difference}")


@functools.lru_cache(maxsize=_LISTS_KEPT)
def _describe(
    settings: tuple[tuple[str, object], ...], traits: Traits
) -> tuple[list[tuple[str, str]], int]:
    described = [(subject, str(value)) for subject, value in settings] + [
        (f"tensor {index}", describe_tensor(shape, dtype, device.type))
        for index, (shape, dtype, device) in enumerate(traits)
    ]
    digest = hashlib.blake2b(repr(described).encode(), digest_size=7).digest()
    return described, int.from_bytes(digest)


def describe_tensor(shape: torch.Size, dtype: torch.dtype, device_type: str) -> str:
    return f"{shape.numel()} elements (shape {tuple(shape)}, {dtype}, {device_type})"
