"""The choice between Triton and ATen, and what happens when Triton is missing or broken."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusedcomm as fc
from fusedcomm.buffers import path
from fusedcomm.kernels import gpu

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
LAUNCH = "fusedcomm.kernels.launch"


@pytest.fixture(autouse=True)
def undecided(monkeypatch):
    monkeypatch.setattr(path, "_verdicts", {})
    monkeypatch.setattr(gpu, "capturing", lambda: False)
    monkeypatch.delenv("FUSEDCOMM_KERNELS", raising=False)


@pytest.fixture
def trial(monkeypatch):
    module = mock.Mock()
    monkeypatch.setitem(sys.modules, LAUNCH, module)
    return module.self_test


def test_a_gpu_is_tried_once_and_the_cpu_never(trial):
    assert [path.path_name(device) for device in (CUDA, CPU, CUDA)] == ["Triton", "ATen", "Triton"]
    trial.assert_called_once_with(CUDA)


def test_a_broken_triton_gives_one_warning_with_the_cause(trial):
    trial.side_effect = RuntimeError("Failed to find C compiler")
    with pytest.warns(UserWarning, match="cuda:0.*C compiler.*uses ATen") as caught:
        assert [path.uses_triton(CUDA) for _ in range(2)] == [False, False]
    assert len(caught) == 1


def test_a_missing_triton_gives_a_warning(monkeypatch):
    monkeypatch.delitem(sys.modules, LAUNCH, raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match="ModuleNotFoundError.*triton"):
        assert not path.uses_triton(CUDA)


def test_aten_can_be_forced(trial, monkeypatch):
    monkeypatch.setenv("FUSEDCOMM_KERNELS", " ATen ")
    assert not path.uses_triton(CUDA)
    trial.assert_not_called()


def test_triton_can_be_required(trial, monkeypatch):
    monkeypatch.setenv("FUSEDCOMM_KERNELS", "triton")
    trial.side_effect = RuntimeError("too old a GPU")
    with pytest.raises(fc.FusedCommError, match="too old a GPU"):
        path.uses_triton(CUDA)
    assert not path.uses_triton(CPU)


def test_a_misspelt_choice_is_refused(monkeypatch):
    monkeypatch.setenv("FUSEDCOMM_KERNELS", "tritn")
    with pytest.raises(fc.InputError, match="expected auto, triton or aten, got 'tritn'"):
        fc.FusedBuffer(torch.ones(1))


def test_neither_a_full_device_nor_a_capture_settles_it(trial, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "capturing", lambda: True)
        assert not path.uses_triton(CUDA)
    trial.side_effect = [torch.OutOfMemoryError(), None]
    with pytest.raises(torch.OutOfMemoryError):
        path.uses_triton(CUDA)
    assert path.uses_triton(CUDA)


def test_the_trial_checks_values_and_refuses_the_interpreter():
    triton = pytest.importorskip("triton")
    from fusedcomm.kernels.launch import self_test
    from tests.support.interpreter import interpreted
    from tests.support.stub_driver import stub_driver

    with interpreted() as kernel:
        self_test(CPU)
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.interpret = True
            with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
                self_test(CPU)
        assert kernel.launches == 1
    with stub_driver(), pytest.raises(RuntimeError, match="wrong values"):
        self_test(CPU)


def test_buffers_work_where_triton_is_not_installed():
    program = """
import sys
sys.modules["triton"] = None
import torch, fusedcomm as fc
tensors = [torch.ones(2), torch.ones(())]
print(fc.FusedBuffer(tensors).pack(tensors, 2).tolist(), fc.flatten(tensors).tolist())
"""
    root = Path(fc.__file__).parent.parent
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=root, timeout=120)
    assert printed.decode().strip() == "[2.0, 2.0, 2.0] [1.0, 1.0, 1.0]"


def test_torch_has_the_private_calls_that_the_gpu_file_makes():
    if not torch.backends.cuda.is_built():
        pytest.skip("a build of torch without CUDA")
    assert callable(torch._C._cuda_getCurrentRawStream)
    # A negative index selects nothing, so these run without a GPU.
    assert torch.cuda._exchange_device(-1) == -1
    gpu.restore(-1)
