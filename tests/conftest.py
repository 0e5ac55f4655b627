import sys

import pytest
import torch

# They pack 25 million elements many times, which the stand-in's interpreter is too slow for.
TOO_BIG_FOR_THE_STAND_IN = {
    "test_stats_of_many_blocks_are_the_same_every_time",
    "test_pack_tells_host_time_from_device_time",
}
# The value cases are shared with the CPU, and so are marked here. These compile a kernel per dtype.
FULL = (
    "tests/gpu/test_kernels.py::TestAten::",
    "tests/gpu/test_kernels.py::TestTriton::test_random_layouts",
    "tests/gpu/test_kernels.py::TestTriton::test_casts_and_scales",
    "tests/gpu/test_kernels.py::TestTritonCodes::test_random_layouts[float16]",
    "tests/gpu/test_kernels.py::TestTriton::test_plain_copies",
)


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    has_gpu = torch.cuda.is_available()
    for item in items:
        if item.nodeid.startswith(FULL):
            item.add_marker(pytest.mark.full)
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif "standin" in sys.modules and item.name in TOO_BIG_FOR_THE_STAND_IN:
            item.add_marker(pytest.mark.skip(reason="too big for the stand-in"))
