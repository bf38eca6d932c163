"""Finding, checking and caching all the data of a run before it starts."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from densecap3d.data import report as problem
from densecap3d.data.box_scans import content_digest, is_box_file, own_classes, scans_without_points
from densecap3d.data.cache import KEPT_POINTS, Entry, ShardCache, digest
from densecap3d.data.classes import are_classes, check_classes
from densecap3d.data.folder import PlainFolder, is_plain_folder
from densecap3d.data.multiview import FILE_NAME, check_multiview
from densecap3d.data.report import Problems
from densecap3d.data.request import ANNOTATIONS, SCANS, Request
from densecap3d.data.scannet import ScanNet
from densecap3d.data.source import LABELLED, Source
from densecap3d.data.splits import Splits
from densecap3d.formats.box_files import read_box_file
from densecap3d.formats.layout import Layout
from densecap3d.structures.classes import CLASSES, OTHERS, SCANNET200
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features
from densecap3d.structures.scan import ObjectKey, References, Scan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Catalog:
    """Data that passed every check."""

    classes: tuple[str, ...]
    scene_ids: dict[str, list[str]]  # per opened split, sorted
    references: dict[str, References]  # of "train" and "val", opened or not, and of "predict"
    fingerprint: str
    fingerprints: dict[str, str]  # per opened split
    object_names: dict[ObjectKey, str]  # of the described validation objects
    shard_folder: Path = Path()
    shards: dict[str, str] = field(default_factory=dict)  # each cached scan's file name
    multiview: Path | None = None  # None unless the input has those channels
    boxes: dict[str, Scan] = field(default_factory=dict)  # the scans that are only boxes, and have no shard


def open_catalog(request: Request, workers: int) -> Catalog:
    """Check everything and build what the cache lacks; or raise one `InputError` with all that is wrong."""
    if request.source is None and is_box_file(request.scans):
        return _open_box_file(request)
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
    _check_captions(splits, {name: entry.object_ids for name, entry in entries.items()}, problems)
    multiview_hashes = check_multiview(multiview, cache, entries, problems) if multiview else {}
    problems.raise_if_any(request.cache / "problems.txt")
    if request.classes not in (None, SCANNET200, CLASSES) and "train" in splits.origins:
        _warn_of_unused(classes, [entries[name] for name in splits.scans["train"]])

    shards = {name: entry.shard for name, entry in entries.items()}
    contents = {name: entry.content for name, entry in entries.items()}
    catalog = _catalog(splits, classes, shards, contents, multiview_hashes)
    return replace(catalog, shard_folder=cache.folder, shards=shards, multiview=multiview)


def _open_box_file(request: Request) -> Catalog:
    """Scans that are only boxes, with ScanNet's captions and splits. They are small, and need no cache."""
    path, problems = request.scans, Problems()
    if request.inputs.need_points:
        raise InputError(f"{path} holds boxes without points, which only the model of boxes.yaml can read")
    if request.multiview:
        raise InputError(f"{path}: boxes without points cannot have multiview features")
    boxes = read_box_file(path)
    splits = Splits(ScanNet(None, replace(request, scans=path.parent), problems), request, problems)
    if missing := [name for name in splits.wanted if name not in boxes]:
        problems.add(problem.MISSING_SCANS, *(f"{path} lacks {name}" for name in missing))
    wanted = {name: boxes[name] for name in splits.wanted if name in boxes}
    for name, own in wanted.items():
        if own.has_captions:
            problems.add(problem.BROKEN, f"{path}, {name}: has captions, which belong in data.annotations")
        if request.inputs.features.color and own.labels and own.color is None:
            problems.add(problem.CHANNELS, f"{name} has no colours")
    if not problems:
        splits.check_filled()
    object_ids = {name: own.object_id.tolist() for name, own in wanted.items()}
    _check_captions(splits, object_ids, problems)
    problems.raise_if_any(request.cache / "problems.txt")

    classes = request.trained_classes or request.classes or own_classes(boxes.values())
    scans = scans_without_points(path, wanted, classes)
    contents = {name: content_digest(scan) for name, scan in scans.items()}
    return replace(_catalog(splits, classes, contents, contents, {}), boxes=scans)


def _catalog(
    splits: Splits,
    classes: tuple[str, ...],
    stored: dict[str, str],
    contents: dict[str, str],
    multiview_hashes: Mapping[str, str],
) -> Catalog:
    """A catalog that does not yet say where the scans are.

    Args:
        splits: The scans and their captions.
        classes: The names that their labels index.
        stored: For each scan, a text that stands for it as it is stored.
        contents: The same, however many of its points are kept.
        multiview_hashes: The same, of its multiview features if it has any.
    """
    scene_ids = {split: sorted(splits.scans[origin]) for split, origin in splits.origins.items()}
    described: dict[str, References] = {split: splits.references[split] for split in LABELLED}
    described["predict"] = splits.references[splits.origins.get("predict", "test")]
    captions = {split: sorted(described[split].items()) for split in scene_ids}
    fingerprint = digest([scene_ids, stored, captions, multiview_hashes])
    fingerprints = {
        split: digest([[(contents[name], multiview_hashes.get(name)) for name in ids], captions[split]])
        for split, ids in scene_ids.items()
    }
    has_names = splits.request.described and "val" in splits.origins
    object_names = splits.source.object_names("val") if has_names else {}
    return Catalog(classes, scene_ids, described, fingerprint, fingerprints, object_names)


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


def _check_captions(splits: Splits, object_ids: Mapping[str, list[int] | None], problems: Problems) -> None:
    """Check that each described object has a box, in the scans whose `object_ids` are known."""
    for origin in sorted(set(splits.origins.values())):
        for (scene_id, object_id), captions in sorted(splits.references[origin].items()):
            boxed = object_ids.get(scene_id)
            if boxed is not None and object_id not in boxed:
                example = " ".join(captions[0])[:40]
                line = f"{scene_id}, object {object_id} ({example!r}), captions: {len(captions)}"
                problems.add(problem.NO_OBJECT, line)
