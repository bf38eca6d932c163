"""The storeys of a level scan."""

from itertools import pairwise

import numpy as np

from densecap3d.geometry.cues import LEVEL
from densecap3d.geometry.normals import fit_planes
from densecap3d.geometry.thinning import voxel_rows

LAYER = 0.1
"""Metres. The heights below are counted in layers of this thickness."""
STOREY, SLAB = 20, 5
"""The least height of a storey, and the most from a ceiling to the floor above it."""
FLOOR_AREA = 3.0
"""The least square metres of a floor."""


def storeys(xyz: np.ndarray) -> dict[tuple[float, float], np.ndarray]:
    """Each storey's low and high z, and its rows, for (N, 3) points whose lowest floor is at 0."""
    z, cuts = xyz[:, 2], [-np.inf, *_upper_floors(xyz), np.inf]
    return {(low, high): np.flatnonzero((z >= low) & (z < high)) for low, high in pairwise(cuts)}


def _upper_floors(xyz: np.ndarray) -> list[float]:
    """The heights just under the upper floors, rising.

    A floor is the largest level surface near its height, or a large one just above that, which is then a
    ceiling. Walls or things must stand above it.
    """
    if xyz[:, 2].max() < 1.5 * STOREY * LAYER:
        return []
    xyz = xyz[voxel_rows(xyz, LAYER)]
    is_level = np.abs(fit_planes(xyz)[0][:, 2]) > LEVEL
    layers = (xyz[:, 2].clip(0) / LAYER).astype(int)
    level, upright = (np.bincount(layers, kind) * LAYER**2 for kind in (is_level, ~is_level))
    level[1:] += level[:-1].copy()  # a surface may lie across two layers
    floors = [0]
    for largest in np.argsort(-level)[: (level >= FLOOR_AREA).sum()]:
        layer = largest + np.flatnonzero(level[largest : largest + SLAB] >= level[largest] / 2)[-1]
        apart = min(abs(layer - floor) for floor in floors) >= STOREY
        if apart and upright[layer + SLAB : layer + STOREY].sum() >= level[layer] / 10:
            floors.append(int(layer))
    surfaces = (xyz[is_level & np.isin(layers, (layer - 1, layer)), 2] for layer in sorted(floors)[1:])
    return [float(np.median(heights)) - LAYER for heights in surfaces]
