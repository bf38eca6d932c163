"""The folder of prepared scans.

A shard is named after the content of its sources and the settings, so it cannot be stale. The index only
saves reading those sources again: it maps their sizes and times to a shard, and may be lost at any moment.
"""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import track
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh3_128, xxh3_128_hexdigest

from densecap3d.data.sampling import generator
from densecap3d.data.shards import FORMAT, read_checked, read_shard, write_checked, write_shard
from densecap3d.formats.layout import ScanFiles
from densecap3d.formats.limits import MAX_SCAN_BYTES, check_size
from densecap3d.formats.scannet import LabelMap
from densecap3d.structures.errors import InputError

log = logging.getLogger(__name__)

KEPT_POINTS = 50_000
SCANS_PER_WORKER = 16
"""Fewer scans than this are done sooner than a process starts."""

Stamp = list[int] | None
"""A file's size and times of change; None if it is missing."""


class Source(NamedTuple):
    """A scan's files and their stamps, in the order of `files.endings`."""

    files: ScanFiles
    stamps: list[Stamp]


class Entry(NamedTuple):
    """What the checks need to know of a shard without opening it."""

    shard: str  # file name
    stamp: Stamp
    source_points: int
    has_color: bool
    has_normals: bool
    object_ids: list[int] | None  # None if the scan is unlabelled


def digest(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def stamp_source(files: ScanFiles) -> Source:
    """Look at a scan's files without reading them."""
    return Source(files, [_stamp(f"{files.folder}/{files.name}{ending}") for ending in files.endings])


def _stamp(path: str | Path) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call, and there can be 100,000)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Cache:
    """Prepares scans in `root`, keeping at most `points` of each."""

    def __init__(self, root: Path, label_map: LabelMap | None, points: int = KEPT_POINTS) -> None:
        self.folder = root / f"v{FORMAT}"
        self.label_map, self.points = label_map, points
        self.label_digest = digest(label_map)

    def update(self, sources: Sequence[Source], workers: int) -> tuple[dict[str, Entry], list[str]]:
        """Bring the scans up to date. Gives their entries by name, and a message for each that is broken."""
        keys = [digest([self._settings(source), source.stamps]) for source in sources]
        index, errors = self._read_index(), []
        if not all(self._is_fresh(index.get(key)) for key in keys):
            with self._locked() as writable:
                index = self._read_index()
                pairs = zip(keys, sources, strict=True)
                stale = {key: source for key, source in pairs if not self._is_fresh(index.get(key))}
                for key, outcome in zip(stale, self._prepare_all(list(stale.values()), workers), strict=True):
                    if isinstance(outcome, Entry):
                        index[key] = outcome
                    else:
                        index.pop(key, None)
                        errors.append(outcome)
                if writable and stale:
                    with suppress(OSError):  # the shards are whole, and the index only saves time
                        write_checked(self.folder / "index", json.dumps(index).encode())
        return {
            source.files.name: index[key] for key, source in zip(keys, sources, strict=True) if key in index
        }, errors

    def prepare(self, source: Source) -> Entry | str | OSError:
        """Find or write one scan's shard. A fault of the scan comes back as text, one of the cache as is."""
        try:
            path = self.folder / f"{source.files.name}.{self._content_key(source)}.h5"
            with suppress(InputError):
                return self._entry(path)
            scan = source.files.read(self.label_map)
            if stamp_source(source.files) != source:
                return f"{source.files.folder}: {scan.name} changed while it was being read"
        except (InputError, OSError) as error:
            return str(error)
        total = len(scan.xyz)
        rows = generator("kept", scan.name).choice(
            total, min(total, self.points), replace=False, shuffle=False
        )
        try:
            write_shard(path, scan, np.sort(rows))
            return self._entry(path)
        except OSError as error:
            return error

    def _settings(self, source: Source) -> list[object]:
        needs_label_map = source.files.raw and all(source.stamps[2:])
        return [source.files.name, source.files.raw, self.points, needs_label_map and self.label_digest]

    def _content_key(self, source: Source) -> str:
        key = xxh3_128(digest(self._settings(source)).encode())
        for ending, stamp in zip(source.files.endings, source.stamps, strict=True):
            if stamp:
                check_size(source.files.path(ending), MAX_SCAN_BYTES)
                key.update(f"{ending} {stamp[0]}".encode())
                key.update(source.files.path(ending).read_bytes())
        return key.hexdigest()

    def _entry(self, path: Path) -> Entry:
        stamp = _stamp(path)
        scan, _, source_points = read_shard(path)
        object_ids = None if scan.objects is None else scan.objects.object_id.tolist()
        return Entry(
            path.name, stamp, source_points, scan.rgb is not None, scan.normals is not None, object_ids
        )

    def _is_fresh(self, entry: Entry | None) -> bool:
        stamp = entry and _stamp(f"{self.folder}/{entry.shard}")
        # Not the last time of change: making the cache read-only moves it, and reading checks the content.
        return bool(entry and stamp and entry.stamp and stamp[:2] == entry.stamp[:2])

    def _read_index(self) -> dict[str, Entry]:
        try:
            return {key: Entry(*row) for key, row in json.loads(read_checked(self.folder / "index")).items()}
        except (InputError, OSError):
            return {}

    @contextmanager
    def _locked(self) -> Iterator[bool]:
        """Keep other processes from building. Yields False, with no lock, if the folder is read-only."""
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = FileLock(self.folder / "lock", mode=0o666)
                try:
                    stack.enter_context(lock.acquire(timeout=1))
                except Timeout:
                    log.info("Waiting for another process that is preparing scans in %s", self.folder)
                    stack.enter_context(lock.acquire())
                for leftover in self.folder.glob(".*.partial"):
                    leftover.unlink(missing_ok=True)
                writable = True
            except OSError:
                writable = False
            yield writable

    def _prepare_all(self, sources: list[Source], workers: int) -> Iterator[Entry | str]:
        # A DataLoader is a process pool whose workers end when their parent is killed, and free the lock.
        workers = min(workers, len(sources) // SCANS_PER_WORKER)
        pool = DataLoader(
            _Jobs(self, sources),
            batch_size=None,
            num_workers=workers if workers > 1 else 0,
            collate_fn=_unchanged,
            generator=torch.Generator(),
        )
        console = Console(stderr=True)
        for outcome in track(
            iter(pool), "Preparing scans", len(sources), console=console, disable=not sources
        ):
            if isinstance(outcome, OSError):
                raise InputError(f"{self.folder}: {outcome.strerror}")
            yield outcome


@dataclass
class _Jobs(Dataset):
    cache: Cache
    sources: list[Source]

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> Entry | str | OSError:
        return self.cache.prepare(self.sources[index])


def _unchanged(outcome: object) -> object:
    return outcome
