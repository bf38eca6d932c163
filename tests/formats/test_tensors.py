import argparse
import os
import pickle
import struct
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch

from densecap3d import InputError
from densecap3d.formats.old_tensors import MAGIC, STORAGES
from densecap3d.formats.tensors import load_tensors


@pytest.fixture
def save_old(tmp_path, monkeypatch):
    """Saves as PyTorch did before 1.6. `torch.load` is gone, since its newest releases refuse such files."""
    monkeypatch.delattr(torch, "load")

    def save(content):
        torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
        return tmp_path / "old.pth"

    return save


def test_an_old_file_gives_its_tensors(save_old):
    table = torch.arange(24.0).reshape(4, 6)
    state = OrderedDict({name: table.to(dtype) for name, dtype in STORAGES.items()})
    state |= {"view": table[1:, ::2].T, "scalar": torch.tensor(7), "empty": torch.empty(0, 3)}
    state["parameter"] = torch.nn.Parameter(table + 1)
    state._metadata = {"": {"version": 1}}
    loaded = load_tensors(save_old({"epoch": 3, "model": state}))
    assert loaded["epoch"] == 3
    torch.testing.assert_close(loaded["model"], state, rtol=0, atol=0)


def test_an_old_file_holds_other_objects_only_where_they_are_allowed(save_old):
    content = {"args": argparse.Namespace(queries=256), "best": np.float64(0.3)}
    path = save_old(content)
    with pytest.raises(InputError, match="objects other than tensors"):
        load_tensors(path)
    scalar = np.float64().__reduce__()[0]
    with torch.serialization.safe_globals([argparse.Namespace, np.dtype, scalar]):
        assert load_tensors(path) == content


@pytest.mark.parametrize("place", range(1, 5))
def test_no_code_in_an_old_file_runs(tmp_path, place):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    parts = [None, 1001, {}, {}, []]
    parts[place] = MakesAFolder()
    (tmp_path / "a.pth").write_bytes(MAGIC + b"".join(pickle.dumps(part, 2) for part in parts[1:]))
    if place < 3:  # the version and the writer's system are skipped
        assert load_tensors(tmp_path / "a.pth") == {}
    else:
        with pytest.raises(InputError, match="whose code we do not run"):
            load_tensors(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_an_old_file_that_is_cut_anywhere_is_refused(save_old):
    path = save_old({"weight": torch.ones(3)})
    whole = path.read_bytes()
    for end in range(len(MAGIC), len(whole), 3):
        path.write_bytes(whole[:end])
        with pytest.raises(InputError, match=r"old\.pth: it is cut short"):
            load_tensors(path)


def test_an_old_file_gets_no_more_memory_than_its_length(save_old, monkeypatch):
    path = save_old({"weight": torch.ones(77)})
    whole = path.read_bytes()
    asked = []
    monkeypatch.setattr(torch, "empty", lambda length, dtype: asked.append(length))
    long_storage = whole.replace(b"KM", b"J" + struct.pack("<i", 2**30), 1)
    far_index = whole.replace(b"}q\x00X", b"}r" + struct.pack("<I", 10**6) + b"X", 1)
    for damaged in (long_storage, far_index):
        assert damaged != whole
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load_tensors(path)
    assert not asked


def test_a_small_archive_that_unpacks_to_a_large_one_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pth", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("data/0", bytes(80 * 2**20))
    with pytest.raises(InputError, match="bytes when unpacked"):
        load_tensors(tmp_path / "a.pth")
