"""What is known of each optimizer, in one record that lasts as long as the optimizer does."""

import weakref
from typing import Any, NamedTuple

from ...optimizers import Optimizer, numbers_of


class OptimizerRecord(NamedTuple):
    """What the program has declared of an optimizer, and what `rules` and `trials` have found."""

    declared: str | None = None
    """Either "elementwise" or "per-parameter", if the program has said."""
    has_owners: bool | None = None
    """Decided for its first sharded parameters, and kept for later ones. See Note [Owners]."""
    tried_in_parts: bool = False
    """Whether it is not one of torch's, and is declared to allow a step in parts."""
    flaw_in_parts: str | None = None
    """What a trial has against such a step."""
    added_keys: frozenset[str] = frozenset()
    """The keys that its step adds to its groups."""
    logged_keys: frozenset[str] = frozenset()
    """Keys that came out differently when it was divided, though the weights did not."""


_UNKNOWN = OptimizerRecord()
_records: "weakref.WeakKeyDictionary[Optimizer, OptimizerRecord]" = weakref.WeakKeyDictionary()


def record_of(optimizer: Optimizer) -> OptimizerRecord:
    return _records.get(optimizer, _UNKNOWN)


def note(optimizer: Optimizer, **facts: Any) -> None:
    _records[optimizer] = record_of(optimizer)._replace(**facts)


def forget(optimizer: Optimizer) -> None:
    _records.pop(optimizer, None)


def settings_of(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """The numbers in a group that steer its step, and so must be alike on all ranks."""
    record = record_of(optimizer)
    steering = (optimizer.defaults.keys() | record.added_keys) - record.logged_keys
    return {key: value for key, value in numbers_of(group).items() if key in steering}
