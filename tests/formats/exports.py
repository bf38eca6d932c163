"""One scan, saved in every format."""

import laspy
import numpy as np
import trimesh
from pypcd4 import Encoding, PointCloud

Y_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
"""Takes z to y."""

KINDS = (
    "mesh.ply",
    "text.ply",
    "cloud.ply",
    "mesh.obj",
    "mesh.glb",
    "ascii.pcd",
    "binary.pcd",
    "binary_compressed.pcd",
    "cloud.las",
    "cloud.laz",
    "cloud.npy",
)


def turn(angle):
    """A right-handed rotation about z."""
    return trimesh.transformations.rotation_matrix(angle, (0, 0, 1))[:3, :3]


def export(path, xyz, rgb, faces=None):
    """Save a z-up scan as the one of `KINDS` that ends the file's name. GLB gets y up."""
    kind = path.stem.rpartition("-")[2]
    if path.suffix == ".npy":
        np.save(path, np.hstack([xyz, rgb]))
    elif path.suffix == ".pcd":
        packed = PointCloud.encode_rgb(rgb).view(np.uint32 if kind == "ascii" else np.float32)  # as PCL does
        types = [np.float32] * 3 + [packed.dtype]
        PointCloud.from_points([*xyz.T, packed], ("x", "y", "z", "rgb"), types).save(path, Encoding(kind))
    elif path.suffix in (".las", ".laz"):
        las = laspy.create(point_format=2)
        las.header.offsets, las.header.scales = xyz.min(0), np.full(3, 1e-4)
        las.x, las.y, las.z = xyz.T
        las.red, las.green, las.blue = rgb.T.astype(np.uint16) * 257
        las.write(path)
    elif kind == "cloud":
        trimesh.PointCloud(xyz, rgb).export(path)
    else:
        xyz = xyz @ Y_UP.T if path.suffix == ".glb" else xyz
        mesh = trimesh.Trimesh(xyz, faces, vertex_colors=rgb, process=False)
        mesh.export(path, **({"encoding": "ascii"} if kind == "text" else {}))
    return path
