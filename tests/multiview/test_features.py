import numpy as np
import pytest
import torch
from tests.formats.exports import export
from tests.multiview import recordings
from tests.multiview.recordings import ALIGNMENT, FRAMES, LOST, pose, wall_points, write_folder, write_sens

from densecap3d import InputError, read_scan
from densecap3d.formats.frames import read_recording
from densecap3d.multiview import scan_features
from densecap3d.multiview.enet import load_enet
from densecap3d.multiview.features import choose_frames
from densecap3d.multiview.projection import project, read_view
from densecap3d.structures.scan import Scan

NAME = "scene0000_00"
ROOM = Scan(NAME, wall_points())
pytestmark = pytest.mark.filterwarnings("ignore:.*the frames see only")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return recordings.write_weights(tmp_path_factory.mktemp("weights") / "enet.pth")


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("frames") / NAME)


@pytest.fixture(scope="module")
def expected(weights, frames):
    """Each point's maximum, worked out point by point."""
    recording, enet, given = read_recording(frames), load_enet(weights), [[] for _ in ROOM.xyz]
    for frame in recording.frames:
        view = read_view(recording, frame)
        grid = enet(torch.tensor(view.image)[None]).reshape(-1, 128).numpy()
        for row, cell in zip(*project(ROOM.xyz.T, frame.pose, view.depth, view.camera)[:2], strict=True):
            given[row].append(grid[cell])
    assert {len(values) for values in given} == {0, 1, 2}
    return np.array([np.max(values, axis=0) if values else np.zeros(128) for values in given], np.float32)


def assert_close(features, expected):
    np.testing.assert_allclose(features, expected, atol=1e-5, strict=True)


def test_a_point_gets_the_maximum_of_the_frames_that_see_it(frames, weights, expected):
    with pytest.warns(UserWarning, match=f"the frames see only {expected.any(1).mean():.0%}"):
        assert_close(scan_features(ROOM, frames, weights), expected)
    assert (expected < 0).any()


def test_scannets_alignment_is_undone(tmp_path, frames, weights, expected):
    aligned = recordings.write_arrays(tmp_path, NAME)
    assert_close(scan_features(aligned, frames.parent, weights), expected)
    with pytest.raises(InputError, match=r"do not fit the scan.*before any alignment"):
        scan_features(read_scan(aligned), frames, weights)
    (tmp_path / f"{NAME}_vert.npy").unlink()
    with pytest.raises(InputError, match=r"_vert\.npy: no such file"):
        scan_features(aligned, frames, weights)

    sens = write_sens(tmp_path / NAME / f"{NAME}.sens")
    export(tmp_path / "cloud.ply", ROOM.xyz, None).rename(sens.with_name(f"{NAME}_vh_clean_2.ply"))
    sens.with_suffix(".txt").write_text("axisAlignment = " + " ".join(map(str, ALIGNMENT.ravel())))
    for scan in (sens.parent, read_scan(sens.parent)):
        assert_close(scan_features(scan, sens, weights), expected)


def test_a_users_scan_in_millimetres_far_from_the_origin(tmp_path, weights, expected):
    shift, moved = np.array([5e8, 4e9, 0]), []
    for color, depth, matrix in FRAMES:
        moved.append((color, depth, np.c_[matrix[:, :3], np.r_[1000 * matrix[:3, 3] + shift, 1]]))
    np.save(tmp_path / "mine.npy", 1000 * ROOM.xyz.astype(float) + shift)
    folder = write_folder(tmp_path / "frames", moved)
    with pytest.raises(InputError, match="the camera is unknown"):
        scan_features(tmp_path / "mine.npy", folder, weights, scale=0.001)
    write_folder(folder, moved, cameras={"intrinsic": recordings.SCANNET})
    assert_close(scan_features(tmp_path / "mine.npy", folder, weights, scale=0.001), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda matrix: LOST, "the poses of all 3 frames are lost"),
        (lambda matrix: matrix.T, "frame 0 is not a rotation and a translation"),
        (lambda matrix: matrix @ np.diag([1, -1, -1, 1]), "do not fit the scan"),
        (lambda matrix: matrix + 50 * np.eye(4, k=3), "see none of the scan"),
    ],
)
def test_wrong_poses(tmp_path, weights, change, cause):
    folder = write_folder(tmp_path, [(color, depth, change(matrix)) for color, depth, matrix in FRAMES])
    with pytest.raises(InputError, match=cause):
        scan_features(ROOM, folder, weights)


@pytest.mark.parametrize(
    ("degrees", "every", "chosen"),
    [(0.8, None, [0, 40]), (16, None, [*range(20), *range(21, 45)]), (0.8, 10, [0, 10, 30, 40])],
)
def test_a_video_gives_every_twentieth_frame(tmp_path, degrees, every, chosen):
    video = [(*FRAMES[0][:2], LOST if index == 20 else pose(degrees * index)) for index in range(45)]
    recording, lost = choose_frames(write_sens(tmp_path / "a.sens", video), "a", every)
    assert ([int(frame.name) for frame in recording.frames], lost) == (chosen, 1)
