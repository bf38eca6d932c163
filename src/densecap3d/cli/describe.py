"""`densecap3d describe`: the objects of your own scans."""

import argparse
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from densecap3d.cli.imports import import_modules
from densecap3d.cli.outputs import PAGE, check_descriptions, check_output
from densecap3d.structures.errors import InputError, printable

if TYPE_CHECKING:
    from densecap3d.formats.descriptions import Described
    from densecap3d.structures.detections import Description
    from densecap3d.structures.scan import Scan

AXES = ("x", "y", "z", "-x", "-y", "-z")


def run(command: str, args: list[str]) -> None:
    """Describe each scan, and write the results of all that could be read."""
    options = _parse(command, args)
    _check_outputs(options)

    from densecap3d.formats.descriptions import write_descriptions
    from densecap3d.formats.labelcloud_export import write_labelcloud
    from densecap3d.formats.labels import names_its_scans
    from densecap3d.inference.model import load
    from densecap3d.structures.scan import Scan

    import_modules(options.imports)
    model = load(options.ckpt, options.device, detector=options.detector)
    multiview = any(one.inputs.features.multiview for one in (model.module, model.detector))
    if multiview != bool(options.frames):
        raise InputError(
            "this model reads multiview features: give the scan's posed RGB-D frames with --frames and --enet"
            if multiview
            else "this model reads no multiview features, so leave out --frames"
        )
    names = "up", "scale", "min_score", "beam_size", "decoding", "boxes", "seed"
    settings = {name: getattr(options, name) for name in names}
    paths = list(dict.fromkeys(options.scans))
    if options.boxes and len(paths) > 1 and not names_its_scans(options.boxes):
        raise InputError(
            f'{options.boxes}: for several scans, give {{"NAME": {{"objects": [...]}}}} for each'
        )
    described = {}
    for path in paths:
        try:
            one = model.describe(_with_features(path, options) if multiview else path, **settings)
            if options.format:
                write_labelcloud(options.out, path, one, model.classes)
        except (InputError, OSError) as error:
            named = str(error) if str(path) in str(error) else f"{path}: {error}"
            print(f"densecap3d {command}: error: {printable(named)}", file=sys.stderr)
            continue
        _print_table(path, one)
        if not options.html:  # only the page needs the points
            one = replace(one, scan=Scan(one.scan.name, one.scan.xyz[:0].copy()))
        described[path] = one
    named_apart = _named_apart(described)
    if options.out and described and not options.format:
        _check_outputs(options)  # again, since the file may have been corrected meanwhile
        write_descriptions(options.out, named_apart)
    if options.html and described:
        from densecap3d.viz.page import write_page

        write_page(options.html, list(named_apart.values()))
    if failed := len(paths) - len(described):
        raise InputError(f"{failed} of {len(paths)} scans could not be described")


def _check_outputs(options: argparse.Namespace) -> None:
    inputs = [*options.scans, *filter(None, [options.ckpt, options.detector, options.boxes])]
    if options.format and options.out.exists() and not options.out.is_dir():
        raise InputError(f"{options.out}: --format {options.format} writes a folder, and this is a file")
    if options.out and not options.format:
        check_descriptions(options.out, inputs)
    if options.html:
        check_output(options.html, inputs, PAGE)


def _with_features(path: Path, options: argparse.Namespace) -> "Scan":
    from densecap3d.formats.scans import read_scan
    from densecap3d.multiview import scan_features

    features = scan_features(
        path, options.frames, options.enet, device=options.device, scale=options.scale or 1.0
    )
    return replace(read_scan(path), multiview=features)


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
    weights: dict[str, Any] = {"type": Path, "metavar": "NAME_OR_FILE"}
    add("--ckpt", **weights, required=True, help="a checkpoint, or one of `densecap3d weights`")
    add("--detector", **weights, help="caption the boxes of these weights instead of its own")
    add("--boxes", type=Path, metavar="JSON", help="caption your own boxes")
    add("--out", type=Path, help="write the objects as .json, .csv or .glb, in each scan's frame and units")
    add("--format", choices=["labelcloud"], help="make --out a folder in which labelCloud corrects the boxes")
    add("--html", type=Path, help="write a page that shows them in 3D, offline")
    add("--up", choices=AXES, help="the axis that is nearest to up (default: found)")
    add("--scale", type=_scale, help="metres per unit, or auto to estimate it (default: m, cm, mm, in or ft)")
    add("--min-score", type=float, help="the lowest score to show (default: the cut that the weights carry)")
    add("--beam-size", type=int, help="default: the model's own")
    add("--decoding", choices=("greedy", "beam", "consensus"), help="default: the model's own")
    add("--frames", type=Path, help="posed RGB-D frames or a .sens file, for a multiview model")
    add("--enet", **weights, help="with --frames: `enet` to fetch ENet's weights, or their file")
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="with your classes")
    add("--seed", type=int, default=0, help="chooses the points that the network sees (default: 0)")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    words: list[str] = []
    for word in args:  # argparse would take the -y of `--up -y` for an option
        words.append(f"{words.pop()}={word}" if words[-1:] == ["--up"] else word)
    options = parser.parse_args(words)
    if options.beam_size is not None and options.beam_size < 1:
        parser.error(f"--beam-size must be a positive number, not {options.beam_size}")
    if options.min_score is not None and not 0 <= options.min_score <= 1:
        parser.error(f"--min-score must be from 0 to 1, not {options.min_score}")
    if options.format and not options.out:
        parser.error(f"--format {options.format} needs the folder to write: add --out")
    if options.seed < 0:
        parser.error(f"--seed must be 0 or more, not {options.seed}")
    if bool(options.frames) != bool(options.enet):
        parser.error("--frames needs ENet's weights, and they need it: add --enet enet to fetch them once")
    if options.frames and options.scale == "auto":
        parser.error("--frames needs the unit of the scan and its poses: give --scale as a number")
    return options


def _scale(text: str) -> float | str:
    with suppress(ValueError):
        if text == "auto" or 0 < float(text) < float("inf"):
            return text if text == "auto" else float(text)
    raise argparse.ArgumentTypeError(f"must be auto or a positive number, not {text!r}")


def _named_apart(described: "Described") -> "Described":
    """The same, with its path as given for the name of each scan whose name is not its alone."""
    taken = [one.scan.name for one in described.values()]
    taken += [str(path) for path, one in described.items() if str(path) != one.scan.name]
    return {
        path: one if taken.count(one.scan.name) == 1 else replace(one, scan=replace(one.scan, name=str(path)))
        for path, one in described.items()
    }


def _print_table(path: Path, description: "Description") -> None:
    captioned = any(found.caption is not None for found in description)
    table = Table(box=box.HORIZONTALS, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for heading in ("label", "score", "center", "size", *["caption"] * captioned):
        table.add_column(heading, overflow="fold")
    for found in description:
        vectors = (" ".join(f"{value:.2f}" for value in vector) for vector in (found.center, found.size))
        cells = (found.label, f"{found.score:.2f}", *vectors, *[found.sentence or ""] * captioned)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    console = Console()
    console.print(Text(printable(f"{path}: {len(description)} objects"), "bold"), soft_wrap=True)
    if description.assumed:
        console.print(Text(f"Assumed: {description.assumed}."), soft_wrap=True)
    for note in description.notes:
        console.print(Text(printable(note), "yellow"), soft_wrap=True)
    if description:
        console.print(table)
    if description.hidden:
        advice = "Lower --min-score to see them"
        console.print(
            Text(f"Hidden for their low scores: {description.hidden} more. {advice}."), soft_wrap=True
        )
