"""The fusedcomm command."""

from .main import main

__all__ = ["main"]
