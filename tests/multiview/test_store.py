import os
import signal
import sys
from itertools import count

import h5py
import numpy as np
import pytest

from densecap3d import InputError
from densecap3d.multiview.store import open_features

RNG = np.random.default_rng(0)
OLD = {name: RNG.random((9, 128), np.float32) for name in ("kept", "replaced")}
NEW = {name: RNG.random((rows, 128), np.float32) for name, rows in (("added", 300), ("replaced", 5))}


def fill(path, scans, weights="w"):
    """Add what is not done yet, and say what that was."""
    with open_features(path, weights) as store:
        done = store.contents()
        lacking = [name for name, values in scans.items() if done.get(name) != {"rows": str(len(values))}]
        for name in lacking:
            store.add(name, scans[name], {"rows": str(len(scans[name]))})
    return lacking


def read(path):
    with h5py.File(path, libver="latest") as file:
        return {name: dataset[:].tolist() for name, dataset in file.items()}


def killed_at(step, path):
    """Fill in a process that gets SIGKILL before this line of the store's. False if it ended earlier."""
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        assert status in (0, signal.SIGKILL)
        return bool(status)
    steps = count()

    def trace(frame, event, _):
        if frame.f_code.co_name not in ("add", "merge", "_create"):
            return None
        if event == "line" and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    try:
        sys.settrace(trace)
        fill(path, NEW)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_kill_at_any_line_loses_only_the_scan_in_hand(tmp_path):
    fill(path := tmp_path / "a.hdf5", OLD)
    before, redone = path.read_bytes(), []
    after = {name: values.tolist() for name, values in (OLD | NEW).items()}
    while killed_at(len(redone), path):
        assert path.read_bytes() == before or read(path) == after
        redone.append(len(fill(path, NEW)))
        assert read(path) == after
        assert list(tmp_path.iterdir()) == [path]
        path.write_bytes(before)
    assert redone == sorted(redone, reverse=True)
    assert set(redone) == {0, 1, 2}


def test_only_its_own_file_is_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with h5py.File(tmp_path / "authors.hdf5", "w") as file:
        file["kept"] = OLD["kept"]
    fill(tmp_path / "other.hdf5", OLD, "other weights")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        with pytest.raises(InputError, match="other weights" if path.stem == "other" else "did not write it"):
            fill(path, NEW)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_file_that_appears_meanwhile_stays_and_so_does_the_work(tmp_path):
    with (
        pytest.raises(InputError, match="did not write it"),
        open_features(path := tmp_path / "a", "w") as store,
    ):
        store.add("added", NEW["added"], {"rows": "300"})
        path.write_text("mine")
    assert path.read_text() == "mine"
    path.unlink()
    assert fill(path, NEW) == ["replaced"]


def test_two_runs_do_not_share_a_file(tmp_path):
    with open_features(tmp_path / "a", "w"), pytest.raises(InputError, match="another run"):
        fill(tmp_path / "a", NEW)
