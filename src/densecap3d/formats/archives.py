"""An `.npz` file with one array for each scan."""

import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar
from zipfile import BadZipFile, ZipFile

import numpy as np

from densecap3d.formats.limits import MAX_TEXT_BYTES, check_count, check_size
from densecap3d.structures.errors import InputError

T = TypeVar("T")


def read_archive(
    path: Path, parse: Callable[[np.ndarray], T], scene_ids: Collection[str] | None = None
) -> dict[str, T]:
    """What `parse` makes of the finite float64 array of each of these scans, or of all."""
    check_size(path, MAX_TEXT_BYTES)
    found = {}
    try:
        with ZipFile(path) as packed, np.load(path) as archive:
            unpacked = sum(file.file_size for file in packed.infolist())
            check_count(path, unpacked, MAX_TEXT_BYTES, "bytes unpacked")
            check_scans(path, scene_ids or (), set(archive))
            for name in archive if scene_ids is None else scene_ids:
                try:
                    stored = archive[name]
                    if 8 * np.size(stored) > MAX_TEXT_BYTES:
                        raise ValueError(f"{np.size(stored):,} values are too many")
                    values = np.asarray(stored, float)
                    if not np.isfinite(values).all():
                        raise ValueError("some values are not finite")
                    found[name] = parse(values)
                except (ValueError, TypeError, MemoryError) as error:
                    raise InputError(f"{path}, {name}: {error}") from None
    except InputError:
        raise
    except (BadZipFile, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path}: cut short or not an .npz file ({error})") from None
    return found


def check_scans(path: Path, wanted: Collection[str], present: Collection[str]) -> None:
    """Refuse a file or folder that lacks some of the scans wanted."""
    if missing := [name for name in wanted if name not in present]:
        raise InputError(f"{path}: lacks {len(missing):,} of {len(wanted):,} scans, such as {missing[0]}")
