"""`densecap3d describe`: the objects of your own scans."""

import argparse
import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from densecap3d.cli.outputs import check_output
from densecap3d.formats.atomic import atomic_path
from densecap3d.structures.errors import InputError

if TYPE_CHECKING:
    from densecap3d.structures.detections import Description

FORMAT_VERSION = 1
AXES = ("x", "y", "z", "-x", "-y", "-z")


def run(command: str, args: list[str]) -> None:
    """Describe each scan, and write the results of all that could be read."""
    options = _parse(command, args)
    if options.out and options.html and options.out.resolve() == options.html.resolve():
        raise InputError(f"{options.out}: --out and --html name the same file")
    for output in filter(None, [options.out, options.html]):
        check_output(output, [*options.scans, options.ckpt])

    from densecap3d.inference.model import load

    model = load(options.ckpt, options.device)
    paths = list(dict.fromkeys(options.scans))
    described = {}
    for path in paths:
        try:
            described[path] = model.describe(
                path, up=options.up, scale=options.scale, beam_size=options.beam_size, seed=options.seed
            )
        except (InputError, OSError) as error:
            named = str(error) if str(path) in str(error) else f"{path}: {error}"
            print(f"densecap3d {command}: error: {named}", file=sys.stderr)
        else:
            _print_table(path, described[path])
    names = _names(described)
    if options.out and described:
        _write_json(options.out, described, names)
    if options.html and described:
        from densecap3d.viz.page import write_page

        renamed = [replace(one, scan=replace(one.scan, name=names[path])) for path, one in described.items()]
        write_page(options.html, renamed)
    if failed := len(paths) - len(described):
        raise InputError(f"{failed} of {len(paths)} scans could not be described")


def _parse(command: str, args: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"densecap3d {command}", description="Box and caption a scan's objects.")
    add = parser.add_argument
    add(
        "scans",
        type=Path,
        nargs="+",
        metavar="SCAN",
        help="PLY, OBJ, GLB, PCD, LAS, LAZ, NPY or a ScanNet folder",
    )
    add("--ckpt", type=Path, required=True, help="a checkpoint, or a published VoteNet file")
    add("--out", type=Path, help="write the objects as JSON, in each scan's own frame and units")
    add("--html", type=Path, help="write a page that shows them in 3D, offline")
    add("--up", choices=AXES, help="the axis that points up (default: the format's own, or else z)")
    add("--scale", type=float, help="metres per unit of the scans, such as 0.001 (default: 1)")
    add("--beam-size", type=int, help="default: the model's own")
    add("--seed", type=int, default=0, help="chooses the points that the network sees (default: 0)")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    words: list[str] = []
    for word in args:  # argparse would take the -y of `--up -y` for an option
        words.append(f"{words.pop()}={word}" if words[-1:] == ["--up"] else word)
    options = parser.parse_args(words)
    for name in ("scale", "beam_size"):
        if (value := getattr(options, name)) is not None and not 0 < value < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be a positive number, not {value}")
    if options.seed < 0:
        parser.error(f"--seed must be 0 or more, not {options.seed}")
    return options


def _names(described: Mapping[Path, "Description"]) -> dict[Path, str]:
    """Each scan's name, or its path as given if that name is not its alone."""
    taken = [one.scan.name for one in described.values()]
    taken += [str(path) for path, one in described.items() if str(path) != one.scan.name]
    return {
        path: one.scan.name if taken.count(one.scan.name) == 1 else str(path)
        for path, one in described.items()
    }


def _write_json(out: Path, described: Mapping[Path, "Description"], names: Mapping[Path, str]) -> None:
    content = {
        names[path]: {
            "format_version": FORMAT_VERSION,
            "file": str(path),
            "up": one.up.tolist(),
            "scale": one.scale,
            "objects": [asdict(found) for found in one],
        }
        for path, one in described.items()
    }
    with atomic_path(out) as scratch:
        scratch.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _print_table(path: Path, description: "Description") -> None:
    captioned = any(found.caption is not None for found in description)
    table = Table(box=box.HORIZONTALS, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for heading in ("label", "score", "center", "size", *["caption"] * captioned):
        table.add_column(heading, overflow="fold")
    for found in description:
        vectors = (" ".join(f"{value:.2f}" for value in vector) for vector in (found.center, found.size))
        table.add_row(found.label, f"{found.score:.2f}", *vectors, *[Text(found.caption or "")] * captioned)
    console = Console()
    console.print(Text(f"{path}: {len(description)} objects", "bold"), soft_wrap=True)
    if description:
        console.print(table)
