"""LightningModules, and the trainer whose callbacks schedule, evaluate and record them."""

from densecap3d.training.boxes import BoxCaptionerModule
from densecap3d.training.module import CaptioningModule
from densecap3d.training.papers import BiCAModule, SpaCap3DModule, Vote2CapPPModule

__all__ = ["BiCAModule", "BoxCaptionerModule", "CaptioningModule", "SpaCap3DModule", "Vote2CapPPModule"]
