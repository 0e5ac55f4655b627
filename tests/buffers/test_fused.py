"""FusedBuffer's interface and its refusals. Values are in tests/kernels/cases.py."""

import doctest
import gc
import math
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import fusedcomm as fc
from fusedcomm.buffers import checks


def some_tensors():
    return [torch.ones(4), torch.ones(2, 3)]


def freed(start):
    view = torch.ones(10)[start : start + 6].view(2, 3)
    view.untyped_storage().resize_(0)
    return view


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def test_the_manual_runs():
    manual = Path(__file__).parents[2] / "docs" / "reference" / "buffers.md"
    text = manual.read_text().replace("```", "")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    failed, tried = runner.run(doctest.DocTestParser().get_doctest(text, {}, manual.name, None, 0))
    assert tried > 20
    assert not failed


def test_a_new_buffer_holds_zeros_and_no_tensor():
    tensors = some_tensors()
    buffer = fc.FusedBuffer(tensors)
    assert buffer.flat.tolist() == [0.0] * 10
    assert repr(buffer) == "FusedBuffer(2 tensors, 10 x torch.float32 on cpu)"
    assert buffer.pack(tensors) is buffer.flat
    buffer.unpack(tensors, 2)
    references = list(map(weakref.ref, tensors))
    del tensors
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_views_alias_the_buffer_and_can_be_gradients():
    layer = torch.nn.Linear(3, 2)
    buffer = fc.FusedBuffer(layer.parameters())
    layer.weight.grad, layer.bias.grad = buffer.views
    layer(torch.full((3,), 2.0)).sum().backward()
    assert buffer.flat.tolist() == [2.0] * 6 + [1.0] * 2


def test_the_default_dtype_holds_every_tensor():
    half, brain = torch.ones(1).half(), torch.ones(1).bfloat16()
    assert fc.FusedBuffer([half, half]).flat.dtype == torch.float16
    assert fc.FusedBuffer([half, brain]).flat.dtype == torch.float32


def test_a_dict_is_matched_by_key():
    buffer = fc.FusedBuffer({"a": torch.ones(1), "b": torch.ones(1)})
    assert buffer.pack({"b": torch.tensor([2.0]), "a": torch.tensor([1.0])}).tolist() == [1, 2]
    with pytest.raises(fc.InputError, match=r"missing \['b'\], unknown \['c'\]"):
        buffer.pack({"a": torch.ones(1), "c": torch.ones(1)})
    with pytest.raises(fc.InputError, match="tensor 'b': expected shape"):
        buffer.pack({"b": torch.ones(2), "a": torch.ones(1)})


def test_one_wide_row_can_be_split():
    buffer = fc.FusedBuffer(torch.ones(1, 1000))
    buffer.flat.copy_(torch.arange(1000))
    for parts, sizes in [
        (buffer.split(max_bytes=1600), [333, 333, 334]),
        (buffer.split("1MiB"), [1000]),
        (buffer.split(weights=[1, 2, 0, 1]), [250, 500, 0, 250]),
    ]:
        assert list(map(len, parts)) == sizes
        assert torch.equal(torch.cat(parts), buffer.flat)
        assert all(part._base is buffer.flat for part in parts)


