"""Filling the file of features so that a kill at any moment costs only the scan in hand.

HDF5 does not survive a kill while its index changes. So each scan becomes a whole file of its own in a folder
of parts. At the end one file is laid out with room for them all, and each part is deleted once it is copied
to its place. That never changes the index, and it needs the disk space only once.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np

from densecap3d.formats import locks
from densecap3d.formats.atomic import atomic_path
from densecap3d.structures.errors import InputError

MARK, FORMAT_VERSION = "densecap3d_multiview", 1
WEIGHTS = "weights_xxh3"

Attributes = dict[str, str]


class FeatureFile:
    """The features in a file and in its parts. Use `open_features`."""

    def __init__(self, path: Path, weights: str) -> None:
        self.path, self.weights = path, weights
        self.folder = path.with_name(f"{path.name}.parts")
        self.merged = self.folder / "merged"

    def check(self) -> None:
        """Refuse a file that is not ours to replace."""
        if self.path.exists():
            self._open(self.path).close()

    def contents(self) -> dict[str, Attributes]:
        """The attributes of each scan that is done."""
        found: dict[str, Attributes] = {}
        for path in filter(Path.exists, (self.path, *self._parts())):
            with self._open(path) as file:
                found |= {name: dict(dataset.attrs) for name, dataset in file.items()}
        return found

    def add(self, name: str, features: np.ndarray, attributes: Attributes) -> None:
        """Store a scan's features, in place of any that it had."""
        with self._create(self.folder / f"{name}.h5") as file:
            file.create_dataset(name, data=features).attrs.update(attributes)

    def merge(self) -> None:
        """Move all parts into the file, or go on doing so."""
        if self._parts() and not self.merged.exists():
            self._lay_out()
        if not self.merged.exists():
            return
        with self._open(self.merged) as file:
            offsets = {part: file[part.stem].id.get_offset() for part in self._parts()}
        with self.merged.open("rb+") as merged:
            for part, offset in offsets.items():
                with self._open(part) as file:
                    merged.seek(offset)
                    merged.write(file[part.stem][()])
                merged.flush()
                os.fsync(merged.fileno())
                part.unlink()
        self.check()
        self.merged.replace(self.path)

    def _parts(self) -> list[Path]:
        return sorted(self.folder.glob("*.h5"))

    def _lay_out(self) -> None:
        """Write `merged`, with unfilled room for each part, and the other scans of the present file."""
        at_once = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        at_once.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with self._create(self.merged) as merged:
            for part in self._parts():
                with self._open(part) as file:
                    source = file[part.stem]
                    room = merged.create_dataset(part.stem, source.shape, source.dtype, dcpl=at_once)
                    room.attrs.update(source.attrs)
            if self.path.exists():
                with self._open(self.path) as file:
                    for name in sorted(file.keys() - merged.keys()):
                        file.copy(name, merged)

    @contextmanager
    def _create(self, path: Path) -> Iterator[h5py.File]:
        with atomic_path(path, durable=True) as scratch, h5py.File(scratch, "w", locking=False) as file:
            file.attrs.update({MARK: FORMAT_VERSION, WEIGHTS: self.weights})
            yield file

    def _open(self, path: Path) -> h5py.File:
        """A file that a run with these weights wrote."""
        cause = "is damaged, or `densecap3d multiview` did not write it"
        with suppress(OSError):
            if (file := h5py.File(path, locking=False)).attrs.get(MARK) == FORMAT_VERSION:
                if file.attrs.get(WEIGHTS) == self.weights:
                    return file
                cause = "was made with other weights"
            file.close()
        raise InputError(f"{path}: {cause}. Choose another --out, or remove it")


@contextmanager
def open_features(path: Path, weights: str) -> Iterator[FeatureFile]:
    """Yield the features so far, which gain whatever is added if the block ends well.

    Args:
        path: The HDF5 file. It is new, or an earlier run wrote it with the same weights.
        weights: The hash of the weights.
    """
    store = FeatureFile(path.resolve(), weights)
    store.check()
    store.folder.mkdir(parents=True, exist_ok=True)
    lock_file = store.folder / "densecap3d.lock"
    try:
        lock = locks.acquire(lock_file)
    except locks.Locked as held:
        raise InputError(f"{path}: another run is writing to it, and holds {held}") from None
    try:
        for scratch in store.folder.glob(".*.partial"):
            scratch.unlink()
        if store.merged.exists():
            store.merge()
        yield store
        store.merge()
        with suppress(OSError):
            lock_file.unlink()
    finally:
        lock.release()
    with suppress(OSError):
        store.folder.rmdir()
