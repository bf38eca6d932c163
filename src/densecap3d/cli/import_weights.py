"""`import-weights`."""

import argparse
from pathlib import Path

from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features


def run(command: str, args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog=f"densecap3d {command}",
        description="Turn a Vote2Cap-DETR, SpaCap3D or VoteNet file into a checkpoint.",
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the checkpoint to write")
    parser.add_argument(
        "--vocabulary", type=Path, help="the vocabulary JSON that a captioner was trained with"
    )
    parser.add_argument(
        "--position",
        choices=("vote", "center"),
        default="vote",
        help="what SpaCap3D's position function reads, which its file does not say (default: as the paper)",
    )
    given = parser.parse_args(args)
    if given.out.exists():
        raise InputError(f"{given.out} exists already: remove it, or choose another --out")

    from densecap3d.checkpoints.published import import_weights
    from densecap3d.formats.tensors import save_tensors

    checkpoint = import_weights(given.file, given.vocabulary, given.position)
    save_tensors(checkpoint.content, given.out)
    info = checkpoint.info
    features = Features(**info.settings["features"]).names
    output = f"captions with {len(info.vocabulary)} words" if info.vocabulary else "boxes and no captions"
    print(f"Wrote {given.out}: {info.origin['imported']}; reads {features}; gives {output}")
