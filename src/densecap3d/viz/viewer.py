"""What offline pages share: a scan as the 3D stage reads it, and the assembly of one HTML file.

A page is the stage with a panel beside it. `NAME.html`, `NAME.css` and `NAME.js` in this package make the
panel out of the parts in `panel.css` and `panel.js`, and the script drives the `Stage` of `stage.js`.
"""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from densecap3d.formats.atomic import atomic_path
from densecap3d.structures.scan import Scan
from densecap3d.viz.patches import Patches, evenly, make_patches
from densecap3d.viz.view import View, thin

SCRIPTS = ("camera.js", "sight.js", "surface.js", "overlay.js", "stage.js", "panel.js")
PAGE_POINTS = 1_500_000  # shared among a page's scans; 20 bytes each
ROOM_POINTS, FLOOR_POINTS = 90_000, 400_000  # the most for one scan, which grows with its area
DENSITY = 1000  # points per square metre of floor
UNIT = 16_000  # positions are stored as int16, in this many steps to the scan's diagonal


def assemble(panel: str, data: Any) -> str:
    """A page that needs no other file and no network. The script of `panel` finds `data` as `DATA`."""

    def read(*names: str) -> str:
        return "\n".join(files("densecap3d.viz").joinpath(name).read_text(encoding="utf-8") for name in names)

    return Template(read("viewer.html")).substitute(
        style=read("viewer.css", "panel.css", f"{panel}.css"),
        panel=read(f"{panel}.html"),
        # Without a "<", no text can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),
        script=read(*SCRIPTS, f"{panel}.js"),
    )


def write_html(path: Path | str, page: str) -> None:
    """Write all of a page or nothing."""
    with atomic_path(Path(path)) as scratch:
        scratch.write_text(page, encoding="utf-8")


def scene_data(scan: Scan, view: View, truth: list[dict[str, Any]], scans: int = 1) -> dict[str, Any]:
    """A scan's surface in the frame of `view` and its `true_boxes`, for a page with that many `scans`."""
    area = view.extent[:2].prod() * view.metres**2
    most = min(int(np.clip(DENSITY * area, ROOM_POINTS, FLOOR_POINTS)), PAGE_POINTS // scans)
    rows = thin(scan, 4 * most)
    rows = rows[evenly(view.place(scan.xyz[rows]), most)]
    normals = None if scan.normals is None else np.nan_to_num(scan.normals[rows]) @ view.axes.T
    patches = make_patches(*view.cloud(scan, rows), normals)
    sides = np.hstack([patches.u, patches.v])  # (N, 6)
    longest = float(np.abs(sides).max(initial=1 / UNIT))
    roots = np.sign(sides) * np.sqrt(
        np.abs(sides) / longest
    )  # so that a byte is exact enough for short sides
    return {
        "name": scan.name,
        "points": len(scan.xyz),
        "extent": view.extent.tolist(),
        "metres": view.metres,
        "unit": UNIT,
        "cut": _cut(patches, view.extent[2]),
        "centers": _packed((patches.center.clip(-2, 2) * UNIT).round(), "<i2"),
        "sides": _packed((127 * roots).round(), "i1"),
        "longestSide": longest,
        "rgb": _packed(patches.rgb, "u1"),
        "truth": truth,
    }


def true_boxes(
    scan: Scan, view: View, classes: Sequence[str], names: Mapping[int, str]
) -> list[dict[str, Any]]:
    """Each true box's `id`, `label`, `name`, and `corners` in the frame of `view`.

    A label is one of `classes`, or empty if the scan's labels show that they belong to other classes. A name
    comes from `names`, by object id, or is the label.
    """
    if (true := scan.objects) is None:
        return []
    labels = np.take(classes, true.label) if (true.label < len(classes)).all() else [""] * len(true)
    all_corners = view.corners(true.center, true.size).round(5).tolist()
    return [
        {"id": object_id, "label": label, "name": names.get(object_id) or label, "corners": corners}
        for object_id, label, corners in zip(true.object_id.tolist(), labels, all_corners, strict=True)
    ]


def _cut(patches: Patches, height: float) -> float:
    """The share of the height to show at first: all of it, unless a ceiling would hide the room."""
    area, z = np.abs(np.cross(patches.u, patches.v)[:, 2]), patches.center[:, 2]  # as seen from above
    return 0.75 if area[z > height / 4].sum() > 0.4 * area[z < -height / 4].sum() else 1.0


def _packed(values: np.ndarray, dtype: str) -> str:
    return b64encode(values.astype(dtype).tobytes()).decode()
