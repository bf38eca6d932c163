"""m@kIoU as a torchmetrics `Metric`, for any project that has boxes and sentences."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from itertools import chain
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from densecap3d.formats.predictions import without_markers
from densecap3d.metrics.corpus import METRICS
from densecap3d.metrics.detection import THRESHOLDS
from densecap3d.metrics.evaluator import Evaluator
from densecap3d.metrics.matching import Protocol, SceneResult
from densecap3d.metrics.meteor import Meteor
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects
from densecap3d.text.tokenize import count_prose, tokenize

Tokenize = Callable[[str], list[str]]


class _Scene(NamedTuple):
    """One scene's P predictions and K objects, as JSON holds them."""

    boxes: list[list[float]]  # (P, 6)
    captions: list[str]  # (P,)
    true_boxes: list[list[float]]  # (K, 6)
    references: list[list[str]]  # (K, any)

    @property
    def name(self) -> str:
        """A digest of the targets, so that a scene that a sampler repeats counts once."""
        return hashlib.sha256(json.dumps([self.true_boxes, self.references]).encode()).hexdigest()


class DenseCaptionScore(Metric):
    """Caption scores of the objects whose box was found: CIDEr@0.5 and its kin.

    `update(preds, target)` takes a dict for each scene, with boxes as centre and size, on any device:

    - `preds`: `{"boxes": (P, 6), "captions": P strings}`, after non-maximum suppression.
    - `target`: `{"boxes": (K, 6), "captions": K lists of strings}`. An object without captions has `[]`.

    `compute()` gives scores x 100 under names such as `cider@0.5`, over the scenes of all processes. Captions
    are tokens joined by spaces, with or without `sos` and `eos`; or prose, which is tokenised as ScanRefer's.

    Args:
        protocol: How boxes are matched to objects, and what a missed object scores.
        iou_thresholds: Some of 0.25 and 0.5.
        metrics: Some of `cider`, `bleu4`, `rouge` and `meteor`, which starts a Java process.
        **kwargs: Those of `torchmetrics.Metric`.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 0, 1, 1, 1], [3.0, 0, 0, 1, 1, 1]])
        >>> preds = [{"boxes": boxes[:1], "captions": ["a red chair"]}]
        >>> target = [{"boxes": boxes, "captions": [["a red chair"], ["the round table"]]}]
        >>> metric = DenseCaptionScore(protocol="strict")
        >>> metric.update(preds, target)
        >>> round(float(metric.compute()["rouge@0.5"]))
        50
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False
    scenes: list[Tensor]  # lines of JSON as bytes, since torchmetrics gathers only tensors

    def __init__(
        self,
        protocol: Protocol = "vote2cap",
        iou_thresholds: Sequence[float] = THRESHOLDS,
        metrics: Sequence[str] = ("cider", "bleu4", "rouge"),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        _check_choices("protocol", [protocol], get_args(Protocol))
        _check_choices("iou_thresholds", iou_thresholds, THRESHOLDS)
        _check_choices("metrics", metrics, METRICS)
        self.protocol = protocol
        self.names = [f"{metric}@{threshold}" for metric in metrics for threshold in iou_thresholds]
        self.needs_meteor = "meteor" in metrics
        self.add_state("scenes", [], dist_reduce_fx="cat")

    def update(self, preds: Sequence[Mapping[str, Any]], target: Sequence[Mapping[str, Any]]) -> None:
        """Add the predictions and the true objects of some scenes."""
        if len(preds) != len(target):
            raise InputError(f"there are predictions for {len(preds)} scenes, but targets for {len(target)}")
        lines = ""
        for predicted, true in zip(preds, target, strict=True):
            lines += json.dumps(_read_scene(predicted, true)) + "\n"
        # Integers, which no cast of a module to half precision touches.
        self.scenes.append(torch.tensor(list(lines.encode()), dtype=torch.uint8, device=self.device))

    def sync(self, *args: Any, **kwargs: Any) -> None:
        """A process without scenes must offer bytes too. torchmetrics would have it offer floats."""
        if not len(self.scenes):
            self.scenes.append(torch.empty(0, dtype=torch.uint8, device=self.device))
        super().sync(*args, **kwargs)

    def compute(self) -> dict[str, Tensor]:
        """Each score. One that these scenes cannot give, such as the CIDEr of a single object, is NaN."""
        lines = dim_zero_cat(self.scenes).cpu().numpy().tobytes().splitlines()
        scenes = {scene.name: scene for scene in (_Scene(*json.loads(line)) for line in lines)}
        texts = [text for one in scenes.values() for text in chain(one.captions, *one.references)]
        split: Tokenize = tokenize if count_prose(texts) else str.split
        references = {
            (name, object_id): [tuple(split(text)) for text in own]
            for name, scene in scenes.items()
            for object_id, own in enumerate(scene.references)
            if own
        }
        with closing(Meteor()) if self.needs_meteor else nullcontext() as meteor:
            evaluator = Evaluator(references, self.protocol, meteor, classes=["object"])
            report = evaluator.score(_match(evaluator, scene, split) for scene in scenes.values())
        if self.needs_meteor and references and (cause := report.missing.get("meteor@0.5")):
            raise InputError(f"METEOR gave no score: {cause}")
        scores = {name: report.scores[name] for name in self.names}
        return {
            name: torch.tensor(torch.nan if score is None else score, device=self.device)
            for name, score in scores.items()
        }


def _match(evaluator: Evaluator, scene: _Scene, split: Tokenize) -> SceneResult:
    """All predictions count, as sure boxes of the one class."""
    center, size = torch.tensor(scene.boxes, dtype=torch.float64).reshape(-1, 6).split(3, 1)
    sure = center.new_ones(len(center))
    proposals = Proposals(center, size, sure, sure[:, None], center, ranked=sure.bool(), kept=sure.bool())
    true_boxes = np.reshape(scene.true_boxes, (-1, 6))
    object_ids = np.arange(len(true_boxes))
    objects = Objects(true_boxes[:, :3], true_boxes[:, 3:], np.zeros_like(object_ids), object_ids)
    result = evaluator.match(scene.name, proposals, objects)
    return result.with_captions({row: " ".join(split(scene.captions[row])) for row in result.needed})


def _check_choices(argument: str, chosen: Sequence[Any], known: Sequence[Any]) -> None:
    if not chosen or not set(chosen) <= set(known):
        raise InputError(f"{argument} takes {', '.join(map(str, known))}, not {list(chosen)}")


def _boxes_and_captions(scene: Mapping[str, Any], argument: str) -> tuple[list[list[float]], list[Any]]:
    if set(scene) != {"boxes", "captions"}:
        raise InputError(f"a scene of {argument} needs the keys boxes and captions alone, not {list(scene)}")
    boxes, captions = torch.as_tensor(scene["boxes"]), list(scene["captions"])
    if boxes.shape != (len(captions), 6) and (boxes.numel() or captions):
        raise InputError(
            f"a scene of {argument} has {len(captions)} captions, so its boxes must have the shape "
            f"({len(captions)}, 6), not {tuple(boxes.shape)}"
        )
    if boxes.numel() and (boxes[:, 3:] < 0).any():
        raise InputError(f"a box of {argument} has a negative size: give centre and size, not two corners")
    return boxes.tolist(), captions


def _read_scene(predicted: Mapping[str, Any], true: Mapping[str, Any]) -> _Scene:
    boxes, captions = _boxes_and_captions(predicted, "preds")
    true_boxes, references = _boxes_and_captions(true, "target")
    if any(isinstance(own, str) for own in references):
        raise InputError("each object of target needs a list of captions, not one string")
    return _Scene(
        boxes,
        [without_markers("preds", caption) for caption in captions],
        true_boxes,
        [[without_markers("target", caption) for caption in own] for own in references],
    )
