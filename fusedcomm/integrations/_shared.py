"""What the integrations have in common: options, whole state, evaluation and the end."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from ..checkpoint import state, steps
from ..errors import FusedCommError, InputError
from ..optimizers import Optimizer
from ..planning.placement import nearest
from ..training import api, attach, scopes
from ..training.state import TrainingState, behind, has_memory
from ..units import parse_timeout

KEEP = "keep_sharded"
KEYS = (*list(inspect.signature(api.parallelize).parameters)[2:], KEEP)
_DDP_CONFLICTS = (
    "ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period",
    "mixed_precision", "delay_all_reduce_named_params", "param_to_hook_all_reduce", "device_mesh",
)  # fmt: skip
_filled: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def checked(options: object, what: str = "fusedcomm") -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise InputError(f"{what}: expected a dict of fc.parallelize's keywords, got {options!r}")
    for key in options:
        if key not in KEYS:
            raise InputError(f"{what}: fc.parallelize has no {key!r}{nearest(key, KEYS)}")
    return dict(options)


def refuse(conflicts: Mapping[str, object]) -> None:
    """By name, the values of settings that must be off."""
    if names := [name for name, value in conflicts.items() if value]:
        raise InputError(
            f"{' and '.join(names)} cannot be used with fusedcomm, which takes the place of DDP, "
            "FSDP and DeepSpeed. For sharding pass shard=, and for compression wire_dtype=."
        )


def asks_for_shards(options: Mapping[str, Any], besides: str = "none") -> bool:
    shard = options.get("shard", "none")
    modes = shard.values() if isinstance(shard, Mapping) else [shard]
    return any(mode not in ("none", "local", besides) for mode in modes)


def on_meta(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def is_hollow(model: nn.Module) -> bool:
    """Whether some parameters have no memory until it is parallelized, and so cannot be moved."""
    return not all(map(has_memory, model.parameters()))


def without_shards(options: Mapping[str, Any]) -> dict[str, Any]:
    """What applies to a model with no optimizer."""
    kept = (
        "timeout",
        "group",
        "mesh",
        "broadcast_buffers",
        "forward_sync_buffers",
        "wire_dtype",
        "drift",
    )
    plain = {key: value for key, value in options.items() if key in kept}
    if isinstance(shard := options.get("shard"), Mapping):
        plain["shard"] = {name: mode if mode == "local" else "none" for name, mode in shard.items()}
    elif shard == "local":
        plain["shard"] = shard
    return plain


def note_filled(model: nn.Module) -> None:
    """It has been trained or resumed. The options still have `init`, which would undo that."""
    _filled.update(each for each in model.modules() if list(each.parameters(recurse=False)))


def move_what_is_real(model: nn.Module, device: torch.device) -> None:
    """`model.to(device)` for a model that `is_hollow`."""
    for tensor in (*model.parameters(), *model.buffers()):
        if has_memory(tensor):
            tensor.data = tensor.data.to(device)


class Trained:
    """A model that a framework has had parallelized. It lasts as long as that does."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        options: Mapping[str, Any],
        members: dict[nn.Module, dict[str, Any]] | None = None,
    ) -> None:
        options = dict(options)
        self.keeps_shards = bool(options.pop(KEEP, is_hollow(model)))
        if not on_meta(model) and any(each in _filled for each in model.modules()):
            options.pop("init", None)
        api.parallelize(model, optimizers or None, **options)
        if optimizers:
            note_filled(model)
        self.training: TrainingState = api.training_state(model)
        self._ids = {id(param.parameter) for param in self.training.params}
        # A model that is compiled by regions is a copy, which knows the user's only by this name.
        both = (model, vars(model).get("_orig_mod", model))
        generators = {
            m: None for each in both for m in each.modules() if hasattr(type(m), "generate")
        }
        for module in generators if self.freed else ():
            self.override(module, "generate", self._generate)
        self.members = members or {}
        """The models in it that the framework was given, with the options for each."""
        self.released = False
        self.training.on_close(self._closed)

    @property
    def freed(self) -> bool:
        """Whether some weights are only in shards just now."""
        return any(param.is_freed for param in self.training.params)

    @property
    def indirect(self) -> bool:
        """Whether some weights are only in shards, or in parts on a mesh."""
        return self.freed or self.training.has_splits

    def owns(self, parameter: nn.Parameter) -> bool:
        return id(behind(parameter)) in self._ids

    def has(self, module: nn.Module) -> bool:
        return any(map(self.owns, module.parameters()))

    def companions(self, model: nn.Module) -> dict[nn.Module, dict[str, Any]]:
        """The `members` that train parameters which this model lacks."""
        own = set(map(id, model.parameters()))
        return {
            member: options
            for member, options in self.members.items()
            if any(each.requires_grad and id(each) not in own for each in member.parameters())
        }

    def override(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """Until the release, that method of this one object is `wrapper(original, ...)`."""
        self.training.on_close(attach.override(owner, method, wrapper))

    def serve(self, owner: object, method: str) -> None:
        """That method gets the weights which it reads or writes. All ranks have to call it."""
        self.override(owner, method, self.on_demand)

    def on_demand(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with scopes.gathered_on_demand(self.training):
            return function(*args, **kwargs)

    def whole(self) -> contextlib.AbstractContextManager[None]:
        """Within it, unless the shards are kept, ranks may run the model unequally often."""
        if self.keeps_shards or not self.freed:
            return contextlib.nullcontext()
        return scopes.gathered(self.training, self.training.params, read_only=True)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """As `whole`, but the program's hooks may edit the weights. Each rank's own part counts."""
        sharded = [param for param in self.training.params if param.is_freed]
        with self.whole(), scopes.keeping_own_edits(self.training, sharded):
            yield

    def weights(self, module: nn.Module, keep: bool = True) -> dict[str, Any]:
        """The whole state dict of the model or a part. If `indirect`, all ranks call it."""
        state.begin_reading(self.training, "gathering the weights to save them", self.indirect)
        if not self.indirect:
            return module.state_dict()
        return state.whole_weights(self.training, module, keep)

    @contextlib.contextmanager
    def saving(self, keep: bool) -> Iterator[None]:
        """Within it, on the ranks that `keep` them, the model has its weights. All ranks enter."""
        state.begin_reading(self.training, "gathering the weights to save them", together=True)
        with scopes.on_host(self.training, keep):
            steps.check_no_abort(self.training)
            yield

    @property
    def spread(self) -> list[Optimizer]:
        """The optimizers whose state no rank has whole."""
        training = self.training
        return training.optimizers if training.has_splits else training.sharded_optimizers

    def optimizer_state(self, optimizer: Optimizer, keep: bool) -> dict[str, Any]:
        """Whole. If it is `spread`, all ranks call it."""
        sharded = optimizer in self.spread
        state.begin_reading(self.training, "gathering an optimizer's state to save it", sharded)
        if not sharded:
            return optimizer.state_dict()
        return state.whole_optimizer_state(self.training, optimizer, keep)

    def load_weights(self, module: nn.Module, weights: Mapping[str, Any], strict: bool) -> Any:
        """As `module.load_state_dict`, but each rank only cuts its shards."""
        self.training.synchronize()
        if not self.indirect:
            result = module.load_state_dict(weights, strict=strict)
            self.loaded()
            return result
        own, rest = module.state_dict(keep_vars=True), dict(weights)
        cuts = {
            n: p for n, value in own.items() if n in rest and (p := self.training.indirect(value))
        }
        found = {id(own[name]) for name in rest if name in own}  # A tied tensor needs one name.
        missing = [name for name, value in own.items() if id(value) not in found]
        extra = [name for name in rest if name not in own]
        misshapen = [name for name, param in cuts.items() if rest[name].shape != param.whole_shape]
        if misshapen or (strict and (missing or extra)):
            raise InputError(
                f"the checkpoint is for another model. Missing: {missing}. Extra: {extra}. "
                f"Misshapen: {misshapen}."
            )
        for name, param in cuts.items():
            self.training.fill(param, rest.pop(name))
        module.load_state_dict(rest, strict=False)
        self.loaded()
        return missing, extra

    def loaded(self) -> None:
        """The framework has replaced the weights."""
        self.training.weights_replaced()
        note_filled(self.training.model)

    def finish(self) -> None:
        """Training is over. All ranks call it."""
        if self.released:
            return
        if self.keeps_shards and self.training.has_shards:
            return api.synchronize(self.training.model)
        self.release(state_on_cpu=True)

    def release(self, state_on_cpu: bool = False) -> None:
        """A sharded optimizer's whole state may fit only in host memory."""
        api.take_down(self.training, state_on_cpu)

    def suspend(self) -> None:
        """Release it in order to parallelize it again. Shards that are kept are handed over."""
        api.take_down(self.training, state_on_cpu=True, keep_shards=self.keeps_shards)

    def abandon(self, error: BaseException) -> None:
        """Training has raised on this rank. The others hear why, and none is waited for."""
        if self.released:
            return
        cause = self.training.session.failure
        if cause is not None and not isinstance(error, FusedCommError):
            error.add_note(f"fusedcomm: {cause}")  # The framework's own collective names no rank.
        self.training.session.fail(error)
        if self.training.has_shards:
            return
        try:
            self.release()
        except FusedCommError as refusal:  # As under DDP, the error comes with a plain model.
            error.add_note(f"fusedcomm: {refusal}")
            self.training.clear_doubt()
            self.release()

    def _closed(self) -> None:
        self.released = True

    def _generate(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.keeps_shards and self.freed and _takes_synced_gpus(own):
            kwargs["synced_gpus"] = True  # A rank that has finished runs on with the others.
        with self.whole():
            return own(*args, **kwargs)


def _takes_synced_gpus(generate: Callable[..., Any]) -> bool:
    return "synced_gpus" in inspect.signature(generate).parameters


def strategy_keywords(
    strategy: type, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for a DDPStrategy of Lightning, and those for us. What only tunes DDP is left out."""
    known = set(inspect.signature(strategy).parameters) - {"kwargs"}
    conflicts = {name: keywords.get(name) is not None for name in _DDP_CONFLICTS}
    refuse(conflicts | {"init_sync=False": not keywords.get("init_sync", True)})
    foreign = known | set(inspect.signature(nn.parallel.DistributedDataParallel).parameters)
    ours = {key: value for key, value in keywords.items() if key in KEYS or key not in foreign}
    ours = checked(ours, "FusedCommStrategy")
    if keywords.get("process_group") is not None:
        ours.setdefault("group", keywords["process_group"])
    theirs = {key: value for key, value in keywords.items() if key in known}
    if theirs.get("timeout") is not None:
        theirs["timeout"] = timedelta(seconds=parse_timeout(theirs["timeout"], "timeout"))
    return theirs, ours


@contextlib.contextmanager
def answering(owner: object, method: str, function: Callable[..., Any]) -> Iterator[None]:
    """Within it, a method of this one object is `function`."""
    own = vars(owner)
    before = {method: own[method]} if method in own else {}
    own[method] = function
    try:
        yield
    finally:
        del own[method]
        own.update(before)
