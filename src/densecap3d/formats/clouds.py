"""Anyone's point cloud or mesh file."""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from densecap3d.formats.limits import MAX_SCAN_BYTES, MAX_SCAN_POINTS, check_count, check_size
from densecap3d.formats.mesh import to_rgb
from densecap3d.formats.surfaces import Points, read_glb, read_obj, read_ply
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan


def read_cloud(path: Path) -> Scan:
    """The finite points of a file in float64, in its own frame and units, with its colours and normals."""
    check_size(path, MAX_SCAN_BYTES)
    if (suffix := path.suffix.lower()) not in READERS:
        raise InputError(f"{path}: a scan is a ScanNet folder or a file that ends in {', '.join(READERS)}")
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
    return Scan(path.stem, np.asarray(xyz[rows], np.float64), rgb, normals, up=up)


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
    from pypcd4 import MetaData, PointCloud

    with path.open("rb") as file:
        lines: list[str] = []
        while len(lines) < 100 and not (lines and lines[-1].startswith("DATA")):
            lines.append(file.readline(4096).decode("utf-8-sig", "replace").strip())
        header = MetaData.parse_header(lines)
        check_count(path, header.points, MAX_SCAN_POINTS, "points")
        check_count(path, sum(header.count), 10_000, "values per point")
        size = header.points * header.build_dtype().itemsize
        check_count(path, size, MAX_SCAN_BYTES, "bytes of points")
        if header.data == "ascii":  # pypcd4 would insist on single spaces
            table = np.loadtxt(file, header.build_dtype(), ndmin=1)
        elif header.data != "binary" and struct.unpack("<II", file.read(8))[1] != size:
            raise ValueError("its data has another size than its header says")
        else:
            file.seek(0)
            table = PointCloud.from_fileobj(file).pc_data
    if len(table) != header.points:
        raise ValueError(f"{len(table):,} of {header.points:,} points")
    points = _from_fields(path, table)
    if _is_depth_image(points.xyz, header.height):
        return points._replace(up=np.array([0.0, -1.0, 0.0]))
    return points


def _is_depth_image(xyz: np.ndarray, height: int) -> bool:
    """Whether the points are rows of pixels in a camera's frame, where z is the depth and y points down."""
    if height < 2 or len(xyz) % height or (xyz[:, 2] < 0).any():
        return False
    slopes = np.ma.masked_invalid(xyz[:, 1] / xyz[:, 2]).reshape(height, -1)
    rows = slopes.mean(1).compressed()
    return len(rows) > 1 and slopes.std(1).mean() < 0.05 * (rows[-1] - rows[0])


def _read_npy(path: Path) -> Points:
    table = np.lib.format.open_memmap(path, mode="r")  # reads the header alone, and never a pickle
    if table.dtype.names:
        check_count(path, table.size, MAX_SCAN_POINTS, "points")
        return _from_fields(path, table.ravel())
    if table.dtype.kind not in "fiu" or table.ndim != 2 or table.shape[1] not in (3, 4, 6, 7, 9):
        raise InputError(
            f"{path}: expected a row of numbers per point, with xyz and then colour, normal or both, "
            f"not {table.dtype} of shape {table.shape}"
        )
    check_count(path, len(table), MAX_SCAN_POINTS, "points")
    rgb = normals = None
    for start in range(3, table.shape[1] - 2, 3):
        triple = np.array(table[:, start : start + 3], np.float32)
        lengths = np.linalg.norm(triple, axis=1)
        if (np.abs(lengths[lengths > 0] - 1) < 0.01).mean() > 0.9:
            normals = triple
        elif rgb is None:
            if (triple < 0).any():
                raise InputError(f"{path}: columns {start} to {start + 2} are neither colours nor normals")
            rgb = to_rgb(triple)
    return Points(np.array(table[:, :3], np.float64), rgb, normals)


def _from_fields(path: Path, table: np.ndarray) -> Points:
    """Points from a structured array with PCL's or PLY's field names."""
    names = set(table.dtype.names or ())

    def stack(*choices: str) -> np.ndarray | None:
        fields = next((choice.split() for choice in choices if names >= set(choice.split())), None)
        return np.column_stack([table[name] for name in fields]) if fields else None

    if (xyz := stack("x y z")) is None:
        raise InputError(f"{path}: has no x, y and z fields")
    colors: np.ndarray | None
    if (packed := stack("rgb", "rgba")) is not None and packed.itemsize == 4:
        colors = packed.view(np.uint8)[:, 2::-1]
    else:
        colors = stack("red green blue", "r g b")
    return Points(xyz, to_rgb(colors), stack("normal_x normal_y normal_z", "nx ny nz"))


READERS: dict[str, Callable[[Path], Points]] = {
    ".ply": read_ply,
    ".obj": read_obj,
    ".glb": read_glb,
    ".pcd": _read_pcd,
    ".las": _read_las,
    ".laz": _read_las,
    ".npy": _read_npy,
}
