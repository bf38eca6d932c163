"""What a model finds in a scene."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from densecap3d.structures.scan import Scan


@dataclass(frozen=True)
class Detections:
    """A network's P axis-aligned proposals for each of B scenes, in float32."""

    center: Tensor  # (B, P, 3)
    size: Tensor  # (B, P, 3)
    objectness: Tensor  # (B, P)
    class_prob: Tensor  # (B, P, classes)
    foreground: Tensor  # (B, P) bool, the network's own test that a proposal is an object
    query_xyz: Tensor  # (B, P, 3) the position that each proposal grew from


@dataclass  # not frozen, as Lightning's `predict` assigns to its fields
class Proposals:
    """The P proposals of one scene after non-maximum suppression, on the CPU."""

    center: Tensor  # (P, 3)
    size: Tensor  # (P, 3)
    objectness: Tensor  # (P,)
    class_prob: Tensor  # (P, classes)
    query_xyz: Tensor  # (P, 3)
    ranked: Tensor  # (P,) bool: holds points, survives NMS, objectness above 0.05. These count for mAP
    kept: Tensor  # (P,) bool: ranked and foreground. These are the objects
    captions: list[str] = field(default_factory=list)  # per kept proposal, without `sos` and `eos`; or none


@dataclass(frozen=True)
class DescribedObject:
    """One object in the frame and units of the file it was found in."""

    label: str
    score: float
    center: tuple[float, float, float]
    size: tuple[float, float, float]  # along the file's x, y and z axes, before the box is turned by yaw
    yaw: float  # radians, right-handed about the file's up axis
    caption: str | None  # None from a detector without a caption head


@dataclass(frozen=True, eq=False)
class Description(Sequence[DescribedObject]):
    """A scan and the objects found in it, best first. It is also a sequence of those objects."""

    scan: Scan = field(repr=False)
    objects: list[DescribedObject]
    up: np.ndarray  # (3,) the file's up axis
    scale: float = 1.0  # metres per unit of the file

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, index: Any) -> Any:
        return self.objects[index]
