"""Which way is up in a labelled scan, and how long its unit is, where its label file does not say.

`describe` settles doubts with a detector. Before training there is none, and by its shape alone about one
real room in ten with y up would pass for z up. So the folder's other scans and the scan's boxes have a say.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from densecap3d.formats import labelcloud
from densecap3d.formats.labels import AXES, Labels
from densecap3d.geometry.frame import Frame
from densecap3d.geometry.pose import UNITS, find_pose
from densecap3d.geometry.thinning import bounds, usable_rows
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

WIDTHS, MAX_HEIGHT = (0.7, 50), 5
"""The least and greatest width, and the greatest height, of a room that is taken to be in metres."""
MAX_TILT = 20
"""Degrees by which the floor may slope under boxes that lie along the file's axes. ScanNet's reach 15."""
CLEAR_LEAD = 0.15
"""By what share of the boxes more must stand on one side of a scan than on another, to show the floor."""
TELLING_BOXES = 5
"""From how many boxes on they may contradict a pose with no other witness."""
NAME_UP = 'Name the axis that points up, as in "up": "y"'
POINTS = 100_000
"""How many points are enough to measure a scan."""


def labelled_pose(scan: Scan, labels: Labels, usual_up: Callable[[], str | None]) -> tuple[np.ndarray, float]:
    """The (3,) unit vector that points up in the scan's file, and its metres per unit.

    Args:
        scan: As it was read.
        labels: Its boxes. What their file states is taken as it is.
        usual_up: Gives the axis that is up in most scans of its folder, if any can be told.
    """
    if scan.aligned:
        return AXES["z"] if labels.up is None else labels.up, labels.scale or 1.0
    up, seen = labels.up, None
    if up is None:
        seen = pose_by_shape(scan, scale=labels.scale)
        axis = usual_up() if scan.up is None else Frame.along(scan.up).up
        up = _checked_up(scan, labels, seen, axis)
    return up, labels.scale or _unit(scan, labels, up, seen)


def pose_by_shape(scan: Scan, up: str | None = None, scale: float | None = None) -> Frame | None:
    """The pose that `describe` finds if its detector has no opinion, or None where it would ask."""
    try:
        return find_pose(scan, lambda _: np.zeros(1), up, scale)
    except InputError:
        return None


def commonest_up(poses: Iterable[Frame | None]) -> str | None:
    """The up axis of most of the poses that were found. A tie goes to z."""
    votes = Counter(pose.up for pose in poses if pose is not None)
    return max(votes, key=lambda axis: (votes[axis], axis == "z"), default=None)


def axis_of_boxes(labels: Labels, found: Frame) -> np.ndarray:
    """(3,) the up of boxes whose file states none, in a scan of this pose: the file's nearest axis."""
    if found.tilt_degrees > MAX_TILT:
        raise InputError(
            f"{labels.path}: its scan is tilted by {found.tilt_degrees:.0f} degrees. If the boxes are tilted "
            f'with it, add "up": {found.axes[2].round(4).tolist()}; if not, add "up": "{found.up}"'
        )
    return AXES[found.up]


def check_boxes_stand(scan: Scan, labels: Labels, found: Frame) -> None:
    """Refuse a pose that was found for a scan on its own, if its boxes stand on another usual axis."""
    if len(labels.objects) < TELLING_BOXES:
        return
    for rival in ("z", "y"):
        if _stand_rather_on(scan, labels, rival, found.up):
            raise InputError(
                f"{labels.path}: the scan seems to have {found.up} up, and its boxes {rival}. {NAME_UP}"
            )


def check_frame(labels: Labels, scan: Scan, scan_path: Path | None) -> None:
    """Refuse boxes whose file says that they are in another frame than this scan."""
    frame = "scannet-aligned" if scan.aligned else "file"
    if labels.frame == labelcloud.LEVELLED:
        if scan_path is not None and scan_path.absolute().parent.name != labelcloud.CLOUDS:
            raise InputError(
                f"{labels.path}: its boxes fit the levelled copy of the scan in {labelcloud.CLOUDS}/, "
                f"and not {scan_path}"
            )
    elif labels.frame not in (None, frame):
        raise InputError(
            f"{labels.path}: its boxes are in the frame {labels.frame!r:.40}, and {scan.name} in {frame!r}"
        )


def _checked_up(scan: Scan, labels: Labels, seen: Frame | None, usual: str | None) -> np.ndarray:
    """The usual axis, unless the scan's shape and its boxes both speak for another."""
    if usual is None:
        usual = seen.up if seen else None
    if usual is None:
        raise InputError(f"{labels.path}: cannot tell which way is up in its scan. {NAME_UP}")
    if seen is None:
        return AXES[usual]
    if seen.up == usual:
        return axis_of_boxes(labels, seen)
    if _stand_rather_on(scan, labels, seen.up, usual):
        raise InputError(
            f"{labels.path}: its scan seems to have {seen.up} up, where {usual} is usual for its folder or "
            f"format. {NAME_UP}"
        )
    return AXES[usual]


def _stand_rather_on(scan: Scan, labels: Labels, axis: str, other: str) -> bool:
    """Whether clearly more boxes stand on the floor with `axis` up than with `other`."""
    corners = bounds(_measured(scan))
    return _share_standing(corners, labels, axis) > _share_standing(corners, labels, other) + CLEAR_LEAD


def _share_standing(corners: np.ndarray, labels: Labels, axis: str) -> float:
    """The share of the boxes on the floor of a scan with these (2, 3) corners. Thin ones count for less."""
    up = AXES[axis]
    floor = (corners @ up).min()
    tolerance = 0.03 * np.ptp(corners, axis=0).max()
    standing = total = 0.0
    for one in labels.objects:
        bottom = one.center @ up - one.size @ np.abs(up) / 2
        total += one.size.min()
        if abs(bottom - floor) < tolerance:
            standing += one.size.min()
    return standing / total if total else 0.0


def _unit(scan: Scan, labels: Labels, up: np.ndarray, seen: Frame | None) -> float:
    """Metres for what has the size of a room in metres, and else the unit that `describe` recognises."""
    level = Frame.along(up)
    *widths, height = np.ptp(bounds(level.to_model(_measured(scan)), 0.02), axis=0)
    if WIDTHS[0] <= max(widths) <= WIDTHS[1] and height <= MAX_HEIGHT:
        if seen is None or seen.up != level.up or seen.scale == 1:
            return 1.0
    elif found := pose_by_shape(scan, up=level.up):
        return found.scale
    units = ", ".join(f"{scale:g} for {name}" for scale, name in UNITS.items())
    raise InputError(
        f"{labels.path}: cannot tell the unit of its scan, which is {max(widths):,.4g} across and "
        f'{height:,.4g} high. Add its metres per unit as "scale": {units}'
    )


def _measured(scan: Scan) -> np.ndarray:
    return scan.xyz[usable_rows(scan.xyz, POINTS)]
