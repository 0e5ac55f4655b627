"""Decides whether a backward sends its gradients. As in DDP, its forward passes do."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..attach import SYNC_FLAG


class SyncFlag:
    """The model's `require_backward_grad_sync`, and what it was in each forward pass."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        """The flag lies among those of the model, where frameworks set it themselves."""
        self._attributes = attributes
        self._asked: dict[bool, bool] = {}  # By whether the model was in training mode.

    @property
    def now(self) -> bool:
        return bool(self._attributes[SYNC_FLAG])

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._set(False)

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """A backward within it sends, also if its forward pass ran under `no_sync`."""
        self._asked = dict.fromkeys(self._asked, True)
        with self._set(True):
            yield

    def note_forward(self, training: bool) -> None:
        self._asked[training] = self.now or (training and self._asked.get(True, False))

    def take(self) -> tuple[bool, bool]:
        """Whether this backward sends, and whether the model itself was called since the last."""
        asked, self._asked = self._asked, {}
        return asked.get(True, asked.get(False, self.now)), bool(asked)

    @contextlib.contextmanager
    def _set(self, value: bool) -> Iterator[None]:
        before, self._attributes[SYNC_FLAG] = self._attributes[SYNC_FLAG], value
        try:
            yield
        finally:
            self._attributes[SYNC_FLAG] = before
