"""Keeping a command's results from replacing anything but its own earlier results."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from densecap3d.formats.checksums import is_unedited
from densecap3d.structures.errors import InputError

# For each kind of output: its endings, and how a file of ours with that ending starts.
SCORES = {
    ".json": rb'\{(?=.*\n  "predictions": ")(?=.*\n  "data_fingerprint": )',
    ".evidence.csv": rb'\xef\xbb\xbf"seed","scene_id","object_id",',
}
PAGE = dict.fromkeys((".html", ".htm"), rb"<!doctype html>.{,1000}<title>densecap3d</title>")
DESCRIPTIONS = {
    ".json": rb'\{\s+"[^\n]*": \{\s+"format_version": \d+,\s+"file": ',
    ".glb": rb'glTF.{,100}"generator": "densecap3d describe"',
    ".csv": rb"\xef\xbb\xbfscan,label,score,sentence,center_x,[\w,]*,up_z(,checksum)?\r\n",
}


def check_output(path: Path, inputs: Sequence[Path], kind: Mapping[str, bytes] = SCORES) -> None:
    """Refuse a name with an ending that this kind lacks, or of anything but an earlier output of the kind."""
    start = next((start for ending, start in kind.items() if path.name.lower().endswith(ending)), None)
    advice = f"Give a name that ends in {' or '.join(ending for ending in kind if ending.count('.') == 1)}"
    if path.exists():
        if not path.is_file():
            raise InputError(f"{path}: not a file, so the results cannot replace it")
        if any(map(path.samefile, filter(Path.exists, inputs))):
            raise InputError(f"{path}: the results would overwrite an input")
        with path.open("rb") as file:
            head = file.read(2**20)
        if head and not (start and re.match(start, head, re.DOTALL)):
            raise InputError(
                f"{path}: the results would overwrite a file of a scan, or another that is no earlier output "
                f"of this kind. {advice} and is not taken"
            )
    if not start:
        raise InputError(f"{path}: the ending chooses the format. {advice}")


def check_descriptions(path: Path, inputs: Sequence[Path]) -> None:
    """As `check_output`. People correct these files, so an earlier one must also be as we wrote it."""
    check_output(path, inputs, DESCRIPTIONS)
    content = path.read_bytes() if path.exists() else b""
    is_bare_header = content.endswith(b",checksum\r\n") and content.count(b"\n") == 1
    if content and not is_bare_header and not is_unedited(content):
        raise InputError(
            f"{path}: may have been edited since `describe` wrote it, and the results would replace it. "
            "Give another name, or remove the file"
        )
