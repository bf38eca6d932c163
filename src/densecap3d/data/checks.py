"""Whether boxes that a person gave lie where their scan has objects."""

from collections.abc import Sequence

import numpy as np

from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import FLOOR_QUANTILE

MARGIN = 1e-3
"""Metres around a box in which a point still counts as inside."""
FAR = 0.5
"""Metres from the nearest point beyond which a box is not one of that scan."""
POINTS = 50_000
"""How many points of a scan are looked at."""


def check_boxes(
    scan_name: str, xyz: np.ndarray, center: np.ndarray, size: np.ndarray, names: Sequence[str]
) -> list[str]:
    """Refuse boxes of another frame or unit, and give a warning for what only looks wrong.

    Args:
        scan_name: For messages.
        xyz: (N, 3) the scan's points, in metres with z up.
        center: (K, 3) in the same frame.
        size: (K, 3).
        names: What a message calls each box.
    """
    if not names:
        return []
    advice = "Boxes must be in the scan's own frame and units"
    extent = np.ptp(xyz, axis=0).max()
    longest = size.max(1)
    if longest.max() > 2 * extent:
        raise InputError(
            f"{scan_name}: {names[int(longest.argmax())]} is {longest.max():,.4g} m long, in a scan of "
            f"{extent:,.3g} m. {advice}, in size as in center"
        )

    gaps = _gaps(xyz[:: len(xyz) // POINTS + 1], center, size)
    empty = int((gaps > MARGIN).sum())
    if 2 * empty > max(len(names), 2):
        raise InputError(f"{scan_name}: {empty} of the {len(names)} boxes hold no point. {advice}")
    if gaps.max() > FAR:
        raise InputError(
            f"{scan_name}: {names[int(gaps.argmax())]} lies outside the scan, {gaps.max():,.3g} m from its "
            f"nearest point. {advice}"
        )

    floor = np.quantile(xyz[:, 2], FLOOR_QUANTILE)
    height = size[:, 2]
    sunk = int(((height > 0.3) & (np.abs(center[:, 2] - floor) < 0.15 * height)).sum())
    if 4 * sunk < len(names):
        return []
    return [
        f"{scan_name}: {sunk} of the {len(names)} boxes reach under the floor by half their height. "
        "A center is the middle of its box, and not of the box's bottom."
    ]


def _gaps(xyz: np.ndarray, center: np.ndarray, size: np.ndarray) -> np.ndarray:
    """(K,) how far each box would have to grow on every side to hold a point; at most 0 if it holds one."""
    columns = np.ascontiguousarray(xyz.T)  # (3, N)
    boxes = zip(center[:, :, None], size[:, :, None], strict=True)
    return np.array([(np.abs(columns - middle) - sides / 2).max(0).min() for middle, sides in boxes])
