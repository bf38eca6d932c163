import random
import re
import shutil

import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from tests.data.copies import SCENE, assert_same_scan, edit_json, export_arrays, scan_file

from densecap3d.formats.mesh import vertex_normals
from densecap3d.formats.scannet import GROUPS, INFO, LABEL_MAP, MESH, SEGMENTS
from densecap3d.formats.scans import read_objects, read_scan
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.errors import InputError


@pytest.fixture
def root(rooms, tmp_path):
    """A ScanNet root with one scan."""
    root = tmp_path / "mes données [1]"
    shutil.copytree(scan_file(rooms, MESH).parent, scan_file(root, MESH).parent)
    shutil.copy(rooms / "scannet" / LABEL_MAP, root / "scannet")
    return root


def read(root):
    return read_scan(scan_file(root, MESH).parent)


@pytest.mark.parametrize("scene", ["scene0000_00", "scene0470_00"])
def test_published_boxes(real_data, scene):
    published = np.load(real_data / "layouts/boxes.npz")[scene]
    objects = read_scan(real_data / "scannet/scans" / scene).objects
    np.testing.assert_allclose(np.c_[objects.center, objects.size], published[:, :6], rtol=0, atol=1e-4)
    assert objects.object_id.tolist() == published[:, 7].tolist()
    assert (objects.label == CLASSES.index("refrigerator")).tolist() == (published[:, 6] == 24).tolist()


def test_real_arrays_agree_with_the_raw_scan(real_data):
    raw = read_scan(real_data / "scannet/scans/scene0000_00")
    arrays = read_scan(real_data / "scannet_data/scene0000_00_sem_label.npy")
    distance, rows = KDTree(raw.xyz).query(arrays.xyz)
    assert distance.max() < 1e-5
    assert (raw.point_object_id[rows] == arrays.point_object_id).mean() > 0.999
    assert raw.objects.label.tolist() == arrays.objects.label.tolist()
    # The export's normals count only some of a vertex's faces, which costs 3.5 degrees.
    assert np.median((raw.normals[rows] * arrays.normals).sum(1)) > np.cos(np.radians(4))


@pytest.mark.parametrize("seed", range(5))
def test_normals_sum_all_faces_and_turn_with_the_mesh(seed):
    rng = np.random.default_rng(seed)
    xyz, faces = rng.normal(size=(21, 3)), np.array([rng.permutation(20)[:3] for _ in range(99)])
    expected = trimesh.geometry.mean_vertex_normals(21, faces, trimesh.triangles.normals(xyz[faces])[0])
    turn = Rotation.from_rotvec(rng.normal(size=3)).as_matrix()
    degenerate = np.r_[faces, [[0, 0, 1]]]
    np.testing.assert_allclose(vertex_normals(xyz @ turn + 5, degenerate), expected @ turn, atol=1e-6)


def test_arrays_give_the_raw_scan_with_aligned_normals(root, tmp_path):
    folder = export_arrays(root, tmp_path / "arrays")
    for path in folder.iterdir():
        assert_same_scan(read_scan(path), read(root), atol=1e-4)
    (folder / f"{SCENE}_vert.npy").unlink()
    assert read_scan(folder / f"{SCENE}_aligned_vert.npy").normals is None
    (folder / f"{SCENE}_ins_label.npy").unlink()
    assert read_scan(folder / f"{SCENE}_aligned_vert.npy").aligned
    assert not read_scan(scan_file(root, MESH)).aligned


def test_objects_from_each_layout(root, tmp_path):
    folder = export_arrays(root, tmp_path / "boxes")
    for path in folder.glob("*[tl].npy"):
        path.unlink()
    np.savez(tmp_path / "boxes.npz", **{SCENE: np.load(folder / f"{SCENE}_aligned_bbox.npy"), "bad": [1]})
    for place in (root / "scannet", root / "scannet/scans", folder, tmp_path / "boxes.npz"):
        np.testing.assert_array_equal(read_objects(place, [SCENE])[SCENE].size, read(root).objects.size)
        with pytest.raises(InputError, match="lacks 1 of 2 scans, such as scene9_9"):
            read_objects(place, [SCENE, "scene9_9"])


def test_points_without_labels(root):
    labelled = read(root)
    (root / "scannet" / LABEL_MAP).unlink()
    assert read(root).objects is None and read(root).aligned and labelled.aligned
    np.testing.assert_array_equal(read(root).xyz, labelled.xyz)
    scan_file(root, INFO).write_text("sceneType = Test\n")
    assert read(root).xyz.min() == 0  # left in the scan's own frame
    assert not read(root).aligned


