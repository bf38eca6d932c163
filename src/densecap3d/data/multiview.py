"""A user's ENet features: one (points, 128) dataset per scan, read in place and never copied to the cache."""

import json
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
from xxhash import xxh3_64_hexdigest

from densecap3d.data.cache import Entry, ShardCache, digest, stamp
from densecap3d.data.report import BROKEN, MULTIVIEW, Problems
from densecap3d.data.shards import Shard, hash_points, read_checked, read_shard, write_checked
from densecap3d.data.source import Source
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import MULTIVIEW_CHANNELS

FILE_NAME = "enet_feats_maxpool.hdf5"
SAMPLED_ROWS = 16
RUNS, RUN_ROWS, PAIRS = 8, 128, 128
"""What is compared: runs of rows from all over a scan, and the closest pairs among their points."""
UNLIKE = 0.85
"""Features are taken for shuffled if those pairs differ by more than this share of what any two points do."""


def check_multiview(
    path: Path, cache: ShardCache, entries: dict[str, Entry], problems: Problems
) -> dict[str, str]:
    """Check that each scan's rows are those of its points. Gives a hash of a few rows of each.

    The cache remembers the shards that passed, for as long as the file stays as it is.
    """
    if not path.is_file():
        problems.add(MULTIVIEW, f"{path}: no such file")
        return {}
    record, passed = cache.folder / f"multiview.{digest(stamp(path))}", {}
    with suppress(InputError, OSError):
        passed = json.loads(read_checked(record))
    if unchecked := {name: entry for name, entry in entries.items() if entry.shard not in passed}:
        try:
            with h5py.File(path, locking=False) as file:
                for name, entry in unchecked.items():
                    with problems.catch(BROKEN):
                        shard = read_shard(cache.folder / entry.shard)
                        fault = _fault(file, name, shard.source_points)
                        if fault := fault or _other_points(file[name], shard, cache.source):
                            problems.add(MULTIVIEW, f"{path}: {fault}")
                        else:
                            passed[entry.shard] = xxh3_64_hexdigest(file[name][:SAMPLED_ROWS].tobytes())
        except (OSError, KeyError, RuntimeError) as error:
            problems.add(BROKEN, f"{path}: cut short or not HDF5 ({error})")
        with suppress(OSError):
            write_checked(record, json.dumps(passed).encode())
    return {name: passed[entry.shard] for name, entry in entries.items() if entry.shard in passed}


def read_multiview(path: Path, shard: Shard) -> np.ndarray:
    """The features (N, 128) of a shard's points."""
    name = shard.scan.name
    with h5py.File(path, locking=False) as file:
        if fault := _fault(file, name, shard.source_points):
            raise InputError(f"{path}: {fault}")
        features = file[name][()]
    if not np.isfinite(features).all():
        raise InputError(f"{path}: some features of {name} are not finite")
    return features if len(shard.rows) == len(features) else features[shard.rows]


def _fault(file: h5py.File, name: str, points: int) -> str | None:
    dataset = file.get(name)
    if not isinstance(dataset, h5py.Dataset):
        return f"has no features for {name}"
    if dataset.shape != (points, MULTIVIEW_CHANNELS) or dataset.dtype.kind != "f":
        return (
            f"{name} has {dataset.dtype} {dataset.shape}, not {points:,} rows of {MULTIVIEW_CHANNELS} floats"
        )
    if dataset.id.get_storage_size() == 0:
        return f"the features of {name} were never written"
    return None


def _other_points(dataset: h5py.Dataset, shard: Shard, source: Source) -> str | None:
    """Say so if the features were computed for other points, or for these in another order."""
    name, xyz = shard.scan.name, shard.scan.xyz
    if (stored := dataset.attrs.get("points_xxh3")) is not None:
        whole = len(xyz) == shard.source_points
        expected = shard.points_xxh3 or hash_points(xyz if whole else source.read(name).xyz)
        same = (stored.decode() if isinstance(stored, bytes) else stored) == expected
        return None if same else f"the features of {name} were computed for other points"
    runs = [part[:RUN_ROWS] for part in np.array_split(np.arange(len(xyz)), min(RUNS, len(xyz)))]
    blocks = [dataset[rows[0] : rows[-1] + 1][rows - rows[0]] for rows in (shard.rows[run] for run in runs)]
    if neighbor_contrast(xyz[np.concatenate(runs)], np.concatenate(blocks)) > UNLIKE:
        return f"neighbouring points of {name} have unrelated features, so its rows are of another export"
    return None


def neighbor_contrast(xyz: np.ndarray, features: np.ndarray) -> float:
    """How much the features (N, C) of the closest points (N, 3) differ, over how much those of any two do.

    About 1 for shuffled rows, and 0 if too few points have features to tell.
    """
    from scipy.spatial import KDTree

    seen = features.any(1) & np.isfinite(features).all(1)
    xyz, features = xyz[seen], features[seen].astype(np.float32)
    if len(xyz) < 2 * PAIRS:
        return 0.0
    distance, nearest = KDTree(xyz).query(xyz, [2])
    close = distance[:, 0].argsort()[:PAIRS]
    near = np.linalg.norm(features[close] - features[nearest[close, 0]], axis=1).mean()
    far = np.linalg.norm(features - np.random.default_rng(0).permutation(features), axis=1).mean()
    return float(near / far) if far else 0.0
