import numpy as np
import pytest
from tests.formats.exports import Y_UP, turn
from trimesh.creation import box
from trimesh.sample import sample_surface
from trimesh.transformations import rotation_matrix

from densecap3d import InputError, read_scan
from densecap3d.geometry.frame import UPRIGHT, Frame, find_frame
from densecap3d.geometry.normals import estimate_normals, face_the_room
from densecap3d.structures.scan import Scan

FAR = np.array([500_000, 5_400_000, 300])


def furnished_room(seed=0):
    """A floor and walls around the origin, a cabinet, and a bed at an angle; with true normals."""
    walls = box(bounds=[(-3, -2, 0), (3, 2, 2.5)])
    walls.invert()
    bed = box(bounds=[(-1.8, -1, 0), (0, 0.4, 0.5)]).apply_transform(rotation_matrix(0.4, (0, 0, 1)))
    mesh = walls + bed + box(bounds=[(1.2, 0.2, 0), (2, 1, 1.2)])
    xyz, faces = sample_surface(mesh, 20_000, seed=seed)
    seen = mesh.face_normals[faces, 2] > -0.5
    return Scan("room", xyz[seen], normals=mesh.face_normals[faces[seen]])


@pytest.fixture(scope="module")
def room():
    return furnished_room()


@pytest.mark.parametrize("up", UPRIGHT)
def test_boxes_keep_their_corners_in_the_file(up):
    rng = np.random.default_rng(0)
    frame, center, size = Frame(up, 0.01, rng.uniform(-1, 1), FAR), rng.normal(size=3), rng.uniform(1, 2, 3)
    axis = np.eye(3)["xyz".index(up[-1])] * (-1 if "-" in up else 1)
    np.testing.assert_array_equal(frame.axes[2], axis)
    assert np.linalg.det(frame.axes) == pytest.approx(1)
    corner = frame.to_file(center) + rotation_matrix(frame.yaw, axis)[:3, :3] @ frame.size_to_file(size) / 2
    np.testing.assert_allclose(np.abs(frame.to_model(corner) - center), size / 2, atol=1e-6)


@pytest.mark.parametrize(("index", "up"), list(enumerate(UPRIGHT)))
def test_the_room_is_found_among_strays(index, up):
    xyz, rng = furnished_room(index).xyz, np.random.default_rng(index)
    true = Frame(up, 0.001, rng.uniform(-0.7, 0.7), FAR)
    strays = np.vstack([rng.uniform(-12, 12, (len(xyz) // 50, 3)), [[1e30, 0, 0], [np.nan] * 3]])
    frame, rows = find_frame(Scan("room", true.to_file(np.vstack([xyz, strays]))), up, 0.001)
    assert frame.yaw == pytest.approx(true.yaw, abs=0.01)
    np.testing.assert_allclose(true.to_model(frame.origin), 0, atol=0.03)
    assert (rows >= len(xyz)).sum() < len(strays) / 20


@pytest.mark.parametrize(
    ("matrix", "options", "cause"),
    [
        (np.eye(3) * 1000, {}, "m across.*--scale"),
        (np.eye(3) / 0.3048, {}, "m high.*--scale"),
        (np.eye(3) * 0, {}, "at least 100"),
        (np.eye(3), {"scale": 0.001}, "m across"),
        (np.eye(3), {"scale": -1}, "positive"),
        (np.eye(3), {"up": "north"}, "one of"),
        (Y_UP.T, {}, "--up y"),
        (Y_UP.T * 0.7, {}, "--up y"),
        (Y_UP * 0.7, {}, "--up -y"),
        (np.diag([1, -1, -1]), {}, "--up -z"),
        (turn(0.5) @ Y_UP.T, {}, "--up y"),
    ],
)
def test_senseless_scans_are_refused(room, matrix, options, cause):
    with pytest.raises(InputError, match=cause):
        find_frame(Scan("room", room.xyz @ matrix), **options)


def test_a_low_scan_in_feet_is_refused(real_data):
    xyz = read_scan(real_data / "scannet/scans/scene0470_00").xyz
    assert find_frame(Scan("room", xyz))[0].scale == 1
    with pytest.raises(InputError, match=r"most furniture.*--scale"):
        find_frame(Scan("room", xyz / 0.3048))


def test_estimated_normals_face_the_room(room):
    normals = estimate_normals(room.xyz, 0)
    assert ((normals * room.normals).sum(1) > 0).mean() > 0.95
    assert face_the_room(room.xyz, normals, 0)
    assert not face_the_room(room.xyz, -normals, 0)
    assert not face_the_room(
        room.xyz, normals * np.random.default_rng(0).choice([-1, 1], (len(normals), 1)), 0
    )
