import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import fusedcomm as fc
from fusedcomm.buffers import pages
from tests.support import ranks
from tests.support.streams import maybe_simulated

h5py = pytest.importorskip("h5py")

TABLE = np.arange(70).reshape(10, 7) * 3
CODES = ["<f4", ">f2", ">f8", ">i2", ">u8", "u1", "?", ">c8"]
DATASETS = {
    **{f"type {code}": (TABLE.astype(code), {}) for code in CODES},
    "a/b/nested": (TABLE[:, 0], {}),
    "chunked": (TABLE, {"chunks": (3, 2)}),
    "gzip": (TABLE.astype(">i4"), {"compression": "gzip", "shuffle": True, "fletcher32": True}),
    "lzf": (TABLE, {"compression": "lzf"}),
    "enum": (TABLE.astype(h5py.enum_dtype({"a": 0, "b": 3}, ">i2")), {}),
    "größe": (TABLE[:2].reshape(2, 1, 7), {}),
    "no rows": (TABLE[:0], {}),
    "no columns": (TABLE[:, :0], {}),
    "large": (np.arange(200_000), {}),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("hdf5") / "my data.h5"
    with h5py.File(path, "w") as file:
        for name, (data, options) in DATASETS.items():
            file.create_dataset(name, data=data, **options)
        file.create_dataset("vectors", (10,), np.dtype((">i4", (7,))))[...] = TABLE
        file["link"], file["dangling"] = h5py.SoftLink("/chunked"), h5py.SoftLink("/gone")
        file["scalar"], file["null"], file["words"] = 1.0, h5py.Empty("f4"), ["a", "b"]
        file["records"] = np.zeros(3, [("a", "i4"), ("b", "f8")])
        damaged = file.create_dataset("damaged", data=TABLE, chunks=(1, 7), compression="gzip")
        damaged.id.write_direct_chunk((5, 0), b"not gzip")
    return path


def _loads(rank, world, path, simulate):
    root = world // 2
    expected = {name: data for name, (data, _) in DATASETS.items()}
    expected |= {"vectors": TABLE.astype("i4"), "link": TABLE}
    if rank != root:
        path, sys.modules["h5py"] = None, None
    with maybe_simulated(simulate):
        for name, data in expected.items():
            own = fc.ragged.scatter_hdf5(path, ["absent", "lzf/x", name, "chunked"], src=root)
            whole = torch.from_numpy(data.astype(data.dtype.newbyteorder("=")))
            assert own.dtype == whole.dtype
            assert np.array_equal(own.numpy(), whole.tensor_split(world)[rank].numpy()), name


@pytest.mark.parametrize(("world", "simulate"), [(4, False), (3, True)])
def test_every_kind_of_dataset_loads(path, world, simulate):
    ranks.run(world, _loads, path, simulate)


def test_alone(path):
    _loads(0, 1, str(path), False)


def _failures(rank, world, path):
    for file, keys, message in [
        (path.with_name("other.h5"), "x", "there is no file .*other.h5"),
        (__file__, "x", "as an HDF5 file"),
        (path.parent, "x", "as an HDF5 file"),
        (3, "x", "expected the path of a file"),
        (path, ["x", "y"], r"none of \['x', 'y'\]; its datasets are \['a/b/nested'.* and more"),
        (path, [], "expected a dataset's name"),
        (path, "a/b", "is a group"),
        (path, "dangling", "leads nowhere"),
        (path, "scalar", "no dimensions"),
        (path, "null", "no dimensions"),
        (path, "words", "expected numbers"),
        (path, "records", "expected numbers"),
        (path, "damaged", "cannot read rows 4 to 6"),
    ]:
        with pytest.raises(fc.MismatchError if rank else fc.InputError, match=message):
            fc.ragged.scatter_hdf5(file, keys)
    with (
        mock.patch.dict(sys.modules, h5py=None),
        pytest.raises(fc.FusedCommError, match=r"fusedcomm\[hdf5\]"),
    ):
        fc.ragged.scatter_hdf5(path, "chunked")
    assert len(fc.ragged.scatter_hdf5(path, "chunked")) == [4, 3, 3][rank]


def test_a_failure_on_the_root_raises_on_every_rank(path):
    ranks.run(3, _failures, path)


def _peak(rank, world, path):
    storages, peaks, empty = [], [], pages.empty

    def counted(*args):
        tensor = empty(*args)
        storages.append(weakref.ref(tensor.untyped_storage()))
        peaks.append(sum(each().nbytes() for each in storages if each() is not None))
        return tensor

    with mock.patch.object(pages, "empty", counted):
        own = fc.ragged.scatter_hdf5(path, "large")
    return max(peaks) / own.nbytes


def test_the_root_holds_two_shards(path):
    assert ranks.run(4, _peak, path) == [2, 1, 1, 1]
