"""Anyone's point cloud or mesh file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from densecap3d.formats.columns import Points
from densecap3d.formats.gltf import read_gltf
from densecap3d.formats.las import read_las
from densecap3d.formats.limits import MAX_SCAN_BYTES, check_size
from densecap3d.formats.meshes import read_obj, read_ply, read_stl
from densecap3d.formats.pcd import read_pcd
from densecap3d.formats.rows import POINTCEPT, read_bin, read_npy
from densecap3d.formats.text_points import read_text_table
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

CONVERSIONS = {
    ".e57 .ptx .fls .vtk .off": "open it in CloudCompare and save it as PLY",
    ".fbx .usdz .usd .usda .usdc .dae .blend .abc": "open it in Blender and export it as glTF (.glb)",
    ".splat .ksplat .spz .sog": "open it in SuperSplat and export it as PLY, without compression",
    ".rcp .rcs": "export it from ReCap as PTS",
    ".npz .pth .pt .h5 .hdf5 .pkl .mat": "save its rows of x, y, z, r, g, b with numpy.save",
    ".zip .gz .7z .tar": "unpack it first",
}
"""What to do with the formats that are not read."""


def read_cloud(path: Path) -> Scan:
    """The finite points of a file or a Pointcept folder in float64, in its own frame and units."""
    path = path / POINTCEPT if path.is_dir() else path
    if (suffix := path.suffix.lower()) not in READERS and path.exists():
        advice = (advice for endings, advice in CONVERSIONS.items() if suffix in endings.split())
        raise InputError(
            f"{path}: this kind of file is not read; {next(advice, 'convert it to PLY with MeshLab')}. "
            f"A scan is a ScanNet or Pointcept folder, or a file that ends in {', '.join(READERS)}"
        )
    check_size(path, MAX_SCAN_BYTES)
    try:
        with np.errstate(all="ignore"):
            xyz, rgb, normals, up, textured = READERS[suffix](path)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # the libraries raise whatever their parsers run into
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{path}: cut short, damaged or not a {suffix} file ({cause})") from None
    finite = np.isfinite(xyz).all(1)
    if not finite.any():
        raise InputError(f"{path}: holds no points with finite coordinates")
    rows = slice(None) if finite.all() else finite
    rgb = None if rgb is None else rgb[rows]
    if rgb is not None and not textured and (rgb == rgb[0]).all():
        rgb = None  # writers fill unused colour fields with one value
    normals = None if normals is None else _unit(normals[rows])
    name = path.resolve().parent.name if path.name == POINTCEPT else path.stem
    return Scan(name, np.asarray(xyz[rows], np.float64), rgb, normals, up=up)


def _unit(normals: np.ndarray) -> np.ndarray | None:
    """Unit normals, with zero for unusable ones. None if those are more than a tenth."""
    with np.errstate(all="ignore"):
        normals = (normals / np.linalg.norm(normals, axis=1, keepdims=True)).astype(np.float32)
    unusable = ~np.isfinite(normals).all(1)
    normals[unusable] = 0
    return None if unusable.mean() > 0.1 else normals


READERS: dict[str, Callable[[Path], Points]] = {
    ".ply": read_ply,
    ".obj": read_obj,
    ".glb": read_gltf,
    ".gltf": read_gltf,
    ".stl": read_stl,
    ".pcd": read_pcd,
    ".las": read_las,
    ".laz": read_las,
    ".npy": read_npy,
    ".bin": read_bin,
    **dict.fromkeys((".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc", ".txt", ".csv"), read_text_table),
}
