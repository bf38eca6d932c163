"""The contract of a data set."""

import inspect
import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple
from uuid import uuid4

from xxhash import xxh3_128_hexdigest

from densecap3d.data.report import MISSING_FILES, Problems
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import ObjectKey, Scan

SourceSplit = Literal["train", "val", "test"]
LABELLED: tuple[SourceSplit, ...] = ("train", "val")

Caption = tuple[str, int, str | Sequence[str]]
"""A scene id, an object id, and what is said of that object: prose, or its tokens."""


class Recipe(NamedTuple):
    """All besides its files that decides what a source makes of a scan, as values that JSON can hold."""

    reader: object
    settings: object


class Source(ABC):
    """A data set's classes, splits, scans and captions. The cache and the checks come with it.

    A subclass sets `classes`, writes `scene_ids`, `files` and `read`, and `captions` if it has any. A scan is
    read again when one of its files, an attribute of the source, or the file that defines its class changes.

    Example:
        >>> data = ScanDataModule(source=MyRooms("rooms"))
    """

    classes: Sequence[str]
    """The names that `Objects.label` indexes."""

    estimates_normals: ClassVar[bool] = True
    """Whether a scan gets estimated normals if it has none that face the room."""

    keyed_by_files: ClassVar[bool] = False
    """Whether shards are named after files and recipe, which saves reading a scan that was only moved."""

    @abstractmethod
    def scene_ids(self, split: SourceSplit) -> Iterable[str]:
        """The scans of "train", "val" or "test". Test scans need no labels, and there may be none."""

    @abstractmethod
    def files(self, scene_id: str) -> Iterable[Path | str]:
        """Every file that `read` depends on."""

    @abstractmethod
    def read(self, scene_id: str) -> Scan:
        """A scan with its `objects`, in metres, with z up and the middle of the floor at the origin.

        Without `point_object_id`, each point belongs to the smallest box that holds it.
        """

    def captions(self, split: SourceSplit) -> Iterable[Caption]:
        """The scene id, object id and text of each caption of "train" or "val"."""
        return ()

    def object_names(self, split: SourceSplit) -> dict[ObjectKey, str]:
        """What the described objects of "train" or "val" are called, if that says more than their classes."""
        return {}

    def listed_in(self, split: SourceSplit, scene_id: str) -> str:
        """What puts a scan in its split, for a message."""
        return f"the {split} split"

    def present(self, scene_ids: Sequence[str], labelled: Collection[str], problems: Problems) -> list[str]:
        """Those of the scans whose files are there. What the others lack goes to `problems`."""
        found = []
        for name in scene_ids:
            with problems.catch(MISSING_FILES), blame(name):
                missing = [str(path) for path in self.files(name) if not Path(path).exists()]
                problems.add(MISSING_FILES, *missing)
                found += [] if missing else [name]
        return found

    def recipes(self, scene_ids: Sequence[str]) -> list[Recipe]:
        """Each scan's recipe: the code of this class and its bases, and this source's attributes."""
        kinds = [kind for kind in type(self).__mro__ if issubclass(kind, Source)]
        try:
            code = xxh3_128_hexdigest(b"".join(Path(inspect.getfile(kind)).read_bytes() for kind in kinds))
        except (OSError, TypeError):  # defined in a notebook, where it may have changed
            code = uuid4().hex
        state = xxh3_128_hexdigest(ascii(self.__getstate__()).encode())
        return [Recipe([type(self).__qualname__, code], state)] * len(scene_ids)


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Turn whatever a source raises into an `InputError` that says what it was doing, and in which line."""
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent), None)
        line = line or frames[-1]
        raise InputError(
            f"{subject}: {type(error).__name__}: {error} ({line.filename}, line {line.lineno})"
        ) from error
