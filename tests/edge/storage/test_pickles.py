"""Files from torch.save are read without torch, and nothing in them is run."""

import os
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest
import torch

from edge import CheckpointError
from edge.storage.pickles import read_pickle

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
OTHERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


@pytest.fixture
def saved(tmp_path):
    def saved(value, **options):
        torch.save(value, tmp_path / "saved.pt", **options)
        return tmp_path / "saved.pt"

    return saved


def rewritten(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """`change` gives each record's new bytes, or None to leave it out."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_suffix(".bin"), "w", compression) as new:
        for name in old.namelist():
            if (data := change(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, data)
    return path.with_suffix(".bin")


def assert_equal(found, value):
    if isinstance(value, torch.Tensor):
        assert (found.dtype.name, found.shape) == (str(value.dtype).removeprefix("torch."), value.shape)
        assert found.astype(np.float64).tolist() == value.double().tolist()
    elif isinstance(value, dict):
        assert_equal(list(found.items()), list(value.items()))
    elif isinstance(value, list | tuple):
        assert type(found) is type(value)
        for pair in zip(found, value, strict=True):
            assert_equal(*pair)
    else:
        assert (type(found), found) == (type(value), value)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_nested_data_comes_back_as_it_was_saved(saved, protocol):
    grid = torch.arange(-30.0, 30).reshape(3, 4, 5) / 4
    value = {
        "types": [grid.abs().to(dtype) for dtype in FLOATS + OTHERS],
        "views": (grid.permute(2, 0, 1), grid[1:, ::2, 3], grid[2, 3, 4], grid[3:], grid[0, 0].expand(7, 5)),
        "module": torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).state_dict(),
        "parameter": torch.nn.Parameter(grid),
        "plain": {"none": None, 7: [True, False, -1, 300, 70_000, 1 << 40, 0.5, "née", (), [], {}, [1], (1,)]},
        "many": [[str(index)] for index in range(1100)],
    }
    value["again"] = value["many"][-1], value["types"]
    assert_equal(read_pickle(saved(value, pickle_protocol=protocol)), value)


def test_a_tensor_is_a_read_only_map_of_the_file(saved):
    path = saved(torch.full([4], 1.5))
    tensor = read_pickle(path)
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(struct.pack("<4f", *[1.5] * 4)))
        file.write(struct.pack("<f", 9))
    assert tensor.tolist() == [9, 1.5, 1.5, 1.5]
    assert not tensor.flags.writeable


@pytest.mark.parametrize("protocol", [2, 4])
def test_code_is_refused_and_not_run(saved, tmp_path, protocol):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(CheckpointError, match=r"calls for '\w+\.mkdir'"):
        read_pickle(saved({"weight": torch.ones(1), "more": Maker()}, pickle_protocol=protocol))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (torch.nn.Identity(), {}, "calls for 'torch.nn.modules.linear.Identity'"),
        (torch.ones(2, dtype=torch.complex64), {}, "ComplexFloatStorage"),
        (torch.ones(2)._neg_view(), {}, "negated"),
        ({(1, 2): 3}, {}, "neither a string nor an integer"),
        ({1, 2}, {"pickle_protocol": 4}, "EMPTY_SET"),
        (torch.ones(2), {"_use_new_zipfile_serialization": False}, "before torch 1.6"),
    ],
    ids=["module", "complex", "negated", "key", "set", "old"],
)
def test_more_than_plain_data_is_refused(saved, value, options, message):
    with pytest.raises(CheckpointError, match=message):
        read_pickle(saved(value, **options))


@pytest.mark.parametrize(
    ("offset", "shape", "strides", "message"),
    [
        (1, (2, 3), (3, 1), "past its storage"),
        (0, (2, 4), (3, 1), "past its storage"),
        (0, (2, 3), (4, 1), "past its storage"),
        (6, (), (), "past its storage"),
        (0, (3, 2), (1 << 62, 1), "past its storage"),
        (-1, (2,), (1,), "whole numbers"),
        (0, (2,), (-1,), "whole numbers"),
        (0, (2.0,), (1,), "whole numbers"),
        (0, (2, 3), (1,), "malformed"),
        (0, (1 << 70,), (0,), "not a whole file"),
    ],
    ids=str,
)
def test_a_tensor_must_lie_within_its_storage(saved, offset, shape, strides, message):
    class Claim:
        def __reduce__(self):
            builder, (storage, *_) = torch.ones(6).__reduce_ex__(2)
            return builder, (storage, offset, shape, strides, False, {})

    with pytest.raises(CheckpointError, match=message):
        read_pickle(saved(Claim()))


@pytest.mark.parametrize(
    ("record", "data", "message"),
    [
        ("data/0", None, "lacks data/0"),
        ("data/0", bytes(20), "another size"),
        ("data.pkl", None, "lacks data.pkl"),
        ("data.pkl", pickle.dumps([1, 2], 2)[:-1], "not a whole file"),
        ("byteorder", b"big", "big-endian"),
    ],
    ids=["no storage", "short storage", "no pickle", "short pickle", "byte order"],
)
def test_a_record_that_is_missing_or_wrong_is_named(saved, record, data, message):
    with pytest.raises(CheckpointError, match=message):
        read_pickle(rewritten(saved(torch.ones(6)), lambda name, old: data if name == record else old))


def test_another_kind_of_file_is_refused(saved, tmp_path):
    (tmp_path / "empty").touch()
    cases = {
        rewritten(saved(torch.ones(6)), compression=zipfile.ZIP_DEFLATED): "compressed",
        tmp_path / "empty": "not a whole file",
        tmp_path / "absent": "No such file",
        tmp_path: "cannot read",
    }
    for path, message in cases.items():
        with pytest.raises(CheckpointError, match=message):
            read_pickle(path)


def test_damage_gives_data_or_a_clear_error(saved, tmp_path):
    whole, generator = saved(torch.nn.Linear(2, 3).state_dict()).read_bytes(), random.Random(0)
    refused = 0
    for index in range(500):
        data = bytearray(whole)
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(generator.choice([400, len(data)]))] = generator.randrange(256)
        (tmp_path / str(index)).write_bytes(data)
        try:
            repr(read_pickle(tmp_path / str(index)))  # this reads each tensor
        except CheckpointError:
            refused += 1
    assert 150 < refused < 500
