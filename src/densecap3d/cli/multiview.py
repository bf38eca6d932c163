"""`densecap3d multiview`: make the papers' 2D input from posed RGB-D frames."""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress

from densecap3d.structures.errors import InputError, printable

if TYPE_CHECKING:
    from densecap3d.multiview.export import Outcome


def run(command: str, args: list[str]) -> None:
    """Write the features, with a line for each scan."""
    parser = argparse.ArgumentParser(
        prog=f"densecap3d {command}",
        description="Give each point of each scan 128 image features. Run it again to go on after a stop.",
    )
    add = parser.add_argument
    add("--scans", type=Path, required=True, metavar="DIR", help="raw ScanNet, or scannet_data")
    add(
        "--frames", type=Path, required=True, metavar="DIR", help="holds a folder or .sens file for each scan"
    )
    add("--out", type=Path, required=True, metavar="FILE", help="the HDF5 file to write or to add to")
    add("--weights", required=True, metavar="NAME_OR_FILE", help="`enet` to fetch ENet's, or their file")
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--every", type=int, metavar="N", help="take every Nth frame (default: 20 for a video, or else 1)")
    options = parser.parse_args(args)
    if options.every is not None and options.every < 1:
        parser.error(f"--every must be 1 or more, not {options.every}")

    from densecap3d.multiview import write_features

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        outcomes = write_features(
            **vars(options),
            advance=partial(bar.advance, bar.add_task("Projecting", total=1)),
            report=lambda outcome: console.out(_line(outcome), highlight=False),
        )
    counts = Counter(outcome.state for outcome in outcomes)
    if counts["made"] or counts["kept"]:
        print(
            f"{options.out}: scans made: {counts['made']:,}; kept from before: {counts['kept']:,}; "
            f"frames skipped for a lost pose: {sum(one.lost for one in outcomes):,}"
        )
    if without := [outcome.name for outcome in outcomes if outcome.state == "no frames"]:
        print(f"{options.frames}: no frames of {len(without):,} of the scans, such as {without[0]}")
    if failed := [outcome.error for outcome in outcomes if outcome.state == "failed"]:
        raise InputError(
            f"{len(failed):,} of {len(outcomes) - len(without):,} scans failed. The first: {failed[0]}"
        )


def _line(outcome: "Outcome") -> str:
    result = f"see {outcome.seen:.0%} of the points" if outcome.state == "made" else "were done before"
    lost = f"; {outcome.lost:,} more have lost poses" if outcome.lost else ""
    line = f"{outcome.name}: {outcome.error or f'{outcome.frames:,} frames {result}{lost}'}"
    return printable(line)
