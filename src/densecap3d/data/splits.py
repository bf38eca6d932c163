"""Which of a source's scans and captions are for training, validation and prediction."""

import logging
import sys
from collections.abc import Collection, Mapping

from densecap3d.data.report import BOTH_SPLITS, BROKEN, EMPTY, Problems
from densecap3d.data.request import Request
from densecap3d.data.source import LABELLED, Caption, Source, SourceSplit, blame
from densecap3d.formats.limits import MAX_CAPTION_CHARACTERS, MAX_CAPTION_TOKENS, check_count
from densecap3d.formats.textfiles import parse_id
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import References
from densecap3d.text.tokenize import tokenize

log = logging.getLogger(__name__)


class Splits:
    """Gathers what a request needs of a source's splits. Faults go to `problems`."""

    def __init__(self, source: Source, request: Request, problems: Problems) -> None:
        self.source, self.request, self.problems = source, request, problems
        self.origins: dict[str, SourceSplit] = {}
        self.scans: dict[str, set[str]] = {split: set() for split in (*LABELLED, "test")}
        self.references: dict[str, References] = {split: {} for split in self.scans}
        with problems.catch(BROKEN), blame("the test split"):
            self.origins = request.origins(source)
            if "test" in self.origins.values():
                self.scans["test"] = set(map(str, source.scene_ids("test")))
        if set(LABELLED) & set(self.origins.values()):
            for split in LABELLED:  # both, to see whether they overlap
                with problems.catch(BROKEN), blame(f"the {split} split"):
                    self._gather(split)
        for name in sorted(self.scans["train"] & self.scans["val"]):
            places = (source.listed_in(split, name) for split in LABELLED)
            problems.add(BOTH_SPLITS, f"{name}: in {' and '.join(places)}")

    @property
    def wanted(self) -> list[str]:
        """The scans of the requested splits, sorted."""
        return sorted({name for origin in self.origins.values() for name in self.scans[origin]})

    @property
    def labelled(self) -> set[str]:
        """Those of them that must have labels."""
        return {name for origin in self.origins.values() if origin != "test" for name in self.scans[origin]}

    def drop_captions(self, objects: Mapping[str, Collection[int]]) -> int:
        """Leave out the captions of some object ids of each scan. Gives their number."""
        keys = [(name, object_id) for name, ids in objects.items() for object_id in ids]
        return sum(len(captions.pop(key, ())) for captions in self.references.values() for key in keys)

    def check_filled(self) -> None:
        """A requested split needs scans and, if asked for, captions. Training can do without validation."""
        for split, origin in self.origins.items():
            lacking = "scans" if not self.scans[origin] else None
            if self.request.described and origin != "test" and not self.references[origin]:
                lacking = "captions"
            if lacking and split == "val" and "train" in self.origins:
                log.warning("The validation split has no %s, so it will not be scored", lacking)
            elif lacking:
                self.problems.add(EMPTY, f"no {lacking} in the {origin} split")
            elif split == "predict":
                log.info("Predicting on the %s split", origin)

    def _gather(self, split: SourceSplit) -> None:
        if self.request.undescribed or not self.request.described:
            self.scans[split] = set(map(str, self.source.scene_ids(split)))
        if self.request.described:
            for caption in self.source.captions(split):
                self._add(split, caption)

    def _add(self, split: SourceSplit, caption: Caption) -> None:
        name, object_id, words = caption
        if type(object_id) is not int:
            object_id = parse_id(object_id, name, "the id of a described object")
        if isinstance(words, str):
            check_count(name, len(words), MAX_CAPTION_CHARACTERS, "characters in a caption")
            if not (words := [sys.intern(word) for word in tokenize(words)]):
                raise InputError(f"{name}, object {object_id}: a caption is empty")
        check_count(name, len(words), MAX_CAPTION_TOKENS, "tokens in a caption")
        self.scans[split].add(str(name))
        self.references[split].setdefault((str(name), object_id), []).append(tuple(words))
