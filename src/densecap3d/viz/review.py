"""The offline page that shows a validation's objects, with their true boxes and what a model made of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats.evidence import FOUND, MISSED, ObjectEvidence
from densecap3d.structures.classes import OTHERS
from densecap3d.structures.prose import sentence
from densecap3d.structures.scan import ObjectKey, Scan
from densecap3d.viz.view import View
from densecap3d.viz.viewer import assemble, scene_data, true_boxes, write_html

POOR = 0.25
"""A found object is badly described if it earns less than this share of its attainable CIDEr."""
LEAST_IOU = 0.25  # of a match
THREADS = 4
_TOKEN = re.compile(r"\S+| {2,}")  # ScanRefer has tokens that are made of spaces


def write_review(
    path: Path,
    runs: Mapping[str, Sequence[ObjectEvidence]],
    read: Callable[[str], Scan],
    classes: Sequence[str],
    notes: Sequence[str] = (),
    *,
    names: Mapping[ObjectKey, str] | None = None,
    cut: int | None = None,
) -> None:
    """Write a page that needs no other file and no network.

    Args:
        path: The HTML file to write.
        runs: By name, the evidence of one validation, or of two with the same objects in the same order.
        read: Gives a scene id's scan, with its true boxes. Several threads call it.
        classes: What the labels of those boxes stand for.
        notes: Sentences to show above the list.
        names: What the objects are called. The others have the name in their scan, or else their class.
        cut: How many tokens of a reference were scored.
    """
    scenes = defaultdict(list)
    for rows in zip(*runs.values(), strict=True):
        scenes[rows[0].scene_id].append(rows)

    names_by_scene: dict[str, dict[int, str]] = defaultdict(dict)
    for (scene_id, object_id), name in (names or {}).items():
        if name:
            names_by_scene[scene_id][object_id] = name.replace("_", " ")

    def scene(scene_id: str) -> dict[str, Any]:
        scan = read(scene_id)
        view = View.around(scan)
        truth = true_boxes(scan, view, classes, (scan.object_names or {}) | names_by_scene[scene_id])
        true_names = {box["id"]: box["name"] for box in truth}
        objects = [_object(rows, view, true_names, cut) for rows in scenes[scene_id]]
        return scene_data(scan, view, truth, len(scenes)) | {"objects": objects}

    with ThreadPoolExecutor(THREADS) as pool:
        data = {"runs": list(runs), "notes": list(notes), "scans": list(pool.map(scene, sorted(scenes)))}
    write_html(path, assemble("review", data))


def _object(
    rows: Sequence[ObjectEvidence], view: View, true_names: Mapping[int, str], cut: int | None
) -> dict[str, Any]:
    """One object, from its row in each run. The page finds its true box among its scan's by `id`."""
    return {
        "id": rows[0].object_id,
        "references": [_reference(text, cut) for text in rows[0].references],
        "attainable": rows[0].scores.get("attainable_cider"),
        "results": [_result(row, view, true_names) for row in rows],
    }


def _reference(tokens: str, cut: int | None) -> str:
    """A reference as prose. It ends in an ellipsis if the cut fell within a sentence."""
    unfinished = len(_TOKEN.findall(tokens)) == cut and not tokens.rstrip().endswith((".", "!", "?"))
    return sentence(tokens).removesuffix(".") + "…" if unfinished else sentence(tokens)


def _result(row: ObjectEvidence, view: View, true_names: Mapping[int, str]) -> dict[str, Any]:
    cider = row.scores.get("cider@0.5", row.scores.get("cider"))  # captions that came matched have no IoU
    poor = cider is not None and cider < POOR * row.scores.get("attainable_cider", 0)
    return {
        "kind": "badly described" if row.outcome == FOUND and poor else row.outcome.replace("_", " "),
        "text": row.caption and sentence(row.caption),
        "reason": _why_missed(row, true_names) if row.outcome == MISSED else None,
        "cider": cider,
        "looseCider": row.scores.get("cider@0.25"),
        "iou": row.iou or (0 if row.predictions is not None else None),
        "label": row.box_label,
        "objectness": row.objectness,
        "corners": row.box and view.corners(*np.reshape(row.box, (2, 3))).round(5).tolist(),
    }


def _why_missed(row: ObjectEvidence, true_names: Mapping[int, str]) -> str:
    """The reason for a miss, as a sentence. `true_names` has the scan's true boxes, by object id."""
    if row.predictions is None:
        return "It was given no caption."
    if row.object_id not in true_names:
        return "It has no true box to match."
    if row.predictions == 0:
        return "No box was found in this scan."
    if row.iou is None:
        return f"No box touches it, of the {row.predictions} that were found in this scan."
    if row.iou <= LEAST_IOU:
        return f"Its closest box overlaps it too little: a match needs an IoU of {LEAST_IOU}."
    if row.box_object_id is None or row.box_object_id not in true_names:
        return "Its closest box overlaps it enough, but the protocol did not assign that box to it."
    name = true_names[row.box_object_id]
    return f"Its closest box went to object {row.box_object_id}" + (
        "." if name in ("", OTHERS) else f" ({name})."
    )
