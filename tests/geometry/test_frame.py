from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from tests.geometry.rooms import FAR

from densecap3d.geometry.frame import CORNERS, UPRIGHT, Frame


@pytest.mark.parametrize("quarter", [False, True])
@pytest.mark.parametrize("degrees", [0, 35])
@pytest.mark.parametrize(("seed", "up"), list(enumerate(UPRIGHT)))
def test_size_tilt_and_yaw_give_the_corners_as_the_docs_say(seed, up, degrees, quarter):
    rng = np.random.default_rng(seed)
    axis = np.eye(3)["xyz".index(up[-1])] * (-1 if "-" in up else 1)
    hinge = np.cross(axis, rng.normal(size=3))
    tilt = Rotation.from_rotvec(degrees * hinge / np.linalg.norm(hinge), degrees=True)
    vertical, center, size = tilt.apply(axis), rng.normal(size=(1, 3)), rng.uniform(1, 2, (1, 3))
    frame = replace(Frame.along(vertical), scale=0.01, yaw=rng.uniform(-1, 1), origin=FAR, quarter=quarter)
    assert (frame.up, frame.tilt_degrees) == (up, pytest.approx(degrees))
    np.testing.assert_allclose(frame.axes[2], vertical, atol=1e-12)
    assert np.linalg.det(frame.axes) == pytest.approx(1)

    corners = frame.corners_to_file(center, size)[0]
    np.testing.assert_allclose(frame.to_model(corners), center + CORNERS * size, atol=1e-6)
    turn = Rotation.from_rotvec(frame.yaw * vertical) * tilt
    drawn = frame.to_file(center) + turn.apply(CORNERS * frame.size_to_file(size))
    assert np.linalg.norm(drawn[:, None] - corners, axis=2).min(0).max() < 1e-6
