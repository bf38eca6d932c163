"""`densecap3d review`: the page of a validation's objects, worst first."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from densecap3d.cli.imports import import_modules
from densecap3d.cli.named import NamedRuns, parse_named
from densecap3d.cli.outputs import PAGE, check_output
from densecap3d.cli.scored import ScoredScans, Validation
from densecap3d.structures.errors import InputError, printable


def run(command: str, args: list[str]) -> None:
    """Write the page for one validation, or for two of the same objects."""
    options = _parser(command).parse_args(args)
    given = parse_named([options.run, *filter(None, [options.other])])
    for name, own in given:
        if len(own) > 1:
            raise InputError(f"{name} has {len(own)} runs, and `review` shows one under each name")
    paths = [one.paths[0] for one in given]
    check_output(options.html, paths, PAGE)
    runs = [Validation(path) for path in paths]
    for other in runs[1:]:
        if other.evidence.samefile(runs[0].evidence):
            raise InputError(f"{other.evidence} is given twice")
        runs[0].require_same_objects(other)
    if unknown := set(options.only) - {scene_id for scene_id, _ in runs[0].rows}:
        raise InputError(f"--only: {paths[0]} has no object in {min(unknown)}")
    import_modules(options.modules)
    scans = ScoredScans(runs, options.scans, options.annotations, options.cache)

    from densecap3d.metrics.evaluator import REFERENCE_TOKENS
    from densecap3d.viz.review import write_review

    named = dict(zip(_names(given), runs, strict=True))
    keys = [key for key in runs[0].rows if key[0] in options.only or not options.only]
    rows = {name: [one.rows[key] for key in keys] for name, one in named.items()}
    write_review(
        options.html, rows, scans.read, scans.classes, _notes(named), names=scans.names, cut=REFERENCE_TOKENS
    )
    print(printable(f"Wrote {options.html}, with {len(keys):,} of {len(runs[0].rows):,} objects"))


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"densecap3d {command}", description="Show a validation's objects in 3D, worst first."
    )
    add = parser.add_argument
    add("run", metavar="[NAME=]RUN", help="a run's folder, a file from `score --out`, or an .evidence.csv")
    add("other", metavar="[NAME=]OTHER_RUN", nargs="?", help="a second one, to see where they differ")
    add("--html", type=Path, required=True, help="the page to write, which opens offline")
    add("--only", nargs="+", default=(), metavar="SCENE", help="show these scans alone, in more detail")
    # The second names are those of `fit`, which the data's own messages use.
    add("--scans", "--data.scans", type=Path, help="default: the run's. A file from `score` needs them")
    add("--annotations", "--data.annotations", type=Path, help="default: those that were scored")
    add("--cache", "--data.cache", type=Path, help="default: the run's if it is there, or else ./cache")
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import your module with the run's data.source",
    )
    return parser


def _names(given: Sequence[NamedRuns]) -> list[str]:
    """Each run's name, or else its path from the folder that holds them all."""
    paths = [one.paths[0] for one in given]
    root = os.path.commonpath([os.path.abspath(path / "..") for path in paths])  # noqa: PTH100 (links keep their names)
    names = [one.name or os.path.relpath(path, root) for one, path in zip(given, paths, strict=True)]
    if len(set(names)) < len(names):
        raise InputError(f"both runs would be called {names[0]!r}")
    return names


def _notes(runs: dict[str, Validation]) -> list[str]:
    notes = [
        f"{name}: the first of {one.seeds} evaluation seeds." for name, one in runs.items() if one.seeds > 1
    ]
    protocols = dict.fromkeys(str(one.protocol) for one in runs.values() if one.protocol)
    return notes + [f"The protocols differ: {' and '.join(protocols)}."] * (len(protocols) > 1)