def test_text_files_as_people_save_them(root):
    clean = read(root)
    scan_file(root, "_vh_clean.aggregation.json").write_text("{}")
    scan_file(root, INFO).write_text(
        "appVersionId = 1\n" + scan_file(root, INFO).read_text().replace("\n", " \n")
    )
    edit_json(
        scan_file(root, GROUPS), lambda file: [g.update(objectId=str(g["id"])) for g in file["segGroups"]]
    )
    label_map = root / "scannet" / LABEL_MAP
    label_map.write_text("Labels\n\n" + label_map.read_text().upper().replace("\t", ";"))
    for path in (label_map, *(scan_file(root, ending) for ending in (INFO, GROUPS, SEGMENTS))):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_scan(read(root), clean)


def test_objects_listed_twice_keep_their_later_ids(root):
    clean = read(root).objects

    def repeat(file):
        file["segGroups"] += [group | {"objectId": group["objectId"] + 31} for group in file["segGroups"]]

    edit_json(scan_file(root, GROUPS), repeat)
    assert read(root).objects.object_id.tolist() == (clean.object_id + 31).tolist()
    np.testing.assert_array_equal(read(root).objects.size, clean.size)


@pytest.mark.parametrize(
    ("ending", "pattern", "replacement", "cause"),
    [
        (MESH, rb"(?s).+", b"", "empty"),
        (MESH, rb"(?s).{99}\Z", b"", "cut short"),
        (MESH, rb"vertex \d+", b"vertex 99999999999", "limit of 10,000,000"),
        (MESH, rb"face \d+", b"face 99999999999", "cut short"),
        (MESH, rb"(?s).{4}\Z", b"\xff\xff\xff\x0f", "not triangles of its"),
        (MESH, rb"(?s)(?<=end_header\n).{4}", b"\xff" * 4, "not finite"),
        (SEGMENTS, rb"\[", b"[0,", "segment ids for a mesh of"),
        (SEGMENTS, rb"segIndices", b"other", "no segIndices"),
        (GROUPS, rb'"wall"', b'"wal"', "unknown label 'wal'"),
        (GROUPS, rb'"segments": \[', b'"segments": [99999999,', "segment 99999999"),
        (GROUPS, rb"objectId", b"other", "expected segGroups"),
        (INFO, rb"axisAlignment", b"other", "no axisAlignment"),
        (INFO, rb"= \S+", b"=", "not 16 numbers"),
        (INFO, rb"= \S+", b"= 9", "not a rotation"),
    ],
)
def test_bad_raw_files(root, ending, pattern, replacement, cause):
    path = scan_file(root, ending)
    path.write_bytes(re.sub(pattern, replacement, path.read_bytes(), count=1))
    with pytest.raises(InputError, match=f"{re.escape(str(path))}: .*{cause}"):
        read(root)


@pytest.mark.parametrize(
    ("ending", "change", "cause"),
    [
        ("aligned_vert", lambda array: array[:, :4], "expected rows"),
        ("aligned_vert", lambda array: array / 255, "colours"),
        ("aligned_vert", lambda array: array * np.nan, "not finite"),
        ("aligned_vert", lambda array: array.astype(object), "not a NumPy array of numbers"),
        ("vert", lambda array: np.roll(array, 99, axis=0), "rows are not those"),
        ("ins_label", lambda array: array[1:], "does not label"),
        ("aligned_bbox", lambda array: array[:, :7], "8 columns"),
        ("aligned_bbox", lambda array: np.r_[array, array], "same object id"),
        ("aligned_bbox", lambda array: array + np.eye(8)[6] * 50, "unknown NYU40 id"),
        ("aligned_bbox", lambda array: array + np.eye(8)[0], "unaligned"),
    ],
)
def test_bad_arrays(root, tmp_path, ending, change, cause):
    path = export_arrays(root, tmp_path / "arrays") / f"{SCENE}_{ending}.npy"
    np.save(path, change(np.load(path)))
    with pytest.raises(InputError, match=f"{path.name}: .*{cause}"):
        read_scan(path)


def test_cut_files_are_refused_and_changed_bytes_never_crash(root, tmp_path):
    rng = random.Random(0)
    raw = [scan_file(root, ending) for ending in (MESH, SEGMENTS, GROUPS)]
    for path in [*raw, *sorted(export_arrays(root, tmp_path / "arrays").iterdir())]:
        clean, target = path.read_bytes(), path.parent if path in raw else path
        for _ in range(10):
            path.write_bytes(clean[: rng.randrange(min(len(clean), rng.choice([200, 10**9])))])
            with pytest.raises(InputError, match=path.name):
                read_scan(target)
            changed = bytearray(clean)
            changed[rng.randrange(min(len(clean), 300 if path in raw else 128))] = rng.randrange(32, 127)
            path.write_bytes(changed)
            try:
                assert np.isfinite(read_scan(target).xyz).all()
            except InputError as error:
                assert SCENE in str(error)
        path.write_bytes(clean)
