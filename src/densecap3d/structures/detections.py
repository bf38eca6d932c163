"""What a model finds in a scene."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from densecap3d.structures.prose import sentence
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
    size: tuple[float, float, float]  # along the file's x, y and z axes, before the box is tilted and turned
    yaw: float  # radians, right-handed about up
    caption: str | None  # tokens with spaces between them; None from a detector without a caption head
    corners: tuple[tuple[float, ...], ...] = ()  # (8, 3); bits 4, 2 and 1 of a row: high along each of `axes`
    captions: tuple[str, ...] | None = None  # those that a person gave with the box
    id: int | None = None  # if one was given with the box

    @property
    def sentence(self) -> str | None:
        """The caption as people write it, such as "This is a brown chair."."""
        return None if self.caption is None else sentence(self.caption)


@dataclass(frozen=True, eq=False)
class Description(Sequence[DescribedObject]):
    """A scan and the objects found in it, best first. It is also a sequence of those objects."""

    scan: Scan = field(repr=False)
    objects: list[DescribedObject]
    up: np.ndarray  # (3,) the unit vector that points up in the file's frame
    scale: float = 1.0  # metres per unit of the file
    axes: np.ndarray | None = None  # (3, 3) the model's x, y and z as rows of unit vectors in that frame
    frame: Literal["file", "scannet-aligned"] = "file"  # the frame of `scan` and of the objects
    assumed: str = ""  # what was worked out and not stated, such as "y is up, lengths are in feet"
    notes: tuple[str, ...] = ()  # what a reader must know before trusting it
    hidden: int = 0  # how many more boxes were found, with scores too low to show

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, index: Any) -> Any:
        return self.objects[index]
