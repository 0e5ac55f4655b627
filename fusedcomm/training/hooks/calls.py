"""The calls of modules that are under way, even where an exception has skipped their hooks."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from torch import nn

from ... import _torch


class CallStack:
    """Has only the modules that we have hooked."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []  # Outermost first.
        self.scope = contextlib.ExitStack()  # What lasts for the outermost call.
        self._diverted: list[nn.Module] = []  # Those whose call has come through an `Entry`.
        self._region: tuple[int, contextlib.ExitStack] | None = None  # With its depth.
        self._thread = 0
        self._handling: BaseException | None = None  # As the outermost call began.

    def push(self, module: nn.Module) -> None:
        if not self.modules:
            self._thread, self._handling = threading.get_ident(), sys.exc_info()[1]
        self.modules.append(module)

    def pop(self) -> bool:
        """End the innermost call. Returns whether an exception is passing through it."""
        if self._region is not None and self._region[0] == len(self.modules):
            region, self._region = self._region[1], None
            region.close()
        self.modules.pop()
        return sys.exc_info()[1] is not self._handling

    def end(self) -> None:
        """Close the scope, after the outermost call."""
        self.modules.clear()
        self._region = self._handling = None
        self.scope.close()

    def open_region(self) -> contextlib.ExitStack | None:
        """A scope for the innermost call, which is compiled. None inside another such call."""
        if not self.modules or self._region is not None:
            return None
        self._region = len(self.modules), self.scope.enter_context(contextlib.ExitStack())
        return self._region[1]

    @contextlib.contextmanager
    def diverted(self, module: nn.Module) -> Iterator[None]:
        """Around a call that passes `nn.Module.__call__` by, and so shows in no frame."""
        self._diverted.append(module)
        try:
            yield
        finally:
            self._diverted.pop()

    def is_stale(self, calling: int) -> bool:
        """Whether the outermost call has ended unseen. `calling` counts one that just begins."""
        if not self.modules or self._thread != threading.get_ident():
            return False
        outermost = self.modules[0]
        return self._diverted.count(outermost) + _torch.calls_under_way(outermost) <= calling
