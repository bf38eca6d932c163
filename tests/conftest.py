import gc
import os
from pathlib import Path

import pytest
import torch

from densecap3d.data.rooms.write import write_rooms


def pytest_configure():
    torch.set_num_threads(1)  # the tests run in several processes
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the libraries hold


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans, captions, weights and reference outputs."""
    folder = os.environ.get("DENSECAP3D_TEST_DATA")
    if not folder:
        pytest.skip("DENSECAP3D_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def rooms(tmp_path_factory):
    """Twelve generated rooms: a folder with scannet/, scanrefer/ and nr3d.csv."""
    folder = tmp_path_factory.mktemp("rooms")
    write_rooms(folder, 12, 0)
    return folder
