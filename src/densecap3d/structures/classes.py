"""The 18 object classes of the ScanRefer benchmark."""

import numpy as np

NYU40_IDS = {
    "cabinet": 3,
    "bed": 4,
    "chair": 5,
    "sofa": 6,
    "table": 7,
    "door": 8,
    "window": 9,
    "bookshelf": 10,
    "picture": 11,
    "counter": 12,
    "desk": 14,
    "curtain": 16,
    "refrigerator": 24,
    "shower curtain": 28,
    "toilet": 33,
    "sink": 34,
    "bathtub": 36,
}
CLASSES = (*NYU40_IDS, "others")

CLASS_OF_NYU40 = np.full(41, CLASSES.index("others"))
"""The class index of each NYU40 id; -1 for unannotated, wall, floor and ceiling, which get no box."""
CLASS_OF_NYU40[list(NYU40_IDS.values())] = np.arange(len(NYU40_IDS))
CLASS_OF_NYU40[[0, 1, 2, 22]] = -1
