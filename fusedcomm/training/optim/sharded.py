"""Points the user's optimizer at shards, and shards and unshards its state."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ... import _torch
from ...errors import FusedCommError, InputError
from ...optimizers import is_per_element, state_of, tensors_of
from ..comm.sharing import share
from ..params import unsharded
from ..params.param import Param
from ..params.shards import Shards
from ..schedule.recorder import Recorder
from . import record, rules
from .owners import Owners, deal
from .partial_state import PartialStateDict

Optimizer = torch.optim.Optimizer
_MARK, _OWNERS = "fusedcomm_shard", "fusedcomm_owners"


def _is_misordered(value: torch.Tensor, param: Param) -> bool:
    """A subclass, such as quantized state, has a layout of its own."""
    return type(value) is torch.Tensor and value.stride() != param.strides


class ForeignState(defaultdict[Any, Any]):
    """An `optimizer.state` whose keys are not the model's parameters, which torch would expect."""

    def __bool__(self) -> bool:
        if _torch.asked_by_torch_state_dict():
            raise FusedCommError(
                "torch's get_state_dict and set_state_dict do not know fusedcomm's shards, or its "
                "parts of DTensors. Use fc.state_dict and fc.load_state_dict, or "
                "fc.save_checkpoint and fc.load_checkpoint."
            )
        return len(self) > 0

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()


