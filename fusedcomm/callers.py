"""Names the call that has led into this package, for an error that tells the user what to edit."""

import inspect
import itertools
import sysconfig
import traceback
from types import FrameType

_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib")))
# Ours, and the decorators that stand between a caller and its callee.
_PASSED_OVER = (f"{__package__}.", "contextlib", "torch._", "torch.overrides", "torch.utils._")


def describe_caller() -> str:
    """As "AveragedModel.update_parameters, called at train.py:12", or "train.py:12 in main"."""
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    frames = [each for each in stack if not _module(each).startswith(_PASSED_OVER)]
    if not frames:
        return "a call"
    if not frames[0].f_code.co_filename.startswith(_INSTALLED):
        return f"{_line(frames[0])} in {frames[0].f_code.co_qualname}"
    library = _module(frames[0]).partition(".")[0]
    inside = list(itertools.takewhile(lambda f: _module(f).partition(".")[0] == library, frames))
    called = f", called at {_line(frames[len(inside)])}," if len(inside) < len(frames) else ""
    return inside[-1].f_code.co_qualname + called


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
