"""The errors that fusedcomm raises."""


class FusedCommError(RuntimeError):
    """Base of every error of ours."""


class InputError(FusedCommError, ValueError, TypeError):
    """An argument was refused. Nothing has been written."""


class MismatchError(FusedCommError):
    """Ranks disagree about something that must be the same on all of them."""


class DeadlineError(FusedCommError, TimeoutError):
    """A wait ran past its timeout."""
