import numpy as np
from tests.multiview.recordings import pose, render, wall_points, write_folder, write_weights

from densecap3d.formats.frames import read_recording
from densecap3d.multiview.enet import load_enet
from densecap3d.multiview.features import pool_features


def test_a_camera_that_walks_gives_the_same_features_in_millimetres(tmp_path):
    enet, xyz = load_enet(write_weights(tmp_path / "enet.pth")), wall_points().astype(float)
    poses = [pose(0), pose(180)]
    poses[1][:3, 3] += 1.0, 0.8, 0.3
    frames = [render(matrix) for matrix in poses]
    expected, seen = pool_features(xyz, read_recording(write_folder(tmp_path / "metres", frames)), enet)
    assert seen > 0.1

    for matrix in poses:
        matrix[:3, 3] *= 1000
    recording = read_recording(write_folder(tmp_path / "millimetres", frames))
    features, _ = pool_features(1000 * xyz, recording, enet, scale=0.001)
    np.testing.assert_allclose(features, expected, atol=1e-5)
