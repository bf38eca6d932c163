"""The study's finished runs as Markdown tables."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from benchmarks.study.rows import Row
from benchmarks.study.runs import JUDGED

from densecap3d.metrics.detection import SIZES

Runs = list[dict[str, Any]]
Columns = dict[str, Callable[[Runs], str]]


def spread(values: Sequence[float | None], digits: int = 1) -> str:
    """The mean and standard deviation of the values that there are."""
    if not (known := [value for value in values if value is not None]):
        return ""
    return f"{fmean(known):.{digits}f}" + (f" ± {stdev(known):.{digits}f}" if len(known) > 1 else "")


def _score(name: str, runs: Runs) -> str:
    return spread([one.get(name) for one in runs])


def _cost(name: str, runs: Runs) -> str:
    known = [one[name] for one in runs if one[name] is not None]  # a resumed run has no time
    return f"{fmean(known):,.0f}" if known else ""


def _size(size: str, runs: Runs) -> str:
    return spread([one["size_ap"]["ap@0.5"].get(size) for one in runs])


def _statement(kind: str, runs: Runs) -> str:
    """The percentage that is true, then its chance level and the count in a run."""
    if not (stated := [one["statements"][kind] for one in runs if kind in one["statements"]]):
        return "never said"
    level, count = fmean(one["chance"] for one in stated), sum(one["count"] for one in stated) / len(runs)
    return f"{spread([one['true'] for one in stated], 0)} ({level:.0f}; {count:.0f})"


CIDER: Columns = {"CIDEr@0.5": partial(_score, "cider@0.5")}
MAP: Columns = {"mAP@0.5": partial(_score, "map@0.5")}
SECONDS: Columns = {"Seconds": partial(_cost, "seconds")}
STEPS: Columns = {"Steps": partial(_cost, "steps")}
BY_SIZE: Columns = {size: partial(_size, size) for size in SIZES}
STATEMENTS: Columns = {kind: partial(_statement, kind) for kind in ("class", "color", "near", "far", "side")}


def table(rows: Sequence[Row], columns: Columns, out: Path, seeds: range) -> str:
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    for row in rows:
        runs = [json.loads((row.folder(out, seed) / JUDGED).read_bytes()) for seed in seeds]
        lines.append([row.name, *(cell(runs) for cell in columns.values())])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
