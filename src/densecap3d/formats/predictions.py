"""Any model's predictions: the online benchmark's submission, and captions that are matched already."""

import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from densecap3d.formats.atomic import atomic_path
from densecap3d.formats.box_files import ScanBoxes, holds_boxes, parse_box_file
from densecap3d.formats.limits import (
    MAX_CAPTION_CHARACTERS,
    MAX_CAPTION_TOKENS,
    MAX_OBJECTS,
    MAX_TEXT_BYTES,
    check_count,
    check_size,
)
from densecap3d.formats.textfiles import read_text
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import ObjectKey

# The benchmark's order of corners: the top face, then the bottom face.
CORNERS = np.array([(x, y, z) for z in (1, -1) for x, y in ((1, 1), (1, -1), (-1, -1), (-1, 1))])
SHAPES = {"box": CORNERS.shape, "sem_prob": (len(CLASSES),), "obj_prob": (2,)}
SLACK = 0.01  # metres by which a corner may miss its axis-aligned box
_OBJECT_KEY = re.compile(r"\s*([^|]*[^|\s])\s*\|\s*([0-9]{1,10})\s*(\||$)")
_RESPONSE = re.compile(r'\s*\{.*"pred_response"\s*:')
# The comment of a zip from which boxes were left out. The benchmark's scorer reads no comment.
_CUT_NOTE = "densecap3d left out the boxes under an objectness of "
_CUT = re.compile(rf"{_CUT_NOTE}([01]\.[0-9]+)".encode())
# For a scan without boxes: a 1 cm cube at the origin, with no words, no class and no confidence.
PLACEHOLDER = {
    "caption": "sos eos",
    "box": (CORNERS * 0.005).tolist(),
    "sem_prob": [0.0] * len(CLASSES),
    "obj_prob": [1.0, 0.0],
}


@dataclass(frozen=True)
class CaptionedBoxes:
    """A submission's boxes by scene. All are kept, and their centres stand in for the query positions."""

    scenes: dict[str, Proposals]
    unknown_fields: set[str]  # names in the entries that the benchmark does not define
    cut: float | None = None  # the objectness under which `write_submission` left boxes out, if it did


@dataclass(frozen=True)
class MatchedCaptions:
    """Captions that another evaluator has matched to objects, without markers. A miss is empty."""

    captions: dict[ObjectKey, str]
    stray_keys: int  # keys of another form than the file's own


@dataclass(frozen=True)
class Responses:
    """Video-3D-LLM's captions, without markers. Each has its object's references in place of its id."""

    captions: list[str]  # a miss is empty
    references: list[list[str]]


def read_predictions(path: Path, *, verbatim: bool = False) -> CaptionedBoxes | MatchedCaptions | Responses:
    """Read a submission, a `pred_val.json` or JSON Lines, plain or zipped. Captions need no markers.

    Args:
        path: The file.
        verbatim: Read a submission as the online benchmark does: captions keep their markers, or their lack
            of them, and corners must come in its order.
    """
    text, cut = _text_and_cut(path)
    if _RESPONSE.match(text):
        return _responses(path, text)
    content = _parse_json(path, text)
    if any("|" in key for key in content):
        return _matched_captions(path, content)
    return _submission(path, content, verbatim, cut)


def read_boxes_to_caption(path: Path) -> CaptionedBoxes | dict[str, ScanBoxes]:
    """Read a submission, or a file of each scan's boxes with their labels."""
    text, cut = _text_and_cut(path)
    content = _parse_json(path, text)
    if any("|" in key for key in content):
        raise InputError(f"{path} holds captions without boxes, and evaluation.boxes needs a submission")
    return parse_box_file(path, content) if holds_boxes(content) else _submission(path, content, False, cut)


def _parse_json(path: Path, text: str) -> dict[str, Any]:
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: cut short or not valid JSON ({error})") from None
    if not isinstance(content, dict) or not content:
        raise InputError(f"{path}: expected boxes by scan id, or captions by scan|object id|name")
    return content


