import numpy as np
import pytest
from tests.data.rooms.samples import ROOMS

from densecap3d.data.rooms.furniture import SHAPES
from densecap3d.data.rooms.mesh import build_mesh
from densecap3d.data.rooms.room import COLORS, NAMES, Item, Room
from densecap3d.structures.classes import CLASSES


def triangles(mesh):
    """The centre, unit normal and owner of each."""
    a, b, c = mesh.xyz[mesh.faces].transpose(1, 0, 2)
    normal = np.cross(b - a, c - a)
    normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    return (a + b + c) / 3, normal, mesh.owner[mesh.segment[mesh.faces[:, 0]]]


def test_every_class_has_a_name_and_a_shape():
    assert list(NAMES) == [*CLASSES[:-1], "object"]
    assert set(SHAPES) == set(CLASSES[:-1])


@pytest.mark.parametrize("name", NAMES)
def test_a_shape_spans_its_box_and_faces_outward(name, monkeypatch):
    rng = np.random.default_rng(0)
    for facing, size in enumerate([(1, 2, 0.7), (0.01, 1, 1), (2, 0.5, 1), (0.05, 0.05, 0.05)]):
        item = Item(0, name, "red", (0.3, -0.2, 1), size, facing)
        room = Room("a", (0, 0), (4, 4), (item,))
        mesh = build_mesh(room, 3000, rng)
        xyz = mesh.xyz[mesh.owner[mesh.segment] == 0]
        np.testing.assert_allclose(xyz.min(0), np.subtract(item.center, np.divide(size, 2)), atol=1e-9)
        np.testing.assert_allclose(xyz.max(0), np.add(item.center, np.divide(size, 2)), atol=1e-9)
        with monkeypatch.context() as patch:
            patch.setattr("densecap3d.data.rooms.mesh.POSITION_NOISE", 0)
            center, normal, owner = triangles(build_mesh(room, 3000, rng))
        assert ((triangles(mesh)[1] * normal).sum(axis=1) > 0.7).all()
        offset, normal = (center[owner == 0] - item.center) / size, normal[owner == 0]
        for side in (*np.eye(3), *-np.eye(3)[:2]):
            outermost = np.isclose(offset @ side, 0.5)
            assert outermost.any()
            np.testing.assert_allclose(normal[outermost] @ side, 1)


def test_a_chair_has_its_back_to_the_wall():
    for room in ROOMS[:20]:
        mesh = build_mesh(room, 2000, np.random.default_rng(0))
        for item in room.named.get("chair", []):
            xyz = mesh.xyz[mesh.owner[mesh.segment] == item.object_id]
            back = xyz[xyz[:, 2] > 0.8 * item.size[2], :2].mean(0)
            front = np.array([(0, 1), (-1, 0), (0, -1), (1, 0)][item.facing])
            assert (back - item.center[:2]) @ front < -0.2
            assert (
                min(room.wall_gaps(item)) > 0.45 or back @ front < -room.size[1 - item.facing % 2] / 2 + 0.3
            )


def test_floor_and_walls_face_into_the_room():
    center, normal, owner = triangles(build_mesh(ROOMS[0], 4000, np.random.default_rng(0)))
    shell = owner >= len(ROOMS[0].items)
    assert len(set(owner[shell])) == 5
    assert ((((0, 0, 1) - center) * normal).sum(axis=1)[shell] > 0.5).all()


@pytest.mark.parametrize("points", [2000, 4000, 150_000])
def test_vertices_are_about_as_many_as_asked_and_mostly_on_objects(points):
    for room in ROOMS[:3]:
        mesh = build_mesh(room, points, np.random.default_rng(0))
        assert len(mesh.xyz) == pytest.approx(points, rel=0.06)
        assert len(np.unique(mesh.faces)) == len(mesh.xyz)
        assert (mesh.owner[mesh.segment] < len(room.items)).mean() > 0.85


def test_noise_leaves_each_colour_plain():
    for room in ROOMS[:10]:
        mesh = build_mesh(room, 2000, np.random.default_rng(0))
        for item in room.items:
            rgb = mesh.rgb[mesh.owner[mesh.segment] == item.object_id].mean(0)
            assert min(COLORS, key=lambda color: np.linalg.norm(rgb - COLORS[color])) == item.color
