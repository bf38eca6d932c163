"""The offline page that shows a validation's objects, with their true boxes and what a model made of them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats.evidence import FOUND, ObjectEvidence
from densecap3d.structures.prose import sentence
from densecap3d.structures.scan import Scan
from densecap3d.viz.view import View
from densecap3d.viz.viewer import assemble, scene_data, write_html

POOR = 0.25
"""A found object is badly described if it earns less than this share of its attainable CIDEr."""
THREADS = 4


def write_review(
    path: Path,
    runs: Mapping[str, Sequence[ObjectEvidence]],
    read: Callable[[str], Scan],
    classes: Sequence[str],
    notes: Sequence[str] = (),
) -> None:
    """Write a page that needs no other file and no network.

    Args:
        path: The HTML file to write.
        runs: By name, the evidence of one validation, or of two with the same objects in the same order.
        read: Gives a scene id's scan, with its true boxes. Several threads call it.
        classes: What the labels of those boxes stand for.
        notes: Sentences to show above the list.
    """
    scenes = defaultdict(list)
    for rows in zip(*runs.values(), strict=True):
        scenes[rows[0].scene_id].append(rows)

    def scene(scene_id: str) -> dict[str, Any]:
        view = View.around(scan := read(scene_id))
        data = scene_data(scan, view, classes, len(scenes))
        return data | {"objects": [_object(rows, view) for rows in scenes[scene_id]]}

    with ThreadPoolExecutor(THREADS) as pool:
        data = {"runs": list(runs), "notes": list(notes), "scans": list(pool.map(scene, sorted(scenes)))}
    write_html(path, assemble("review", data))


def _object(rows: Sequence[ObjectEvidence], view: View) -> dict[str, Any]:
    """One object, from its row in each run. The page finds its true box among its scan's by `id`."""
    return {
        "id": rows[0].object_id,
        "references": list(map(sentence, rows[0].references)),
        "attainable": rows[0].scores.get("attainable_cider"),
        "results": [_result(row, view) for row in rows],
    }


def _result(row: ObjectEvidence, view: View) -> dict[str, Any]:
    cider = row.scores.get("cider@0.5", row.scores.get("cider"))  # captions that came matched have no IoU
    poor = cider is not None and cider < POOR * row.scores.get("attainable_cider", 0)
    return {
        "kind": "badly described" if row.outcome == FOUND and poor else row.outcome.replace("_", " "),
        "text": row.caption and sentence(row.caption),
        "cider": cider,
        "looseCider": row.scores.get("cider@0.25"),
        "iou": row.iou or (0 if row.predictions is not None else None),
        "label": row.box_label,
        "objectness": row.objectness,
        "corners": row.box and view.corners(*np.reshape(row.box, (2, 3))).round(5).tolist(),
    }
