"""`densecap3d compare`: runs or result files in one table."""

import argparse
import sys
from pathlib import Path

from densecap3d.formats.tables import FORMATS, one_line
from densecap3d.metrics.comparable import Result, group_seeds
from densecap3d.metrics.comparison import compare_results
from densecap3d.structures.errors import InputError

MOST_SETTINGS = 4  # columns, in the formats that people read


def run(command: str, args: list[str]) -> None:
    """Print the table, and on standard error what it leaves out."""
    parser = argparse.ArgumentParser(f"densecap3d {command}", description="Put results in one table.")
    add = parser.add_argument
    add("results", nargs="+", type=Path, help="run folders or files from `score --out`, the baseline first")
    add("--format", choices=FORMATS, default="markdown", help="default: %(default)s")
    add("--scores", nargs="+", default=(), metavar="KEY", help="the columns, such as cider@0.25 map@0.25")
    options = parser.parse_args(args)

    results = [Result(path) for path in options.results]
    for name in options.scores:
        if all(result.number(name) is None for result in results):
            raise InputError(f"--scores: no result has a number under {name!r}")
    most_settings = None if options.format == "csv" else MOST_SETTINGS
    table, notes = compare_results(group_seeds(results), options.scores, most_settings)
    print(FORMATS[options.format](table), end="")
    for note in notes:
        print(one_line(note), file=sys.stderr)
