"""Tables as Markdown, LaTeX and CSV, in which text from users stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from densecap3d.structures.errors import printable

# What a spreadsheet or pandas would take for a formula, a number, a date or a missing value.
_NOT_TEXT = re.compile(r"'|\s*[-+=@#]|[\d\s.,:/%$()e+-]+$|(n/?a|nan|null|none|true|false|inf)$", re.I)
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")
_LATEX = {
    **{mark: "\\" + mark for mark in "#$%&_{}"},
    **{mark: f"{{{mark}}}" for mark in "[*"},  # they would belong to the line break before them
    **{mark: rf"\texttt{{\char{ord(mark)}}}" for mark in '\\^~<>|"`'},
}
_NOT_IN_LATEX = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")  # pdflatex's default fonts have no more


class Figure(NamedTuple):
    """A number in a table, with what is known of its uncertainty."""

    value: float
    sd: float | None = None
    low: float | None = None
    high: float | None = None
    seeds: int | None = None  # how many it rests on, where those are fewer than the row has


Cell = str | Figure | None


class Table(NamedTuple):
    """Columns of equal length, by their headings."""

    caption: str
    columns: dict[str, list[Cell]]
    digits: int = 2  # decimals in Markdown and LaTeX


def to_markdown(table: Table) -> str:
    """A pipe table, padded so that it also reads well in a terminal."""

    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", one_line(text))

    columns = []
    for texts, numeric in _typeset(table, escape, lambda figure: figure):
        width = max(3, *map(len, texts))
        heading, *cells = (text.rjust(width) if numeric else text.ljust(width) for text in texts)
        columns.append([heading, "-" * (width - 1) + (":" if numeric else "-"), *cells])
    lines = "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns, strict=True))
    return f"{lines}\n{escape(table.caption)}\n"


def to_latex(table: Table) -> str:
    """A `table*` environment, which needs the booktabs package."""

    def escape(text: str) -> str:
        text = _NOT_IN_LATEX.sub(lambda match: ascii(match[0])[1:-1], text)
        return re.sub(r"([-'])(?=\1)", r"\1{}", "".join(_LATEX.get(mark, mark) for mark in text))

    def math(figure: str) -> str:
        number, bracket, remark = figure.partition(" (")
        return "$" + number.replace("±", r"\pm").replace(" [", r"\ [") + "$" + bracket + remark

    columns, numeric = zip(*_typeset(table, escape, math), strict=True)
    heading, *rows = (" & ".join(line) + r" \\" for line in zip(*columns, strict=True))
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table*}",
        r"\centering\footnotesize",
        rf"\caption{{{escape(table.caption)}}}",
        rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in numeric)}}}",
        *(r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def to_csv(table: Table) -> str:
    """Each part of a figure has a column of its own, unrounded. The caption is the last column."""
    columns: list[list[object]] = []
    for heading, cells in table.columns.items():
        for field in Figure._fields:
            own = [
                getattr(cell, field) if isinstance(cell, Figure) else cell if field == "value" else None
                for cell in cells
            ]
            if field == "value" or any(cell is not None for cell in own):
                columns.append([heading if field == "value" else f"{heading} {field}", *own])
    columns.append(["Caption", *[table.caption] * (len(columns[0]) - 1)])
    return csv_text(
        [csv_cell(cell) if isinstance(cell, str) else cell for cell in row]
        for row in zip(*columns, strict=True)
    )


FORMATS = {"markdown": to_markdown, "latex": to_latex, "csv": to_csv}


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Comma-separated rows, with every text in quotes."""
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(rows)
    return file.getvalue()


def csv_cell(*lines: str) -> str:
    """Lines of text as one cell, behind an apostrophe if they could be read as something else."""
    text = "\n".join(map(one_line, lines))
    return f"'{text}" if _NOT_TEXT.match(text) else text


def one_line(text: str) -> str:
    """The text with its line breaks and other control characters spelt out."""
    return printable(text, keep="\xa0")


def _typeset(
    table: Table, text: Callable[[str], str], figure: Callable[[str], str]
) -> list[tuple[list[str], bool]]:
    """Per column, its heading and cells, and whether it holds figures."""

    def show(cell: Cell) -> str:
        return figure(_spell(cell, table.digits)) if isinstance(cell, Figure) else text(cell or "")

    return [
        ([text(heading), *map(show, cells)], any(isinstance(cell, Figure) for cell in cells))
        for heading, cells in table.columns.items()
    ]


def _spell(figure: Figure, digits: int) -> str:
    value, sd, low, high, seeds = figure
    if low is not None:
        return f"{value:+z.{digits}f} [{low:z.{digits}f}, {high:z.{digits}f}]"
    text = str(value) if isinstance(value, int) else f"{value:.{digits}f}"
    return text + ("" if sd is None else f" ± {sd:.{digits}f}") + (f" (n = {seeds})" if seeds else "")
