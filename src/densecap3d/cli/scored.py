"""What a stored validation scored: its objects, and the scans that they are in."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from densecap3d.checkpoints.settings import NotImported, arguments
from densecap3d.formats.annotations import read_annotations
from densecap3d.formats.evidence import ENDING, evidence_path, read_evidence
from densecap3d.formats.layout import Layout
from densecap3d.formats.results import read_results
from densecap3d.formats.tables import one_line
from densecap3d.formats.textfiles import read_text
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features, Inputs
from densecap3d.structures.scan import ObjectKey, Scan

SLACK = 1e-3  # metres. The evidence is rounded, and a scan may be read from another kind of file
READ = ("scans", "annotations", "cache", "tokens", "classes", "source")
"""The settings of a run's data that lead to its scans."""


class Validation:
    """The evidence of the first evaluation seed, from a run's folder, a file of results, or the table."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        self.path, self.record = path, path / "results.json" if path.is_dir() else path
        self.evidence = evidence_path(self.record)
        if path.name.endswith(ENDING):
            own = path.with_name(path.name.removesuffix(ENDING) + ".json")
            self.evidence, self.record = path, own if own.exists() else path.with_name("results.json")
        results = read_results(self.record) if self.record.exists() else {}
        if not self.evidence.exists():
            raise InputError(
                f"{self.evidence} is missing. A validation with captions writes it, and so does `score --out`"
            )
        rows = list(read_evidence(self.evidence))
        self.seeds, self.protocol = len({row.seed for row in rows}), results.get("protocol")
        self.rows = {(row.scene_id, row.object_id): row for row in rows if row.seed == rows[0].seed}
        if not self.rows:
            raise InputError(f"{self.evidence}: has no objects")
        self.data, self.classes = self._data(results)
        self.annotations = results.get("annotations")  # the file of captions that `score` read

    def require_same_objects(self, other: "Validation") -> None:
        """Refuse a validation with other objects, true boxes or references."""
        for key in sorted(self.rows.keys() | other.rows.keys()):
            ours, theirs = self.rows.get(key), other.rows.get(key)
            if not (ours and theirs):
                fault = f"is only in {(self if ours else other).path}"
            elif ours.true_box and theirs.true_box and not _same_box(ours.true_box, theirs.true_box):
                fault = "has another true box"
            elif ours.references != theirs.references:
                fault = "has other references"
            else:
                continue
            raise InputError(f"{self.path} and {other.path} scored different objects: {_name(key)} {fault}")

    def _data(self, results: dict[str, Any]) -> tuple[dict[str, Any] | None, list[str] | None]:
        """A run's settings in `READ`, and its classes. One that is still training has only its config."""
        try:
            config = results.get("config")
            if not results and (path := self.record.with_name("config.yaml")).exists():
                self.record, config = path, yaml.safe_load(read_text(path))
            if config is None:
                return None, None
            classes = results.get("data", {}).get("classes")
            data = {name: value for name, value in config["data"].items() if name in READ}
            return data, classes and list(map(str, classes))
        except (AttributeError, KeyError, TypeError, yaml.YAMLError) as error:
            raise InputError(f"{self.record}: its data settings are damaged ({error!r:.200})") from None


class ScoredScans:
    """The scans of validations of the same objects. A scan that differs from their evidence is refused.

    A run's scans come through the cache, and those of `score` are read as it read them. A path that is not
    None replaces the run's. `names` has what the captions' files call the described objects.
    """

    def __init__(
        self, runs: Sequence[Validation], scans: Path | None, annotations: Path | None, cache: Path | None
    ) -> None:
        self.runs = runs
        self.described: dict[str, list[ObjectKey]] = {}
        for key in runs[0].rows:
            self.described.setdefault(key[0], []).append(key)
        if run := next((one for one in runs if one.data is not None), None):
            self._open_cache(run, scans=scans, annotations=annotations, cache=cache)
        elif scans is None:
            raise InputError(f"{runs[0].path} is not a run that names its data: give --scans")
        elif cache:
            raise InputError(f"{runs[0].path} is not a run, so it has no cache: leave out --cache")
        else:
            self._open_files(scans)
            self._read_names(annotations)

    def read(self, scene_id: str) -> Scan:
        """One scan with its true boxes."""
        if (objects := (scan := self._read(scene_id)).objects) is None:
            raise self._refusal(f"{scene_id} has no labels")
        boxes = dict(
            zip(objects.object_id.tolist(), np.c_[objects.center, objects.size].tolist(), strict=True)
        )
        for row in (run.rows[key] for run in self.runs for key in self.described[scene_id]):
            if row.true_box and not (
                row.object_id in boxes and _same_box(row.true_box, boxes[row.object_id])
            ):
                raise self._refusal(f"{_name((scene_id, row.object_id))} has another true box, or none")
        return scan

    def _open_files(self, scans: Path) -> None:
        layout, self.where, self.classes = Layout(scans), str(scans), CLASSES
        if missing := self.described.keys() - layout.scans.keys():
            raise self._refusal(f"{min(missing)} is missing")
        label_map = layout.read_label_map() if layout.raw else None
        self._read = lambda scene_id: layout.scans[scene_id].read(label_map)

    def _read_names(self, annotations: Path | None) -> None:
        """Name the objects after `annotations`, or after the file that `score` read if it is still there."""
        recorded = self.runs[0].annotations
        if annotations is None and isinstance(recorded, str) and Path(recorded).is_file():
            annotations = Path(recorded)
        notes = read_annotations(annotations) if annotations else []
        self.names = {(note.scene_id, note.object_id): note.object_name for note in notes}
        if annotations and (missing := self.runs[0].rows.keys() - self.names.keys()):
            raise InputError(f"{annotations} has no caption of {_name(min(missing))}: give --annotations")

    def _open_cache(self, run: Validation, **paths: Path | None) -> None:
        from densecap3d.data.datamodule import ScanDataModule
        from densecap3d.data.shards import FORMAT

        settings = {name: value for name, value in (run.data or {}).items() if value is not None}
        if paths["scans"]:
            settings.pop("source", None)
        try:
            settings = arguments(ScanDataModule, settings)  # which builds only classes that are imported
        except NotImported as error:
            raise InputError(f"{run.record}: {error}. Give its module with --import MODULE") from None
        except TypeError as error:
            raise InputError(f"{run.record}: its data settings are damaged ({error})") from None
        if "cache" in settings and not any(settings["cache"].expanduser().glob(f"v{FORMAT}/*.h5")):
            del settings["cache"]  # nothing is created on a file's word
        settings.update({name: path for name, path in paths.items() if path})
        data = ScanDataModule(**settings)
        data.open(Inputs(1, Features(False, False)), ["val"], undescribed=False, seed=0, classes=run.classes)
        self.where = type(data.source).__name__ if data.source else str(data.scans)
        self.classes, self._read = data.classes, data.scan
        self.names = data.object_names
        for key, row in run.rows.items():
            texts = [one_line(" ".join(tokens)) for tokens in data.references("val").get(key, ())]
            if len(texts) != len(row.references) or not all(map(str.startswith, texts, row.references)):
                raise self._refusal(f"{_name(key)} has {'other' if texts else 'no'} captions for validation")

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{self.where} is not the data that {self.runs[0].path} was scored on: {cause}")


def _same_box(one: list[float], other: list[float]) -> bool:
    return all(abs(a - b) <= SLACK for a, b in zip(one, other, strict=True))


def _name(key: ObjectKey) -> str:
    return f"object {key[1]} of {key[0]}"
