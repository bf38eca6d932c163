"""Scores as a table in the terminal."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

HEADINGS = {
    "cider": "CIDEr",
    "bleu4": "BLEU-4",
    "meteor": "METEOR",
    "rouge": "ROUGE-L",
    "map": "mAP",
    "ar": "AR",
}


def print_scores(rows: Mapping[str, Mapping[str, float | None]], title: str) -> None:
    """Print a block per named set of scores, with a line per IoU threshold, in 80 columns.

    Scores that no set has get no column, and a score that is None shows as "n/a".
    """
    present = {key.partition("@")[0] for scores in rows.values() for key in scores}
    names = [name for name in (*HEADINGS, "matched") if name in present]
    boxed = any("@" in key for scores in rows.values() for key in scores)
    table = Table(
        title=Text(title), box=box.HORIZONTALS, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False
    )
    table.add_column(overflow="fold", max_width=14)
    for heading in ["IoU"] * boxed + [HEADINGS.get(name, name) for name in names]:
        table.add_column(heading, justify="right", no_wrap=True)
    for label, scores in rows.items():
        levels = sorted({key.partition("@")[2] for key in scores if key.partition("@")[0] in names})
        for line, level in enumerate(levels):
            cells = [_cell(scores, f"{name}@{level}" if level else name) for name in names]
            table.add_row(Text("" if line else label), *[level] * boxed, *cells)
        table.add_section()
    Console().print(table)


def _cell(scores: Mapping[str, float | None], key: str) -> str:
    if key not in scores:
        return ""
    if (score := scores[key]) is None:
        return "n/a"
    if key.startswith("matched"):
        return "/".join(f"{count:.0f}" for count in (score, scores.get("objects")) if count is not None)
    return f"{score:.2f}"
