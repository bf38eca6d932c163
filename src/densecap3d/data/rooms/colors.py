"""The real colours of true boxes, and painting with them.

A mixture is (M, 4): the weight, R, G and B of each of an object's main colours, from 0 to 255.
"""

import colorsys
from bisect import bisect
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densecap3d.formats.archives import read_archive
from densecap3d.formats.textfiles import read_json
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects

NAMES_FILE = "names.json"
HUES = {12: "red", 48: "brown", 70: "yellow", 170: "green", 255: "blue", 330: "purple", 361: "red"}
"""The word for the hues below each angle in degrees."""
WAVES = 4


class Palette(NamedTuple):
    """The mixtures of one scan."""

    objects: dict[int, np.ndarray]  # by object id
    shell: dict[str, list[np.ndarray]]  # of each "floor" and "wall" that is known


def read_palettes(path: Path, layouts: Mapping[str, Objects]) -> dict[str, Palette]:
    """The colours of these scans, from an `.npz` file with an (object ids, M, 4) array for each.

    A `names.json` beside it, with a list of names by object id for each scan, tells walls and floor.
    """
    colors = read_archive(path, _mixtures, layouts)
    names_path = path.with_name(NAMES_FILE)
    all_names = read_json(names_path) if names_path.exists() else None
    palettes = {}
    for scan, objects in layouts.items():
        mixtures, ids = colors[scan], objects.object_id
        # scene0217_00 lists each object twice, and its boxes have the second ids.
        rows = ids - len(mixtures) if ids.min() >= len(mixtures) else ids
        if rows.max() >= len(mixtures) or not mixtures[rows, :, 0].any(axis=1).all():
            raise InputError(f"{path}, {scan}: has no colours for some of the object ids of its boxes")
        shell: dict[str, list[np.ndarray]] = {"floor": [], "wall": []}
        if all_names is not None:
            names = all_names.get(scan) if isinstance(all_names, dict) else None
            if not isinstance(names, list) or len(names) != len(mixtures):
                raise InputError(f"{names_path}: expected a list of {len(mixtures)} names under {scan}")
            named = [pair for pair in zip(names, mixtures, strict=True) if pair[1][:, 0].any()]
            shell = {part: [mixture for name, mixture in named if name == part] for part in shell}
        palettes[scan] = Palette(dict(zip(ids.tolist(), mixtures[rows], strict=True)), shell)
    return palettes


def _mixtures(values: np.ndarray) -> np.ndarray:
    if values.ndim != 3 or values.shape[2] != 4 or ((values < 0) | (values > 255)).any():
        raise InputError(f"expected (ids, colours, 4) weight, R, G and B from 0 to 255, not {values.shape}")
    return values


def color_word(mixture: np.ndarray) -> str:
    """The word that has the most weight among a mixture's colours."""
    weights: dict[str, float] = {}
    for weight, *rgb in mixture.tolist():
        hue, saturation, value = colorsys.rgb_to_hsv(*rgb)
        word = list(HUES.values())[bisect(list(HUES), 360 * hue)]
        if saturation < 0.25 or value < 50:
            word = "black" if value < 70 else "gray" if value < 170 else "white"
        weights[word] = weights.get(word, 0) + weight
    return max(weights, key=weights.__getitem__)


def patches(xyz: np.ndarray, mixture: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Colours (N, 3) for one object's vertices (N, 3): each colour on its share of them, in a few patches."""
    place = xyz / max(np.ptp(xyz, axis=0).max(), 1e-3)
    field = np.sin(place @ rng.normal(0, 3, (3, WAVES)) + rng.uniform(0, 2 * np.pi, WAVES)).sum(axis=1)
    rank = (field.argsort(kind="stable").argsort() + 0.5) / len(xyz)
    mixture = rng.permutation(mixture)
    return mixture[(mixture[:, 0].cumsum() / mixture[:, 0].sum()).searchsorted(rank), 1:]
