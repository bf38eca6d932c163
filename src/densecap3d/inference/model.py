"""A trained model, ready to describe scans."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densecap3d.checkpoints.published import open_weights
from densecap3d.checkpoints.rebuild import rebuild
from densecap3d.data.poses import check_boxes_stand
from densecap3d.formats.scans import read_scan
from densecap3d.geometry.pose import Scale
from densecap3d.inference.given import read_boxes, stated_pose, with_captions, with_drawn_objects
from densecap3d.inference.preparation import Prepared, prepare
from densecap3d.inference.selection import VOTENET_SHARE, Selection, described_objects, select_objects
from densecap3d.models.votenet import VoteNet
from densecap3d.ops.devices import check_kernels, known_device
from densecap3d.ops.precision import half_type
from densecap3d.prediction.decoding import DecodingName
from densecap3d.prediction.predictor import Predictor
from densecap3d.structures.attention import SceneAttention
from densecap3d.structures.detections import Description, Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

Source = Scan | Path | str
ONLY_GENERATED = (
    "This model has seen only generated rooms, so it may misread a real one. The published weights "
    "vote2cap-pp were trained on real scans; `densecap3d weights` lists more."
)


class DescribedScan(Description):
    """A description that shows itself in a notebook."""

    def _repr_html_(self) -> str:
        from densecap3d.viz.page import notebook_html

        return notebook_html(self)


class Model:
    """Finds and captions objects with a trained `module`, which it puts in evaluation mode.

    Args:
        module: The captioner, or a detector alone.
        detector: Finds the boxes in its place.
        cut: The lowest score to show by default, as the detector's weights carry it. Without one, the
            network's own test of what is an object decides.
    """

    def __init__(
        self, module: Predictor, detector: Predictor | None = None, cut: float | None = None
    ) -> None:
        self.cut = cut
        self.module, self.detector = module, detector or module
        self.classes = self.detector.classes
        if detector and (detector.network.needs_boxes or not module.can_caption):
            raise InputError(
                "--detector takes weights that find boxes, and --ckpt then ones that can caption"
            )
        for one in (self.module, self.detector):
            one.network.eval().requires_grad_(False)

    def describe(
        self,
        scan: Source,
        *,
        up: str | None = None,
        scale: Scale = None,
        min_score: float | None = None,
        beam_size: int | None = None,
        decoding: DecodingName | None = None,
        boxes: Path | str | None = None,
        seed: int = 0,
    ) -> DescribedScan:
        """The objects of a room or a whole floor, best first, in the scan's own frame and units.

        Args:
            scan: A scan, a point cloud or mesh file, or a ScanNet scan folder.
            up: The axis that is nearest to up, such as "y" or "-z". By default it is found.
            scale: Metres per unit of the scan, or "auto" to estimate it. By default the unit is recognised.
            min_score: The lowest score to show, from 0 to 1. By default the `cut` of the weights.
            beam_size: The beam width. By default the model's own.
            decoding: "greedy", "beam" or "consensus". By default the model's own.
            boxes: A JSON file of your own boxes, to caption in its order in place of a detector's.
            seed: Chooses the points that the network sees.

        Example:
            >>> for found in load("best-scst.ckpt").describe("kitchen.ply"):  # doctest: +SKIP
            ...     print(found.label, found.center, found.sentence)
        """
        self._check_choices(beam_size, decoding, boxes)
        if boxes is not None:
            return self._describe_drawn(scan, Path(boxes), up, scale, min_score, beam_size, decoding, seed)
        prepared = self.prepare(scan, up=up, scale=scale, seed=seed)
        located, (scenes, hidden) = self.propose(prepared, min_score)
        with self.running():
            if self.detector is not self.module:
                found = self.description(prepared, *scenes, hidden=hidden)
                return with_captions(found, self.module, prepared, beam_size, decoding)
            pairs = zip(located, scenes, strict=True)
            scenes = [self.module.with_captions(one, [scene], beam_size, decoding)[0] for one, scene in pairs]
        return self.description(prepared, *scenes, hidden=hidden)

    def _describe_drawn(
        self,
        scan: Source,
        boxes: Path,
        up: str | None,
        scale: Scale,
        min_score: float | None,
        beam_size: int | None,
        decoding: DecodingName | None,
        seed: int,
    ) -> DescribedScan:
        if min_score is not None or self.detector is not self.module:
            raise InputError(
                f"{boxes}: all of its boxes are captioned, so leave out --min-score and --detector"
            )
        source, scan = scan, scan if isinstance(scan, Scan) else read_scan(scan)
        labels = read_boxes(boxes, scan, source)
        up, scale = stated_pose(labels, up, scale)
        prepared = self.prepare(scan, up=up, scale=scale, seed=seed)
        if up is None and not scan.aligned:
            check_boxes_stand(scan, labels, prepared.frame)
        drawn = with_drawn_objects(self.description(prepared), labels, prepared)
        with self.running():
            return with_captions(drawn, self.module, prepared, beam_size, decoding)

    def describe_points(self, points: Tensor | np.ndarray, beam_size: int | None = None) -> list[Proposals]:
        """Each scene's proposals for a (B, N, channels) network input, with captions for the kept ones."""
        self._require_own_boxes("describe_points")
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
        self.module.method.asked(beam_size)
        with self.running():
            return self.module.describe_points(points, beam_size)

    def attention(
        self,
        scan: Source,
        *,
        up: str | None = None,
        scale: Scale = None,
        min_score: float | None = None,
        beam_size: int | None = None,
        decoding: DecodingName | None = None,
        seed: int = 0,
    ) -> SceneAttention:
        """The attention weights behind `describe` with these options, with their positions and words."""
        from densecap3d.inference.attention import attend

        self._require_own_boxes("attention")
        self._check_choices(beam_size, decoding)
        prepared = self.prepare(scan, up=up, scale=scale, seed=seed)
        if len(prepared.parts) > 1:
            raise InputError(
                f"{prepared.scan.name}: is described in {len(prepared.parts)} parts, each with weights of "
                "its own. Cut out one room, and ask for the attention of that"
            )
        (located,), selection = self.propose(prepared, min_score)
        return attend(self, prepared, located.found, selection, self.module.method.asked(beam_size, decoding))

    def prepare(self, scan: Source, *, up: str | None = None, scale: Scale = None, seed: int = 0) -> Prepared:
        """Read a scan, bring it into the model's frame, and sample the network's input from each part."""
        scan = scan if isinstance(scan, Scan) else read_scan(scan)
        detect = None if self.detector.network.needs_boxes else self._certainty
        prepared = prepare(scan, (self.detector.inputs, self.module.inputs), detect, up, scale, seed)
        device = self.module.device
        return replace(
            prepared, points=prepared.points.to(device), caption_points=prepared.caption_points.to(device)
        )

    def propose(self, prepared: Prepared, min_score: float | None = None) -> tuple[list[Any], Selection]:
        """For each part, the network's output, and the choice of boxes to show."""
        with self.running():
            outputs = [self.detector.propose(points[None]) for points in prepared.points]
        scenes = [scene for _, (scene,) in outputs]
        min_score = self.cut if min_score is None else min_score
        share_of_best = VOTENET_SHARE if isinstance(self.detector.network.detector, VoteNet) else 0.0
        selection = select_objects(scenes, prepared.parts, min_score, share_of_best)
        return [found for found, _ in outputs], selection

    def description(self, prepared: Prepared, *scenes: Proposals, hidden: int = 0) -> DescribedScan:
        """The kept proposals of a prepared scan's parts in its file's frame, by falling objectness."""
        frame = prepared.frame
        objects = [found for scene in scenes for found in described_objects(scene, frame, self.classes)]
        objects.sort(key=lambda found: -found.score)
        return DescribedScan(
            prepared.scan,
            objects,
            frame.axes[2],
            frame.scale,
            frame.axes,
            "scannet-aligned" if prepared.scan.aligned else "file",
            prepared.assumed,
            (ONLY_GENERATED,) if self._saw_only_generated_rooms and not prepared.scan.generated else (),
            hidden,
        )

    @property
    def _saw_only_generated_rooms(self) -> bool:
        return self.module.generated or self.detector.generated

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the network without gradients, in the device's precision."""
        device = self.module.device.type
        half = half_type(self.module.device)
        with torch.no_grad(), torch.autocast(device, half, enabled=half is not None):
            yield

    def _check_choices(
        self, beam_size: int | None, decoding: DecodingName | None, boxes: object = None
    ) -> None:
        """Refuse before the work what could not be honoured after it."""
        self.module.method.asked(beam_size, decoding)
        if not self.module.can_caption and (beam_size or decoding or boxes):
            raise InputError("these weights are a detector's, so they take no beam size, decoding or boxes")

    def _require_own_boxes(self, job: str) -> None:
        if self.detector is not self.module or self.module.network.needs_boxes:
            raise InputError(f"{job} is for one network that finds its own boxes: use describe")

    def _certainty(self, points: Tensor) -> np.ndarray:
        """(K,) how sure the detector is of each box and its class. "others" is found in any pose."""
        with self.running():
            _, (scene,) = self.detector.propose(points[None].to(self.module.device))
        named = torch.tensor([name != "others" for name in self.classes])
        return (scene.objectness * (scene.class_prob * named).amax(1))[scene.kept].float().numpy()


def load(
    ckpt: Path | str, device: torch.device | str = "cpu", *, detector: Path | str | None = None
) -> Model:
    """A trained model.

    Args:
        ckpt: A checkpoint, a published detector's file, or the name of published weights, which are fetched.
        device: "cpu", "cuda" or "cuda:N".
        detector: Other weights, named in the same way, whose boxes `describe` then captions.

    Example:
        >>> model = load("vote2cap-pp")  # doctest: +SKIP
    """
    device = known_device(device)
    if device.type == "cuda":
        check_kernels(device)
    checkpoints = [open_weights(Path(name)) for name in filter(None, (ckpt, detector))]
    with torch.random.fork_rng(devices=[]):  # building a network draws its first weights
        predictors = [rebuild(checkpoint) for checkpoint in checkpoints]
    for predictor in predictors:
        predictor.network.to(device)
    return Model(predictors[0], predictors[1] if detector else None, checkpoints[-1].info.cut)
