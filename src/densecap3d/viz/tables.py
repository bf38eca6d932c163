"""Scores as a table in the terminal."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from densecap3d.formats.results import HEADINGS

BENCHMARK_LINES = {"_precision": "P", "_recall": "R", "_f1": "F1"}


def print_scores(rows: Mapping[str, Mapping[str, float | None]], title: str) -> None:
    """Print a block per named set of scores, with a line per IoU threshold, in 80 columns.

    Scores that no set has get no column, and a score that is None shows as "n/a". The benchmark's precision,
    recall and F1 get a line each.
    """
    blocks = {label: _lines(scores) for label, scores in rows.items()}
    present = {name for lines in blocks.values() for cells in lines.values() for name in cells}
    names = [name for name in (*HEADINGS, "matched") if name in present]
    boxed = any(level for lines in blocks.values() for level in lines)
    table = Table(title=Text(title), box=box.HORIZONTALS, show_edge=False, padding=0)
    table.add_column(overflow="fold", max_width=14)
    for heading in ["IoU"] * boxed + [HEADINGS.get(name, name) for name in names]:
        table.add_column(heading, justify="right", no_wrap=True)
    for label, lines in blocks.items():
        for number, (level, cells) in enumerate(lines.items()):
            table.add_row(Text("" if number else label), *[level] * boxed, *map(cells.get, names))
        table.add_section()
    Console().print(table)


def _lines(scores: Mapping[str, float | None]) -> dict[str, dict[str, str]]:
    """Each line's cells, by the score's name."""
    names, lines = (*HEADINGS, "matched"), {}
    for level in sorted({key.partition("@")[2] for key in scores}):
        suffix = level and f"@{level}"
        for kind, letter in BENCHMARK_LINES.items() if f"cider_f1{suffix}" in scores else [("", "")]:
            keys = {name: name + kind + suffix for name in names}
            if kind == "_f1":  # its line takes the scores that have no such kinds
                keys = {name: key if key in scores else name + suffix for name, key in keys.items()}
            if cells := {name: _cell(scores, key) for name, key in keys.items() if key in scores}:
                lines[f"{letter} {level}".strip()] = cells
    return lines


def _cell(scores: Mapping[str, float | None], key: str) -> str:
    if (score := scores[key]) is None:
        return "n/a"
    if key.startswith("matched"):
        return "/".join(f"{count:.0f}" for count in (score, scores.get("objects")) if count is not None)
    return f"{score:.2f}"
