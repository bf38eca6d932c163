"""One offline HTML page that shows scans with their boxes and captions."""

import html
import json
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from plotly.offline import get_plotlyjs

from densecap3d.formats.atomic import atomic_path
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Description
from densecap3d.structures.errors import InputError
from densecap3d.viz.patches import Patches, make_patches
from densecap3d.viz.view import View, color_of, thin

SCAN_POINTS = 90_000
PAGE_POINTS = 1_500_000  # shared among the scans; 28 bytes each
UNIT = 16_000  # positions are stored as int16, in this many steps to the scan's diagonal


def write_page(path: Path | str, descriptions: Sequence[Description]) -> None:
    """Write a page that needs no other file and no network. Several scans get a picker."""
    if not descriptions:
        raise InputError(f"there is no scan to show in {path}")
    page = _page(descriptions)
    with atomic_path(Path(path)) as scratch:
        scratch.write_text(page, encoding="utf-8")


def notebook_html(description: Description) -> str:
    """The page as an iframe, for `_repr_html_`."""
    style = "width: 100%; height: 640px; border: 1px solid #dfe3e8; border-radius: 8px"
    page = html.escape(_page([description]))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _page(descriptions: Sequence[Description]) -> str:
    most = min(SCAN_POINTS, PAGE_POINTS // len(descriptions))
    scans = json.dumps([_scan(description, most) for description in descriptions], separators=(",", ":"))
    template, style, stage, script = (
        files("densecap3d.viz").joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "stage.js", "page.js")
    )
    # Without a "<", no text can end the element that holds it.
    return Template(template).substitute(
        style=style, plotly=get_plotlyjs(), scans=scans.replace("<", r"\u003c"), script=stage + script
    )


def _scan(description: Description, most: int) -> dict[str, Any]:
    scan, view = description.scan, View.of(description)
    rows = thin(scan, most)
    normals = None if scan.normals is None else np.nan_to_num(scan.normals[rows]) @ view.turn.T
    patches = make_patches(*view.cloud(scan, rows), normals)
    objects = [
        {"label": o.label, "score": float(o.score), "caption": o.caption, "color": color_of(index)}
        | {"corners": corners.round(5).tolist()}
        for index, (o, corners) in enumerate(zip(description.objects, view.boxes(description), strict=True))
    ]
    truth = []
    if (true := scan.objects) is not None:
        truth = [
            {"label": CLASSES[label], "corners": view.corners(center, size).round(5).tolist()}
            for center, size, label in zip(true.center, true.size, true.label, strict=True)
        ]
    return {
        "name": scan.name,
        "points": len(scan.xyz),
        "extent": view.extent.tolist(),
        "unit": UNIT,
        "cut": _cut(patches, view.extent[2]),
        "patches": _packed(np.hstack(patches[:3]).clip(-2, 2) * UNIT, "<i2"),
        "rgb": _packed(patches.rgb, "u1"),
        "objects": objects,
        "truth": truth,
    }


def _cut(patches: Patches, height: float) -> float:
    """The share of the height to show at first: all of it, unless a ceiling would hide the room."""
    area, z = np.abs(np.cross(patches.u, patches.v)[:, 2]), patches.center[:, 2]  # as seen from above
    return 0.75 if area[z > height / 4].sum() > 0.4 * area[z < -height / 4].sum() else 1.0


def _packed(values: np.ndarray, dtype: str) -> str:
    return b64encode(values.astype(dtype).tobytes()).decode()
