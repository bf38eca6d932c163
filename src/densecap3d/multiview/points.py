"""A scan's points in the frame of its poses. ScanNet's poses are from before the scan was aligned."""

from pathlib import Path

import numpy as np

from densecap3d.formats import arrays, scannet
from densecap3d.formats.mesh import read_mesh
from densecap3d.formats.scans import read_scan
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan


def posed_points(scan: Scan, source: Path) -> np.ndarray:
    """(N, 3) the points of the scan that `read_scan` gave for `source`, without ScanNet's alignment."""
    if (mesh := source / (scan.name + scannet.MESH)).is_file():
        return read_mesh(mesh)[0]
    if not (
        arrays.ARRAY_NAME.fullmatch(source.name) and source.with_name(scan.name + arrays.POINTS).exists()
    ):
        return scan.xyz
    if not (unaligned := source.with_name(scan.name + arrays.UNALIGNED)).exists():
        raise InputError(f"{unaligned}: no such file. It holds the points in the frame of the poses")
    return np.load(unaligned)[:, :3]  # `read_scan` has checked it against the aligned points


def traced_points(scan: Scan, frames: Path) -> np.ndarray:
    """The same for a scan whose source is not known, unless it is ScanNet's folder that holds the frames."""
    folder = frames if frames.is_dir() else frames.parent
    if (folder / (scan.name + scannet.MESH)).is_file() and np.array_equal(read_scan(folder).xyz, scan.xyz):
        return posed_points(scan, folder)
    return scan.xyz
