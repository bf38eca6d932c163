"""The outcome of an evaluation, and how far to trust it: over point-sampling seeds, and over scenes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from statistics import mean, stdev
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densecap3d.formats.evidence import ObjectEvidence
from densecap3d.metrics.benchmark import f1
from densecap3d.metrics.corpus import COUNT, METRICS, tally_scores
from densecap3d.metrics.resampling import RESAMPLES, interval, scene_draws

TABLES = ("class_ap", "size_ap", "class_scores", "size_scores", "lost_cider")


@dataclass(frozen=True)
class Report:
    """Scores x 100, and counts. Names end in the IoU threshold, as `cider@0.5`, if there were boxes."""

    protocol: str
    scores: dict[str, float | None]
    missing: dict[str, str] = field(default_factory=dict)  # why a score is None
    class_ap: dict[str, dict[str, float]] = field(default_factory=dict)  # "ap@0.5" -> class -> AP
    per_object: list[dict[str, Any]] = field(default_factory=list)  # a row per object and threshold
    tallies: dict[str, Tensor] = field(default_factory=dict, compare=False)  # "@0.5" -> a row per scene
    per_seed: list[dict[str, float | None]] = field(default_factory=list)  # the scores behind a mean
    size_ap: dict[str, dict[str, float]] = field(default_factory=dict)  # "ap@0.5" -> size -> mAP
    class_scores: dict[str, dict[str, float]] = field(default_factory=dict)  # "cider@0.5" -> class -> mean
    size_scores: dict[str, dict[str, float]] = field(default_factory=dict)  # "cider@0.5" -> size -> mean
    lost_cider: dict[str, float] = field(default_factory=dict)  # "attainable", and each cause's share
    evidence: list[ObjectEvidence] = field(default_factory=list)  # a row per object and seed
    data_fingerprint: str = ""  # of the references and the true boxes
    predictions: list[int] = field(default_factory=list)  # the boxes of each scene, where they cost F1

    @property
    def pooled(self) -> bool:
        """Whether a miss is scored as an empty caption, and BLEU and METEOR are those of the whole corpus."""
        return self.protocol in ("vote2cap", "scan2cap", "leo")

    @property
    def spread(self) -> dict[str, float | None]:
        """The sample standard deviation of each score over the seeds; empty for a single evaluation."""
        return {
            name: None if score is None else stdev(seed[name] or 0.0 for seed in self.per_seed)
            for name, score in self.scores.items()
            if self.per_seed
        }

    def to_json(self) -> dict[str, Any]:
        """The scores at the top level, and all else but the per-object rows."""
        seeds = {"spread": self.spread, "per_seed": self.per_seed} if self.per_seed else {}
        return {
            **self.scores,
            "protocol": self.protocol,
            "missing": self.missing,
            **{name: getattr(self, name) for name in TABLES},
            "data_fingerprint": self.data_fingerprint,
        } | seeds


def with_f1(report: Report, predictions: list[int]) -> Report:
    """The report with the benchmark's precision, recall and F1, given how many boxes each scene has."""
    scores, missing = dict(report.scores), dict(report.missing)
    objects, boxes = len(report.evidence), sum(predictions)
    for suffix, name in product(report.tallies, METRICS):
        keys = [f"{name}_{kind}{suffix}" for kind in ("precision", "recall", "f1")]
        if (recall := scores[name + suffix]) is None:
            scores |= dict.fromkeys(keys)
            missing |= dict.fromkeys(keys, missing[name + suffix])
        else:
            total = recall * objects
            scores |= zip(
                keys, (total / max(boxes, 1), recall, float(f1(total, objects, boxes))), strict=True
            )
    return replace(report, scores=scores | {"predicted": boxes}, missing=missing, predictions=predictions)


def summarise_seeds(reports: Sequence[Report]) -> Report:
    """The mean of evaluations that differ in their sampled points. A score that one lacks is missing."""
    first = reports[0]
    if len(reports) == 1:
        return first
    missing = {name: cause for report in reports for name, cause in report.missing.items()}
    scores = {
        name: None if name in missing else mean(report.scores[name] or 0 for report in reports)
        for name in first.scores
    }
    return Report(
        first.protocol,
        scores,
        missing,
        per_seed=[report.scores for report in reports],
        evidence=[row._replace(seed=seed) for seed, report in enumerate(reports) for row in report.evidence],
        data_fingerprint=first.data_fingerprint,
        **{name: _mean([getattr(report, name) for report in reports]) for name in TABLES},
    )


def _mean(tables: list[Any]) -> Any:
    """The mean of numbers, or of each entry that all of the nested tables have."""
    if not isinstance(tables[0], dict):
        return mean(tables)
    shared = [name for name in tables[0] if all(name in table for table in tables)]
    return {name: _mean([table[name] for table in tables]) for name in shared}


def bootstrap(report: Report) -> dict[str, dict[str, float]]:
    """The 95% interval, `low` to `high`, of CIDEr, BLEU-4 and ROUGE-L when scenes are drawn again."""
    return {name: interval(draws) for name, draws in _resample(report).items()}


def paired_bootstrap(report: Report, baseline: Report) -> dict[str, dict[str, float]]:
    """Per score, the `difference` from the baseline, its interval and a two-sided `p`."""
    described = [
        [(row["scene_id"], row["object_id"]) for row in one.per_object] for one in (report, baseline)
    ]
    if report.protocol != baseline.protocol or described[0] != described[1]:
        raise ValueError("a paired comparison needs the same protocol and the same objects")
    others, comparison = _resample(baseline), {}
    for name, draws in _resample(report).items():
        gaps = draws - others[name]
        rarer = int(min((gaps <= 0).sum(), (gaps >= 0).sum()))
        comparison[name] = {
            "difference": (report.scores[name] or 0.0) - (baseline.scores[name] or 0.0),
            **interval(gaps),
            "p": min(2 * (rarer + 1) / (RESAMPLES + 1), 1.0),
        }
    return comparison


def _resample(report: Report) -> dict[str, np.ndarray]:
    """Scores of the same seeded draws for every report. One scene alone gives nothing to draw from."""
    draws: dict[str, np.ndarray] = {}
    for suffix, tally in report.tallies.items():
        if len(tally) > 1:
            weights = scene_draws(len(tally))
            drawn = torch.from_numpy(weights) @ tally
            objects = drawn[:, COUNT].numpy()
            for name, score in tally_scores(drawn, report.pooled).items():
                if report.predictions:
                    total = score.numpy() * objects
                    draws[f"{name}_f1{suffix}"] = f1(total, objects, weights @ report.predictions)
                else:
                    draws[name + suffix] = score.numpy()
    return draws
