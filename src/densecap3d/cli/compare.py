"""`densecap3d compare`: runs or result files in one table."""

import argparse
import sys

from densecap3d.cli.named import parse_named
from densecap3d.formats.tables import FORMATS, one_line
from densecap3d.metrics.comparable import Result, group_seeds
from densecap3d.metrics.comparison import compare_results
from densecap3d.structures.errors import InputError

MOST_SETTINGS = 4  # columns, in the formats that people read


def run(command: str, args: list[str]) -> None:
    """Print the table, and on standard error what it leaves out."""
    parser = argparse.ArgumentParser(f"densecap3d {command}", description="Put results in one table.")
    add = parser.add_argument
    add(
        "results",
        nargs="+",
        metavar="[NAME=]RUN[,RUN]",
        help="run folders or files from `score --out`, the baseline first; a name makes one row of its seeds",
    )
    add("--format", choices=FORMATS, default="markdown", help="default: %(default)s")
    add("--scores", nargs="+", default=(), metavar="KEY", help="the columns, such as cider@0.25 map@0.25")
    add("--published", action="store_true", help="add the papers' ablations on ScanRefer, marked as theirs")
    options = parser.parse_args(args)

    results: list[Result] = []
    named: dict[str, list[Result]] = {}
    for name, paths in parse_named(options.results):
        row = [Result(path) for path in paths]
        results += row
        if name is not None:
            named[name] = row
    for name in options.scores:
        if all(result.number(name) is None for result in results):
            raise InputError(f"--scores: no result has a number under {name!r}")
    most_settings = None if options.format == "csv" else MOST_SETTINGS
    rows = group_seeds(results, named)
    table, notes = compare_results(rows, options.scores, most_settings, published=options.published)
    print(FORMATS[options.format](table), end="")
    for note in notes:
        print(one_line(note), file=sys.stderr)