def _submission(path: Path, content: dict[str, Any], verbatim: bool, cut: float | None) -> CaptionedBoxes:
    scenes = {
        scene_id: scene_proposals(entries, f"{path}, {scene_id!r:.80}", verbatim)
        for scene_id, entries in content.items()
    }
    fields = {name for entries in content.values() for entry in entries for name in entry}
    return CaptionedBoxes(scenes, fields - {"caption", *SHAPES}, cut)


def scene_proposals(entries: object, where: str = "", verbatim: bool = False) -> Proposals:
    """One scene's list of entries, which may be empty, in float64. Errors start with `where`."""
    if not isinstance(entries, list):
        raise InputError(f"{where}: expected a list of boxes")
    check_count(where, len(entries), MAX_OBJECTS, "boxes")
    arrays = {name: np.empty((len(entries), *shape)) for name, shape in SHAPES.items()}
    captions = []
    for row, entry in enumerate(entries):
        place = f"{where}, box {row + 1}"
        if not isinstance(entry, dict):
            raise InputError(f"{place}: expected a record with caption, {', '.join(SHAPES)}")
        words = without_markers(place, entry.get("caption"))
        captions.append(entry["caption"] if verbatim else words)
        for name, array in arrays.items():
            array[row] = _numbers(place, name, entry.get(name))
    corners = arrays["box"]
    low, high = corners.min(1), corners.max(1)
    turned = (np.minimum(corners - low[:, None], high[:, None] - corners) > SLACK).any((1, 2))
    if turned.any():
        raise InputError(f"{where}, box {turned.argmax() + 1}: not the corners of an axis-aligned box")
    if verbatim:  # the benchmark takes a box's volume from three of its edges
        edges = np.abs(corners[:, [0, 1, 0]] - corners[:, [1, 2, 4]]).sum(1)
        if (shuffled := (np.abs(edges - (high - low)) > 4 * SLACK).any(1)).any():
            raise InputError(
                f"{where}, box {shuffled.argmax() + 1}: the benchmark would misjudge its volume. List the "
                "corners around the top or bottom face, and then in the same order around the other"
            )
    center, size = torch.from_numpy((low + high) / 2), torch.from_numpy(high - low)
    objectness, class_prob = torch.from_numpy(arrays["obj_prob"][:, 1]), torch.from_numpy(arrays["sem_prob"])
    every = torch.ones(len(entries), dtype=torch.bool)
    return Proposals(center, size, objectness, class_prob, center, every, every, captions)


def write_submission(path: Path, scenes: Mapping[str, Proposals], cut: float = 0.0) -> None:
    """Write the kept proposals and their captions as the online benchmark's zip.

    An empty list would crash the benchmark's scorer. So a scan keeps its most confident box whatever the cut,
    and a scan without any gets `PLACEHOLDER`.

    Args:
        path: The zip.
        scenes: Each scan's proposals, over the benchmark's 18 classes.
        cut: The lowest objectness to write; see `densecap3d.metrics.choose_cut`.
    """
    if other := {scene.class_prob.shape[1] for scene in scenes.values()} - {len(CLASSES)}:
        raise InputError(f"{path}: the benchmark has {len(CLASSES)} classes, but the model has {other.pop()}")
    content = {scene_id: _entries(scenes[scene_id], cut) or [PLACEHOLDER] for scene_id in sorted(scenes)}
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("pred.json", json.dumps(content, allow_nan=False))
        if any(len(content[scene_id]) < scene.kept.sum() for scene_id, scene in scenes.items()):
            archive.comment = f"{_CUT_NOTE}{cut:.6f}".encode()


def _entries(proposals: Proposals, cut: float) -> list[dict[str, Any]]:
    center, size, objectness, class_prob = (
        values[proposals.kept].double().numpy()
        for values in (proposals.center, proposals.size, proposals.objectness, proposals.class_prob)
    )
    corners = center[:, None] + CORNERS * size[:, None] / 2
    columns = proposals.captions, corners.tolist(), class_prob.tolist(), objectness.tolist()
    best = objectness.argmax() if len(objectness) else None
    return [
        {
            "caption": f"sos {words} eos" if words else "sos eos",
            "box": box,
            "sem_prob": classes,
            "obj_prob": [1 - p, p],
        }
        for row, (words, box, classes, p) in enumerate(zip(*columns, strict=True))
        if p >= cut or row == best
    ]


