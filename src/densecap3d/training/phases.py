"""The settings of one training phase."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

from torch.optim import Optimizer

from densecap3d.data.transforms import Augmentation
from densecap3d.structures.errors import InputError, require_rates

OptimizerChoice = Literal["adam", "muon"] | Callable[[Iterable], Optimizer]

WARMUP_START = 1e-6
OBJECTIVES = {"detect": ("detection",), "scst": ("scst",)}
"""A phase's objectives by its name. Any other phase has `detection` and `caption`."""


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
        detector_lr: A constant rate for the detector's trained layers; null to treat them like the rest.
        frozen: Name patterns, such as `detector` or `*.norm*`, of what stays as it is, in evaluation mode.
            By default nothing, but for the detector and the context in a phase of SCST alone.
        augmentation: What is done to each training scene.
        captions: Per visit of a scene: one caption for each described object, all its captions, or this many.
        hold: The share of the phase that passes before the cosine decay starts.
        objectives: What it trains on: `detection`, `caption`, `scst`, or the model's own `objectives`.
        keep: The score that chooses its best weights: by default cider@0.5, or map@0.5 without captions.
        optimizer: By default the schedule's.
    """

    epochs: int = 0
    batch_size: int = 8
    lr: float = 1e-4
    final_lr: float | None = None
    drops: tuple[float, ...] = ()
    warmup_epochs: float = 0.0
    detector_lr: float | None = None
    frozen: tuple[str, ...] | None = None
    augmentation: Augmentation = Augmentation()
    captions: int | Literal["per_object", "all"] = "per_object"
    hold: float = 0.0
    objectives: tuple[str, ...] | None = None
    keep: str | None = None
    optimizer: OptimizerChoice | None = None

    def __post_init__(self) -> None:
        numbers = self.epochs, self.lr, self.final_lr or 0, self.detector_lr or 0, self.warmup_epochs
        if not all(0 <= number < math.inf for number in numbers):
            raise InputError("a phase's epochs and learning rates cannot be negative, and must be finite")
        if not all(0 <= drop <= 1 for drop in self.drops):
            raise InputError(f"a phase's drops are shares of it, from 0 to 1, not {self.drops}")
        if self.objectives is not None and not self.objectives:
            raise InputError("a phase needs one objective or more; to skip it, set its epochs to 0")
        if self.batch_size < 1 or (isinstance(self.captions, int) and self.captions < 1):
            raise InputError("a phase's batch_size and captions must be 1 or more")
        require_rates(self, "hold")

    def named(self, name: str) -> Self:
        """This phase with the defaults that go with its name."""
        objectives = tuple(self.objectives or OBJECTIVES.get(name, ("detection", "caption")))
        frozen = ("detector", "context") if objectives == ("scst",) else ()
        phase = replace(
            self, objectives=objectives, frozen=frozen if self.frozen is None else tuple(self.frozen)
        )
        return replace(phase, keep=self.keep or ("cider@0.5" if phase.reads_captions else "map@0.5"))

    @property
    def reads_captions(self) -> bool:
        """Whether it trains on the described scans with their captions, or else on all scans."""
        objectives = set(self.objectives or ())
        return bool(objectives & {"caption", "scst"}) or "detection" not in objectives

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
