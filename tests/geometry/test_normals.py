import numpy as np
from trimesh.creation import box
from trimesh.sample import sample_surface
from trimesh.transformations import rotation_matrix

from densecap3d.geometry.normals import estimate_normals, face_the_room
from densecap3d.structures.scan import Scan


def bare_room():
    """A floor and walls around the origin, a cabinet, and a bed at an angle; with true normals."""
    walls = box(bounds=[(-3, -2, 0), (3, 2, 2.5)])
    walls.invert()
    bed = box(bounds=[(-1.8, -1, 0), (0, 0.4, 0.5)]).apply_transform(rotation_matrix(0.4, (0, 0, 1)))
    mesh = walls + bed + box(bounds=[(1.2, 0.2, 0), (2, 1, 1.2)])
    xyz, faces = sample_surface(mesh, 20_000, seed=0)
    seen = mesh.face_normals[faces, 2] > -0.5
    return Scan("room", xyz[seen], normals=mesh.face_normals[faces[seen]])


def test_estimated_normals_face_the_room():
    room = bare_room()
    normals = estimate_normals(room.xyz, 0)
    assert ((normals * room.normals).sum(1) > 0).mean() > 0.95
    assert face_the_room(room.xyz, normals, 0)
    assert not face_the_room(room.xyz, -normals, 0)
    assert not face_the_room(
        room.xyz, normals * np.random.default_rng(0).choice([-1, 1], (len(normals), 1)), 0
    )
