"""A batch of scenes as the training and evaluation steps receive it."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

from torch import Tensor

from densecap3d.structures.detections import Proposals
from densecap3d.structures.scan import ObjectKey


class Groups(NamedTuple):
    """The outcome of a `Grouping`, as rows of the input points."""

    centers: Tensor  # (B, M) in sampling order
    neighbors: Tensor  # (B, M, S) padded with each ball's first point


class Boxes(NamedTuple):
    """K slots for the boxes of each of B scenes."""

    center: Tensor  # (B, K, 3)
    size: Tensor  # (B, K, 3)
    label: Tensor  # (B, K)
    mask: Tensor  # (B, K) bool, false for padding
    neighbor: Tensor | None = None  # (B, K) bool, whether others may be described by it; by default `mask`
    color: Tensor | None = None  # (B, K, 3) on the scale of a point's colour channels
    features: Tensor | None = None  # (B, K, F)


@dataclass
class GivenProposals(Proposals):
    """One scene's boxes with what else their file says. The last three fields are those of `Boxes`."""

    neighbor: Tensor | None = None  # (P,)
    color: Tensor | None = None  # (P, 3)
    features: Tensor | None = None  # (P, F)


@dataclass
class Batch:
    """B scenes of N points, K >= 1 box slots each, and C >= 0 captions in all. Indices are int64."""

    scene_ids: list[str]
    draws: list[int]  # per scene, the epoch or the evaluation seed that chose its points
    points: Tensor  # (B, N, channels)
    groups: Groups | None
    point_box: Tensor  # (B, N) the slot of each point's object, cropped out or not; -1 if it has none

    center: Tensor  # (B, K, 3)
    size: Tensor  # (B, K, 3)
    label: Tensor  # (B, K)
    box_mask: Tensor  # (B, K) bool, false for padding and for boxes that the crop removed
    rest_center: Tensor  # (B, K, 3) before augmentation
    rest_size: Tensor  # (B, K, 3) before augmentation
    turn: Tensor  # (B, 3, 3) the mirrorings and quarter turns as a signed permutation: p' = turn @ p

    caption_words: Tensor  # (C, T) word ids without `sos` and `eos`, padded with PAD
    caption_scene: Tensor  # (C,) the row of the scene
    caption_box: Tensor  # (C,) the slot of the object, which the crop has always kept
    caption_mask: Tensor  # (C,) bool, false for padding, which comes last
    caption_keys: list[ObjectKey]  # of the captions that are no padding

    given: list[Proposals] | None = None  # in an evaluation, boxes to caption in place of the detector's
    box_color: Tensor | None = None  # (B, K, 3) as in `Boxes`, for scans that are only boxes; N is then 0
    box_features: Tensor | None = None  # (B, K, F) the same

    @property
    def boxes(self) -> Boxes:
        """The true boxes."""
        details = {"color": self.box_color, "features": self.box_features}
        return Boxes(self.center, self.size, self.label, self.box_mask, **details)

    def pin_memory(self) -> Self:
        """Called by the DataLoader, so that the copy to a GPU overlaps with the step before."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        pinned = {name: value.pin_memory() for name, value in values.items() if isinstance(value, Tensor)}
        groups = self.groups and Groups(*(index.pin_memory() for index in self.groups))
        return replace(self, groups=groups, **pinned)  # type: ignore[arg-type]
