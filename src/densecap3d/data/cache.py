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

import torch
from rich.console import Console
from rich.progress import track
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh3_128, xxh3_128_hexdigest

from densecap3d.data.prepare import prepare_shard, read_checked_scan
from densecap3d.data.shards import FORMAT, read_checked, read_shard, write_checked, write_shard
from densecap3d.data.source import Recipe, Source
from densecap3d.formats import locks
from densecap3d.formats.limits import MAX_SCAN_BYTES, check_size
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

log = logging.getLogger(__name__)

KEPT_POINTS = 50_000
SCANS_PER_WORKER = 16
"""Fewer scans than this are done sooner than a process starts."""

INDEXES = ("index", "index-2")
"""Both are read, and the last is written. Rows of the first lack the fields of `Entry` that have defaults."""

Stamp = list[int] | None
"""A file's size and times of change; None if it is missing."""


class Job(NamedTuple):
    """A scan to prepare, the stamps of its files, and what else decides its content."""

    name: str
    stamps: list[Stamp]
    recipe: Recipe


class Entry(NamedTuple):
    """What the checks need to know of a shard without opening it."""

    shard: str  # file name
    stamp: Stamp
    source_points: int
    has_color: bool
    has_normals: bool
    object_ids: list[int] | None  # None if the scan is unlabelled
    labels: Sequence[int] = ()  # the classes that it has boxes of
    dropped: Sequence[int] = ()  # as in `Shard`
    usual_shard: str = ""  # `shard` when `KEPT_POINTS` are kept

    @property
    def content(self) -> str:
        """Stands for the scan and its labels, however many points are kept."""
        return self.usual_shard or self.shard


