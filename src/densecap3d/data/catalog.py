"""Finding, checking and caching all the data of a run before it starts."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from densecap3d.data import report as problem
from densecap3d.data.cache import KEPT_POINTS, Cache, Entry, Source, digest, stamp_source
from densecap3d.data.multiview import FILE_NAME, check_multiview
from densecap3d.data.report import Report
from densecap3d.data.splits import LABELLED, Splits
from densecap3d.formats.annotations import Tokens, references
from densecap3d.formats.layout import Layout
from densecap3d.structures.inputs import Features, Inputs
from densecap3d.structures.scan import Annotation, References

log = logging.getLogger(__name__)

Split = Literal["train", "val", "predict"]


@dataclass(frozen=True)
class Request:
    """Where the data is, and what a run needs of it. See `ScanDataModule` for the fields."""

    scans: Path
    annotations: Path | None
    cache: Path
    multiview: Path | None
    tokens: Tokens
    predict_split: Literal["test", "val"] | None
    inputs: Inputs
    splits: frozenset[Split]
    described: bool
    undescribed: bool


@dataclass(frozen=True)
class Catalog:
    """Data that passed every check."""

    scene_ids: dict[str, list[str]]  # per opened split, sorted
    references: dict[str, References]  # of "train" and "val", opened or not, and of "predict"
    shard_folder: Path
    shards: dict[str, str]  # each scan's file name
    multiview: Path | None  # None unless the input has those channels
    fingerprint: str


def open_catalog(request: Request, workers: int) -> Catalog:
    """Check everything and build what the cache lacks; or raise one `InputError` with all that is wrong."""
    report, features, layout = Report(), request.inputs.features, None
    with report.catch(problem.NO_SCANNET):
        layout = Layout(request.scans, prefer_arrays=features.multiview)
    splits = Splits(request.scans, request.annotations, report)
    origins = _resolve_splits(request, layout, splits)
    if layout is None:
        report.raise_if_any(request.cache / "problems.txt")
    assert layout is not None

    wanted = {name: file for origin in origins.values() for name, file in splits.scans[origin].items()}
    labelled = {name for origin in origins.values() if origin != "test" for name in splits.scans[origin]}
    _check_presence(layout, wanted, splits.unplaced, report)
    sources = [stamp_source(layout.scans[name]) for name in sorted(wanted.keys() & layout.scans.keys())]
    sources = [
        source for source in sources if _has_files(source, source.files.name in labelled, features, report)
    ]
    label_map = None
    if layout.raw and labelled:
        with report.catch(problem.BROKEN if layout.label_map_path else problem.MISSING_FILES):
            label_map = layout.label_map
        if label_map is None:
            sources = []

    cache = Cache(request.cache, label_map, max(KEPT_POINTS, request.inputs.points))
    entries: dict[str, Entry] = {}
    with report.catch(problem.NO_CACHE):
        entries, errors = cache.update(sources, workers)
        report.add(problem.BROKEN, *errors)
    for name, entry in entries.items():
        _check_entry(name, entry, name in labelled, features, report)
    for origin in sorted(set(origins.values()) - {"test"}):
        _check_captions(splits.captions[origin], entries, report)
    multiview, multiview_hashes = None, {}
    if features.multiview:
        multiview = request.multiview or layout.array_folder / FILE_NAME
        counts = {name: entry.source_points for name, entry in entries.items()}
        multiview_hashes = check_multiview(multiview, counts, report)
    report.raise_if_any(request.cache / "problems.txt")

    scene_ids = {split: sorted(splits.scans[origin]) for split, origin in origins.items()}
    described = {split: references(splits.captions[split]) for split in LABELLED}
    described["predict"] = described.get(origins.get("predict", "test"), {})
    shards = {name: entry.shard for name, entry in entries.items()}
    captions = {split: sorted(described[split].items()) for split in origins}
    fingerprint = digest([scene_ids, shards, captions, multiview_hashes])
    return Catalog(scene_ids, described, cache.folder, shards, multiview, fingerprint)


def _resolve_splits(request: Request, layout: Layout | None, splits: Splits) -> dict[str, str]:
    """Fill `splits`, and say which of "train", "val" and "test" each requested split stands for."""
    origins: dict[str, str] = {split: split for split in sorted(request.splits)}
    if "predict" in origins:
        if layout is not None:
            splits.find_test_scans(layout)
        origins["predict"] = request.predict_split or ("test" if splits.scans["test"] else "val")
    if wanted := [split for split in LABELLED if split in origins.values()]:
        splits.find_labelled_scans(
            wanted, request.tokens, described=request.described, undescribed=request.undescribed
        )
    if splits.report.problems:  # they explain an empty split better
        return origins
    for split, origin in origins.items():
        lacking = "scans" if not splits.scans[origin] else None
        if request.described and origin != "test" and not splits.captions[origin]:
            lacking = "captions"
        if lacking and split == "val" and "train" in origins:
            log.warning("The validation split has no %s, so it will not be scored", lacking)
        elif lacking:
            where = request.annotations if lacking == "captions" else request.scans
            splits.report.add(problem.EMPTY, f"{where}: no {lacking} in the {origin} split")
        elif split == "predict":
            log.info("Predicting on the %s split", origin)
    return origins


def _check_presence(layout: Layout, wanted: dict[str, Path], unplaced: set[str], report: Report) -> None:
    if missing := sorted(wanted.keys() - layout.scans.keys()):
        report.add(
            problem.MISSING_SCANS,
            f"{layout.root} has {len(wanted) - len(missing):,} of the {len(wanted):,} scans needed",
            *(f"{name}, asked for by {wanted[name]}" for name in missing),
        )
    if unplaced - layout.scans.keys():
        report.add(
            problem.NO_LISTS,
            f"{layout.root} has {len(unplaced & layout.scans.keys()):,} of the {len(unplaced):,} described "
            "scans. Lists of only the scans that you have leave the other captions out",
        )


def _has_files(source: Source, labelled: bool, features: Features, report: Report) -> bool:
    files = source.files
    needed = (True, labelled if files.raw else features.normal, labelled, labelled)
    states = zip(files.endings, needed, source.stamps, strict=True)
    missing = [str(files.path(ending)) for ending, is_needed, stamp in states if is_needed and not stamp]
    report.add(problem.MISSING_FILES, *missing)
    return not missing


def _check_entry(name: str, entry: Entry, labelled: bool, features: Features, report: Report) -> None:
    if features.color and not entry.has_color:
        report.add(problem.CHANNELS, f"{name} has no colours")
    if features.normal and not entry.has_normals:
        report.add(problem.CHANNELS, f"{name} has no normals")
    if labelled and entry.object_ids is None:
        report.add(problem.BROKEN, f"{name}: its label arrays are all zero, as a test scan's are")


def _check_captions(captions: Collection[Annotation], entries: dict[str, Entry], report: Report) -> None:
    counts = Counter((caption.scene_id, caption.object_id, caption.object_name) for caption in captions)
    for (scene_id, object_id, name), count in sorted(counts.items()):
        boxed = entries[scene_id].object_ids if scene_id in entries else None
        if boxed is not None and object_id not in boxed:
            report.add(problem.NO_OBJECT, f"{scene_id}, object {object_id} ({name}), captions: {count}")
