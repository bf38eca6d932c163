"""The papers' 2D input: 128 image features for each point, from posed RGB-D frames."""

from densecap3d.multiview.export import write_features
from densecap3d.multiview.features import scan_features

__all__ = ["scan_features", "write_features"]
