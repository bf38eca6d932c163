"""The Point Cloud Library's PCD files, which ROS writes too."""

import io
import struct
from pathlib import Path

import numpy as np

from densecap3d.formats.columns import Points, from_names
from densecap3d.formats.limits import MAX_SCAN_BYTES, MAX_SCAN_POINTS, check_count

MAX_HEADER_BYTES = 2**16
MAX_LZF_RATIO = 88
"""At best, LZF stores 264 bytes in 3."""


def read_pcd(path: Path) -> Points:
    """A text, binary or compressed cloud. A depth camera's frame has -y up."""
    header, start = _read_header(path)
    height = int(header.get("height", [1])[0])
    count = int(header["points"][0]) if "points" in header else int(header["width"][0]) * height
    check_count(path, count, MAX_SCAN_POINTS, "points")
    if count < 1:
        raise ValueError("it has no points")

    names, encoding = header["fields"], header["data"][0]
    widths = [int(width) for width in header.get("count", ["1"] * len(names))]
    fields = zip(header["type"], header["size"], widths, strict=True)
    row = np.dtype([("", f"<{kind}{size}", (width,)) for kind, size, width in fields])
    check_count(path, count * row.itemsize, MAX_SCAN_BYTES, "bytes of points")

    data = path.read_bytes()[start:]
    if count * sum(widths) > len(data) * (1 if encoding in ("ascii", "binary") else MAX_LZF_RATIO):
        raise ValueError(f"its header promises {count * sum(widths):,} values in {len(data):,} bytes")
    table = _read_table(data, encoding, row, count)
    if len(table) != count:
        raise ValueError(f"{len(table):,} of {count:,} points")

    # ROS pads its rows with fields that may hold no value at all.
    columns = {name: table[f"f{index}"][:, 0] for index, name in enumerate(names) if widths[index]}
    points = from_names(path, columns)
    return points._replace(up=np.array([0.0, -1.0, 0.0])) if _is_depth_image(points.xyz, height) else points


def _read_header(path: Path) -> tuple[dict[str, list[str]], int]:
    """The words of each line in lower case, under its first, and the byte at which the points start."""
    with path.open("rb") as file:
        lines = file.read(MAX_HEADER_BYTES).splitlines(keepends=True)
    header, end = {}, 0
    for line in lines:
        key, *values = line.decode("utf-8-sig", "replace").lower().split() or [""]
        header[key] = values
        end += len(line)
        if key == "data":
            return header, end
    raise ValueError("it has no DATA line")


def _read_table(data: bytes, encoding: str, row: np.dtype, count: int) -> np.ndarray:
    if encoding == "ascii":
        return np.loadtxt(io.TextIOWrapper(io.BytesIO(data), "latin1"), row, ndmin=1)
    if encoding == "binary":
        return np.frombuffer(data, row, min(count, len(data) // row.itemsize))
    from lzf import decompress

    packed, size = struct.unpack_from("<II", data)
    if size != count * row.itemsize:
        raise ValueError("its data has another size than its header says")
    unpacked, table = decompress(data[8 : 8 + packed], size), np.empty(count, row)
    for name, (kind, offset, *_) in (row.fields or {}).items():  # field by field, not point by point
        if kind.itemsize:
            table[name] = np.frombuffer(unpacked, kind, count, count * offset)
    return table


def _is_depth_image(xyz: np.ndarray, height: int) -> bool:
    """Whether the points are rows of pixels in a camera's frame, where z is the depth and y points down."""
    if height < 2 or len(xyz) % height or (xyz[:, 2] < 0).any():
        return False
    slopes = np.ma.masked_invalid(xyz[:, 1] / xyz[:, 2]).reshape(height, -1)
    rows = slopes.mean(1).compressed()
    return len(rows) > 1 and slopes.std(1).mean() < 0.05 * (rows[-1] - rows[0])
