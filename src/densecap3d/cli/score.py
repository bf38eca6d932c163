"""`densecap3d score`: any model's predictions against the annotations."""

import argparse
import hashlib
import re
import zipfile
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path
from typing import Any, get_args

import numpy as np

from densecap3d.cli.outputs import check_output
from densecap3d.formats.annotations import annotation_files, read_annotations, references
from densecap3d.formats.arrays import objects_from_boxes
from densecap3d.formats.layout import find_side_file, read_split_list
from densecap3d.formats.predictions import MatchedCaptions, Submission, read_predictions, scene_proposals
from densecap3d.formats.results import write_results
from densecap3d.formats.scans import read_objects
from densecap3d.formats.textfiles import read_text
from densecap3d.metrics import Evaluator, Meteor, Protocol, Report, bootstrap, compare
from densecap3d.metrics.evaluator import REFERENCE_TOKENS
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects, References
from densecap3d.viz.tables import print_scores

Predictions = Submission | MatchedCaptions

NOTES = {
    "missing_scenes": "annotated scenes missing from the predictions, scored as misses",
    "empty_scenes": "scenes with an empty list, scored as misses",
    "unknown_scenes": "predicted scenes without annotations, ignored",
    "unknown_fields": "field names that the benchmark does not define, ignored",
    "objects_without_box": "described objects without a true box, scored as misses",
    "missing_objects": "described objects missing from the predictions, scored as misses",
    "unknown_keys": "keys that name no described object, ignored",
}


def run(command: str, args: list[str]) -> None:
    """Score one file, or compare two."""
    options = _parser(command).parse_args(args)
    paths = [options.predictions, *filter(None, [options.baseline])]
    inputs = [*paths, *annotation_files(options.annotations), options.scans, options.split]
    if options.out:
        check_output(options.out, [*filter(None, inputs)])
    files = [read_predictions(path) for path in paths]
    if len({type(predictions) for predictions in files}) > 1:
        raise InputError(
            f"{options.baseline}: only one of the two files has boxes, so they cannot be compared"
        )
    boxed = isinstance(files[0], Submission)
    if boxed and not options.scans:
        raise InputError(f"{options.predictions}: has boxes, so --scans must say where the true ones are")
    tokens = options.tokens or ("given" if options.protocol == "scan2cap" else "utterance")
    source, described = _references(options, tokens, _scenes(files[0]))
    scene_ids = sorted({scene_id for scene_id, _ in described})
    for path, predictions in zip(paths, files, strict=True):
        if _scenes(predictions).isdisjoint(scene_ids):
            raise InputError(f"{path}: none of its scenes is among those to score from {source}")
    is_corpus = re.match(r'\s*\{\s*"[^"]*\|', read_text(source))

    with nullcontext() if options.no_meteor else Meteor() as meteor:
        truth = _true_boxes(options.scans, scene_ids) if boxed else {}
        evaluator = Evaluator(
            described, options.protocol, meteor, cut=None if is_corpus else REFERENCE_TOKENS
        )
        reports, counts = zip(*(_evaluate(evaluator, one, described, truth) for one in files), strict=True)

    results = reports[0].to_json() | {
        "predictions": options.predictions,
        "annotations": source,
        "tokens": tokens if source.suffix.lower() in (".csv", ".tsv") else "given",
        "data_fingerprint": _fingerprint(evaluator, truth),
        "scenes": len(scene_ids),
        "counts": counts[0],
        "interval": bootstrap(reports[0]),
    }
    if options.baseline:
        results["baseline"] = reports[1].to_json() | {"predictions": options.baseline, "counts": counts[1]}
        results["comparison"] = compare(*reports)
    _show(results, dict(zip(("predictions", "baseline"), reports, strict=False)), options)
    if options.out:
        write_results(options.out, results | {"per_object": reports[0].per_object})


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"densecap3d {command}", description="Score any model's predictions.")
    add = parser.add_argument
    add("predictions", type=Path, help="a benchmark submission (.json or .zip) or a pred_val.json")
    add("--annotations", type=Path, required=True, help="ScanRefer folder or file, nr3d.csv or a corpus file")
    add("--scans", type=Path, help="true boxes: a ScanNet root, a folder of _aligned_bbox.npy, or an .npz")
    add("--protocol", choices=get_args(Protocol), default="vote2cap", help="default: %(default)s")
    add("--split", type=Path, help="a list of the scans to score, such as scannetv2_val.txt")
    add("--tokens", choices=("given", "utterance"), help="Nr3D's tokenisation (default: the protocol's own)")
    add("--baseline", type=Path, help="other predictions, for a paired comparison")
    add("--no-meteor", action="store_true", help="leave out METEOR, which takes most of the time")
    add("--out", type=Path, help="write scores, intervals, per-class AP and per-object results as JSON")
    return parser


