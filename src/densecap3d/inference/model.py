"""A trained model, ready to describe scans."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from densecap3d.checkpoints.published import open_weights
from densecap3d.checkpoints.rebuild import rebuild
from densecap3d.data.features import point_features, sample_rows
from densecap3d.formats import arrays
from densecap3d.formats.scans import read_scan
from densecap3d.geometry.frame import Frame, find_frame
from densecap3d.geometry.normals import estimate_normals, face_the_room
from densecap3d.ops.precision import half_type
from densecap3d.prediction.predictor import Predictor
from densecap3d.structures.attention import SceneAttention
from densecap3d.structures.detections import DescribedObject, Description, Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import FLOOR_QUANTILE, Scan

Source = Scan | Path | str


@dataclass(frozen=True)
class Prepared:
    """A scan as the network reads it."""

    scan: Scan  # as read
    points: Tensor  # (1, N, channels) on the model's device, in the model's frame
    frame: Frame


class DescribedScan(Description):
    """A description that shows itself in a notebook."""

    def _repr_html_(self) -> str:
        from densecap3d.viz.page import notebook_html

        return notebook_html(self)


class Model:
    """Finds and captions objects with a trained `module`, which it puts in evaluation mode."""

    def __init__(self, module: Predictor) -> None:
        self.module = module
        module.network.eval().requires_grad_(False)

    def describe(
        self,
        scan: Source,
        *,
        up: str | None = None,
        scale: float | None = None,
        beam_size: int | None = None,
        seed: int = 0,
    ) -> DescribedScan:
        """The objects of a scan, best first, in its own frame and units.

        Args:
            scan: A scan, a point cloud or mesh file, or a ScanNet scan folder.
            up: The axis that points up, such as "y" or "-z". By default the format's own, or else z.
            scale: Metres per unit of the scan. By default 1.
            beam_size: The beam width. By default the model's own.
            seed: Chooses the points that the network sees.
        """
        prepared = self.prepare(scan, up=up, scale=scale, seed=seed)
        return self.description(prepared, self.describe_points(prepared.points, beam_size)[0])

    def describe_points(self, points: Tensor | np.ndarray, beam_size: int | None = None) -> list[Proposals]:
        """Each scene's proposals for a (B, N, channels) network input, with captions for the kept ones."""
        if isinstance(points, np.ndarray):
            points = points.astype(np.float32)  # a copy, so that any strides and byte order will do
        points = torch.as_tensor(points, dtype=torch.float32, device=self.module.device)
        features = self.module.inputs.features
        if points.ndim != 3 or points.shape[2] != features.channels or not points.numel():
            raise InputError(
                f"points must have shape (scenes, points, {features.channels}) with the channels "
                f"{features.names}, not {tuple(points.shape)}"
            )
        if not points.isfinite().all():
            raise InputError("points holds values that are not finite")
        with self.running():
            return self.module.describe_points(points, self.module.beam_width(beam_size))

    def attention(
        self,
        scan: Source,
        *,
        up: str | None = None,
        scale: float | None = None,
        beam_size: int | None = None,
        seed: int = 0,
    ) -> SceneAttention:
        """The attention weights behind `describe` with these options, with their positions and words."""
        from densecap3d.inference.attention import attend

        return attend(self, self.prepare(scan, up=up, scale=scale, seed=seed), beam_size)

    def prepare(
        self, scan: Source, *, up: str | None = None, scale: float | None = None, seed: int = 0
    ) -> Prepared:
        """Read a scan, bring it into the model's frame, and sample the network's input from it."""
        aligned = not isinstance(scan, Scan) and Path(scan).name.endswith(arrays.POINTS)
        scan = scan if isinstance(scan, Scan) else read_scan(scan)
        if (aligned or scan.aligned) and up in (None, "z") and scale in (None, 1):
            frame, room = Frame(), scan
        else:
            frame, rows = find_frame(scan, up, scale)
            room = _moved(scan, frame, rows)
        inputs = self.module.inputs
        rows = sample_rows(len(room.xyz), inputs.points, np.random.default_rng(seed))
        if inputs.features.normal:
            room = _with_normals(room, rows)
        points = torch.from_numpy(point_features(room, inputs.features, rows))
        return Prepared(scan, points[None].to(self.module.device), frame)

    def description(self, prepared: Prepared, proposals: Proposals) -> DescribedScan:
        """The kept proposals of a prepared scan in its file's frame, by falling objectness."""
        frame, kept = prepared.frame, proposals.kept
        captions: Sequence[str | None] = proposals.captions
        columns = zip(
            proposals.class_prob[kept].argmax(1).tolist(),
            proposals.objectness[kept].tolist(),
            frame.to_file(proposals.center[kept].numpy()).tolist(),
            frame.size_to_file(proposals.size[kept].numpy()).tolist(),
            captions or [None] * int(kept.sum()),
            strict=True,
        )
        objects = [
            DescribedObject(self.module.classes[label], score, tuple(center), tuple(size), frame.yaw, caption)
            for label, score, center, size, caption in columns
        ]
        objects.sort(key=lambda found: -found.score)
        return DescribedScan(prepared.scan, objects, frame.axes[2], frame.scale)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the network without gradients, in the device's precision."""
        device = self.module.device.type
        half = half_type(self.module.device)
        with torch.no_grad(), torch.autocast(device, half, enabled=half is not None):
            yield


def load(ckpt: Path | str, device: torch.device | str = "cpu") -> Model:
    """The model in a checkpoint, or in a published VoteNet file, on "cpu", "cuda" or "cuda:N"."""
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if {"cuda": "cuda:0"}.get(str(device), str(device)) not in devices:
        raise InputError(f"there is no device {str(device)!r} here: choose from {', '.join(devices)}")
    with torch.random.fork_rng(devices=[]):  # building a network draws its first weights
        module = rebuild(open_weights(Path(ckpt)))
    module.network.to(device)
    return Model(module)


def _moved(scan: Scan, frame: Frame, rows: np.ndarray) -> Scan:
    """These rows of a scan, in the model's frame."""
    rgb, normals, multiview = (
        None if values is None else values[rows] for values in (scan.rgb, scan.normals, scan.multiview)
    )
    xyz = frame.to_model(scan.xyz[rows]).astype(np.float32)
    return Scan(scan.name, xyz, rgb, None if normals is None else normals @ frame.axes.T, multiview)


def _with_normals(room: Scan, rows: np.ndarray) -> Scan:
    """Estimate the normals of these rows, unless the scan has good ones."""
    rows, floor = np.unique(rows), float(np.quantile(room.xyz[:, 2], FLOOR_QUANTILE))
    if room.normals is not None and face_the_room(room.xyz[rows], room.normals[rows], floor):
        return room
    normals = np.zeros(room.xyz.shape, np.float32)
    normals[rows] = estimate_normals(room.xyz[rows], floor)
    return replace(room, normals=normals)
