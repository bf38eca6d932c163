"""One object of a label file, and the checks that every entry of such a file gets."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats.limits import MAX_CAPTION_CHARACTERS, check_count
from densecap3d.formats.textfiles import parse_id
from densecap3d.structures.errors import InputError
from densecap3d.structures.names import composed

EXAMPLE = '{"label": "chair", "center": [1.2, 0.4, 0.45], "size": [0.5, 0.5, 0.9], "captions": ["A chair."]}'
KEYS = ("label", "center", "size", "yaw", "captions", "caption", "id", "score", "corners")
"""`corners` is the box once more, as `describe` works it out for other programs."""

_OTHER_WORDS = {
    "label": ("name", "class", "category", "type"),
    "center": ("centroid", "position", "location", "translation"),
    "size": ("dimensions", "extent", "extents", "scale"),
    "yaw": ("rotation", "rotations", "heading", "angle", "orientation", "rotation_z", "theta"),
    "captions": ("description", "descriptions", "text", "sentence", "utterance"),
    "id": ("object_id", "instance_id"),
    "up": ("up_axis",),
    "scale": ("unit", "units"),
}
"""What other tools call our keys."""


@dataclass(frozen=True, eq=False)
class LabelledObject:
    """A box in its scan's own frame and units, with all else that its file says of it."""

    label: str
    center: np.ndarray  # (3,)
    size: np.ndarray  # (3,) along the file's axes, before the turn by `yaw`
    yaw: float | None = None  # radians, right-handed about up
    captions: tuple[str, ...] | None = None  # a person's, as prose
    drafts: tuple[str, ...] = ()  # the `caption` that `describe` wrote, perhaps corrected
    id: int | None = None
    score: float | None = None
    also: dict[str, Any] = field(default_factory=dict)  # the unchecked values of the caller's own keys

    @property
    def references(self) -> tuple[str, ...]:
        """The captions to learn from. A person's replace the model's, even if the list is empty."""
        return self.drafts if self.captions is None else self.captions


def parse_object(where: str, entry: Any, also: Collection[str] = ()) -> LabelledObject:
    """Check one entry of `objects`.

    Args:
        where: Its place, for messages.
        entry: Its JSON value.
        also: Further keys that the caller reads.
    """
    fields = known_fields(where, entry, (*KEYS, *also))
    label = parse_label(where, fields.get("label"))
    center = numbers(where, "center", fields.get("center"), (3,))
    size = numbers(where, "size", fields.get("size"), (3,))
    if (size < 0).any():
        raise InputError(f"{where}: its size is negative")
    yaw = optional_number(where, fields, "yaw")
    if yaw is not None and abs(yaw) > math.tau:
        raise InputError(f"{where}: yaw is in radians, so it cannot be {yaw:g}")
    score = optional_number(where, fields, "score")
    captions = _texts(where, fields.get("captions"))
    drafts = _texts(where, fields.get("caption"))
    if score is None and drafts is not None:  # no model wrote this object, so its `caption` is a person's
        captions, drafts = (*drafts, *(captions or ())), None
    object_id = None if fields.get("id") is None else parse_id(fields["id"], where, "id")
    own = {key: fields[key] for key in also if key in fields}
    return LabelledObject(label, center, size, yaw, captions, drafts or (), object_id, score, own)


def known_fields(where: Path | str, entry: Any, keys: Collection[str]) -> dict[str, Any]:
    """A JSON object with its keys in lower case. Any but `keys` is refused, unless it starts with "_"."""
    if not isinstance(entry, dict):
        raise InputError(f"{where}: expected keys and values in braces, as in {EXAMPLE}")
    fields: dict[str, Any] = {}
    for written, value in entry.items():
        key = written.strip().lower()
        if key in fields:
            raise InputError(f"{where}: has the key {key!r} twice")
        if key in keys:
            fields[key] = value
        elif not key.startswith("_"):
            raise InputError(f"{where}: the key {written!r:.60} is not read. {_key_advice(key, keys)}")
    return fields


def parse_label(where: str, label: Any) -> str:
    """A class's name, with single spaces and in one Unicode form."""
    if not isinstance(label, str) or not label.strip():
        raise InputError(f"{where}: expected a label, as in {EXAMPLE}")
    label = composed(" ".join(label.split()))
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", label):
        raise InputError(f"{where}: the label {label!r:.60} holds a control character")
    return label


def numbers(where: Path | str, key: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The value of a key as finite numbers of this shape."""
    try:
        array = np.array(value, float)
        if array.shape == shape and np.isfinite(array).all():
            return array
    except (ValueError, TypeError, OverflowError):
        pass
    expected = f"{' x '.join(map(str, shape))} numbers" if shape else "a number"
    raise InputError(f"{where}: {key} must be {expected}, not {value!r:.60}")


def optional_number(where: Path | str, fields: dict[str, Any], key: str) -> float | None:
    """The finite number under a key, or None if the key is absent or null."""
    return None if fields.get(key) is None else float(numbers(where, key, fields[key], ()))


def _texts(where: str, given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    texts = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{where}: each caption must be one text in quotes")
    check_count(where, max(map(len, texts), default=0), MAX_CAPTION_CHARACTERS, "characters in a caption")
    return tuple(text for text in texts if text.strip())


def _key_advice(key: str, keys: Collection[str]) -> str:
    meant = [ours for ours in keys if key in _OTHER_WORDS.get(ours, ())] or get_close_matches(key, keys, 1)
    if not meant:
        return f'The keys are {", ".join(keys)}. To keep a note of your own, start its key with "_"'
    unit = ", in radians about the up axis" if meant[0] == "yaw" else ""
    return f'The key that is read is "{meant[0]}"{unit}'
