import pytest


@pytest.fixture
def kernel():
    """CPU tensors go through the Triton kernel, in the interpreter."""
    pytest.importorskip("triton")
    from tests.support.interpreter import interpreted

    with interpreted() as running:
        yield running
