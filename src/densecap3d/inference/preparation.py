"""From a scan as it was read to the network's input."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from densecap3d.data.features import point_features, sample_rows
from densecap3d.geometry.frame import Frame
from densecap3d.geometry.normals import estimate_normals, face_the_room
from densecap3d.geometry.parts import Part, settle, split
from densecap3d.geometry.pose import Scale, assumptions, find_pose
from densecap3d.structures.inputs import Inputs
from densecap3d.structures.scan import FLOOR_QUANTILE, Scan


@dataclass(frozen=True)
class Prepared:
    """A scan as the network reads it. A room is one part, and a whole floor several."""

    scan: Scan  # as read
    points: Tensor  # (parts, N, channels) in the model's frame, each about its part's origin
    caption_points: Tensor  # the same for the captioner, if another network detects
    frame: Frame
    parts: Sequence[Part] = (Part(),)
    assumed: str = ""


def prepare(
    scan: Scan,
    inputs: tuple[Inputs, Inputs],
    detect: Callable[[Tensor], np.ndarray] | None,
    up: str | None,
    scale: Scale,
    seed: int,
) -> Prepared:
    """Find the scan's pose unless it is aligned, cut it into parts, and sample each for the two networks.

    `inputs` are the detector's and the captioner's. `detect` gives the certainty of each box in an
    (N, channels) input, if there is a detector. `seed` leaves the pose alone.
    """

    def look(room: Scan) -> np.ndarray:
        return detect(_sample(room, inputs[0], 0)) if detect else np.zeros(1)

    rooms: Iterable[tuple[Part, Scan]] = [(Part(), scan)]
    frame, assumed = Frame(), ""
    if not (scan.aligned and up in (None, "z") and scale in (None, 1)):
        room, frame = settle(scan, find_pose(scan, look, up, scale))
        rooms, assumed = split(room), assumptions(frame, up, scale)
    sampled = [(part, {one: _sample(room, one, seed) for one in set(inputs)}) for part, room in rooms]
    points = {one: torch.stack([own[one] for _, own in sampled]) for one in set(inputs)}
    return Prepared(scan, points[inputs[0]], points[inputs[1]], frame, [part for part, _ in sampled], assumed)


def _sample(room: Scan, inputs: Inputs, seed: int) -> Tensor:
    rows = sample_rows(len(room.xyz), inputs.points, np.random.default_rng(seed))
    if inputs.features.normal:
        room = _with_normals(room, rows)
    return torch.from_numpy(point_features(room, inputs.features, rows))


def _with_normals(room: Scan, rows: np.ndarray) -> Scan:
    """Estimate the normals of these rows, unless the scan has good ones."""
    rows, floor = np.unique(rows), float(np.quantile(room.xyz[:, 2], FLOOR_QUANTILE))
    if room.normals is not None and face_the_room(room.xyz[rows], room.normals[rows], floor):
        return room
    normals = np.zeros(room.xyz.shape, np.float32)
    normals[rows] = estimate_normals(room.xyz[rows], floor)
    return replace(room, normals=normals)
