from itertools import product

import numpy as np
import pytest

from densecap3d.data.transforms import Augmentation, Motion, random_crop
from densecap3d.formats.mesh import vertex_normals


@pytest.mark.parametrize("seed", range(10))
def test_normals_follow_the_surface(seed):
    rng = np.random.default_rng(seed)
    xyz, face = rng.normal(size=(3, 3)), np.array([[0, 1, 2]])
    points = np.c_[xyz, np.ones(3), vertex_normals(xyz, face)].astype(np.float32)
    motion = Motion.draw(Augmentation(mirror=True, quarter_turns=True, yaw=30, tilt=30, shift=1), rng)
    motion.move_points(points, normal_column=4)
    winding = np.linalg.det(motion.turn)  # a mirror reverses it
    np.testing.assert_allclose(points[:, 4:], winding * vertex_normals(points[:, :3], face), atol=1e-5)
    assert (points[:, 3] == 1).all()


@pytest.mark.parametrize("seed", range(10))
def test_boxes_enclose_their_moved_corners(seed):
    rng = np.random.default_rng(seed)
    center, size = rng.normal(size=(1, 3)), rng.uniform(size=(1, 3))
    corners = (center + size * list(product((-0.5, 0.5), repeat=3))).astype(np.float32)
    motion = Motion.draw(Augmentation(mirror=True, quarter_turns=True, yaw=30, shift=1), rng)
    motion.move_points(corners, None)
    expected = [[corners.mean(0)], [np.ptp(corners, axis=0)]]
    np.testing.assert_allclose(motion.move_boxes(center, size), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "turns", "determinants"),
    [({}, 1, {1}), ({"quarter_turns": True}, 4, {1}), ({"mirror": True}, 4, {-1, 1})],
)
def test_turns(options, turns, determinants):
    rng = np.random.default_rng(0)
    motions = [Motion.draw(Augmentation(**options, yaw=5), rng) for _ in range(99)]
    assert len({motion.turn.tobytes() for motion in motions}) == turns
    assert {round(np.linalg.det(motion.turn)) for motion in motions} == determinants
    yaws = [np.degrees(np.arcsin((motion.matrix @ motion.turn.T)[1, 0])) for motion in motions]
    assert -5 <= min(yaws) < -4 and 4 < max(yaws) <= 5


@pytest.mark.parametrize(("seed", "boxes"), list(product(range(4), (0, 1, 30))))
def test_crop_is_a_cuboid_with_enough_points_and_a_box(seed, boxes):
    rng = np.random.default_rng(seed)
    xyz, centers = rng.uniform(size=(9000, 3)).astype(np.float32), rng.uniform(0.2, 0.8, size=(boxes, 3))
    rows, present = random_crop(xyz, centers, 4000, rng)
    low, high = xyz[rows].min(0), xyz[rows].max(0)
    assert 3000 <= len(rows) < 9000 and present.any() == (boxes > 0)
    assert rows.tolist() == np.flatnonzero(((xyz >= low) & (xyz <= high)).all(1)).tolist()
    assert present.tolist() == ((centers >= low) & (centers <= high)).all(1).tolist()
    rows, present = random_crop(xyz[:2999], centers, 4000, rng)
    assert len(rows) == 2999 and present.all()
