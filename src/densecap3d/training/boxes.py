"""The LightningModule of the box captioner."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from densecap3d import ops
from densecap3d.data.transforms import Augmentation
from densecap3d.losses.captions import likelihood_loss
from densecap3d.models.box_encoders import SAME_OBJECT, BoxOutput
from densecap3d.models.boxes import BoxCaptionerConfig
from densecap3d.objectives import ConsensusDistillation, Targets, Terms
from densecap3d.ops.shapes import ragged
from densecap3d.prediction.decoding import DecodingName
from densecap3d.prediction.predictor import Predictor, as_boxes
from densecap3d.structures.batch import Batch, Boxes
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features
from densecap3d.text.vocabulary import PAD
from densecap3d.training.given import GivenBoxes
from densecap3d.training.module import CaptioningModule, Losses
from densecap3d.training.noise import BoxNoise


class BoxCaptionerModule(CaptioningModule):
    """Captions boxes that it is given. It trains on the true ones, and is validated on them by default.

    Args:
        network: The network's shape.
        noise: What is done to the boxes in training.
        decoding: How it writes captions unless asked otherwise.
        proposals: A file of a detector's boxes for the training scans, to train on in place of the true ones.
            An object that no proposal overlaps with an IoU of 0.5 is left out.

    Example:
        >>> module = BoxCaptionerModule(BoxCaptionerConfig(neighbors=24), BoxNoise(drop=0.5), points=8192)
    """

    data_files = ("proposals",)

    def __init__(
        self,
        network: BoxCaptionerConfig = BoxCaptionerConfig(),
        noise: BoxNoise = BoxNoise(),
        decoding: DecodingName | None = "consensus",
        proposals: Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(decoding=decoding, **kwargs)
        self.config, self.noise = network, noise
        self._distilling = False  # in the present step
        if self.detection_loss:
            raise InputError("the box captioner takes no detection_loss: it is given its boxes")
        self.hparams.pop("proposals", None)  # it is data, and a checkpoint names no file of its user's
        self.proposals = proposals
        self.given: GivenBoxes | None = None
        self.reads_boxes = network.detector.reads == "boxes"
        if self.reads_boxes and self.features is None and self.init_from is None:
            self.features = Features(normal=False, height=False)
        features = self.features
        if self.reads_boxes and features and (features.normal or features.multiview or features.height):
            raise InputError(
                "a box captioner that reads boxes takes only colours from the points: set "
                "model.features.normal, multiview and height to false"
            )

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        for name, phase in self.trainer.schedule.active.items():
            if not phase.reads_captions:
                raise InputError(f"the box captioner has no detector to train: set the epochs of {name} to 0")
            if self.proposals and phase.augmentation != Augmentation():
                raise InputError(
                    f"model.proposals do not move with a scan: turn the augmentation of {name} off"
                )
        if self.proposals:
            self.given = GivenBoxes(self.proposals, self.trainer.datamodule, "train")  # type: ignore[attr-defined]

    @property
    def predictor(self) -> Predictor:
        predictor = super().predictor
        return replace(predictor, inputs=replace(predictor.inputs, need_points=not self.reads_boxes))

    def losses(self, batch: Batch, objectives: Sequence[str] = ("detection", "caption")) -> Losses:
        self._distilling = all(name in self._distillations for name in objectives)
        return super().losses(batch, objectives)

    def detect(self, batch: Batch, for_loss: bool) -> BoxOutput:
        boxes = self._boxes(batch)
        if self.training:
            noise = self.noise.for_distillation() if self._distilling else self.noise
            boxes = noise(boxes, self.classes)
        return self.network.detector.encode(batch.points, boxes)

    def detection_losses(self, found: BoxOutput, batch: Batch) -> tuple[Terms, Tensor]:
        """No terms. A true box is matched to itself, or else to the proposal that overlaps it most."""
        if self.given is None:
            slots = torch.arange(batch.box_mask.shape[1], device=batch.box_mask.device)
            return {}, slots.where(batch.box_mask, -1)
        proposals = self._boxes(batch)  # without the noise
        true = batch.center[:, :, None], batch.size[:, :, None]
        iou = ops.box_iou(*true, proposals.center[:, None], proposals.size[:, None])  # (B, K, P)
        overlap, best = iou.nan_to_num(0).max(2)
        return {}, best.where(batch.box_mask & (overlap >= SAME_OBJECT), -1)

    def _boxes(self, batch: Batch) -> Boxes:
        """What a training step captions: the true boxes, or else the proposals for the batch's scans."""
        if self.given is not None:
            return as_boxes([self.given[name] for name in batch.scene_ids], batch.center.device)
        return batch.boxes

    def caption_losses(self, found: BoxOutput, batch: Batch, targets: Targets) -> Terms:
        """The cross-entropy per token. The decoder is most of a step here, so a CPU skips its padding."""
        if not ragged(batch.points.device):
            return super().caption_losses(found, batch, targets)
        decoder = self.network.decoder
        tokens = decoder.targets(batch.caption_words, decoder.length)
        prompt, lengths = self.network.prompt(found, targets.scene, targets.proposal), (tokens != PAD).sum(1)
        log_probs = batch.points.new_zeros(tokens.shape)
        for rows in lengths.argsort().chunk(3):
            longest = int(lengths[rows[-1]])
            own = decoder.log_probs(prompt.select(rows), tokens[rows, None, :longest])
            log_probs[rows, :longest] = own[:, 0]
        return {"caption": likelihood_loss(log_probs, tokens, targets.counted)}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if "optimizer_states" in checkpoint:  # only a resumed run needs them
            checkpoint["teachers"] = {name: one.teacher_weights for name, one in self._distillations.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for name, objective in self._distillations.items():
            objective.teacher_weights = checkpoint.get("teachers", {}).get(name)

    @property
    def _distillations(self) -> dict[str, ConsensusDistillation]:
        return {name: one for name, one in self.objectives.items() if isinstance(one, ConsensusDistillation)}
