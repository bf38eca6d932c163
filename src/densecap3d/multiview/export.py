"""The features of all of ScanNet's scans, in the file that the authors' code reads."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128, xxh3_128_hexdigest

from densecap3d.formats import arrays
from densecap3d.formats.frames import Recording, find_recording
from densecap3d.formats.layout import Layout
from densecap3d.formats.scans import read_scan
from densecap3d.multiview.enet import load_enet
from densecap3d.multiview.features import choose_frames, pool_features
from densecap3d.multiview.points import posed_points
from densecap3d.multiview.store import open_features
from densecap3d.structures.errors import InputError


class Outcome(NamedTuple):
    """What became of one scan."""

    name: str
    state: str  # "made", "kept" from an earlier run, "failed", or "no frames"
    frames: int = 0  # that were used
    lost: int = 0  # that were skipped for a lost pose
    seen: float = 0.0  # the share of the points, if it was made
    error: str = ""


def write_features(
    scans: Path | str,
    frames: Path | str,
    out: Path | str,
    weights: Path | str,
    *,
    device: torch.device | str = "cpu",
    every: int | None = None,
    advance: Callable[[float], object] = lambda share: None,
    report: Callable[[Outcome], object] = lambda outcome: None,
) -> list[Outcome]:
    """Give each scan that has frames a (points, 128) dataset in `out`. A scan that fails stops no other.

    Args:
        scans: Raw ScanNet or `scannet_data`. Where there are both, the arrays count, as in training.
        frames: The folder with a folder or a `.sens` file for each scan.
        out: A new HDF5 file, or that of an earlier call, whose scans are kept if their inputs are the same.
        weights: The file of ENet's weights, or "enet" to fetch them.
        device: "cpu", "cuda" or "cuda:N".
        every: Take every Nth frame. By default that is every 20th of a video, and all of anything else.
        advance: Called with each further share of the work that is done.
        report: Called after each scan that has frames.

    Example:
        >>> outcomes = write_features("scannet_data", "frames_square", "features.hdf5", "scannetv2_enet.pth")
        >>> [outcome.error for outcome in outcomes if outcome.state == "failed"]
        []
    """
    layout, enet = Layout(Path(scans), prefer_arrays=True), load_enet(weights, device)
    found = {name: find_recording(Path(frames), name) for name in sorted(layout.scans)}
    paths = {name: path for name, path in found.items() if path}
    if not paths:
        first = min(found)
        raise InputError(f"{frames}: holds no frames of these scans, such as {first}/color or {first}.sens")

    def make(name: str) -> Outcome:
        files = layout.scans[name]
        scan = read_scan(source := files.folder if files.raw else files.path(arrays.POINTS))
        recording, lost = choose_frames(paths[name], name, every)
        points = xxh3_128_hexdigest(np.ascontiguousarray(scan.xyz, np.float32).tobytes())
        attributes = {"points_xxh3": points, "frames_xxh3": _fingerprint(recording)}
        if done.get(name) == attributes:
            advance(1 / len(paths))
            return Outcome(name, "kept", len(recording.frames), lost)
        xyz = posed_points(scan, source)
        features, seen = pool_features(
            xyz, recording, enet, advance=lambda share: advance(share / len(paths))
        )
        store.add(name, features, attributes)
        return Outcome(name, "made", len(recording.frames), lost, seen)

    outcomes = [Outcome(name, "no frames") for name in found if name not in paths]
    with open_features(Path(out), enet.file_xxh3) as store:
        done = store.contents()
        for name in paths:
            try:
                outcomes.append(make(name))
            except InputError as error:
                outcomes.append(Outcome(name, "failed", error=str(error)))
            report(outcomes[-1])
    return sorted(outcomes)


def _fingerprint(recording: Recording) -> str:
    """A hash of the camera, the poses and the images' sizes in bytes, which is quick to take."""
    digest = xxh3_128()
    for values in (
        *recording.intrinsics.values(),
        *(np.append(one.pose, one.size) for one in recording.frames),
    ):
        digest.update(values.tobytes())
    return digest.hexdigest()
