"""The evidence behind a result: a CSV table with a row for each described object."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from densecap3d.formats.atomic import atomic_path
from densecap3d.formats.tables import csv_cell, csv_text
from densecap3d.formats.textfiles import read_text
from densecap3d.structures.errors import InputError

FORMAT_VERSION = 2
"""Version 1, which is read too, lacks the column `box_object_id`."""
ENDING = ".evidence.csv"
MISSED, BADLY_BOXED, FOUND = "missed", "badly_boxed", "found"
TRUE_BOX, BOX = ([f"{box}_{axis}" for axis in ("x", "y", "z", "dx", "dy", "dz")] for box in ("true", "box"))
_SCORE = re.compile(r"(attainable_cider|cider|bleu4|meteor|rouge)(@[\d.]+)?")


class ObjectEvidence(NamedTuple):
    """One described object in one evaluation. A box is a centre and a size, in the scan's metres."""

    seed: int  # which of the evaluation seeds, from 0
    scene_id: str
    object_id: int
    outcome: str  # FOUND: matched at IoU 0.5. BADLY_BOXED: only at 0.25. Otherwise MISSED
    caption: str | None  # None if it was missed
    references: list[str]  # as they were scored, without markers
    scores: dict[str, float]  # the sentence's, x 100, such as "cider@0.5"; and "attainable_cider"
    label: str | None = None  # the true class. This and the next two need a true box
    size_group: str | None = None
    true_box: list[float] | None = None
    box: list[float] | None = None  # matched at 0.5, or else at 0.25, or else the best overlapping, if any
    iou: float | None = None
    box_label: str | None = None
    objectness: float | None = None
    predictions: int | None = None  # how many boxes were predicted in the scene
    box_object_id: int | None = None  # the true object that the protocol assigned `box` to, if any


def evidence_path(results: Path) -> Path:
    """Where the evidence for a file of results lies: `results.evidence.csv` for `results.json`."""
    return results.with_suffix(ENDING)


def write_evidence(path: Path, evidence: Sequence[ObjectEvidence]) -> None:
    """Write a report's `evidence`, all of it or nothing."""
    names = list(dict.fromkeys(name for row in evidence for name in row.scores))
    header = [
        *("seed", "scene_id", "object_id", "class", "size_group", "outcome", "iou", "caption", "references"),
        *(*names, *TRUE_BOX, *BOX, "box_class", "objectness", "box_object_id"),
        *("predictions", "format_version"),
    ]
    rows = [
        [
            *(row.seed, csv_cell(row.scene_id), row.object_id, csv_cell(row.label or ""), row.size_group),
            *(row.outcome, *_rounded([row.iou]), csv_cell(row.caption or ""), csv_cell(*row.references)),
            *_rounded(map(row.scores.get, names)),
            *_rounded(row.true_box or [None] * 6),
            *_rounded(row.box or [None] * 6),
            *(csv_cell(row.box_label or ""), *_rounded([row.objectness]), row.box_object_id),
            *(row.predictions, FORMAT_VERSION),
        ]
        for row in evidence
    ]
    with atomic_path(path) as scratch:  # Excel needs the byte order mark to read UTF-8
        scratch.write_text(csv_text([header, *rows]), encoding="utf-8-sig")


def read_evidence(path: Path) -> Iterator[ObjectEvidence]:
    """Yield the rows that `write_evidence` wrote, with their numbers to four decimals.

    Example:
        worst = min(read_evidence(Path("runs/run-001/results.evidence.csv")), key=lambda row: row.iou or 0)
    """
    reader = csv.DictReader(io.StringIO(read_text(path)), strict=True)
    try:
        if "format_version" not in (header := reader.fieldnames or ()):
            raise ValueError("it has no column format_version")
        names = list(filter(_SCORE.fullmatch, header))
        yield from (_parse(row, names) for row in reader)
    except (KeyError, ValueError, csv.Error) as error:
        cause = f"it has no column {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}, line {reader.reader.line_num}: not a table of evidence: {cause}") from None


def _rounded(values: Iterable[float | None]) -> list[float | None]:
    return [value and round(value * 1e4) / 1e4 for value in values]


def _parse(row: dict[str, Any], names: list[str]) -> ObjectEvidence:
    if None in row or None in row.values():
        raise ValueError("the row has more or fewer cells than the header")
    if row["format_version"] not in ("1", str(FORMAT_VERSION)):
        raise ValueError(f"its format is {row['format_version']!r:.20}, and we read up to {FORMAT_VERSION}")
    if row["outcome"] not in (MISSED, BADLY_BOXED, FOUND):
        raise ValueError(f"{row['outcome']!r:.20} is no outcome")

    def number(column: str) -> float:
        if not math.isfinite(value := float(row[column])):
            raise ValueError(f"{column} is {value}")
        return value

    def text(column: str) -> str:
        return row[column].removeprefix("'")

    def box(columns: list[str]) -> list[float] | None:
        return list(map(number, columns)) if row[columns[0]] else None

    return ObjectEvidence(
        seed=int(row["seed"]),
        scene_id=text("scene_id"),
        object_id=int(row["object_id"]),
        outcome=row["outcome"],
        caption=None if row["outcome"] == MISSED else text("caption"),
        references=text("references").split("\n"),
        scores={name: number(name) for name in names if row[name]},
        label=text("class") or None,
        size_group=row["size_group"] or None,
        true_box=box(TRUE_BOX),
        box=box(BOX),
        iou=number("iou") if row["iou"] else None,
        box_label=text("box_class") or None,
        objectness=number("objectness") if row["objectness"] else None,
        predictions=int(row["predictions"]) if row["predictions"] else None,
        box_object_id=int(row["box_object_id"]) if row.get("box_object_id") else None,
    )
