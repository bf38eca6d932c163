"""`densecap3d synth`: generate furnished rooms with captions."""

import argparse
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import track

from densecap3d.data.rooms.write import POINTS, SCENES, write_rooms


def run(command: str, args: list[str]) -> None:
    """Write the rooms and say what was written."""
    parser = argparse.ArgumentParser(
        prog=f"densecap3d {command}",
        description="Generate furnished rooms as ScanNet files, with captions as ScanRefer and Nr3D files.",
    )
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="a new or empty folder, or an earlier output to replace")
    add("--scenes", type=int, metavar="N", help=f"how many rooms (default: {SCENES}, or every layout)")
    add("--seed", type=int, default=0, metavar="S", help="the same seed gives the same rooms (default: 0)")
    add(
        "--points",
        type=int,
        default=POINTS,
        metavar="N",
        help=f"vertices a room, roughly (default: {POINTS})",
    )
    add("--layouts", type=Path, metavar="PATH", help="furnish true boxes: an .npz, or a scannet_data folder")
    add("--colors", type=Path, metavar="FILE", help="an .npz with the real colours of those boxes")
    options = parser.parse_args(args)

    console = Console(stderr=True)
    bar = partial(
        track, description="Furnishing", console=console, transient=True, disable=not console.is_terminal
    )
    written = write_rooms(**vars(options), progress=bar)
    print(
        f"Wrote {written.train:,} training and {written.val:,} validation rooms, "
        f"with {written.objects:,} objects and {written.captions:,} captions. Train on them with\n"
        f"  --data.scans {options.out / 'scannet'} --data.annotations {options.out / 'scanrefer'}"
    )
