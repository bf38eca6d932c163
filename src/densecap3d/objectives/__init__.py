"""What a phase trains on: a network's outputs and a batch to named, weighted terms."""

from densecap3d.objectives.base import DetectionLoss, Objective, Outputs, Targets, Terms
from densecap3d.objectives.detection import BiCALoss, SetLoss, SpaCap3DLoss, VoteNetLoss
from densecap3d.objectives.distillation import ConsensusDistillation
from densecap3d.objectives.scst import SelfCritical

__all__ = [
    "BiCALoss",
    "ConsensusDistillation",
    "DetectionLoss",
    "Objective",
    "Outputs",
    "SelfCritical",
    "SetLoss",
    "SpaCap3DLoss",
    "Targets",
    "Terms",
    "VoteNetLoss",
]
