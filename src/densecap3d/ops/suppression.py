"""Non-maximum suppression: from a network's proposals to the objects of a scene."""

import torch
from torch import Tensor

from densecap3d.ops.backends import coordinates, select, uncompiled
from densecap3d.ops.boxes import bounds, box_iou
from densecap3d.structures.detections import Detections
from densecap3d.structures.errors import InputError

MIN_POINTS = 5
MAX_IOU = 0.25
MIN_OBJECTNESS = 0.05


@uncompiled
def suppress(detections: Detections, xyz: Tensor) -> tuple[Tensor, Tensor]:
    """The (B, P) masks `ranked` and `kept` of `Proposals`, given the (B, N, 3) points the network saw.

    Boxes are dropped if they are not finite or hold too few points (where none holds enough, the best
    stays), and then if they overlap a better survivor of their class. The lower row wins a tie.
    """
    if len(xyz) != len(detections.center):
        raise InputError(f"there are points for {len(xyz)} scenes but boxes for {len(detections.center)}")
    backend, device = select(xyz.device)
    center, size = coordinates(detections.center, device), coordinates(detections.size, device)
    objectness, class_prob = detections.objectness.to(center), detections.class_prob.to(center)
    finite = torch.cat([center, size, objectness[..., None], class_prob], -1).isfinite().all(-1)

    order = objectness.where(finite, -torch.inf).argsort(dim=1, descending=True, stable=True)
    center, size = (values.gather(1, order[..., None].expand(-1, -1, 3)) for values in (center, size))
    finite, label = finite.gather(1, order), class_prob.argmax(-1).gather(1, order)

    alive = finite & backend.holds_points(coordinates(xyz, device), *bounds(center, size), MIN_POINTS)
    alive[:, 0] |= finite[:, 0] & ~alive.any(1)
    iou = box_iou(center[:, :, None], size[:, :, None], center[:, None], size[:, None])
    beats = ((iou > MAX_IOU) & (label[:, :, None] == label[:, None])).triu(1).contiguous()
    alive = torch.empty_like(alive).scatter_(1, order, backend.survivors(alive, beats))

    ranked = (alive & (objectness > MIN_OBJECTNESS)).to(xyz.device)
    return ranked, ranked & detections.foreground
