import errno
import fcntl
import json
import logging
import os
import shutil
import signal
import threading
import time
from multiprocessing import get_context
from pathlib import Path

import h5py
import numpy as np
import pytest
from filelock import FileLock
from tests.data.copies import SCENE, assert_same_scan, copy_rooms, edit_json, opened, scan_file

from densecap3d.data import cache as cache_module
from densecap3d.data import shards
from densecap3d.formats.layout import ScanFiles
from densecap3d.formats.scannet import GROUPS, INFO, LABEL_MAP, MESH
from densecap3d.formats.scans import read_scan
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features, Inputs
from densecap3d.structures.scan import Scan


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """A function that gives the scans read from their sources, by any process, since its last call."""
    log, read = tmp_path / "reads", ScanFiles.read

    def logged(files, label_map):
        with log.open("a") as file:
            file.write(files.name + "\n")
        return read(files, label_map)

    def take():
        names = log.read_text().split()
        log.write_text("")
        return names

    log.touch()
    monkeypatch.setattr(ScanFiles, "read", logged)
    return take


def assert_whole(data, root):
    for scene in data.scene_ids("train", False) + data.scene_ids("val", False):
        assert_same_scan(data.scan(scene), read_scan(root / "scannet/scans" / scene))


def test_only_changed_scans_are_redone(rooms, tmp_path, reads):
    first = opened(rooms, tmp_path / "cache")
    assert len(reads()) == 12
    root = copy_rooms(rooms, tmp_path)
    os.utime(scan_file(root, MESH), (0, 0))
    assert opened(root, tmp_path / "cache").fingerprint == first.fingerprint
    assert reads() == []

    mesh = scan_file(root, MESH)
    content = bytearray(mesh.read_bytes())
    content[content.index(b"end_header\n") + 23] ^= 255  # the first vertex's red
    mesh.write_bytes(content)
    os.utime(mesh, (0, 0))  # the same size and time as before
    changed = opened(root, tmp_path / "cache")
    assert reads() == [SCENE] and changed.fingerprint != first.fingerprint
    assert_whole(changed, root)


def test_label_map_and_captions_count(rooms, tmp_path):
    root = copy_rooms(rooms, tmp_path)
    first = opened(root, tmp_path / "cache")
    edit_json(root / "scanrefer/ScanRefer_filtered_train.json", list.pop)
    assert opened(root, tmp_path / "cache").fingerprint != first.fingerprint
    path = root / "scannet" / LABEL_MAP
    path.write_text(path.read_text().replace("floor\t\t2", "floor\t\t40"))
    assert len(opened(root, tmp_path / "cache").objects(SCENE)) == len(first.objects(SCENE)) + 1


def test_kept_points_are_seeded_and_follow_the_input(rooms, tmp_path, monkeypatch):
    monkeypatch.setattr("densecap3d.data.catalog.KEPT_POINTS", 600)
    first, second = (opened(rooms, tmp_path / str(seed), seed=seed).scan(SCENE) for seed in range(2))
    assert_same_scan(first, second)
    assert len(np.unique(first.xyz, axis=0)) > 550 and len(first.xyz) == 600
    np.testing.assert_array_equal(first.objects.size, read_scan(scan_file(rooms, MESH).parent).objects.size)
    assert len(opened(rooms, tmp_path / "0", inputs=Inputs(700, Features())).scan(SCENE).xyz) == 700


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-99], lambda b: b[:999] + b"????" + b[1003:]])
def test_damaged_files_are_rebuilt(rooms, tmp_path, reads, damage):
    data = opened(rooms, tmp_path / "cache")
    [shard] = tmp_path.rglob(f"{SCENE}.*.h5")
    for path, redone in [(shard, [SCENE]), (shard.with_name(cache_module.INDEXES[-1]), [])]:
        reads()
        path.write_bytes(damage(path.read_bytes()))
        if path == shard:
            with pytest.raises(InputError, match=shard.name):
                data.scan(SCENE)
        data = opened(rooms, tmp_path / "cache")
        assert reads() == redone
        assert_whole(data, rooms)


def test_damage_that_keeps_size_and_time_is_rebuilt_once_found(rooms, tmp_path, reads):
    data = opened(rooms, tmp_path / "cache")
    [shard] = tmp_path.rglob(f"{SCENE}.*.h5")
    before = shard.stat()
    shard.write_bytes(shard.read_bytes()[::-1])
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    reads()
    with pytest.raises(InputError, match="Run again"):
        data.scan(SCENE)
    data = opened(rooms, tmp_path / "cache")
    assert reads() == [SCENE]
    assert_whole(data, rooms)


