"""A colour for each class, on the page and in the figures."""

from collections import Counter
from collections.abc import Iterable
from colorsys import hls_to_rgb
from itertools import chain, count

import numpy as np

INK = "#1c2430"
USUAL = {
    "chair": "#1a6fd4",
    "table": "#f08c00",
    "cabinet": "#12a150",
    "door": "#d92d20",
    "sofa": "#8a3ffc",
    "window": "#00b5d1",
    "bed": "#e6399b",
    "desk": "#c9b400",
    "bookshelf": "#9a5b24",
    "picture": "#7cc414",
    "curtain": "#ff8a80",
    "counter": "#00796b",
    "sink": "#2e3192",
    "refrigerator": "#9c1458",
    "toilet": "#c58af9",
    "bathtub": "#4fd1a5",
    "shower curtain": "#5c6b00",
    "others": "#d013e0",
}
"""Classes that keep their colour from one picture to the next."""


def class_colors(labels: Iterable[str]) -> dict[str, str]:
    """A different colour for each class among `labels`. The commonest get the most distinct ones."""
    names = [name for name, _ in Counter(labels).most_common()]
    spare = chain((color for name, color in USUAL.items() if name not in names), map(_further, count()))
    return {name: USUAL.get(name) or next(spare) for name in names}


def ink_on(color: str) -> str:
    """Black or white, whichever reads better on a `#rrggbb` colour. WCAG's contrast is then over 4.5."""
    rgb = np.array(list(bytes.fromhex(color[1:]))) / 255
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    return "#000000" if linear @ [0.2126, 0.7152, 0.0722] > 0.18 else "#ffffff"


def _further(index: int) -> str:
    """Hues a golden angle apart, in three shades."""
    rgb = hls_to_rgb(0.381966 * index % 1, (0.3, 0.45, 0.6)[index % 3], 0.7)
    return "#" + bytes(round(255 * value) for value in rgb).hex()
