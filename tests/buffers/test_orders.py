"""Storage orders. The values that they give are among the shared cases."""

from itertools import permutations

import pytest
import torch

import fusedcomm as fc
from fusedcomm.buffers.copier import Copier
from fusedcomm.buffers.layout import storage_order
from tests.kernels.cases import F32, end_to_end


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 3, 1), (3, 3, 3), (4, 0, 2), (5,), ()])
def test_the_order_of_a_dense_tensor_walks_its_memory(shape):
    memory = torch.arange(torch.Size(shape).numel())
    for dims in permutations(range(len(shape))):
        tensor = memory.view(shape).permute(dims)
        order = storage_order(tensor)
        assert (order is None) == tensor.is_contiguous()
        assert torch.equal((tensor if order is None else tensor.permute(order)).flatten(), memory)


def test_strides_of_single_dimensions_do_not_change_the_order():
    memory = torch.empty(24)
    orders = {storage_order(memory.as_strided((2, 4, 1, 3), (12, 1, n, 4))) for n in (1, 12, 99)}
    assert orders == {(0, 3, 2, 1)}


def test_gaps_overlaps_and_sparse_tensors_have_no_order():
    matrix = torch.ones(4, 6)
    tensors = [matrix[:, :3].t(), matrix[0, ::2], matrix[0].expand(3, 6).t(), matrix.to_sparse()]
    assert [storage_order(tensor) for tensor in tensors] == [None] * 4


@pytest.mark.parametrize("orders", [[], [(0, 0)], [(0,)], [(1, 2)], [(1, 0), None]])
def test_a_wrong_order_is_refused(orders):
    tensors = [torch.ones(2, 3)]
    with pytest.raises(fc.InputError, match="order"):
        Copier.of(end_to_end(tensors), tensors, F32, orders=orders)


@pytest.mark.parametrize("stored_so", [True, False])
def test_staging_uses_a_tensors_memory_only_if_that_is_in_order(stored_so):
    tensor = torch.arange(6.0).view(3, 2).t()
    tensors = [tensor if stored_so else tensor.contiguous()]
    copier = Copier.of(end_to_end(tensors), tensors, F32, orders=[(1, 0)])
    own, flat = copier.own_memory(tensors), torch.empty(6)
    copier.pack(tensors, flat)
    flat = flat if own is None else own
    assert flat.tolist() == [0, 1, 2, 3, 4, 5]
    assert (flat.data_ptr() == tensors[0].data_ptr()) == stored_so
