"""What the server imports once, before it forks ranks."""

import gc
import importlib

for name in (
    "pytest",
    "torch._dynamo",
    "torch.testing._comparison",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor",
    "fusedcomm.scheduler.scheduler",
    "fusedcomm.checkpoint.folder",
    "tests.support.streams",
):
    importlib.import_module(name)
gc.freeze()  # Or each rank's first collection would copy every page.
