"""`densecap3d score`: any model's predictions against the annotations."""

import argparse
import re
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from densecap3d.cli.outputs import check_output
from densecap3d.formats.annotations import (
    AnnotationFile,
    annotation_files,
    read_annotation_file,
    read_annotations,
    references,
)
from densecap3d.formats.evidence import evidence_path, write_evidence
from densecap3d.formats.layout import find_side_file, read_split_list
from densecap3d.formats.predictions import CaptionedBoxes, Responses, read_predictions
from densecap3d.formats.results import HEADINGS, write_results
from densecap3d.formats.scans import read_objects
from densecap3d.formats.tables import one_line
from densecap3d.metrics import Evaluator, Meteor, Protocol, Report, bootstrap, paired_bootstrap
from densecap3d.metrics.evaluator import REFERENCE_TOKENS
from densecap3d.metrics.submitted import (
    Predictions,
    captions_of,
    match_responses,
    other_frame,
    score_predictions,
    tokenized,
)
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects
from densecap3d.text.tokenize import TOKENIZERS, count_prose, tokenizer_behind
from densecap3d.viz.tables import print_scores

NOTES = {
    "missing_scenes": "annotated scenes missing from the predictions, scored as misses",
    "empty_scenes": "scenes with an empty list, scored as misses",
    "unknown_scenes": "predicted scenes without annotations, ignored",
    "unknown_fields": "field names that the benchmark does not define, ignored",
    "objects_without_box": "described objects without a true box, scored as misses",
    "missing_objects": "described objects missing from the predictions, scored as misses",
    "unknown_keys": "keys or lines that name no described object, ignored",
    "prose_captions": "captions in prose, which the benchmark does not tokenise, scored as they are",
    "unmarked_captions": "captions without sos and eos, which the benchmark does not add, scored as they are",
}


def run(command: str, args: list[str]) -> None:
    """Score one file, or compare two."""
    options = _parser(command).parse_args(args)
    paths = [options.predictions, *filter(None, [options.baseline])]
    inputs = [*paths, *annotation_files(options.annotations), options.scans, options.split]
    if options.out:
        check_output(options.out, [*filter(None, inputs)])
        check_output(evidence_path(options.out), [*filter(None, inputs)])
    verbatim = options.protocol == "benchmark"
    files = [_read(path, options.annotations, verbatim) for path in paths]
    if len({type(predictions) for predictions in files}) > 1:
        raise InputError(
            f"{options.baseline}: only one of the two files has boxes, so they cannot be compared"
        )
    if isinstance(files[0], CaptionedBoxes) and not options.scans:
        raise InputError(f"{options.predictions}: has boxes, so --scans must say where the true ones are")
    source, annotated = _annotations(options, _scenes(files[0]))

    with nullcontext() if options.no_meteor else Meteor() as meteor:
        cut = None if annotated.is_corpus else REFERENCE_TOKENS
        described = references(annotated.annotations)
        evaluator = Evaluator(described, options.protocol, meteor, cut=cut, verbatim=verbatim)
        scene_ids = sorted(evaluator.described)
        for path, predictions in zip(paths, files, strict=True):
            if _scenes(predictions).isdisjoint(scene_ids):
                raise InputError(f"{path}: none of its scenes is among those to score from {source}")
        truth = read_objects(options.scans, scene_ids) if options.scans else {}
        reports, records = zip(
            *(_evaluate(*file, evaluator, annotated, truth) for file in zip(paths, files, strict=True)),
            strict=True,
        )

    results = records[0] | {
        "annotations": source,
        "tokens": annotated.tokens,
        "scenes": len(scene_ids),
        "interval": bootstrap(reports[0]),
    }
    if options.baseline:
        results |= {"baseline": records[1], "comparison": paired_bootstrap(*reports)}
    _show(results, dict(zip(("predictions", "baseline"), reports, strict=False)))
    if options.out:
        write_evidence(evidence_path(options.out), reports[0].evidence)
        write_results(options.out, results | {"per_object": reports[0].per_object})


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"densecap3d {command}", description="Score any model's predictions.")
    add = parser.add_argument
    add(
        "predictions",
        type=Path,
        help="a benchmark submission (.json or .zip), a pred_val.json, or JSON Lines",
    )
    add("--annotations", type=Path, required=True, help="ScanRefer folder or file, nr3d.csv or a corpus file")
    add("--scans", type=Path, help="true boxes: a ScanNet root, a folder of _aligned_bbox.npy, or an .npz")
    add("--protocol", choices=get_args(Protocol), default="vote2cap", help="default: %(default)s")
    add("--split", type=Path, help="a list of the scans to score, such as scannetv2_val.txt")
    add("--tokens", choices=("given", "utterance"), help="Nr3D's tokenisation (default: the protocol's own)")
    add("--baseline", type=Path, help="other predictions, for a paired comparison")
    add("--no-meteor", action="store_true", help="leave out METEOR, which takes most of the time")
    add("--out", type=Path, help="write the results as X.json, and a row for each object as X.evidence.csv")
    return parser


