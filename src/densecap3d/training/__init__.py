"""LightningModules, and the callbacks that schedule, reward and evaluate them."""

# A checkpoint finds its model among those that are imported.
from densecap3d.training.bica import BiCAModule
from densecap3d.training.module import CaptioningModule
from densecap3d.training.spacap3d import SpaCap3DModule

__all__ = ["BiCAModule", "CaptioningModule", "SpaCap3DModule"]