@pytest.mark.parametrize("call", ["pack", "unpack"])
@pytest.mark.parametrize("warm", [False, True], ids=["first call", "repeat"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(3, 2), r"expected shape \(2, 3\), got \(3, 2\)"),
        (lambda: torch.ones(2, 3, 1), r"expected shape \(2, 3\), got \(2, 3, 1\)"),
        (lambda: torch.ones(2, 3).int(), "expected torch.float32, got torch.int32"),
        (lambda: torch.ones(2, 3).to_sparse(), "expected a dense tensor, got .*sparse_coo"),
        (lambda: torch.ones(2, 3, device="meta"), "expected a tensor with data, .* meta device"),
        (lambda: torch.ones(2, 3).as_subclass(Wrapper), "expected .* own, got a Wrapper"),
        (lambda: freed(0), "expected a tensor with data, .* freed"),
        (lambda: freed(4), "expected a tensor with data, .* freed"),
        (lambda: None, "expected a tensor, got None"),
        (lambda: np.ones((2, 3)), "expected a tensor, got ndarray"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_is_written(call, warm, make, message):
    tensors = some_tensors()
    buffer = fc.FusedBuffer(tensors)
    if warm:
        buffer.pack(tensors)
        buffer.unpack(tensors)
    buffer.flat.fill_(7)
    with pytest.raises(fc.InputError, match=f"tensor 1: {message}"):
        getattr(buffer, call)([tensors[0], make()])
    assert (buffer.flat.tolist(), tensors[0].tolist()) == ([7.0] * 10, [1.0] * 4)


def test_a_tensor_changed_in_place_is_noticed():
    tensors = some_tensors()
    buffer = fc.FusedBuffer(tensors)
    buffer.pack(tensors)
    tensors[1].t_()
    with pytest.raises(fc.InputError, match="tensor 1: expected shape"):
        buffer.pack(tensors)
    tensors[1].data = torch.ones(2, 3, dtype=torch.float16)
    with pytest.raises(fc.InputError, match=r"tensor 1: expected torch\.float32"):
        buffer.pack(tensors)


def test_another_device_is_named():
    with pytest.raises(fc.InputError, match="tensor 'w': expected device cuda:1, got cpu"):
        checks.check_one_device([torch.ones(1)], ["w"], torch.device("cuda", 1))


def test_a_tensor_inside_torch_func_is_refused():
    buffer = fc.FusedBuffer(torch.ones(2))
    with pytest.raises(fc.InputError, match=r"tensor 0: .* torch\.func"):
        torch.vmap(buffer.pack)(torch.ones(3, 2))


def test_overlap_is_fine_to_read_and_refused_to_write():
    memory = torch.ones(10)
    for tensors, message in [
        ([memory[:4], memory[4:7].expand(2, 3)], "tensor 1: .* overlaps itself"),
        ([memory[:4], memory[4:].as_strided((2, 3), (1, 1))], "tensor 1: .* overlaps itself"),
        ([memory[:4], memory[3:9].view(2, 3)], "tensor 1: .* overlaps tensor 0"),
    ]:
        buffer = fc.FusedBuffer(tensors)
        assert buffer.pack(tensors, 2).tolist() == [2.0] * 10
        with pytest.raises(fc.InputError, match=message):
            buffer.unpack(tensors)
        assert memory.tolist() == [1.0] * 10


def test_interleaved_tensors_do_not_overlap():
    memory = torch.zeros(3, 2)
    buffer = fc.FusedBuffer(memory.unbind(1))
    buffer.flat.copy_(torch.arange(6))
    buffer.unpack(memory.unbind(1))
    assert memory.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("call", ["pack", "unpack"])
def test_a_tensor_elsewhere_in_the_buffer_is_refused(call):
    buffer = fc.FusedBuffer([torch.ones(2, 2), torch.ones(2, 2)])
    first, second = buffer.views
    getattr(buffer, call)([first, second])
    for tensors in ([second, first], [first.t(), second]):
        with pytest.raises(fc.InputError, match=r"tensor 0: .* another part of the buffer"):
            getattr(buffer, call)(tensors)


def test_a_freed_buffer_is_refused():
    tensors = some_tensors()
    buffer = fc.FusedBuffer(tensors)
    buffer.pack(tensors).untyped_storage().resize_(0)
    with pytest.raises(fc.InputError, match="own storage was freed"):
        buffer.pack(tensors)


INTEGERS = [torch.ones(2, dtype=torch.int32)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, ts: fc.FusedBuffer([]), "at least one tensor"),
        (lambda b, ts: fc.FusedBuffer(ts, "half"), "dtype: expected a torch.dtype, got 'half'"),
        (lambda b, ts: fc.FusedBuffer(ts, torch.int32), "tensor 0: expected torch.int32, got"),
        (lambda b, ts: fc.FusedBuffer(ts + INTEGERS), "tensor 2: expected torch.float32, got"),
        (lambda b, ts: fc.FusedBuffer(ts, shards=0), "shards: expected a positive integer"),
        (lambda b, ts: fc.FusedBuffer(ts, shards=2).views, "with shards has no views"),
        (lambda b, ts: fc.FusedBuffer(INTEGERS).pack(INTEGERS, 2), "need a float .*int32"),
        (lambda b, ts: fc.FusedBuffer(INTEGERS).pack(INTEGERS, stats=True), "need a float"),
        (lambda b, ts: b.pack(ts[:1]), "expected 2 tensors, got 1"),
        (lambda b, ts: b.unpack(ts * 2), "expected 2 tensors, got 4"),
        (
            lambda b, ts: b.pack(ts, torch.tensor(2.0)),
            "scale: expected a Python number, got Tensor",
        ),
        (lambda b, ts: b.pack(ts, partition=torch.ones(2)), "partition: expected"),
        (lambda b, ts: b.pack(ts, partition=b.flat[::2]), "partition: expected"),
        (lambda b, ts: b.pack(ts, partition=0), "partition: expected"),
        (lambda b, ts: b.sum_of_squares, "not given stats=True"),
        (lambda b, ts: b.split(), "either max_bytes or weights"),
        (lambda b, ts: b.split(8, weights=[1]), "either max_bytes or weights"),
        (lambda b, ts: b.split(3), "at least one element, 4 bytes, got 3"),
        (lambda b, ts: b.split("big"), "max_bytes: expected a size"),
        (lambda b, ts: b.split(weights=[]), "not all zero"),
        (lambda b, ts: b.split(weights=[2, -1]), "none negative"),
        (lambda b, ts: b.split(weights=[math.nan]), "finite numbers"),
        (lambda b, ts: b.split(weights=3), "a list of numbers, got 3"),
    ],
)
def test_bad_arguments(call, message):
    tensors = some_tensors()
    buffer = fc.FusedBuffer(tensors)
    buffer.pack(tensors)
    with pytest.raises(fc.InputError, match=message):
        call(buffer, tensors)
    assert buffer.flat.tolist() == [1.0] * 10


def test_the_quick_check_is_in_use_and_tells_tensors_apart():
    """It stands on a private class of torch's. Without that we are right but slow."""
    matches = checks.matcher([torch.ones(2, 2, dtype=torch.complex64)])
    other = torch.zeros(2, 2, dtype=torch.complex64)
    assert matches(other)
    for unlike in (other.t(), other.conj(), other.real, other[:1], other.to("meta"), None):
        assert not matches(unlike)
    assert not matches(other, other.clone())


def test_checks_hold_without_the_quick_one(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    tensors = some_tensors()
    buffer = fc.FusedBuffer(tensors)
    assert [buffer.pack(tensors, scale).sum() for scale in (1, 2)] == [10, 20]
    with pytest.raises(fc.InputError, match="tensor 0: expected shape"):
        buffer.pack(tensors[::-1])
