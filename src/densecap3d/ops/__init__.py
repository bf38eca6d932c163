"""Point and box operations."""

from densecap3d.ops.boxes import bounds, box_giou, box_iou
from densecap3d.ops.points import ball_query, farthest_point_sample, group
from densecap3d.ops.suppression import suppress

__all__ = ["ball_query", "bounds", "box_giou", "box_iou", "farthest_point_sample", "group", "suppress"]