def digest(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def stamp(path: str | Path) -> Stamp:
    """Look at a file without reading it."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call, and there can be 100,000)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class ShardCache:
    """Prepares a source's scans in `root`, labelled by `classes` and with at most `points` of each."""

    def __init__(self, root: Path, source: Source, classes: tuple[str, ...], points: int) -> None:
        self.folder = root / f"v{FORMAT}"
        self.source, self.classes, self.points = source, classes, points
        own = tuple(source.classes)
        self._labelling = [] if own == classes == CLASSES else [digest([own, classes])]

    def update(self, names: Sequence[str], workers: int) -> tuple[dict[str, Entry], list[str]]:
        """Bring the scans up to date. Gives their entries by name, and a message for each that is broken."""
        jobs = {}
        for name, recipe in zip(names, self.source.recipes(names), strict=True):
            job = Job(name, self._stamps(name), recipe)
            jobs[digest([self._settings(job, self.points), job.stamps])] = job
        index, errors = self._read_index(), []
        if not all(self._is_fresh(index.get(key)) for key in jobs):
            with self._locked():
                index = self._read_index()
                stale = {key: job for key, job in jobs.items() if not self._is_fresh(index.get(key))}
                for key, outcome in zip(stale, self._prepare_all(list(stale.values()), workers), strict=True):
                    if isinstance(outcome, Entry):
                        index[key] = outcome
                    else:
                        index.pop(key, None)
                        errors.append(outcome)
                if stale:
                    with suppress(OSError):  # the shards are whole, and the index only saves time
                        write_checked(self.folder / INDEXES[-1], json.dumps(index).encode())
        return {job.name: index[key] for key, job in jobs.items() if key in index}, errors

    def prepare(self, job: Job) -> Entry | str | OSError:
        """Find or write one scan's shard. A fault of the scan comes back as text, one of the cache as is."""
        try:
            scan = None if self.source.keyed_by_files else read_checked_scan(self.source, job.name)
            names = {count: self._shard_name(job, scan, count) for count in {self.points, KEPT_POINTS}}
            path = self.folder / names[self.points]
            with suppress(InputError):
                return _entry(path, names[KEPT_POINTS])
            scan = scan or read_checked_scan(self.source, job.name)
            if self._stamps(job.name) != job.stamps:
                return f"{job.name} changed while it was being read"
            shard = prepare_shard(scan, self.source, self.classes, self.points)
        except (InputError, OSError) as error:
            return str(error)
        try:
            write_shard(path, shard)
            return _entry(path, names[KEPT_POINTS])
        except OSError as error:
            return error

    def _stamps(self, name: str) -> list[Stamp]:
        return [stamp(path) for path in self.source.files(name)]

    def _settings(self, job: Job, points: int) -> list[object]:
        return [job.name, job.recipe[0], points, job.recipe[1], *self._labelling]

    def _shard_name(self, job: Job, scan: Scan | None, points: int) -> str:
        """Named after the scan as it was read, or else after its files. No path takes part."""
        if scan is None:
            key = xxh3_128(digest(self._settings(job, points)).encode())
            for path, known in zip(map(Path, self.source.files(job.name)), job.stamps, strict=True):
                if known:
                    check_size(path, MAX_SCAN_BYTES)
                    key.update(f"{path.name.removeprefix(job.name)} {known[0]}".encode())
                    key.update(path.read_bytes())
        else:
            key = xxh3_128(digest([job.name, points, self._labelling]).encode())
            boxes = vars(scan.objects).values() if scan.objects is not None else ()
            for values in (scan.xyz, scan.rgb, scan.normals, scan.point_object_id, *boxes):
                key.update(b"none" if values is None else f"{values.shape}".encode() + values.tobytes())
        return f"{job.name.replace('/', '_')}.{key.hexdigest()}.h5"

    def _is_fresh(self, entry: Entry | None) -> bool:
        if entry is None or (self.points != KEPT_POINTS and not entry.usual_shard):
            return False
        now = stamp(f"{self.folder}/{entry.shard}")
        # Not the last time of change: making the cache read-only moves it, and reading checks the content.
        return bool(now and entry.stamp and now[:2] == entry.stamp[:2])

    def _read_index(self) -> dict[str, Entry]:
        rows: dict[str, list] = {}
        for name in INDEXES:
            with suppress(InputError, OSError):
                rows |= json.loads(read_checked(self.folder / name))
        return {key: Entry(*row) for key, row in rows.items()}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other processes from building. A folder that is read-only goes without a lock."""
        with ExitStack() as stack:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                try:
                    lock = locks.acquire(self.folder / "lock")
                except locks.Locked as held:
                    log.info("Waiting for another process that is preparing scans and holds %s", held)
                    lock = locks.acquire(self.folder / "lock", wait=True)
                stack.callback(lock.release)
                for leftover in self.folder.glob(".*.partial"):
                    leftover.unlink(missing_ok=True)
            yield

    def _prepare_all(self, jobs: list[Job], workers: int) -> Iterator[Entry | str]:
        # A DataLoader is a process pool whose workers end when their parent is killed, and free the lock.
        workers = min(workers, len(jobs) // SCANS_PER_WORKER)
        pool = DataLoader(
            _Jobs(self, jobs),
            batch_size=None,
            num_workers=workers if workers > 1 else 0,
            collate_fn=_unchanged,
            generator=torch.Generator(),
        )
        console = Console(stderr=True)
        for outcome in track(iter(pool), "Preparing scans", len(jobs), console=console, disable=not jobs):
            if isinstance(outcome, OSError):
                raise InputError(f"{self.folder}: {outcome.strerror}")
            yield outcome


def _entry(path: Path, usual_shard: str) -> Entry:
    before = stamp(path)
    shard = read_shard(path)
    scan, objects = shard.scan, shard.scan.objects
    ids, labels = (None, []) if objects is None else (objects.object_id.tolist(), objects.label.tolist())
    channels = scan.rgb is not None, scan.normals is not None
    return Entry(
        path.name,
        before,
        shard.source_points,
        *channels,
        ids,
        sorted(set(labels)),
        shard.dropped,
        usual_shard,
    )


@dataclass
class _Jobs(Dataset):
    cache: ShardCache
    jobs: list[Job]

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, index: int) -> Entry | str | OSError:
        return self.cache.prepare(self.jobs[index])


def _unchanged(outcome: object) -> object:
    return outcome
