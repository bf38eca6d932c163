"""A scan in the model's frame, cut into parts that are about as large as the rooms that models learn from."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from densecap3d.geometry.frame import Frame
from densecap3d.geometry.storeys import storeys
from densecap3d.geometry.thinning import bounds, even_rows, near_rows, usable_rows, voxel_rows
from densecap3d.structures.scan import Scan

SPACING = 0.02
"""Metres between the points that are kept, about as in ScanNet's meshes."""
VOXEL = 0.25
"""Metres. Surface is measured in occupied voxels of this side, of which a room has 500 to 3,000."""
ROOM, PART = 3500, 950
"""The most voxels of a scan that stays whole, and the usual number of a part without its overlap."""
POOL = 500_000
"""How many points of a dense cloud are looked at for each `ROOM` of surface."""
OVERLAP = 1.0
"""Metres by which a part reaches into its neighbours."""
EVERYWHERE = np.array([[-np.inf, -np.inf], [np.inf, np.inf]])


@dataclass(frozen=True, eq=False)
class Part:
    """Where one of the network's inputs lies in the model's frame."""

    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))  # (3,) the middle of its floor
    core: np.ndarray = field(default_factory=EVERYWHERE.copy)  # (2, 2) low and high x, y without the overlap
    storey: tuple[float, float] = (-np.inf, np.inf)  # low and high z

    def holds(self, xyz: np.ndarray, margin: float) -> np.ndarray:
        """Which of the (N, 3) positions lie on the storey, and in the core or at most `margin` outside it."""
        (left, front), (right, back) = self.core + np.array([[-margin], [margin]])
        (x, y, z), (low, high) = xyz.T, self.storey
        return (x >= left) & (x < right) & (y >= front) & (y < back) & (z >= low) & (z < high)


def settle(scan: Scan, frame: Frame) -> tuple[Scan, Frame]:
    """An even cover of the scan without stray points, in `frame` moved to the middle of its floor."""
    rows = usable_rows(scan.xyz, POOL)
    if len(scan.xyz) > POOL and (rooms := len(voxel_rows(scan.xyz[rows], VOXEL / frame.scale)) / ROOM) > 1:
        rows = usable_rows(scan.xyz, POOL * rooms)
    rows = rows[near_rows(scan.xyz[rows])]
    xyz = frame.to_model(scan.xyz[rows])
    even = even_rows(xyz, SPACING, 0.5)
    rows, xyz = rows[even], xyz[even]
    middle = floor_middle(xyz)
    room = select(scan, rows, xyz - middle)
    normals = None if room.normals is None else room.normals @ frame.axes.T
    return replace(room, normals=normals), replace(frame, origin=frame.to_file(middle))


def split(room: Scan) -> Iterator[tuple[Part, Scan]]:
    """The overlapping parts of a settled scan, each with its points about its own origin. A room is one."""
    for storey, own in storeys(room.xyz).items():
        voxels = room.xyz[own[voxel_rows(room.xyz[own], VOXEL)], :2]
        if len(voxels) <= ROOM and len(own) == len(room.xyz):
            yield Part(), room
            return
        cores = _cut(room.xyz, own, voxels, EVERYWHERE) if len(voxels) > ROOM else [(EVERYWHERE, own)]
        for core, rows in cores:
            origin = floor_middle(room.xyz[rows])
            yield Part(origin, core, storey), select(room, rows, room.xyz[rows] - origin)


def select(scan: Scan, rows: np.ndarray, xyz: np.ndarray) -> Scan:
    """These rows of a scan, at new positions and without labels."""
    rgb, normals, multiview = (
        None if values is None else values[rows] for values in (scan.rgb, scan.normals, scan.multiview)
    )
    return Scan(scan.name, xyz, rgb, normals, multiview)


def _cut(
    xyz: np.ndarray, rows: np.ndarray, voxels: np.ndarray, core: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Keep halving a core across its longer side. Yields each last core, and its rows with the overlap."""
    parts = round(len(voxels) / PART)
    if parts < 2:
        yield core, rows
        return
    axis = np.ptp(voxels, axis=0).argmax()
    cut = np.quantile(voxels[:, axis], parts // 2 / parts)
    for end, sign in ((1, 1), (0, -1)):
        half = core.copy()
        half[end, axis] = cut
        near, own = sign * (xyz[rows, axis] - cut) < OVERLAP, sign * (voxels[:, axis] - cut) < 0
        yield from _cut(xyz, rows[near], voxels[own], half)


def floor_middle(xyz: np.ndarray) -> np.ndarray:
    """(3,) the middle of the floor under (N, 3) points."""
    low, high = bounds(xyz)
    return np.array([*(low + high)[:2] / 2, low[2]])
