"""A network's input from a scan, for training and inference alike."""

import numpy as np

from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import MULTIVIEW_CHANNELS, Features
from densecap3d.structures.scan import FLOOR_QUANTILE, Scan

MEAN_RGB = (109.8, 97.2, 83.8)


def sample_rows(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of `total` rows in random order. If there are too few, all are taken and some repeat."""
    if total >= count:
        return rng.choice(total, count, replace=False)
    return rng.permutation(np.concatenate([np.arange(total), rng.integers(total, size=count - total)]))


def point_features(scan: Scan, features: Features, rows: np.ndarray) -> np.ndarray:
    """(len(rows), channels) float32: xyz, then colour, normal, multiview and height as asked for."""

    def take(name: str, values: np.ndarray | None) -> np.ndarray:
        if values is None:
            raise InputError(f"{scan.name}: the model needs the {name} channels, which this scan lacks")
        return values.take(rows, axis=0)

    # Narrow blocks go column by column, which NumPy does several times faster than rows of three.
    points = np.empty((len(rows), features.channels), np.float32)
    columns = [*take("xyz", scan.xyz).T]
    if features.color:
        colors = zip(take("color", scan.rgb).T, MEAN_RGB, strict=True)
        columns += [(color - np.float32(mean)) / 256 for color, mean in colors]
    if features.normal:
        columns += [*take("normal", scan.normals).T]
    for index, column in enumerate(columns):
        points[:, index] = column
    if features.multiview:
        points[:, len(columns) : len(columns) + MULTIVIEW_CHANNELS] = take("multiview", scan.multiview)
    if features.height:
        points[:, -1] = columns[2] - np.quantile(scan.xyz[:, 2], FLOOR_QUANTILE)
    return points


def color_channels(rgb: np.ndarray) -> np.ndarray:
    """(..., 3) colours from 0 to 255 on the scale of a point's colour channels."""
    return (rgb - np.array(MEAN_RGB, np.float32)) / 256


def normal_column(features: Features) -> int | None:
    """The first of the normal's three columns, if it has any."""
    return 3 + 3 * features.color if features.normal else None
