"""Triangle meshes: ScanNet's PLY files, and normals."""

import re
from pathlib import Path

import numpy as np

from densecap3d.formats.limits import MAX_SCAN_BYTES, MAX_SCAN_POINTS, check_count, check_size
from densecap3d.structures.errors import InputError


def read_mesh(path: Path) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """The vertices (N, 3), uint8 colours (N, 3) if any, and triangles (F, 3) of a PLY file, in its order."""
    from trimesh.exchange.ply import load_ply  # slow to import, and a finished cache needs no mesh

    check_size(path, MAX_SCAN_BYTES)
    with path.open("rb") as file:
        header = file.read(2**14).partition(b"end_header")[0]
        counts = {name: int(count) for name, count in re.findall(rb"element (\w+) +(\d{1,30})", header)}
        if not counts.get(b"vertex"):
            raise InputError(f"{path}: not a PLY file with vertices")
        check_count(path, counts[b"vertex"], MAX_SCAN_POINTS, "vertices")
        file.seek(0)
        try:
            mesh = load_ply(file, fix_texture=False, skip_materials=True)
            xyz = np.asarray(mesh["vertices"], np.float32).reshape(-1, 3)
            faces = np.asarray(mesh.get("faces", np.empty((0, 3))), np.int64)
        except Exception as error:  # trimesh raises whatever its parser runs into
            raise InputError(f"{path}: cut short or damaged ({error})") from None
    if len(xyz) != counts[b"vertex"] or faces.ndim != 2 or len(faces) < counts.get(b"face", 0):
        raise InputError(f"{path}: holds other numbers of vertices or faces than its header says")
    if not np.isfinite(xyz).all():
        raise InputError(f"{path}: some coordinates are not finite")
    if faces.shape[1] != 3 or (faces.size and not 0 <= faces.min() <= faces.max() < len(xyz)):
        raise InputError(f"{path}: its faces are not triangles of its {len(xyz):,} vertices")
    colors = mesh.get("vertex_colors")
    if colors is not None and colors.dtype.kind == "f":
        colors = np.rint(colors.clip(0, 1) * 255)
    return xyz, None if colors is None else colors[:, :3].astype(np.uint8), faces


def vertex_normals(xyz: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """(N, 3) float32: the normalised sum of the unit normals of each vertex's triangles; 0 if it has none."""
    axes, corners = np.ascontiguousarray(xyz.T), np.ascontiguousarray(faces.T, np.intp)
    first, second, third = (axes.take(corner, axis=1) for corner in corners)
    (ux, uy, uz), (vx, vy, vz) = second - first, third - first
    of_faces = _unit(np.stack([uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx]))
    sums = [sum(np.bincount(corner, axis, len(xyz)) for corner in corners) for axis in of_faces]
    return np.ascontiguousarray(_unit(np.array(sums, np.float64)).T, np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    """Normalise (3, N) columns; zero stays zero."""
    length = np.sqrt(np.square(vectors).sum(0))
    return vectors / np.where(length > 0, length, 1)
