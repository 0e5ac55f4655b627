"""The ATen path passes the kernel's own cases, bit for bit."""

import pytest
import torch

from tests.kernels.cases import ValueCases


class TestAten(ValueCases):
    @pytest.fixture
    def device(self):
        return torch.device("cpu")

    @pytest.fixture
    def seeds(self):
        return 25


class TestAtenAsOnAGpu(TestAten):
    """The branches that a GPU without Triton takes."""

    @pytest.fixture
    def device(self, monkeypatch):
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        return torch.device("cpu")

    @pytest.fixture
    def seeds(self):
        return 5
