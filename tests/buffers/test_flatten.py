"""flatten and unflatten behave as the functions that they replace."""

import pytest
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

import fusedcomm as fc


def some_tensors():
    return [torch.randn(2, 3).t(), torch.randn(()), torch.randn(4).half()]


def test_a_round_trip_matches_torch_and_gives_views():
    tensors = some_tensors()
    flat = fc.flatten(tensors)
    torch.testing.assert_close(flat, _flatten_dense_tensors(tensors), rtol=0, atol=0)
    views = fc.unflatten(flat, tensors)
    assert type(views) is tuple
    flat.mul_(2)
    torch.testing.assert_close(views, tuple(_unflatten_dense_tensors(flat, tensors)))


@pytest.mark.parametrize("wrap", [tuple, iter, lambda ts: dict(zip("cab", ts))])
def test_any_collection_will_do(wrap):
    tensors = some_tensors()
    flat = fc.flatten(wrap(tensors))
    assert torch.equal(flat, fc.flatten(tensors))
    assert [view.shape for view in fc.unflatten(flat, wrap(tensors))] == [(3, 2), (), (4,)]


def test_one_contiguous_tensor_comes_back_as_an_alias():
    tensor = torch.zeros(2, 3)
    fc.flatten([tensor]).add_(1)
    fc.flatten(tensor).add_(1)
    assert tensor.tolist() == [[2.0] * 3] * 2


def test_gradients_flow_through_both():
    tensors = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(lambda *ts: fc.unflatten(fc.flatten(ts) ** 2, ts), tensors)


def test_an_empty_tensor_keeps_its_shape_and_flat_may_be_longer():
    views = fc.unflatten(torch.arange(5), [torch.empty(0, 3), torch.empty(2)])
    assert [view.shape for view in views] == [(0, 3), (2,)]
    assert views[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "at least one tensor"),
        (3, "iterable or dict of tensors, got int"),
        ([torch.ones(1), None], "tensor 1: expected a tensor, got None"),
        ({"a": torch.ones(1), "b": torch.ones(1).to_sparse()}, "tensor 'b': expected a dense"),
    ],
)
def test_flatten_names_what_is_wrong(tensors, message):
    with pytest.raises(fc.InputError, match=message):
        fc.flatten(tensors)


@pytest.mark.parametrize(
    ("flat", "tensors", "message"),
    [
        (torch.ones(2), [torch.ones(3)], "at least 3 elements, got 2"),
        (torch.ones(2, 2), [torch.ones(4)], r"1-D tensor, got shape \(2, 2\)"),
        (None, [torch.ones(4)], "1-D tensor, got None"),
        (torch.ones(2), [(2,)], "tensor 0: expected a tensor, got tuple"),
    ],
)
def test_unflatten_names_what_is_wrong(flat, tensors, message):
    with pytest.raises(fc.InputError, match=message):
        fc.unflatten(flat, tensors)
