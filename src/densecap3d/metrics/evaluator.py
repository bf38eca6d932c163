"""Dense captioning scores: m@kIoU at both thresholds, mAP and AR, from one pass over the scenes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import get_args

import numpy as np
import torch

from densecap3d.metrics.corpus import COUNT, METRICS, Corpus, tally_scores
from densecap3d.metrics.detection import SIZES, THRESHOLDS, Ranking
from densecap3d.metrics.matching import Match, Protocol, SceneResult, match_scene
from densecap3d.metrics.meteor import Meteor, MeteorError
from densecap3d.metrics.report import Report
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import ObjectKey, Objects, References
from densecap3d.text.vocabulary import EOS, SOS, SPECIALS

REFERENCE_TOKENS = 30


class Evaluator:
    """Scores any number of validations against one set of references.

    Args:
        references: Uncut and without markers.
        protocol: How proposals are matched, and what a missed object scores.
        meteor: Without one, METEOR is reported as missing.
        cut: How many tokens of a reference count; None for references that are cut already.
    """

    def __init__(
        self,
        references: References,
        protocol: Protocol,
        meteor: Meteor | None = None,
        *,
        cut: int | None = REFERENCE_TOKENS,
    ) -> None:
        if protocol not in get_args(Protocol):
            raise InputError(f"unknown protocol {protocol!r}: choose among {', '.join(get_args(Protocol))}")
        self.protocol, self.meteor = protocol, meteor
        self.sentences = {
            key: [_wrap(" ".join(tokens[:cut])) for tokens in references[key]] for key in sorted(references)
        }
        self.described: dict[str, list[int]] = defaultdict(list)
        for scene_id, object_id in self.sentences:
            self.described[scene_id].append(object_id)
        self._indexed: tuple[list[ObjectKey], Corpus] | None = None

    def match(self, scene_id: str, proposals: Proposals, objects: Objects) -> SceneResult:
        """Match one scene's proposals to its true boxes. The result still needs its captions."""
        return match_scene(scene_id, proposals, objects, self.described.get(scene_id, ()), self.protocol)

    def score(self, results: Iterable[SceneResult], captions: bool = True) -> Report:
        """Score the scenes given, in any order and each once. Without `captions`, only their boxes."""
        scenes = dict(sorted({result.scene_id: result for result in results}.items()))
        if not scenes:
            raise InputError("there are no scenes to score")
        keys = [key for key in self.sentences if key[0] in scenes]
        matches = {
            f"@{threshold}": {
                (scene_id, object_id): match
                for scene_id, scene in scenes.items()
                for object_id, match in scene.matches[threshold].items()
            }
            for threshold in THRESHOLDS
        }
        report = Report(self.protocol, {})
        if captions:
            found = {
                suffix: {key: scenes[key[0]].captions[match.proposal] for key, match in matched.items()}
                for suffix, matched in matches.items()
            }
            report = self._score_sets(keys, found, matches)
        ranking = Ranking([scene.boxes for scene in scenes.values()])
        precision, recall = ranking.precision_and_recall()
        by_size = {size: ranking.precision_and_recall([size])[0] for size in SIZES}
        scores, class_ap, size_ap = dict(report.scores), {}, {}
        for level, (suffix, matched) in enumerate(matches.items()):
            ap, ar = _by_class(precision[level]), _by_class(recall[level])
            means = {f"map{suffix}": fmean(ap.values() or [0]), f"ar{suffix}": fmean(ar.values() or [0])}
            scores |= means | {f"matched{suffix}": len(matched)}
            class_ap[f"ap{suffix}"] = ap
            size_ap[f"ap{suffix}"] = {
                size: fmean(own.values()) for size in SIZES if (own := _by_class(by_size[size][level]))
            }
        return replace(report, scores=scores | {"objects": len(keys)}, class_ap=class_ap, size_ap=size_ap)

    def score_matched(self, captions: Mapping[ObjectKey, str]) -> Report:
        """Score captions that come matched to objects. An absent or empty caption is a miss."""
        found = {key: captions[key] for key in self.sentences if captions.get(key)}
        report = self._score_sets(list(self.sentences), {"": found}, {})
        return replace(report, scores=report.scores | {"matched": len(found), "objects": len(self.sentences)})

    def _score_sets(
        self,
        keys: list[ObjectKey],
        found: dict[str, dict[ObjectKey, str]],
        matches: dict[str, dict[ObjectKey, Match]],
    ) -> Report:
        """Caption scores of the objects `keys`. `found` and `matches` go by the scores' suffix."""
        names = [name + suffix for suffix in found for name in METRICS]
        report = Report(self.protocol, dict.fromkeys(names))
        if not keys:
            return replace(report, missing=dict.fromkeys(names, "these scenes have no described objects"))
        strict = self.protocol == "strict"
        candidates = [[_wrap(captions.get(key, "")) for key in keys] for captions in found.values()]
        job = self.meteor and self.meteor.submit(candidates, [self.sentences[key] for key in keys])
        tallies = [self._corpus(keys).tally(texts) for texts in candidates]
        meteors, cause = [], "not requested"
        try:
            meteors = job.result() if job else []
        except MeteorError as error:
            cause = str(error)

        scene_ids, scene = np.unique([scene_id for scene_id, _ in keys], return_inverse=True)
        for index, ((suffix, captions), tally) in enumerate(zip(found.items(), tallies, strict=True)):
            credit = torch.tensor([key in captions or not strict for key in keys])
            tally[~credit, COUNT + 1 :] = 0
            scores = {name: float(score) for name, score in tally_scores(tally.sum(0), not strict).items()}
            columns = {name: values.tolist() for name, values in tally_scores(tally, pooled=False).items()}
            if meteors:
                columns["meteor"] = (np.array(meteors[index].sentences) * credit.numpy()).tolist()
                scores["meteor"] = fmean(columns["meteor"]) if strict else meteors[index].corpus
            else:
                report.missing[f"meteor{suffix}"] = cause
            report.scores.update({name + suffix: score for name, score in scores.items()})
            by_scene = tally.new_zeros(len(scene_ids), tally.shape[1])
            report.tallies[suffix] = by_scene.index_add_(0, torch.from_numpy(scene), tally)
            for row, key in enumerate(keys):
                entry = {"scene_id": key[0], "object_id": key[1], "caption": captions.get(key)}
                if suffix:
                    proposal, iou = matches[suffix].get(key, (None, None))
                    entry |= {"threshold": float(suffix[1:]), "proposal": proposal, "iou": iou}
                report.per_object.append(entry | {name: values[row] for name, values in columns.items()})
        return report

    def _corpus(self, keys: list[ObjectKey]) -> Corpus:
        """The index of these objects. Other scenes have other document frequencies, so need another."""
        if self._indexed is None or self._indexed[0] != keys:
            self._indexed = keys, Corpus([self.sentences[key] for key in keys])
        return self._indexed[1]


def _by_class(row: np.ndarray) -> dict[str, float]:
    """The scores of the classes that have one."""
    return {name: float(score) for name, score in zip(CLASSES, row, strict=False) if np.isfinite(score)}


def _wrap(words: str) -> str:
    return " ".join(filter(None, (SPECIALS[SOS], words, SPECIALS[EOS])))