def _read(path: Path, annotations: Path, verbatim: bool) -> Predictions:
    """A file's predictions. Captions that name no object find theirs in the annotations."""
    content = read_predictions(path, verbatim=verbatim)
    if not isinstance(content, Responses):
        return content
    matched = match_responses(content, references(read_annotations(annotations)))
    if not matched.captions:
        raise InputError(f"{path}: no line's gt_response holds the references of an object in {annotations}")
    return matched


def _scenes(predictions: Predictions) -> set[str]:
    if isinstance(predictions, CaptionedBoxes):
        return set(predictions.scenes)
    return {scene_id for scene_id, _ in predictions.captions}


def _annotations(options: argparse.Namespace, predicted: set[str]) -> tuple[Path, AnnotationFile]:
    """The file and the captions of the split that was predicted: all of it, however much is missing."""
    tokens: Any = options.tokens or (
        "given" if options.protocol in ("scan2cap", "benchmark") else "utterance"
    )
    listed = set(read_split_list(options.split)) if options.split else None
    splits, scenes = {}, {}
    for file in reversed(annotation_files(options.annotations)):  # validation first, so that it wins a tie
        splits[file] = read_annotation_file(file, tokens)
        scenes[file] = {note.scene_id for note in splits[file].annotations}
        if (listed or predicted) <= scenes[file]:
            break
    source = max(splits, key=lambda file: len(scenes[file] & (listed or predicted)))
    if listed is None and not re.search(r"(?<![a-z])(train|val|test)", source.name.lower()):
        listed = _implied_split(source, options.scans, scenes[source], predicted)
    notes = [note for note in splits[source].annotations if listed is None or note.scene_id in listed]
    return source, splits[source]._replace(annotations=notes)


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


def _evaluate(
    path: Path,
    predictions: Predictions,
    evaluator: Evaluator,
    annotated: AnnotationFile,
    truth: dict[str, Objects],
) -> tuple[Report, dict[str, Any]]:
    """One file's report, and its part of the results, with a count of everything in `NOTES` that applies."""
    if isinstance(predictions, CaptionedBoxes) and (frame := other_frame(predictions, truth)):
        raise InputError(
            f"{path}: the boxes seem to be in another frame, as {frame}. "
            "Give their corners as (x, y, z) in the aligned scan, with z up"
        )
    captions, sentences = captions_of(predictions), [note.tokens for note in annotated.annotations]
    prose, tokenizer = count_prose(captions, set(chain.from_iterable(sentences))), None
    if prose and not evaluator.verbatim:
        tokenizer = "utterance" if annotated.tokens == "utterance" else tokenizer_behind(sentences)
        predictions = tokenized(predictions, TOKENIZERS[tokenizer])
    report, counts = score_predictions(evaluator, predictions, truth)
    if evaluator.verbatim:
        marked = sum(text.split()[:1] + text.split()[-1:] == ["sos", "eos"] for text in captions)
        counts |= {"prose_captions": prose, "unmarked_captions": len(captions) - marked}
    about: dict[str, Any] = {"predictions": path, "prose_tokenizer": tokenizer, "counts": counts}
    if isinstance(predictions, CaptionedBoxes) and predictions.cut is not None:
        about["cut"] = predictions.cut
    return report, report.to_json() | about


def _show(results: dict[str, Any], reports: dict[str, Report]) -> None:
    rows: dict[str, Any] = {name: report.scores for name, report in reports.items()}
    estimates = results.get("comparison", results["interval"])
    for label, field in {"difference": "difference", "95% from": "low", "95% to": "high"}.items():
        if row := {name: values[field] for name, values in estimates.items() if field in values}:
            rows[label] = row
    print_scores(rows, f"{results['protocol']} protocol, {results['scenes']:,} scenes")

    lines = [f"References: {results['annotations']} ({results['tokens']} tokens)"]
    if lost := results["lost_cider"]:
        causes = [f"{lost[cause]:.2f} {cause.replace('_', ' ')}" for cause in lost if cause != "attainable"]
        lines.append(f"CIDEr lost, of an attainable {lost['attainable']:.2f}: {', '.join(causes)}")
    for report in reports.values():
        lines += [
            f"{HEADINGS[re.split('[_@]', name)[0]]} is missing: {why}" for name, why in report.missing.items()
        ]
    for one in filter(None, [results, results.get("baseline")]):
        name, counts = one["predictions"].name, one["counts"]
        if rule := one["prose_tokenizer"]:
            lines.append(f"{name}: prose, so it was tokenised as the references were (the {rule} rule)")
        if "cut" in one:
            lines.append(
                f"{name}: predict cut the boxes under an objectness of {one['cut']:.3f}, so it can score "
                "below its validation. predict --evaluation.cut 0 keeps every box"
            )
        lines += [f"{name}: {NOTES[fault]}: {count:,}" for fault, count in counts.items() if count]
        if one["protocol"] == "benchmark" and counts["missing_scenes"] + counts["empty_scenes"]:
            lines.append(
                f"{name}: the online benchmark gives no score to a file with a missing or empty scene"
            )
        if one.get("matched@0.25") == 0:
            lines.append(f"{name}: no box fits a described object. Are they in the aligned scan, in metres?")
    print(*map(one_line, dict.fromkeys(lines)), sep="\n")
