"""The LightningModule of the box captioner."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from densecap3d.losses.captions import likelihood_loss
from densecap3d.models.boxes import BoxCaptionerConfig, BoxOutput, as_detections
from densecap3d.objectives import Targets, Terms
from densecap3d.ops.shapes import ragged
from densecap3d.prediction.decoding import DecodingName
from densecap3d.structures.batch import Batch, Boxes
from densecap3d.structures.errors import InputError, require_shares
from densecap3d.text.vocabulary import PAD
from densecap3d.training.module import CaptioningModule


@dataclass(frozen=True)
class BoxNoise:
    """A detector's mistakes, made on purpose in training. Each scene gets from none to all of this.

    Args:
        jitter: The standard deviation of each face of a box, as a share of the box's size.
        drop: The chance that a box is missing from the surroundings of the others.
        relabel: The chance that a box gets the class of a random one of its scene.
    """

    jitter: float = 0.15
    drop: float = 0.3
    relabel: float = 0.05

    def __post_init__(self) -> None:
        require_shares(self, "jitter", "drop", "relabel")

    def __call__(self, boxes: Boxes) -> Boxes:
        """(B, K) true boxes as a detector might have found them."""
        center, size, label, mask = boxes
        strength = torch.rand_like(center[:, :1, 0])  # (B, 1)
        low, high = (self.jitter * strength[..., None] * torch.randn_like(size) for _ in range(2))
        dropped, relabelled = (
            torch.rand_like(center[..., 0]) < chance * strength for chance in (self.drop, self.relabel)
        )
        others = (torch.rand_like(center[..., 0]) * mask).argsort(1, descending=True)
        return Boxes(
            center + size * (low + high) / 2,
            size * (high - low).exp(),
            label.gather(1, others).where(relabelled, label),
            mask & ~dropped,
        )


class BoxCaptionerModule(CaptioningModule):
    """Captions boxes that it is given. It trains on the true ones, and is validated on them by default.

    Args:
        network: The network's shape.
        noise: What is done to the true boxes in training.
        decoding: How it writes captions unless asked otherwise.

    Example:
        >>> module = BoxCaptionerModule(BoxCaptionerConfig(neighbors=24), BoxNoise(drop=0.5), points=8192)
    """

    def __init__(
        self,
        network: BoxCaptionerConfig = BoxCaptionerConfig(),
        noise: BoxNoise = BoxNoise(),
        decoding: DecodingName | None = "consensus",
        **kwargs: Any,
    ) -> None:
        super().__init__(decoding=decoding, **kwargs)
        self.config, self.noise = network, noise
        if self.detection_loss:
            raise InputError("the box captioner takes no detection_loss: it is given its boxes")

    def setup(self, stage: str) -> None:
        for name, phase in self.trainer.schedule.active.items() if stage == "fit" else ():
            if not phase.reads_captions:
                raise InputError(f"the box captioner has no detector to train: set the epochs of {name} to 0")

    def detect(self, batch: Batch, for_loss: bool) -> BoxOutput:
        boxes = Boxes(batch.center, batch.size, batch.label, batch.box_mask)
        noisy = self.noise(boxes) if self.training else boxes
        # A dropped box is still described, so it keeps its colours and only the others do not see it.
        given = as_detections(noisy._replace(mask=boxes.mask), len(self.classes))
        return self.network.detector(batch.points, replace(given, foreground=noisy.mask))

    def detection_losses(self, found: BoxOutput, batch: Batch) -> tuple[Terms, Tensor]:
        """No terms, and each box slot matched to itself."""
        slots = torch.arange(batch.box_mask.shape[1], device=batch.box_mask.device)
        return {}, slots.where(batch.box_mask, -1)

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