def _text_and_cut(path: Path) -> tuple[str, float | None]:
    """The text of a file, or of the JSON file in a zip; and the cut that a zip's comment states."""
    if path.suffix.lower() != ".zip":
        return read_text(path), None
    check_size(path, MAX_TEXT_BYTES)
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if PurePosixPath(name).match("[!.]*.json")]
            if len(names) != 1:
                raise InputError(f"{path}: must hold one pred.json, but holds {len(names)} JSON files")
            member = archive.getinfo(names[0])
            check_count(path, member.file_size, MAX_TEXT_BYTES, "bytes when unpacked")
            # The stated size may be false. Only these two methods stop unpacking at a size that we give.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f"{path}: not packed with zip's usual method, deflate; give the JSON file")
            with archive.open(member) as file:
                text = file.read(member.file_size).decode("utf-8-sig")
            note = _CUT.fullmatch(archive.comment)
            return text, float(note[1]) if note else None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not a readable zip of UTF-8 text ({error})") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key.strip(), value) is not value:
            raise ValueError(f"the key {key!r:.80} appears twice")
    return record


def _matched_captions(path: Path, content: dict[str, Any]) -> MatchedCaptions:
    keys = [match for key in content if (match := _OBJECT_KEY.match(key))]
    # Beside keys that end in a name, Scan2Cap leaves some without one, which are not those of objects.
    keys = [match for match in keys if match[3]] or keys
    if not keys:
        raise InputError(f"{path}: no key has the form scan|object id or scan|object id|name")
    captions: dict[ObjectKey, str] = {}
    for match in keys:
        where, value = f"{path}, key {match.string!r:.80}", content[match.string]
        value = value.get("pred") if isinstance(value, dict) else value
        texts = value if isinstance(value, list) else [value]
        if len(texts) > 1:
            raise InputError(f"{where}: {len(texts)} captions, but an object is scored on one")
        words = without_markers(where, texts[0]) if texts else ""
        if captions.setdefault((match[1], int(match[2])), words) != words:
            raise InputError(f"{where}: another key gives this object a different caption")
    return MatchedCaptions(captions, len(content) - len(keys))


def _responses(path: Path, text: str) -> Responses:
    captions, references = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: cut short or not valid JSON Lines ({error})") from None
        if not isinstance(record, dict) or not isinstance(record.get("gt_response"), list):
            raise InputError(f"{where}: expected pred_response, and a list of references as gt_response")
        captions.append(without_markers(where, record.get("pred_response")))
        references.append([without_markers(where, reference) for reference in record["gt_response"]])
    return Responses(captions, references)


def without_markers(where: str, caption: object) -> str:
    """The caption without its markers."""
    if not isinstance(caption, str):
        raise InputError(f"{where}: the caption is missing or not text")
    check_count(where, len(caption), MAX_CAPTION_CHARACTERS, "characters in a caption")
    words = re.split(r"\s", caption.strip())
    words = words[words[0] == "sos" : len(words) - (words[-1] == "eos")]
    check_count(where, len(words), MAX_CAPTION_TOKENS, "tokens in a caption")
    return " ".join(words)


def _numbers(where: str, name: str, value: object) -> np.ndarray:
    try:
        array = np.array(value, float)
    except (TypeError, ValueError, OverflowError):
        array = np.empty(0)
    if array.shape != SHAPES[name]:
        raise InputError(f"{where}: {name} must be {' x '.join(map(str, SHAPES[name]))} numbers")
    if not np.isfinite(array).all():
        raise InputError(f"{where}: {name} holds a value that is not finite")
    if name != "box" and not 0 <= array.min() <= array.max() <= 1.001:
        raise InputError(f"{where}: {name} must hold probabilities, from 0 to 1")
    return array
