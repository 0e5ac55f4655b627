"""`python -m fusedcomm`, for a checkout that is not installed, and for launchers."""

import sys

from .cli import main

sys.exit(main())
