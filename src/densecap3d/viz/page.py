"""The offline page that shows described scans with their boxes and captions."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Description
from densecap3d.structures.errors import InputError
from densecap3d.viz.colors import class_colors, ink_on
from densecap3d.viz.view import View
from densecap3d.viz.viewer import assemble, scene_data, true_boxes, write_html


def write_page(
    path: Path | str, descriptions: Sequence[Description], classes: Sequence[str] = CLASSES
) -> None:
    """Write a page that needs no other file and no network.

    Args:
        path: The HTML file to write.
        descriptions: What `model.describe` returned for each scan. Several scans get a menu.
        classes: What the labels of the scans' true boxes stand for. The default suits `read_scan`; a scan
            from a `ScanDataModule` needs its `classes`.

    Example:
        `viz.write_page("rooms.html", [model.describe("kitchen.ply"), model.describe("office.ply")])`
    """
    if not descriptions:
        raise InputError(f"there is no scan to show in {path}")
    write_html(path, _page(descriptions, classes))


def notebook_html(description: Description) -> str:
    """The page as an iframe, for `_repr_html_`."""
    style = "width: 100%; height: 680px; border: 1px solid #dfe3e8; border-radius: 8px"
    page = html.escape(_page([description], CLASSES))
    return f'<iframe sandbox="allow-scripts allow-downloads" style="{style}" srcdoc="{page}"></iframe>'


def _page(descriptions: Sequence[Description], classes: Sequence[str]) -> str:
    colors = class_colors(found.label for description in descriptions for found in description.objects)
    return assemble("page", [_scan(one, colors, classes, len(descriptions)) for one in descriptions])


def _scan(
    description: Description, colors: dict[str, str], classes: Sequence[str], scans: int
) -> dict[str, Any]:
    view = View.of(description)
    truth = true_boxes(description.scan, view, classes, description.scan.object_names or {})
    objects = [
        {
            "label": found.label,
            "score": round(float(found.score), 2),  # as it is shown, so that the filter agrees with the list
            "text": found.sentence,
            "color": colors[found.label],
            "ink": ink_on(colors[found.label]),
            "corners": corners.round(5).tolist(),
        }
        for found, corners in zip(description.objects, view.boxes(description), strict=True)
    ]
    notes = list(description.notes)
    if description.assumed:
        notes.insert(0, f"Assumed: {description.assumed}.")
    return scene_data(description.scan, view, truth, scans) | {"objects": objects, "notes": notes}
