import numpy as np
import pytest
from tests.multiview.recordings import SCANNET, intrinsics, pose, render, wall_points, write_folder

from densecap3d import InputError
from densecap3d.formats.frames import read_recording
from densecap3d.multiview import projection
from densecap3d.multiview.projection import project, read_view


def first_view(folder):
    recording = read_recording(folder)
    return read_view(recording, recording.frames[0])


@pytest.mark.parametrize("seed", range(6))
def test_another_camera_puts_a_point_in_the_cell_that_shows_it(tmp_path, seed):
    rng = np.random.default_rng(seed)
    size = [(320, 180), (180, 320), (320, 240)][seed % 3]
    camera, matrix = intrinsics(rng.uniform(150, 240), *size, rng.uniform(-12, 12)), pose(rng.uniform(0, 360))
    halved = np.array([[0.5, 0, -0.25], [0, 0.5, -0.25], [0, 0, 1]]) @ camera
    frame = render(matrix, camera, size)[0], render(matrix, halved, (size[0] // 2, size[1] // 2))[1], matrix
    view = first_view(write_folder(tmp_path, [frame], cameras={"intrinsic_color": camera}))
    shown = view.image.reshape(32, 8, 41, 8, 3).mean((1, 3)) / 60  # the colour is the position
    cells = np.arange(32 * 41).reshape(32, 41)[1:-1, 1:-1].ravel()
    xyz = shown.reshape(-1, 3)[cells].astype(np.float32)
    sighting = project(xyz.T, matrix, view.depth, view.camera)
    assert len(sighting.rows) > 0.95 * len(cells)
    np.testing.assert_array_equal(sighting.cells, cells[sighting.rows])
    walls = wall_points(20_000)
    rows, cells, _ = project(walls.T, matrix, view.depth, view.camera)
    assert np.abs((walls[rows] - shown.reshape(-1, 3)[cells]).mean(0)).max() < 0.01


def test_scannets_camera_is_known_at_any_image_size(tmp_path):
    assert first_view(write_folder(tmp_path)).camera == projection.SCANNET
    color = intrinsics(1165, 1296, 968, shift=5)
    cameras = {"intrinsic/intrinsic_color": color, "intrinsic/intrinsic_depth": SCANNET}
    assert first_view(write_folder(tmp_path, cameras=cameras)).camera == projection.SCANNET


OWN = intrinsics(50, 80, 60)


@pytest.mark.parametrize(
    ("cameras", "cause"),
    [
        ({"intrinsic": intrinsics(400, 640, 480)}, "not those of 80 x 60 pixels"),
        ({"intrinsic_color": OWN, "intrinsic_depth": intrinsics(55, 80, 60)}, "different cameras"),
        ({"intrinsic_color": OWN, "extrinsic_depth": np.eye(4) + 0.02 * np.eye(4, k=3)}, "different cameras"),
    ],
)
def test_cameras_that_cannot_be_used(tmp_path, cameras, cause):
    with pytest.raises(InputError, match=cause):
        first_view(write_folder(tmp_path, cameras=cameras))


@pytest.mark.parametrize(
    ("point", "depth", "cell"),
    [
        ((0, 0.01, 2), 2.04, 16 * 41 + 20),
        ((-1.05, -0.78, 2), 2, 1),
        ((0, 0, 2), 2.06, None),
        ((0, 0, 0.67), 0.67, None),
        ((0, 0, 3.99), 4.01, None),
        ((1.07, 0, 2), 2, None),
        ((0, -0.8, 2), 2, None),
        ((0, 0, -2), 2, None),
    ],
)
def test_what_scannets_camera_sees(point, depth, cell):
    sighting = project(np.float32(point)[:, None], np.eye(4), np.full((32, 41), depth), projection.SCANNET)
    assert sighting.cells.tolist() == ([] if cell is None else [cell])
