"""Which classes a run detects, and an object's label among them."""

from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np

from densecap3d.data.report import OTHER_CLASSES, UNKNOWN_CLASSES, Problems
from densecap3d.data.request import Request
from densecap3d.data.source import Source
from densecap3d.structures.classes import CLASSES, OTHERS, SCANNET200
from densecap3d.structures.errors import InputError
from densecap3d.structures.names import composed
from densecap3d.structures.scan import Objects


def parse_classes(setting: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """The names that the `classes` setting stands for."""
    if setting is None:
        return None
    if setting == "scannet200":
        return SCANNET200
    if isinstance(setting, str) or not are_classes(setting):
        raise InputError(f'data.classes must be "scannet200" or a list of different names, not {setting!r}')
    return tuple(setting)


def are_classes(names: Sequence[str]) -> bool:
    """Whether there are some names, and no two are the same."""
    return all(isinstance(name, str) and name for name in names) and 0 < len(names) == len(set(names))


def check_classes(source: Source, request: Request, problems: Problems) -> None:
    """Check that the source's objects can be labelled by the classes asked for."""
    listed, trained = request.classes, request.trained_classes
    own, classes = source.classes, request.chosen_classes(source)
    if request.splits == {"predict"} and trained:  # which reads no label
        return
    if listed and trained and set(listed) != set(trained):
        for one, other, who in (
            (listed, trained, "--data.classes has"),
            (trained, listed, "the weights have"),
        ):
            if extra := [name for name in one if name not in other]:
                problems.add(OTHER_CLASSES, f"only {who} {_some(extra)}")
    elif listed and listed != SCANNET200:  # a list may leave objects out
        for name in () if trained else listed:
            if composed(name) not in map(composed, (*own, OTHERS)):
                alike = get_close_matches(name, own, 1)
                hint = f"did you mean {alike[0]!r}?" if alike else f"the data has {_some(own)}"
                problems.add(UNKNOWN_CLASSES, f"{name!r}: {hint}")
    elif classes == SCANNET200 and tuple(own) == CLASSES:
        problems.add(OTHER_CLASSES, "ScanNet200 needs ScanNet's raw scans, since arrays hold only NYU40 ids")
    elif extra := [name for name in own if composed(name) not in map(composed, classes)]:
        who = "the weights lack" if trained else "ScanNet200 lacks"
        problems.add(OTHER_CLASSES, f"{who} {_some(extra)}, having {_some(classes)}")


def relabel(objects: Objects, own: Sequence[str], classes: Sequence[str]) -> tuple[Objects, list[int]]:
    """Objects labelled by `classes` instead of `own`, and the ids of those that have no class there."""
    index = {composed(name): number for number, name in enumerate(classes)}
    new_labels = np.array([index.get(composed(name), index.get(OTHERS, -1)) for name in own], np.int64)
    label = new_labels[objects.label]
    kept = label >= 0
    relabelled = Objects(objects.center[kept], objects.size[kept], label[kept], objects.object_id[kept])
    return relabelled, objects.object_id[~kept].tolist()


def _some(names: Sequence[str], shown: int = 20) -> str:
    return ", ".join(map(repr, names[:shown])) + (f" and {len(names) - shown} more" * (len(names) > shown))
