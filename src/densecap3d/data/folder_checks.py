"""Mistakes that show only when a folder's label files are seen together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from hashlib import file_digest
from pathlib import Path
from unicodedata import normalize

from xxhash import xxh3_128

from densecap3d.data.report import SHOWN
from densecap3d.formats.labels import Labels

Split = Mapping[str, Labels]
"""The labels of a split's scans, by name."""


def check_spellings(files: Iterable[Labels]) -> Iterator[str]:
    """A message for each two labels that differ only in case, or in the width of their letters."""
    where = _first_files(files)
    spellings: dict[str, str] = {}
    for label in sorted(where):
        other = spellings.setdefault(normalize("NFKC", label).casefold(), label)
        if other != label:
            yield f"{where[other]}: the label {other!r} is also spelt {label!r}; choose one"


def warnings(train: Split, val: Split, scans: Mapping[str, Sequence[Path]]) -> list[str]:
    """What would distort training or its scores, but may be meant. `scans` has the files of each name."""
    files = [*train.values(), *val.values()]
    notes = [note for labels in files for note in labels.notes]
    kinds = notes, list(_unlearnt_labels(train, val)), list(_copies(train, val, scans)), list(_turned(files))
    lines = []
    for kind in kinds:
        lines += kind[:SHOWN]
        if len(kind) > SHOWN:
            lines.append(f"... and {len(kind) - SHOWN:,} more of that kind")
    return lines


def _first_files(files: Iterable[Labels]) -> dict[str, Path]:
    """The first file that has each label."""
    where: dict[str, Path] = {}
    for labels in files:
        for one in labels.objects:
            where.setdefault(one.label, labels.path)
    return where


def _unlearnt_labels(train: Split, val: Split) -> Iterator[str]:
    learnt = _first_files(train.values())
    if not learnt:  # a folder only to score on
        return
    for label, path in _first_files(val.values()).items():
        if label not in learnt:
            alike = get_close_matches(label, learnt, 1)
            hint = f". Did you mean {alike[0]!r}?" if alike else ""
            yield f"{path}: no training scan has the label {label!r}, so it cannot be learnt here{hint}"


def _copies(train: Split, val: Split, scans: Mapping[str, Sequence[Path]]) -> Iterator[str]:
    """Validation scans that have the very file, or the very boxes, of a training scan."""
    files = {name: [path for path in scans.get(name, ()) if path.is_file()] for name in (*train, *val)}
    train_sizes, val_sizes = (
        {path.stat().st_size for name in split for path in files[name]} for split in (train, val)
    )

    def marks(name: str, labels: Labels) -> Iterator[bytes]:
        if labels.objects:
            yield b"".join(sorted(one.center.tobytes() + one.size.tobytes() for one in labels.objects))
        for path in files[name]:
            if path.stat().st_size in train_sizes & val_sizes:  # so that few files are read
                with path.open("rb") as file:
                    yield file_digest(file, xxh3_128).digest()  # type: ignore[arg-type]

    originals = {mark: name for name, labels in train.items() for mark in marks(name, labels)}
    for name, labels in val.items():
        original = next((originals[mark] for mark in marks(name, labels) if mark in originals), name)
        if original != name:
            yield f"The validation scan {name} is a copy of the training scan {original}"


def _turned(files: Sequence[Labels]) -> Iterator[str]:
    counts = {labels.path: labels.turned for labels in files}
    if any(counts.values()):
        total = sum(len(labels.objects) for labels in files)
        yield (
            f"{sum(counts.values()):,} of {total:,} boxes are turned against their room, and grow into the "
            f"axis-aligned boxes around them. Most are in {max(counts, key=counts.__getitem__)}"
        )
