"""Surveyors' LAS files, and their compressed form LAZ."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from densecap3d.formats.columns import Points, to_rgb
from densecap3d.formats.limits import MAX_SCAN_BYTES, MAX_SCAN_POINTS, check_count

BATCH_BYTES = 2**24
"""So much is read at a time, so that a count which the file cannot keep costs no memory."""
RECORD_HEADER_BYTES = 54


def read_las(path: Path) -> Points:
    """The points and their colours."""
    import laspy

    _check_counts(path)
    xyz, colors = [], []
    # The parallel decoder would allocate a whole chunk, of whatever size the file claims.
    with laspy.open(path, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as file:
        count, point_format = file.header.point_count, file.header.point_format
        check_count(path, count, MAX_SCAN_POINTS, "points")
        check_count(path, count * point_format.size, MAX_SCAN_BYTES, "bytes of points")
        for batch in file.chunk_iterator(BATCH_BYTES // point_format.size):
            xyz.append(np.column_stack([batch.x, batch.y, batch.z]))
            if "red" in point_format.dimension_names:
                colors.append(np.column_stack([batch.red, batch.green, batch.blue]))
    found = sum(map(len, xyz))
    if not found or found != count:
        raise ValueError(f"{found:,} of {count:,} points")
    return Points(np.vstack(xyz), to_rgb(np.vstack(colors)) if colors else None)


def _check_counts(path: Path) -> None:
    """Refuse more records or chunks than the file has room for. The libraries take its word for both."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(4) != b"LASF" or RECORD_HEADER_BYTES * _integer(file, 100, 4) > size:
            raise ValueError("its header is wrong")
        is_compressed = _integer(file, 104, 1) >= 128
        if not is_compressed:
            return
        chunk_table = _integer(file, _integer(file, 96, 4), 8)  # the points start with its place
        if chunk_table < size and _integer(file, chunk_table + 4, 4) > size:
            raise ValueError("its table of chunks is wrong")


def _integer(file: BinaryIO, place: int, length: int) -> int:
    file.seek(place)
    return int.from_bytes(file.read(length), "little")