def _scenes(predictions: Predictions) -> set[str]:
    if isinstance(predictions, Submission):
        return set(predictions.scenes)
    return {scene_id for scene_id, _ in predictions.captions}


def _references(options: argparse.Namespace, tokens: Any, predicted: set[str]) -> tuple[Path, References]:
    """The file and the captions of the split that was predicted: all of it, however much is missing."""
    listed = set(read_split_list(options.split)) if options.split else None
    splits = {}
    for file in reversed(annotation_files(options.annotations)):  # validation first, so that it wins a tie
        splits[file] = references(read_annotations(file, tokens))
        if (listed or predicted) <= {scene_id for scene_id, _ in splits[file]}:
            break
    scenes = {file: {scene_id for scene_id, _ in described} for file, described in splits.items()}
    source = max(splits, key=lambda file: len(scenes[file] & (listed or predicted)))
    annotated = scenes[source]
    if listed is None and not re.search(r"(?<![a-z])(train|val|test)", source.name.lower()):
        listed = _implied_split(source, options.scans, annotated, predicted)
    return source, {key: texts for key, texts in splits[source].items() if listed is None or key[0] in listed}


def _implied_split(source: Path, scans: Path | None, annotated: set[str], predicted: set[str]) -> set[str]:
    """The scenes to score of a file that may hold both splits, as `nr3d.csv` does."""
    path = find_side_file("scannetv2_val.txt", [source.parent, *filter(None, [scans])])
    if path and predicted & annotated <= (validation := set(read_split_list(path))):
        return validation
    found = len(annotated & predicted)
    if 0 < 2 * found < len(annotated):
        raise InputError(
            f"{source}: only {found:,} of its {len(annotated):,} scans are predicted, "
            "so it may hold more than one split. Name the scans to score with --split scannetv2_val.txt"
        )
    return annotated


def _true_boxes(path: Path, scene_ids: list[str]) -> dict[str, Objects]:
    if path.suffix != ".npz":
        return read_objects(path, scene_ids)
    try:
        with np.load(path) as archive:
            return {name: objects_from_boxes(np.asarray_chkfinite(archive[name])) for name in scene_ids}
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: expected a (K, 8) array of boxes for each scan ({error})") from None


def _evaluate(
    evaluator: Evaluator,
    predictions: Predictions,
    described: Collection[tuple[str, int]],
    truth: dict[str, Objects],
) -> tuple[Report, dict[str, int]]:
    """The scores, and a count of everything in `NOTES` that applies."""
    if isinstance(predictions, MatchedCaptions):
        keys = predictions.captions.keys()
        return evaluator.score_matched(predictions.captions), {
            "missing_objects": sum(key not in keys for key in described),
            "unknown_keys": predictions.stray_keys + len(keys - described),
        }
    results, scenes = [], predictions.scenes
    for scene_id, objects in truth.items():
        proposals = scenes.get(scene_id) or scene_proposals([])
        result = evaluator.match(scene_id, proposals, objects)
        results.append(result.with_captions(dict(enumerate(proposals.captions))))
    return evaluator.score(results), {
        "missing_scenes": len(truth.keys() - scenes),
        "empty_scenes": sum(not scenes[scene_id].captions for scene_id in truth.keys() & scenes),
        "unknown_scenes": len(scenes.keys() - truth),
        "unknown_fields": len(predictions.unknown_fields),
        "objects_without_box": sum(key[1] not in truth[key[0]].object_id for key in described),
    }


def _fingerprint(evaluator: Evaluator, truth: dict[str, Objects]) -> str:
    """A digest of the references as they are scored, and of the true boxes."""
    digest = hashlib.sha256(ascii(evaluator.sentences).encode())
    for objects in truth.values():
        digest.update(
            np.column_stack([objects.center, objects.size, objects.label, objects.object_id]).tobytes()
        )
    return digest.hexdigest()[:16]


def _show(results: dict[str, Any], reports: dict[str, Report], options: argparse.Namespace) -> None:
    rows: dict[str, Any] = {name: report.scores for name, report in reports.items()}
    estimates = results.get("comparison", results["interval"])
    for label, field in {"difference": "difference", "95% from": "low", "95% to": "high"}.items():
        if row := {name: values[field] for name, values in estimates.items() if field in values}:
            rows[label] = row
    print_scores(rows, f"{options.protocol} protocol, {results['scenes']:,} scenes")
    print(f"References: {results['annotations']} ({results['tokens']} tokens)")
    for cause in dict.fromkeys(cause for report in reports.values() for cause in report.missing.values()):
        print(f"METEOR is missing: {cause}")
    for one in filter(None, [results, results.get("baseline")]):
        for name, count in one["counts"].items():
            if count:
                print(f"{one['predictions'].name}: {NOTES[name]}: {count:,}")
