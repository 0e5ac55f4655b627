"""What the server imports once, before it forks ranks. None of it may start a thread or CUDA."""

import contextlib
import gc
import importlib
import os
import pkgutil


def load(*names):
    """Import those that exist. What torch imports lazily differs between its releases."""
    gc.disable()  # Imports leave little garbage, and collections take a fifth of their time.
    os.environ[_NVML] = "1"
    try:
        for name in names:
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(name)
    finally:
        del os.environ[_NVML]
        gc.freeze()  # Or each rank's first collection would copy every page.
        gc.enable()


def _modules_of(*packages):
    for package in map(importlib.import_module, packages):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            yield module.name


# With it, torch.cuda.is_available() leaves CUDA usable in a forked process.
_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_OURS = (
    "buffers checkpoint cli codecs collectives measure planning runtime scheduler training "
    "transport"
)

load(
    "pytest",
    "torch._dynamo",
    "torch._dynamo.backends.debugging",
    "torch._dynamo.backends.distributed",
    "torch._functorch.partitioners",
    "torch._inductor.pattern_matcher",  # Every backend's first graph needs it.
    "torch._subclasses.schema_check_mode",
    "torch.export._trace",
    "torch.testing._comparison",
    "torch.utils.serialization",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.experimental",
    "fusedcomm.ragged",
)
load(
    *_modules_of(*(f"fusedcomm.{name}" for name in _OURS.split())),
    "tests.support.delays",
    "tests.training.clipping_loops",
)
