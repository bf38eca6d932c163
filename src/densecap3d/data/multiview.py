"""A user's ENet features: one (points, 128) dataset per scan, read in place and never copied to the cache."""

from pathlib import Path

import h5py
import numpy as np
from xxhash import xxh3_64_hexdigest

from densecap3d.data.report import BROKEN, MULTIVIEW, Report
from densecap3d.data.shards import Shard
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import MULTIVIEW_CHANNELS

FILE_NAME = "enet_feats_maxpool.hdf5"
SAMPLED_ROWS = 16


def check_multiview(path: Path, points: dict[str, int], report: Report) -> dict[str, str]:
    """Check that each scan has a row for each of its source's points. Gives a hash of a few rows of each."""
    if not path.is_file():
        report.add(MULTIVIEW, f"{path}: no such file")
        return {}
    hashes = {}
    try:
        with h5py.File(path, locking=False) as file:
            for name, count in points.items():
                if fault := _fault(file, name, count):
                    report.add(MULTIVIEW, f"{path}: {fault}")
                else:
                    hashes[name] = xxh3_64_hexdigest(file[name][:SAMPLED_ROWS].tobytes())
    except (OSError, KeyError, RuntimeError) as error:
        report.add(BROKEN, f"{path}: cut short or not HDF5 ({error})")
    return hashes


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
