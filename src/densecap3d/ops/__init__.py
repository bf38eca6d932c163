"""Point and box operations, and all that differs between a CPU and a GPU."""

from densecap3d.ops.boxes import bounds, box_giou, box_iou
from densecap3d.ops.indexing import batched_gather, index_flat, index_scenes
from densecap3d.ops.points import ball_query, farthest_point_sample, group, squared_distances
from densecap3d.ops.precision import full_precision
from densecap3d.ops.suppression import suppress

__all__ = [
    "ball_query",
    "batched_gather",
    "bounds",
    "box_giou",
    "box_iou",
    "farthest_point_sample",
    "full_precision",
    "group",
    "index_flat",
    "index_scenes",
    "squared_distances",
    "suppress",
]
