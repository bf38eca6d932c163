"""Anyone's point cloud or mesh file."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from densecap3d.formats.columns import Points, from_names, to_rgb
from densecap3d.formats.gltf import read_gltf
from densecap3d.formats.limits import MAX_SCAN_BYTES, MAX_SCAN_POINTS, check_count, check_size
from densecap3d.formats.meshes import read_obj, read_ply, read_stl
from densecap3d.formats.rows import POINTCEPT, read_bin, read_npy, read_text_table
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
            xyz, rgb, normals, up = READERS[suffix](path)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # the libraries raise whatever their parsers run into
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{path}: cut short, damaged or not a {suffix} file ({cause})") from None
    finite = np.isfinite(xyz).all(1)
    if not finite.any():
        raise InputError(f"{path}: holds no points with finite coordinates")
    rows = slice(None) if finite.all() else finite
    if rgb is not None:  # writers fill unused colour fields with one value
        rgb = rgb[rows] if (rgb[rows] != rgb[finite.argmax()]).any() else None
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


def _read_las(path: Path) -> Points:
    import laspy

    with path.open("rb") as file:
        start = file.read(104)
    if not start.startswith(b"LASF") or 54 * int.from_bytes(start[100:], "little") > path.stat().st_size:
        raise ValueError("its header is wrong")  # laspy would go through as many records as it claims
    with laspy.open(path, read_evlrs=False) as file:
        count = file.header.point_count
        check_count(path, count, MAX_SCAN_POINTS, "points")
        check_count(path, count * file.header.point_format.size, MAX_SCAN_BYTES, "bytes of points")
        points = file.read_points(count)
    if len(points) != count:
        raise ValueError(f"{len(points):,} of {count:,} points")
    colored = "red" in points.point_format.dimension_names
    rgb = to_rgb(np.column_stack([points.red, points.green, points.blue])) if colored else None
    return Points(np.column_stack([points.x, points.y, points.z]), rgb)


def _read_pcd(path: Path) -> Points:
    header: dict[str, list[str]] = {}
    with path.open("rb") as file:
        for _ in range(100):
            key, *values = file.readline(4096).decode("utf-8-sig", "replace").lower().split() or [""]
            header[key] = values
            if key == "data":
                break
        else:
            raise ValueError("it has no DATA line")
        height = int(header.get("height", [1])[0])
        count = int(header["points"][0]) if "points" in header else int(header["width"][0]) * height
        check_count(path, count, MAX_SCAN_POINTS, "points")
        names = header["fields"]
        fields = zip(header["type"], header["size"], header.get("count", ["1"] * len(names)), strict=True)
        row = np.dtype([("", f"<{kind}{size}", (int(width),)) for kind, size, width in fields])
        check_count(path, count * row.itemsize, MAX_SCAN_BYTES, "bytes of points")
        table = _pcd_table(file, header["data"][0], row, count)
    if len(table) != count:
        raise ValueError(f"{len(table):,} of {count:,} points")
    points = from_names(path, {name: table[f"f{index}"][:, 0] for index, name in enumerate(names)})
    return points._replace(up=np.array([0.0, -1.0, 0.0])) if _is_depth_image(points.xyz, height) else points


def _pcd_table(file: BinaryIO, encoding: str, row: np.dtype, count: int) -> np.ndarray:
    if encoding == "ascii":
        return np.loadtxt(file, row, ndmin=1)
    if encoding == "binary":
        return np.frombuffer(file.read(count * row.itemsize), row)
    from lzf import decompress

    packed, size = struct.unpack("<II", file.read(8))
    if size != count * row.itemsize:
        raise ValueError("its data has another size than its header says")
    data, table = decompress(file.read(packed), size), np.empty(count, row)
    for name, (kind, offset, *_) in (row.fields or {}).items():  # field by field, not point by point
        table[name] = np.frombuffer(data, kind, count, count * offset)
    return table


def _is_depth_image(xyz: np.ndarray, height: int) -> bool:
    """Whether the points are rows of pixels in a camera's frame, where z is the depth and y points down."""
    if height < 2 or len(xyz) % height or (xyz[:, 2] < 0).any():
        return False
    slopes = np.ma.masked_invalid(xyz[:, 1] / xyz[:, 2]).reshape(height, -1)
    rows = slopes.mean(1).compressed()
    return len(rows) > 1 and slopes.std(1).mean() < 0.05 * (rows[-1] - rows[0])


READERS: dict[str, Callable[[Path], Points]] = {
    ".ply": read_ply,
    ".obj": read_obj,
    ".glb": read_gltf,
    ".gltf": read_gltf,
    ".stl": read_stl,
    ".pcd": _read_pcd,
    ".las": _read_las,
    ".laz": _read_las,
    ".npy": read_npy,
    ".bin": read_bin,
    **dict.fromkeys((".xyz", ".xyzn", ".xyzrgb", ".pts", ".asc", ".txt", ".csv"), read_text_table),
}
