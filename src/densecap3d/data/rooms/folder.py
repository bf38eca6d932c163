"""Replacing the contents of an output folder without touching anyone else's files."""

import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from densecap3d.formats import locks
from densecap3d.structures.errors import InputError

MANIFEST, STAGE, LOCK = ".synth.json", ".synth.partial", ".synth.lock"
VERSION = 1


class Stage:
    """The new contents of a folder, kept aside until they are complete."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.checksums: dict[str, int] = {}

    def write(self, name: str, pieces: Iterable[str | bytes]) -> None:
        """Add the file at this relative path."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        checksum = 0
        with path.open("wb") as file:
            for piece in pieces:
                data = piece.encode() if isinstance(piece, str) else piece
                checksum = zlib.crc32(data, checksum)
                file.write(data)
        self.checksums[name] = checksum


@contextmanager
def replace_contents(out: Path) -> Iterator[Stage]:
    """Yield a stage whose files replace those of an earlier run in `out`, if the block ends well.

    Wherever a run is killed, each entry of `out` is whole, and all come from the same run.
    """
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder.")
    _own_entries(out)
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = locks.acquire(out / LOCK)
    except locks.Locked as held:
        raise InputError(f"Another `densecap3d synth` is writing to {out}, and holds {held}.") from None
    try:
        scratch = out / STAGE
        shutil.rmtree(scratch, ignore_errors=True)
        (scratch / "old").mkdir(parents=True)
        try:
            stage = Stage(scratch / "new")
            yield stage
            entries = dict.fromkeys(name.split("/")[0] for name in stage.checksums)
            stage.write(MANIFEST, [json.dumps({"version": VERSION, "crc32": stage.checksums})])
            for entry in _own_entries(out):
                entry.rename(scratch / "old" / entry.name)
            for name in (MANIFEST, *entries):
                (stage.root / name).replace(out / name)
        finally:
            shutil.rmtree(scratch)
    finally:
        lock.release()


def _own_entries(out: Path) -> list[Path]:
    """The entries of `out`, once it is sure that an earlier run wrote every byte of them."""
    checksums = _read_manifest(out / MANIFEST)
    folders = {str(parent) for name in checksums for parent in PurePosixPath(name).parents}
    own = MANIFEST, STAGE, *locks.lock_names(LOCK)
    entries = [entry for entry in sorted(out.glob("*")) if entry.name not in own]
    unchecked = list(entries)
    while unchecked:
        path = unchecked.pop()
        name = path.relative_to(out).as_posix()
        if name in folders and path.is_dir() and not path.is_symlink():
            unchecked += path.iterdir()
        elif name not in checksums or path.is_symlink() or not path.is_file():
            raise _refusal(path, "was not written by")
        elif zlib.crc32(path.read_bytes()) != checksums[name]:
            raise _refusal(path, "has changed since it was written by")
    return entries


def _read_manifest(path: Path) -> dict[str, int]:
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_text(encoding="utf-8-sig"))
        if manifest["version"] == VERSION:
            return dict(manifest["crc32"])
    except (ValueError, KeyError, TypeError):
        pass
    raise _refusal(path, "was not written by this version of")


def _refusal(path: Path, cause: str) -> InputError:
    return InputError(f"{path} {cause} `densecap3d synth`, so nothing was replaced. Choose an empty folder.")
