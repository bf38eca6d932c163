"""The settings of one training phase."""

import math
from dataclasses import dataclass
from typing import Literal

from densecap3d.data.transforms import Augmentation
from densecap3d.structures.errors import InputError, require_rates

WARMUP_START = 1e-6


@dataclass(frozen=True)
class Phase:
    """One stretch of training with its own data and optimiser.

    Args:
        epochs: Passes over the training scenes; 0 skips the phase.
        batch_size: Scenes per step on each device.
        lr: The peak learning rate.
        final_lr: Where a cosine decay ends; null for no such decay.
        drops: The shares of the phase after which the rate falls tenfold.
        warmup_epochs: Epochs of linear rise from 1e-6.
        detector_lr: A constant rate for the detector; null to treat it like the rest.
        frozen: Parts of the network that stay as they are, in evaluation mode.
        augmentation: What is done to each training scene.
        captions: Per visit of a scene: one caption for each described object, all its captions, or this many.
        hold: The share of the phase that passes before the cosine decay starts.
    """

    epochs: int = 0
    batch_size: int = 8
    lr: float = 1e-4
    final_lr: float | None = None
    drops: tuple[float, ...] = ()
    warmup_epochs: float = 0.0
    detector_lr: float | None = None
    frozen: tuple[str, ...] = ()
    augmentation: Augmentation = Augmentation()
    captions: int | Literal["per_object", "all"] = "per_object"
    hold: float = 0.0

    def __post_init__(self) -> None:
        if min(self.epochs, self.lr, self.final_lr or 0, self.detector_lr or 0, self.warmup_epochs) < 0:
            raise InputError("a phase's epochs and learning rates cannot be negative")
        if self.batch_size < 1 or (isinstance(self.captions, int) and self.captions < 1):
            raise InputError("a phase's batch_size and captions must be 1 or more")
        require_rates(self, "hold")

    def rate(self, part: str, epoch: float) -> float:
        """The learning rate of a part of the network, a fractional number of epochs into the phase."""
        if part == "detector" and self.detector_lr is not None:
            return self.detector_lr
        if epoch < self.warmup_epochs:
            return WARMUP_START + (self.lr - WARMUP_START) * epoch / self.warmup_epochs
        progress = min(epoch / max(self.epochs, 1), 1)
        decay = max(progress - self.hold, 0) / (1 - self.hold)
        final = self.lr if self.final_lr is None else self.final_lr
        cosine = final + (self.lr - final) * (1 + math.cos(math.pi * decay)) / 2
        return cosine * 0.1 ** sum(progress >= drop for drop in self.drops)
