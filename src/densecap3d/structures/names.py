"""Which of a model's classes a person's label stands for."""

import unicodedata
from collections.abc import Sequence

_KINDS = {
    "cabinet": ("kitchen cabinet", "file cabinet", "bathroom cabinet", "bathroom vanity"),
    "bed": ("mattress",),
    "chair": ("office chair", "armchair", "sofa chair", "folded chair"),
    "sofa": ("couch",),
    "table": ("coffee table", "end table", "dining table"),
    "door": ("doorframe", "closet door", "bathroom stall door", "shower door"),
    "picture": ("poster",),
    "counter": ("kitchen counter", "bathroom counter"),
    "refrigerator": ("mini fridge",),
}
BROADER = {name: broader for broader, names in _KINDS.items() for name in names}
"""The ScanRefer class of each ScanNet200 class that has another name there, and is not among its "others"."""

_SYNONYMS = {"sofa": "couch", "fridge": "refrigerator", "painting": "picture", "bookshelves": "bookshelf"}


def composed(text: str) -> str:
    """The text in Unicode's composed form, in which letters that look the same are the same."""
    return unicodedata.normalize("NFC", text)


def class_index(label: str, classes: Sequence[str]) -> int | None:
    """The index of the class that has this name, or the same meaning, or that includes it; or None.

    Case and underscores make no difference, and a plural stands for its singular. Failing all else, the last
    word decides: a round table is a table.

    >>> class_index("Office_chair", ["table", "chair"])
    1
    """
    indices = {_plain(name): index for index, name in enumerate(classes)}
    whole = _plain(label)
    last_word = whole.rpartition(" ")[2]
    for name in (whole, whole.removesuffix("s"), last_word, last_word.removesuffix("s")):
        for meaning in (name, _SYNONYMS.get(name), BROADER.get(name)):
            if meaning in indices:
                return indices[meaning]
    return None


def _plain(name: str) -> str:
    return composed(name).casefold().replace("_", " ")
