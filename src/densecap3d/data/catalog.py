"""Finding, checking and caching all the data of a run before it starts."""

import logging
from dataclasses import dataclass
from pathlib import Path

from densecap3d.data import report as problem
from densecap3d.data.cache import KEPT_POINTS, Entry, ShardCache, digest
from densecap3d.data.classes import are_classes, check_classes
from densecap3d.data.folder import PlainFolder, is_plain_folder
from densecap3d.data.multiview import FILE_NAME, check_multiview
from densecap3d.data.report import Problems
from densecap3d.data.request import ANNOTATIONS, SCANS, Request
from densecap3d.data.scannet import ScanNet
from densecap3d.data.source import LABELLED, Source
from densecap3d.data.splits import Splits
from densecap3d.formats.layout import Layout
from densecap3d.structures.classes import CLASSES, OTHERS, SCANNET200
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features
from densecap3d.structures.scan import References

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Catalog:
    """Data that passed every check."""

    classes: tuple[str, ...]
    scene_ids: dict[str, list[str]]  # per opened split, sorted
    references: dict[str, References]  # of "train" and "val", opened or not, and of "predict"
    shard_folder: Path
    shards: dict[str, str]  # each scan's file name
    multiview: Path | None  # None unless the input has those channels
    fingerprint: str
    fingerprints: dict[str, str]  # per opened split


def open_catalog(request: Request, workers: int) -> Catalog:
    """Check everything and build what the cache lacks; or raise one `InputError` with all that is wrong."""
    problems, features = Problems(), request.inputs.features
    source, multiview = _find_source(request, problems)
    splits = Splits(source, request, problems)
    labelled = splits.labelled
    names = source.present(splits.wanted, labelled, problems)
    classes = request.chosen_classes(source)
    if not problems:  # or the source may not know all its classes
        check_classes(source, request, problems)
        problems.raise_if_any(request.cache / "problems.txt")

    cache = ShardCache(request.cache, source, classes, max(KEPT_POINTS, request.inputs.points))
    entries: dict[str, Entry] = {}
    with problems.catch(problem.NO_CACHE):
        entries, errors = cache.update(names, workers)
        problems.add(problem.BROKEN, *errors)
    _leave_out_unlisted(entries, splits)
    if not problems:  # they explain an empty split better
        splits.check_filled()
    if not problems and not classes:
        problems.add(problem.EMPTY, "no scan has an object, so there are no classes")
    for name, entry in entries.items():
        _check_entry(name, entry, name in labelled, features, problems)
    for origin in sorted(set(splits.origins.values())):
        _check_captions(splits.references[origin], entries, problems)
    multiview_hashes = check_multiview(multiview, cache, entries, problems) if multiview else {}
    problems.raise_if_any(request.cache / "problems.txt")
    if request.classes not in (None, SCANNET200, CLASSES) and "train" in splits.origins:
        _warn_of_unused(classes, [entries[name] for name in splits.scans["train"]])

    scene_ids = {split: sorted(splits.scans[origin]) for split, origin in splits.origins.items()}
    described: dict[str, References] = {split: splits.references[split] for split in LABELLED}
    described["predict"] = splits.references[splits.origins.get("predict", "test")]
    shards = {name: entry.shard for name, entry in entries.items()}
    captions = {split: sorted(described[split].items()) for split in scene_ids}
    fingerprint = digest([scene_ids, shards, captions, multiview_hashes])
    fingerprints = {
        split: digest(
            [[(entries[name].content, multiview_hashes.get(name)) for name in ids], captions[split]]
        )
        for split, ids in scene_ids.items()
    }
    return Catalog(classes, scene_ids, described, cache.folder, shards, multiview, fingerprint, fingerprints)


def _find_source(request: Request, problems: Problems) -> tuple[Source, Path | None]:
    """The source, and its multiview file if the input needs one. Refuses settings that it would ignore."""
    needs_multiview = request.inputs.features.multiview
    annotated = request.annotations not in (None, ANNOTATIONS)
    if (source := request.source) is not None:
        name = type(source).__name__
        if not are_classes(getattr(source, "classes", ())) or isinstance(source.classes, str | set):
            raise InputError(f"data.source: {name}.classes must be a sequence of different names")
        if annotated or request.scans != SCANS:
            setting, default = ("annotations", "null") if annotated else ("scans", SCANS)
            raise InputError(
                f"data.{setting} is set, but data.source ({name}) brings its own. "
                f"Remove it, or give --data.{setting} {default}"
            )
        if needs_multiview and request.multiview is None:
            raise InputError("the model takes multiview features: set data.multiview to their file")
        return source, request.multiview if needs_multiview else None

    layout, absent = None, ""
    try:
        layout = Layout(request.scans, prefer_arrays=needs_multiview)
    except (InputError, OSError) as error:
        absent = str(error)
    if is_plain_folder(request.scans, holds_scannet=layout is not None):
        if annotated:
            raise InputError(
                f"data.annotations is set, but the captions of the plain folder {request.scans} are in its "
                "JSON files. Remove it, or give --data.annotations null"
            )
        if needs_multiview or request.multiview:
            raise InputError(f"{request.scans}: a plain folder cannot have multiview features")
        return PlainFolder(request.scans, problems), None
    if layout is None:
        problems.add(problem.NO_SCANNET, absent)
    multiview = request.multiview or layout.array_folder / FILE_NAME if layout and needs_multiview else None
    return ScanNet(layout, request, problems), multiview


def _leave_out_unlisted(entries: dict[str, Entry], splits: Splits) -> None:
    if dropped := {name: entry.dropped for name, entry in entries.items() if entry.dropped}:
        log.warning(
            '%d objects and their %d captions are left out: neither their class nor "others" is listed',
            *(sum(map(len, dropped.values())), splits.drop_captions(dropped)),
        )


def _warn_of_unused(classes: tuple[str, ...], training: list[Entry]) -> None:
    used = {label for entry in training for label in entry.labels}
    if unused := [name for label, name in enumerate(classes) if label not in used and name != OTHERS]:
        log.warning("No training object has the class %s", ", ".join(map(repr, unused)))


def _check_entry(name: str, entry: Entry, labelled: bool, features: Features, problems: Problems) -> None:
    if features.color and not entry.has_color:
        problems.add(problem.CHANNELS, f"{name} has no colours")
    if features.normal and not entry.has_normals:
        problems.add(problem.CHANNELS, f"{name} has no normals")
    if labelled and entry.object_ids is None:
        problems.add(problem.BROKEN, f"{name}: has no labels, or all are zero as a test scan's are")


def _check_captions(references: References, entries: dict[str, Entry], problems: Problems) -> None:
    for (scene_id, object_id), captions in sorted(references.items()):
        boxed = entries[scene_id].object_ids if scene_id in entries else None
        if boxed is not None and object_id not in boxed:
            example = " ".join(captions[0])[:40]
            problems.add(
                problem.NO_OBJECT, f"{scene_id}, object {object_id} ({example!r}), captions: {len(captions)}"
            )
