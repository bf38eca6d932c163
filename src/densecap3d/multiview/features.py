"""One scan's features: for each point, the maximum of ENet's output over the frames that see it."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from densecap3d.formats.frames import Frame, Recording, find_recording, read_recording
from densecap3d.formats.layout import SCAN_NAME
from densecap3d.formats.scans import read_scan
from densecap3d.multiview.enet import ENet, load_enet
from densecap3d.multiview.points import posed_points, traced_points
from densecap3d.multiview.projection import Sighting, project, read_view
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import MULTIVIEW_CHANNELS
from densecap3d.structures.scan import Scan

VIDEO_STEP = 20
"""The published features come from every 20th frame of a video."""
VIDEO_MOTION = 0.05
"""Neighbouring poses of a video differ by less: 5 cm or 2 degrees."""
MAX_BATCH = 16


def scan_features(
    scan: Scan | Path | str,
    frames: Path | str,
    weights: Path | str,
    *,
    device: torch.device | str = "cpu",
    scale: float = 1.0,
    every: int | None = None,
) -> np.ndarray:
    """The (N, 128) float32 features of a scan's points, in the order of `read_scan`. Unseen points get 0.

    Args:
        scan: What `read_scan` takes, or a scan. The poses are in the frame of the file, which for ScanNet is
            the unaligned one. So give a ScanNet scan by its path, unless the frames lie in its folder.
        frames: A folder with `color`, `depth` and `pose`, a `.sens` file, or a folder of many scans' frames.
        weights: The file of ENet's weights, or "enet" to fetch them.
        device: "cpu", "cuda" or "cuda:N".
        scale: Metres per unit of the scan and of the poses.
        every: Take every Nth frame. By default that is every 20th of a video, and all of anything else.

    Example:
        >>> features = scan_features("office.ply", "office_frames", "scannetv2_enet.pth")
        >>> scan = dataclasses.replace(densecap3d.read_scan("office.ply"), multiview=features)
    """
    enet, source = load_enet(weights, device), None
    if not isinstance(scan, Scan):
        scan = read_scan(source := Path(scan))
    frames = Path(frames)
    if not (frames / "color").is_dir():
        frames = find_recording(frames, scan.name) or frames
    xyz = posed_points(scan, source) if source else traced_points(scan, frames)
    recording, _ = choose_frames(frames, scan.name, every)
    features, seen = pool_features(xyz, recording, enet, scale=scale)
    if seen < 0.5:
        warnings.warn(f"{frames}: the frames see only {seen:.0%} of the points of {scan.name}", stacklevel=2)
    return features


def choose_frames(path: Path, name: str, every: int | None) -> tuple[Recording, int]:
    """The frames to use for the scan of this name, and how many more were skipped for a lost pose."""
    if every is not None and every < 1:
        raise InputError(f"every must be 1 or more, not {every}")
    recording = read_recording(path)
    if not (recording.intrinsics or SCAN_NAME.match(name) or SCAN_NAME.match(path.resolve().name)):
        raise InputError(
            f"{path}: the camera is unknown. Put its matrix in intrinsic/intrinsic_color.txt; "
            "only ScanNet's scans can do without"
        )
    chosen = recording.frames[:: every or (VIDEO_STEP if _is_video(recording.frames) else 1)]
    if not (tracked := [frame for frame in chosen if np.isfinite(frame.pose).all()]):
        raise InputError(f"{path}: the poses of all {len(chosen):,} frames are lost")
    for frame in tracked:
        rigid = np.block([[frame.pose[:3, :3].T @ frame.pose[:3, :3], np.zeros((3, 1))], [frame.pose[3]]])
        if not np.allclose(rigid, np.eye(4), atol=0.01):
            raise InputError(f"{path}: the pose of frame {frame.name} is not a rotation and a translation")
    return replace(recording, frames=tracked), len(chosen) - len(tracked)


def _is_video(frames: list[Frame]) -> bool:
    poses = [frame.pose for frame in frames if np.isfinite(frame.pose).all()]
    if len(poses) <= VIDEO_STEP:
        return False
    return bool(np.median(np.linalg.norm(np.diff(poses, axis=0), axis=(1, 2))) < VIDEO_MOTION)


@torch.inference_mode()
def pool_features(
    xyz: np.ndarray,
    recording: Recording,
    enet: ENet,
    *,
    scale: float = 1.0,
    advance: Callable[[float], object] = lambda share: None,
) -> tuple[np.ndarray, float]:
    """The features (N, 128) of (N, 3) points in the frame of the poses, and the share that was seen.

    `advance` is called with the share of the frames that each batch holds.
    """
    origin = recording.frames[0].pose[:3, 3]  # so that survey coordinates keep their precision in float32
    points = np.ascontiguousarray((xyz - origin).T * scale, np.float32)

    def look(frame: Frame) -> tuple[np.ndarray, Sighting]:
        view, pose = read_view(recording, frame), frame.pose.copy()
        pose[:3, 3] = (pose[:3, 3] - origin) * scale
        return view.image, project(points, pose, view.depth, view.camera)

    device, threads = enet.stem.weight.device, torch.get_num_threads()
    size = min(2 * threads, MAX_BATCH) if device.type == "cpu" else MAX_BATCH
    features = torch.full((len(xyz), MULTIVIEW_CHANNELS), -torch.inf, device=device)
    seen, hits, floating = np.zeros(len(xyz), bool), 0, 0
    with ThreadPoolExecutor(threads) as pool, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for start in range(0, len(recording.frames), size):
            images, sightings = zip(*pool.map(look, recording.frames[start : start + size]), strict=True)
            grids = enet(torch.from_numpy(np.stack(images)).to(device)).flatten(1, 2)
            for grid, sighting in zip(grids, sightings, strict=True):
                rows, cells = (
                    torch.from_numpy(index).to(device) for index in (sighting.rows, sighting.cells)
                )
                best = torch.maximum(features.index_select(0, rows), grid.index_select(0, cells))
                features.index_copy_(0, rows, best)
                seen[sighting.rows] = True
                hits, floating = hits + len(rows), floating + sighting.floating
            advance(len(images) / len(recording.frames))
    # With the right poses there are some 40 hits for each floating point, and with wrong ones fewer than 1.
    if hits <= 2 * floating:
        raise InputError(
            f"{recording.path}: the frames {'do not fit' if hits else 'see none of'} the scan. They must be "
            "this scan's, with depth in millimetres and poses from the camera (x right, y down, z forward) "
            "to the scan's file, before any alignment, and in metres unless a scale is given"
        )
    pooled = features.cpu().numpy()
    pooled[~seen] = 0
    return pooled, float(seen.mean())
