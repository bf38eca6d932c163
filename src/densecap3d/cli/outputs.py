"""Keeping a command's results from replacing its inputs."""

from collections.abc import Sequence
from pathlib import Path

from densecap3d.structures.errors import InputError

SIDE_FILES = (".mtl", ".png", ".jpg", ".jpeg", ".bin", ".tsv")
"""Endings of the files that a scan may bring with it."""


def check_output(path: Path, inputs: Sequence[Path]) -> None:
    """Refuse to write over a folder, one of the inputs, or a file that is part of a scan."""
    from densecap3d.formats import clouds, scannet

    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path}: not a file, so the results cannot replace it")
    endings = (*clouds.READERS, *SIDE_FILES, scannet.INFO, scannet.SEGMENTS, scannet.GROUPS)
    if any(map(path.samefile, filter(Path.exists, inputs))) or path.name.lower().endswith(endings):
        raise InputError(f"{path}: the results would overwrite an input, or a file of a scan")