def test_two_at_once_build_each_scan_once(rooms, tmp_path, reads):
    processes = [
        get_context("fork").Process(target=opened, args=(rooms, tmp_path / "cache")) for _ in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert len(reads()) == 12


def test_killed_build_is_taken_up(rooms, tmp_path, reads):
    def build_until_killed():
        def replace(scratch, path, replace=Path.replace):
            if len(list(path.parent.glob("*.h5"))) == 5:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(scratch, path)

        Path.replace = replace
        opened(rooms, tmp_path / "cache")

    process = get_context("fork").Process(target=build_until_killed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(reads()) == 6 and list(tmp_path.rglob("*.partial"))
    data = opened(rooms, tmp_path / "cache")
    assert len(reads()) == 7 and not list(tmp_path.rglob("*.partial"))
    assert_whole(data, rooms)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_killed_builds_lock_does_not_block(rooms, tmp_path, monkeypatch, reads, code):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    def no_waiting(message, *args):
        raise AssertionError(message % args)

    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/lock").write_text("1\nanother-host\n")
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(cache_module.log, "info", no_waiting)
    assert_whole(opened(rooms, tmp_path), rooms)
    assert (tmp_path / "v1" / cache_module.INDEXES[-1]).exists()


def test_a_wait_names_the_lock(rooms, tmp_path, caplog):
    (tmp_path / "v1").mkdir()
    build = threading.Thread(target=opened, args=(rooms, tmp_path))
    with caplog.at_level(logging.INFO, cache_module.log.name), FileLock(tmp_path / "v1/lock"):
        build.start()
        while build.is_alive() and "Waiting" not in caplog.text:
            build.join(0.05)
        assert not list(tmp_path.rglob("*.h5"))
    build.join()
    assert str(tmp_path / "v1/lock") in caplog.text


def test_first_index_is_used(rooms, tmp_path, monkeypatch):
    first = opened(rooms, tmp_path)
    old, new = (tmp_path / "v1" / name for name in cache_module.INDEXES)
    rows = {key: row[:6] for key, row in json.loads(shards.read_checked(new)).items()}
    shards.write_checked(old, json.dumps(rows).encode())
    new.unlink()
    monkeypatch.delattr(cache_module.ShardCache, "prepare")
    assert opened(rooms, tmp_path).fingerprints == first.fingerprints


def test_shard_names_and_fingerprint_are_those_of_the_first_release(tmp_path):
    arrays = {
        "aligned_vert": np.arange(24.0).reshape(4, 6),
        "ins_label": np.array([1, 0, 0, 0], np.uint32),
        "aligned_bbox": np.array([[0, 1, 2, 1, 1, 1, 5, 0.0]]),
    }
    for ending, array in arrays.items():
        np.save(tmp_path / f"a_{ending}.npy", array)
    (tmp_path / "train.json").write_text('[{"scene_id": "a", "object_id": 0, "token": ["chair"]}]')
    options = {"scans": tmp_path, "annotations": tmp_path / "train.json", "splits": ["train"]}
    data = opened(tmp_path, tmp_path, inputs=Inputs(4, Features(normal=False)), **options)
    assert [path.name for path in tmp_path.rglob("*.h5")] == ["a.d226a2a4940ba14555b222c033a8981f.h5"]
    assert data.fingerprint == "e3401c63811070896f41956f0378c5a5"


def test_each_splits_fingerprint_follows_only_its_own_data(rooms, tmp_path):
    first = opened(rooms, tmp_path / "cache").fingerprints
    root = copy_rooms(rooms, tmp_path)
    moved = opened(root, tmp_path / "other", inputs=Inputs(60_000, Features()), splits=["val"])
    assert moved.fingerprints == {"val": first["val"]} and first["val"] != first["train"]
    edit_json(scan_file(root, GROUPS), lambda file: file["segGroups"].pop())
    changed = opened(root, tmp_path / "cache").fingerprints
    assert changed["val"] == first["val"] and changed["train"] != first["train"]
    edit_json(root / "scanrefer/ScanRefer_filtered_val.json", list.pop)
    assert opened(root, tmp_path / "cache").fingerprints["val"] != first["val"]


def test_parallel_build(rooms, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "SCANS_PER_WORKER", 1)
    assert_whole(opened(rooms, tmp_path / "cache", workers=2), rooms)


def test_scan_that_changes_while_it_is_read(rooms, tmp_path, monkeypatch):
    root, read = copy_rooms(rooms, tmp_path), ScanFiles.read

    def read_and_change(files, label_map):
        time.sleep(0.01 * (files.name == SCENE))
        scan_file(root, INFO).touch()
        return read(files, label_map)

    monkeypatch.setattr(ScanFiles, "read", read_and_change)
    with pytest.raises(InputError, match=f"{SCENE} changed while"):
        opened(root, tmp_path / "cache")
    assert not list(tmp_path.rglob(f"{SCENE}.*.h5"))


def test_read_only_cache(rooms, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):  # file modes do not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    opened(rooms, tmp_path / "built")
    cache = shutil.copytree(tmp_path / "built", tmp_path / "cache", copy_function=shutil.copy)
    root = copy_rooms(rooms, tmp_path)
    for name in ("cache.locks.acquire", "shards.atomic_path"):
        monkeypatch.setattr(f"densecap3d.data.{name}", refuse)
    assert_whole(opened(rooms, tmp_path / "built"), rooms)
    assert_whole(opened(root, cache), root)
    edit_json(scan_file(root, GROUPS), lambda file: file["segGroups"].pop())
    with pytest.raises(InputError, match=r"cache cannot be written:\n.*Read-only"):
        opened(root, cache)


def test_stored_shard_opens():
    path = Path(__file__).parent / "samples/shard-v1.h5"
    scan, rows, source_points, *_ = shards.read_shard(path)
    assert (scan.name, source_points, rows.tolist()) == ("sample", 6, [0, 2, 5])
    assert scan.xyz.tolist() == [[0, 0.25, 0.5], [1.5, 1.75, 2], [3.75, 4, 4.25]]
    assert scan.rgb.tolist() == [[0, 10, 20], [60, 70, 80], [150, 160, 170]]
    assert scan.normals.tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert scan.point_object_id.tolist() == [-1, 131, 4]
    assert [values.tolist() for values in vars(scan.objects).values()] == [
        [[1, 2, 3]],
        [[4, 5, 0]],
        [2],
        [131],
    ]
    with h5py.File(path) as file:  # the checksum does not disturb other readers
        assert file.attrs["format"] == 1


def test_newer_shard_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shards, "FORMAT", shards.FORMAT + 1)
        shards.write_shard(tmp_path / "new.h5", shards.Shard(Scan("a", np.eye(3)), np.arange(3), 3))
    with pytest.raises(InputError, match=r"new\.h5.*newer"):
        shards.read_shard(tmp_path / "new.h5")
