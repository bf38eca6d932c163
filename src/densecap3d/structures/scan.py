"""A scan, its objects and what people said about them. Lengths are metres and z is up."""

from dataclasses import dataclass

import numpy as np

FLOOR_QUANTILE = 0.0099
"""The share of a scan's points that lie under its floor."""

ObjectKey = tuple[str, int]
"""Scene id and object id."""

References = dict[ObjectKey, list[tuple[str, ...]]]
"""The tokens of every caption of each described object, uncut and without `sos` and `eos`."""


@dataclass(frozen=True)
class Objects:
    """The K true axis-aligned boxes of a scan."""

    center: np.ndarray  # (K, 3)
    size: np.ndarray  # (K, 3)
    label: np.ndarray  # (K,) index into the data's classes
    object_id: np.ndarray  # (K,) the id that captions use

    def __len__(self) -> int:
        return len(self.object_id)


@dataclass(frozen=True)
class Scan:
    """N points, with whatever else their file holds."""

    name: str
    xyz: np.ndarray  # (N, 3)
    rgb: np.ndarray | None = None  # (N, 3) uint8
    normals: np.ndarray | None = None  # (N, 3) unit vectors in the frame of xyz
    multiview: np.ndarray | None = None  # (N, 128)
    objects: Objects | None = None
    point_object_id: np.ndarray | None = None  # (N,) -1 if none; walls and floors have an id but no box
    up: np.ndarray | None = None  # (3,) the axis that points up, if the file's format says so
    aligned: bool = False  # whether xyz is in the model's frame already, as ScanNet's aligned scans are
    generated: bool = False  # whether `synth` wrote it
    object_names: dict[int, str] | None = None  # by object id, where the file has names besides classes


@dataclass(frozen=True, slots=True)
class Annotation:
    """One caption of one object."""

    scene_id: str
    object_id: int
    object_name: str
    tokens: tuple[str, ...]
