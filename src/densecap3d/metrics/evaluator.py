"""Dense captioning scores: m@kIoU at both thresholds, mAP and AR, from one pass over the scenes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from statistics import fmean
from typing import Any, get_args

import numpy as np
import torch

from densecap3d.metrics import benchmark
from densecap3d.metrics.breakdown import ATTAINABLE, Found, gather_evidence, lost_cider, scores_by
from densecap3d.metrics.corpus import COUNT, METRICS, Corpus, tally_scores
from densecap3d.metrics.detection import SIZES, THRESHOLDS, Ranking
from densecap3d.metrics.matching import Protocol, SceneResult, box_rows, match_scene
from densecap3d.metrics.meteor import Meteor, MeteorError
from densecap3d.metrics.report import Report, with_f1
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import ObjectKey, Objects, References
from densecap3d.text.vocabulary import EOS, SOS, SPECIALS

REFERENCE_TOKENS = 30


class Evaluator:
    """Scores any number of validations against one set of references.

    Args:
        references: By scene id and integer object id, the tokens of each caption, uncut and without markers.
        protocol: How proposals are matched, and what a missed object scores.
        meteor: Without one, METEOR is reported as missing.
        classes: The names of the classes that the proposals and the true boxes have.
        cut: How many tokens of a reference count; None for references that are cut already. The protocols
            "benchmark" and "leo" never cut.
        verbatim: Score the captions as they are, without putting `sos` and `eos` around them.

    Example:
        evaluator = Evaluator(references, "vote2cap")
        result = evaluator.match("scene0011_00", proposals, objects)
        result = result.with_captions({proposal: caption(proposal) for proposal in result.needed})
        print(evaluator.score([result]).scores["cider@0.5"])
    """

    def __init__(
        self,
        references: References,
        protocol: Protocol,
        meteor: Meteor | None = None,
        *,
        classes: Sequence[str] = CLASSES,
        cut: int | None = REFERENCE_TOKENS,
        verbatim: bool = False,
    ) -> None:
        if protocol not in get_args(Protocol):
            raise InputError(f"unknown protocol {protocol!r}: choose among {', '.join(get_args(Protocol))}")
        _check_keys(references)
        _check_tokens(references)
        self.protocol, self.meteor, self.classes, self.verbatim = protocol, meteor, classes, verbatim
        # The benchmark knows only described objects. Without any, boxes are scored as under the others.
        self._benchmark = protocol == "benchmark" and bool(references)
        if self._benchmark:
            references = {
                key: one for key, one in references.items() if not benchmark.RESCAN.fullmatch(key[0])
            }
        if protocol in ("benchmark", "leo"):
            cut = None
        self.texts = {key: [" ".join(one[:cut]) for one in references[key]] for key in sorted(references)}
        self.sentences = {key: list(map(with_markers, texts)) for key, texts in self.texts.items()}
        self.described: dict[str, list[int]] = defaultdict(list)
        for scene_id, object_id in references:
            self.described[scene_id].append(object_id)
        self._indexed: tuple[list[ObjectKey], Corpus] | None = None

    def match(self, scene_id: str, proposals: Proposals, objects: Objects) -> SceneResult:
        """Match one scene's proposals to its true boxes. The result still needs its captions."""
        if (count := proposals.class_prob.shape[1]) != len(self.classes):
            raise InputError(f"the model has {count} classes, but the evaluation has {len(self.classes)}")
        _check_keys((scene_id, object_id) for object_id in objects.object_id.tolist())
        protocol = "strict" if self.protocol == "benchmark" and not self._benchmark else self.protocol
        return match_scene(scene_id, proposals, objects, self.described.get(scene_id, ()), protocol)

    def score(self, results: Iterable[SceneResult], captions: bool = True) -> Report:
        """Score the scenes given, in any order and each once. Without `captions`, only their boxes."""
        scenes = dict(sorted({result.scene_id: result for result in results}.items()))
        if self._benchmark:
            scenes = {scene_id: scene for scene_id, scene in scenes.items() if scene_id in self.described}
        if not scenes:
            raise InputError("there are no scenes to score")
        keys = [key for key in self.sentences if key[0] in scenes]
        truth = {scene_id: scene.truth for scene_id, scene in scenes.items()}
        report = Report(self.protocol, {})
        if captions:
            found = {
                f"@{threshold}": {
                    (scene_id, object_id): scene.captions[match.proposal]
                    for scene_id, scene in scenes.items()
                    for object_id, match in scene.matches[threshold].items()
                }
                for threshold in THRESHOLDS
            }
            report = self._score_captions(keys, found, truth, scenes)
        report = self._with_detection(report, list(scenes.values()))
        report.scores["objects"] = len(keys)
        if self._benchmark and captions:
            report = with_f1(report, [scene.predictions for scene in scenes.values()])
        return replace(report, data_fingerprint=self._fingerprint(keys, truth.values()))

    def score_matched(
        self, captions: Mapping[ObjectKey, str], truth: Mapping[str, Objects] | None = None
    ) -> Report:
        """Score captions that come matched to objects. An absent or empty caption is a miss.

        The true boxes only serve to give the scores by class and by size.
        """
        if self.protocol == "benchmark":
            raise InputError("the benchmark protocol counts boxes, and these captions come without any")
        _check_keys(captions)
        keys = list(self.sentences)
        found = {key: captions[key] for key in keys if captions.get(key)}
        report = self._score_captions(keys, {"": found}, truth or {}, {})
        report.scores.update(matched=len(found), objects=len(keys))
        return replace(report, data_fingerprint=self._fingerprint(keys, ()))

    def _score_captions(
        self,
        keys: list[ObjectKey],
        found: Found,
        truth: Mapping[str, Objects],
        scenes: dict[str, SceneResult],
    ) -> Report:
        """The caption scores of the objects `keys`, and the evidence for them."""
        names = [name + suffix for suffix in found for name in (*METRICS, "distinct")]
        report = Report(self.protocol, dict.fromkeys(names))
        if not keys:
            return replace(report, missing=dict.fromkeys(names, "these scenes have no described objects"))
        columns = self._add_scores(report, keys, found)
        for suffix, captions in found.items():
            if captions:
                report.scores[f"distinct{suffix}"] = 100 * len(set(captions.values())) / len(captions)
            else:
                report.missing[f"distinct{suffix}"] = "no object was matched"
            own = {name: columns[name + suffix] for name in METRICS if name + suffix in columns}
            for row, key in enumerate(keys):
                entry: dict[str, Any] = {
                    "scene_id": key[0],
                    "object_id": key[1],
                    "caption": captions.get(key),
                }
                if suffix:
                    scene, threshold = scenes[key[0]], float(suffix[1:])
                    proposal, iou = scene.matches[threshold].get(key[1], (None, None))
                    entry |= {"threshold": threshold, "proposal": proposal, "iou": iou}
                    entry["predictions"] = scene.predictions
                report.per_object.append(entry | {name: values[row] for name, values in own.items()})
        evidence = gather_evidence(
            {key: self.texts[key] for key in keys}, found, columns, truth, scenes, self.classes
        )
        return replace(
            report,
            evidence=evidence,
            class_scores=scores_by(evidence, lambda row: row.label, self.classes),
            size_scores=scores_by(evidence, lambda row: row.size_group, SIZES),
            lost_cider=lost_cider(evidence, f"cider{list(found)[-1]}"),
        )

    def _add_scores(self, report: Report, keys: list[ObjectKey], found: Found) -> dict[str, list[float]]:
        """Enter the four scores and their tallies in the report, and return each one's sentence scores."""
        wrap = str if self.verbatim else with_markers
        candidates = [[wrap(captions.get(key, "")) for key in keys] for captions in found.values()]
        job = self.meteor and self.meteor.submit(candidates, [self.sentences[key] for key in keys])
        corpus = self._corpus(keys)
        tallies, attainable = [corpus.tally(texts) for texts in candidates], 100 * corpus.attainable_cider
        meteors, cause = [], "not requested"
        try:
            meteors = job.result() if job else []
        except MeteorError as error:
            cause = str(error)

        scene_ids, scene = np.unique([scene_id for scene_id, _ in keys], return_inverse=True)
        columns: dict[str, list[float]] = {}
        for index, ((suffix, captions), tally) in enumerate(zip(found.items(), tallies, strict=True)):
            credit = torch.tensor([key in captions or report.pooled for key in keys])
            tally[~credit, COUNT + 1 :] = 0
            scores = {name: float(one) for name, one in tally_scores(tally.sum(0), report.pooled).items()}
            sentences = {name: values.tolist() for name, values in tally_scores(tally, pooled=False).items()}
            if meteors:
                sentences["meteor"] = (np.array(meteors[index].sentences) * credit.numpy()).tolist()
                scores["meteor"] = meteors[index].corpus if report.pooled else fmean(sentences["meteor"])
            else:
                report.missing[f"meteor{suffix}"] = cause
            if len(keys) == 1:
                report.missing[f"cider{suffix}"] = "it weighs words by their rarity, so one object is too few"
                del scores["cider"], sentences["cider"]
            report.scores.update({name + suffix: score for name, score in scores.items()})
            columns |= {name + suffix: values for name, values in sentences.items()}
            by_scene = tally.new_zeros(len(scene_ids), tally.shape[1])
            report.tallies[suffix] = by_scene.index_add_(0, torch.from_numpy(scene), tally)
        return columns | ({ATTAINABLE: attainable.tolist()} if len(keys) > 1 else {})

    def _with_detection(self, report: Report, scenes: list[SceneResult]) -> Report:
        """The report with mAP, AR and the number of matches."""

        def by_class(row: np.ndarray) -> dict[str, float]:
            return {name: float(one) for name, one in zip(self.classes, row, strict=True) if np.isfinite(one)}

        ranking = Ranking([scene.boxes for scene in scenes])
        precision, recall = ranking.precision_and_recall()
        by_size = {size: ranking.precision_and_recall([size])[0] for size in SIZES}
        scores, class_ap, size_ap = dict(report.scores), {}, {}
        for level, threshold in enumerate(THRESHOLDS):
            ap = class_ap[f"ap@{threshold}"] = by_class(precision[level])
            if self._benchmark:  # where a class without objects scores 0
                scores[f"map@{threshold}"] = sum(ap.values()) / len(self.classes)
            else:
                scores[f"map@{threshold}"] = fmean(ap.values() or [0])
                scores[f"ar@{threshold}"] = fmean(by_class(recall[level]).values() or [0])
            scores[f"matched@{threshold}"] = sum(len(scene.matches[threshold]) for scene in scenes)
            size_ap[f"ap@{threshold}"] = {
                size: fmean(own.values()) for size in SIZES if (own := by_class(by_size[size][level]))
            }
        return replace(report, scores=scores, class_ap=class_ap, size_ap=size_ap)

    def _corpus(self, keys: list[ObjectKey]) -> Corpus:
        """The index of these objects. Other scenes have other document frequencies, so need another."""
        if self._indexed is None or self._indexed[0] != keys:
            self._indexed = keys, Corpus([self.sentences[key] for key in keys])
        return self._indexed[1]

    def _fingerprint(self, keys: list[ObjectKey], truth: Iterable[Objects]) -> str:
        """A digest of the references as they are scored, and of the true boxes."""
        digest = hashlib.sha256(ascii({key: self.sentences[key] for key in keys}).encode())
        for objects in truth:
            digest.update(np.column_stack([box_rows(objects), objects.label, objects.object_id]).tobytes())
        return digest.hexdigest()[:16]


def _check_keys(keys: Iterable[Any]) -> None:
    """Refuse keys that would match no object, as every caption would then score 0."""
    for key in keys:
        if not (isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], Integral)):
            raise InputError(
                f"{key!r:.80} must be a scene id and an integer object id, as ('scene0011_00', 5)"
            )


def _check_tokens(references: References) -> None:
    """Refuse a reference that is a string, whose letters would be taken for its words."""
    for key, captions in references.items():
        if any(isinstance(caption, str) for caption in captions):
            raise InputError(
                f"the references of {key!r:.80} must each be a sequence of tokens, as [('a', 'chair', '.')]. "
                "densecap3d.text.tokenize.tokenize splits a sentence"
            )


def with_markers(words: str) -> str:
    """The sentence between `sos` and `eos`."""
    return " ".join(filter(None, (SPECIALS[SOS], words, SPECIALS[EOS])))