class _State(ForeignState):
    """`optimizer.state`, whose keys are shards. A parameter's may be replaced, but not read."""

    replaced: dict[int, Param]
    cut: Callable[[Param, dict[str, Any]], dict[str, Any]]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._own(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        param = self.replaced.get(id(key))
        super().__setitem__(self._own(key), value if param is None else self.cut(param, value))

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(self._own(key))

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(self._own(key), *default)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def _own(self, key: object) -> object:
        param = self.replaced.get(id(key))
        return key if param is None else param.shard

    def __missing__(self, key: Any) -> Any:
        if (param := self.replaced.get(id(key))) is not None:
            raise FusedCommError(
                f"optimizer.state was asked for {param.name!r}, but its keys are the shards in "
                "optimizer.param_groups; fc.state_dict gives the whole state"
            )
        return super().__missing__(key)


class ShardedOptimizer:
    """Keeps the shards in an optimizer's groups, in place of those parameters that have one."""

    def __init__(
        self,
        optimizer: Optimizer,
        params: list[Param],
        shards: Shards,
        place: list[int],
        watch: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> None:
        """`place` is [rank, world]. `watch` is given each partial state dict for the program."""
        self.optimizer, self._watch = optimizer, watch
        self.mode: str | None = None
        """Which of its `train` and `eval` was called last, if that is known."""
        self.members: list[Param | None] = []
        """By the numbers in a state dict. None stands for a parameter that is not sharded."""
        self.owners: dict[Param, int] = {}
        """Which rank has each member's state, whole. Empty if the state is in flat shards."""
        self._stepping: Owners | None = None
        self._loading: dict[Param, int] | None = None  # The owners of a state that is being loaded.
        self._params, self._shards, self._place = params, shards, place
        self._replaced: dict[int, Param] = {}
        self._known: list[int] = []
        self._asking = self._accepted = False
        self._hooks = [
            optimizer.register_state_dict_post_hook(self._mark),
            optimizer.register_load_state_dict_pre_hook(self._accept),
            optimizer.register_load_state_dict_post_hook(self._loaded),
        ]
        self.convert(tried=True)

    def convert(self, tried: bool = False) -> None:
        """Call it whenever the groups or the shards may have changed."""
        optimizer = self.optimizer
        sharded = {id(p.parameter): p for p in self._params if p.shard is not None}
        by_shard = {id(param.shard): param for param in sharded.values()}
        if not tried:
            rules.check(optimizer, sharded.keys())
        seen = {by_shard.get(id(each)) for each in tensors_of(optimizer)}
        for added in filter(None, (sharded.get(id(each)) for each in tensors_of(optimizer))):
            if added in seen:
                raise InputError(f"{added.name!r} is in more than one parameter group")
        if record.record_of(optimizer).has_owners:
            found = (by_shard.get(id(e)) or sharded.get(id(e)) for e in tensors_of(optimizer))
            self.owners |= deal(list(filter(None, found)), self._place[1], self.owners)
        for group in optimizer.param_groups:
            for position, parameter in enumerate(group["params"]):
                if (param := sharded.get(id(parameter))) is None or param.shard is None:
                    continue
                if id(parameter) not in self._replaced and parameter in optimizer.state:
                    if state := self.own_part(param, optimizer.state[parameter]):
                        optimizer.state[param.shard] = state
                    del optimizer.state[parameter]
                group["params"][position] = param.shard
        self.members = [by_shard.get(id(each)) for each in tensors_of(optimizer)]
        self._known = list(map(id, tensors_of(optimizer)))
        self._replaced = {id(param.parameter): param for param in filter(None, self.members)}
        self._stepping = None
        self._watch_state()

    def stepping(
        self, original: Callable[..., Any], recorder: Recorder
    ) -> contextlib.AbstractContextManager[None]:
        """Around each step of the optimizer."""
        if not self.owners:
            return contextlib.nullcontext()
        if self._stepping is None:
            with _torch.no_torch_function():
                ranks = {param: self.owners[param] for param in filter(None, self.members)}
                self._stepping = Owners(self.optimizer, self._shards, ranks)
        return self._stepping.stepping(original, recorder)

    def note_mode(self, name: str) -> None:
        self.mode = name

    def refresh(self) -> None:
        """The program may have edited the groups by hand, or replaced the state."""
        state = state_of(self.optimizer)
        if self._known != list(map(id, tensors_of(self.optimizer))):
            self.convert()
        elif type(state) is not _State and self._replaced:
            for param in filter(None, self.members):
                if param.parameter in state:
                    state[param.shard] = self.own_part(param, state.pop(param.parameter))
            self._watch_state()

    def restore(self, param: Param, on_cpu: bool) -> None:
        """Put the parameter and all its state in place of its shard. Call it after a barrier."""
        assert param.shard is not None
        state = self.optimizer.state
        whole = self.whole_state(param, state.get(param.shard, {}))
        if on_cpu and param not in self.owners and param.twin is None:  # `own_part` brings it back.
            whole |= {k: v.cpu() for k, v in whole.items() if is_per_element(k, v, param.shape)}
        self._replaced.pop(id(param.parameter), None)
        self.owners.pop(param, None)
        for group in self.optimizer.param_groups:
            group["params"][:] = [
                param.parameter if p is param.shard else p for p in group["params"]
            ]
        state.pop(param.shard, None)
        if whole:
            state[param.parameter] = whole

    def whole_state(self, param: Param, own: dict[str, Any]) -> dict[str, Any]:
        """All ranks call it, each with its own part."""
        assert param.shard is not None
        if param in self.owners:
            what = f"the optimizer's state for {param.name!r}"
            return dict(share(self._shards.queue, param.device, own, self.owners[param], what))
        shape = param.shard.shape
        joined = {
            key: self._shards.unshard(param, own[key])
            for key in sorted(own, key=str)
            if is_per_element(key, own[key], shape)
        }
        return own | joined

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._replaced = {}
        self._watch_state()

    def check_step(self) -> None:
        """Refuse what would act on the model under DDP, but acts on shards, or on nothing, here."""
        if _torch.has_step_hooks(self.optimizer):
            raise FusedCommError(
                "the step hooks of a sharded optimizer would see only this rank's shards: do their "
                "work before or after optimizer.step()"
            )
        for param in self._replaced.values():
            if param.shard is not None and param.shard.requires_grad != param.trainable:
                raise FusedCommError(
                    f"requires_grad was changed on the shard of {param.name!r}, where it does "
                    "nothing: change it through model.parameters()"
                )
            if param.parameter.grad is not None:
                raise FusedCommError(
                    f"the gradient of {param.name!r} has not been reduced: run the last backward "
                    "before step() outside no_sync()"
                )

    def _watch_state(self) -> None:
        state = state_of(self.optimizer)
        if self._replaced:
            state = state if type(state) is _State else _State(dict, state)
            state.replaced, state.cut = self._replaced, self.own_part
        elif type(state) is _State:
            state = state.copy()
        vars(self.optimizer)["state"] = state

    def own_state_dict(self) -> dict[str, Any]:
        """A member whose state is with another owner has an empty entry."""
        self.refresh()
        self._asking = True
        try:
            saved = self.optimizer.state_dict()
        finally:
            self._asking = False
        return {**saved, "state": {number: {} for number in self._numbered()} | saved["state"]}

    def own_part(self, param: Param, state: dict[str, Any]) -> dict[str, Any]:
        """What this rank keeps of a parameter's whole state."""
        cut, owner = {}, self.owners.get(param)
        for key, value in state.items():
            if is_per_element(key, value, param.shape):
                if value.is_meta:
                    raise InputError(
                        f"the optimizer made its state for {param.name!r} on the meta device; use "
                        "one that makes its state in the first step"
                    )
                if owner is None:
                    value = self._shards.cut(param, value)
                elif owner == self._place[0] and _is_misordered(value, param):
                    value = unsharded.empty(param, value.dtype).copy_(value)  # For a fused step.
            elif isinstance(value, torch.Tensor) and value.dim() and owner is None:
                raise InputError(
                    f"state {key!r} of {param.name!r}: expected shape {tuple(param.shape)}, "
                    f"got {tuple(value.shape)}"
                )
            cut[key] = value
        return cut if owner in (None, self._place[0]) else {}

    def _numbered(self) -> dict[int, int]:
        """The owners, by the numbers in a state dict."""
        return {at: self.owners[p] for at, p in enumerate(self.members) if p and p in self.owners}

    def _mark(self, _: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        if not self._replaced or self._asking:
            return state
        warnings.warn(
            "fusedcomm: optimizer.state_dict() has only this rank's shards. Save it on every "
            "rank, or use fc.state_dict or fc.save_checkpoint.",
            stacklevel=3,
        )
        return self._watch(self.as_own(state))

    def load_state_dict(
        self, original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """In place of the optimizer's own, which may run no hooks, as bitsandbytes' does not."""
        if isinstance(state_dict, PartialStateDict):  # Loading it back is no save.
            state_dict = dict(dict.items(state_dict))
        if not (isinstance(state_dict, Mapping) and state_dict.keys() >= {"state", "param_groups"}):
            return original(state_dict, *args, **kwargs)
        accepted = self._accept(self.optimizer, dict(state_dict))
        self._accepted = True
        try:
            result = original(accepted, *args, **kwargs)
        finally:
            self._accepted = False
        self._loaded(self.optimizer)
        return result

    def _accept(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Whole state is cut. Another rank's shards have the right shapes, and must be refused."""
        if self._accepted:
            return saved
        self.refresh()
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        params = {number: param for number, param in zip(numbers, self.members) if param}
        self._loading = owners = self._owners_of(saved, params) if _MARK in saved else None
        whole, state = owners is None or (owners and owners == self.owners), {}
        for number, own in saved["state"].items():
            param = params.get(number)
            if param is not None and whole:
                own = self.own_part(param, own)
            if own or param is None:
                state[number] = own
        return {**saved, "state": state}

    def _owners_of(self, saved: dict[str, Any], params: dict[int, Param]) -> dict[Param, int]:
        """Every rank loads its own part, so all go over to the owners that those were saved by."""
        if list(saved[_MARK]) != self._place:
            raise InputError(
                "this optimizer state has the shards of rank {} of {}, but here is rank {} of "
                "{}. Save with fc.state_dict or fc.save_checkpoint.".format(
                    *saved[_MARK], *self._place
                )
            )
        owners = saved.get(_OWNERS, {})
        if owners and owners.keys() != params.keys():
            raise InputError(
                "this optimizer state is from a model with other sharded parameters. Save with "
                "fc.state_dict or fc.save_checkpoint."
            )
        if self.owners and not owners:
            rules.check_flat(self.optimizer, {id(p.shard): p.parameter for p in self.owners})
        return {params[number]: owner for number, owner in owners.items()}

    def _loaded(self, _: Optimizer) -> None:
        self.mode = None
        if self._loading is not None and self._loading != self.owners:
            self.owners, self._stepping = self._loading, None
            record.note(self.optimizer, has_owners=bool(self.owners))
        self._watch_state()

    def as_own(self, state: dict[str, Any]) -> dict[str, Any]:
        """Mark a state dict as having this rank's shards, or the state of what it owns."""
        return {**state, _MARK: self._place} | ({_OWNERS: self._numbered()} if self.owners else {})
