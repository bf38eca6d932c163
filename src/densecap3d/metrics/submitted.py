"""Scoring a file of predictions: its prose becomes tokens, its frame is checked, and its gaps are counted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np

from densecap3d.formats.predictions import CaptionedBoxes, MatchedCaptions, Responses, scene_proposals
from densecap3d.metrics.benchmark import overlaps
from densecap3d.metrics.evaluator import Evaluator
from densecap3d.metrics.matching import box_rows
from densecap3d.metrics.report import Report
from densecap3d.structures.scan import ObjectKey, Objects, References

Predictions = CaptionedBoxes | MatchedCaptions

# How other code holds a point (x, y, z) of the scan: the columns that hold x, y and z, and their signs.
FRAMES = {
    "(x, -z, y)": ([0, 2, 1], [1, 1, -1]),
    "(x, z, -y)": ([0, 2, 1], [1, -1, 1]),
    "(x, z, y)": ([0, 2, 1], [1, 1, 1]),
}
COMPARED_LETTERS = 50
"""How many letters and digits of a reference identify it. A reference that is cut at 30 tokens has more."""


def match_responses(responses: Responses, references: References) -> MatchedCaptions:
    """Give each caption to the object that has its references. Those that fit no object are counted."""
    objects: dict[tuple[str, ...], list[ObjectKey]] = defaultdict(list)
    for key, captions in references.items():
        objects[_signature(map(" ".join, captions))].append(key)
    matched = {}
    for caption, own_references in zip(responses.captions, responses.references, strict=True):
        if candidates := objects.get(_signature(own_references)):
            matched[candidates.pop(0)] = caption
    return MatchedCaptions(matched, stray_keys=len(responses.captions) - len(matched))


def _signature(references: Iterable[str]) -> tuple[str, ...]:
    """What stays of an object's references however they are ordered, tokenised or cut."""
    letters = ("".join(filter(str.isalnum, text.lower())) for text in references)
    return tuple(sorted(text[:COMPARED_LETTERS] for text in letters))


def captions_of(predictions: Predictions) -> list[str]:
    """Every caption in the file."""
    if isinstance(predictions, MatchedCaptions):
        return list(predictions.captions.values())
    return list(chain.from_iterable(scene.captions for scene in predictions.scenes.values()))


def tokenized(predictions: Predictions, tokenize: Callable[[str], list[str]]) -> Predictions:
    """The same predictions, with each caption's tokens joined by spaces."""
    split = cache(lambda text: " ".join(tokenize(text)))
    if isinstance(predictions, MatchedCaptions):
        return replace(predictions, captions={key: split(text) for key, text in predictions.captions.items()})
    scenes = {
        scene_id: replace(scene, captions=list(map(split, scene.captions)))
        for scene_id, scene in predictions.scenes.items()
    }
    return replace(predictions, scenes=scenes)


def other_frame(predictions: CaptionedBoxes, truth: Mapping[str, Objects]) -> str | None:
    """The name in `FRAMES` in which the first scenes' boxes fit many true ones, if they otherwise don't."""
    names = [scene_id for scene_id in truth if scene_id in predictions.scenes][:20]
    scenes = [(box_rows(predictions.scenes[name]), box_rows(truth[name])) for name in names]

    def hits(axes: list[int], signs: list[int]) -> int:
        turned = [(np.c_[own[:, axes] * signs, own[:, 3:][:, axes]], true) for own, true in scenes]
        return sum(int((overlaps(*pair)[0] > 0.25).any(0).sum()) for pair in turned)

    fits = {name: hits(*frame) for name, frame in FRAMES.items()}
    best, possible = max(fits, key=fits.__getitem__), sum(min(map(len, pair)) for pair in scenes)
    return best if fits[best] > max(3 * hits([0, 1, 2], [1, 1, 1]), possible / 4) else None


def score_predictions(
    evaluator: Evaluator, predictions: Predictions, truth: Mapping[str, Objects]
) -> tuple[Report, dict[str, int]]:
    """The scores on all of the evaluator's scenes, and a count of what the file lacks or has to spare."""
    described = evaluator.sentences.keys()
    if isinstance(predictions, MatchedCaptions):
        keys = predictions.captions.keys()
        return evaluator.score_matched(predictions.captions, truth), {
            "missing_objects": len(described - keys),
            "unknown_keys": predictions.stray_keys + len(keys - described),
        }
    results, scenes = [], predictions.scenes
    for scene_id, objects in truth.items():
        proposals = scenes.get(scene_id) or scene_proposals([])
        result = evaluator.match(scene_id, proposals, objects)
        results.append(result.with_captions(dict(enumerate(proposals.captions))))
    return evaluator.score(results), {
        "missing_scenes": len(truth.keys() - scenes.keys()),
        "empty_scenes": sum(not scenes[scene_id].captions for scene_id in truth.keys() & scenes.keys()),
        "unknown_scenes": len(scenes.keys() - truth.keys()),
        "unknown_fields": len(predictions.unknown_fields),
        "objects_without_box": sum(key[1] not in truth[key[0]].object_id for key in described),
    }
