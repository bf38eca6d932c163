"""The outcome of an evaluation, and how far to trust it: over point-sampling seeds, and over scenes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean, stdev
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densecap3d.metrics.corpus import tally_scores

RESAMPLES = 2000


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
            "class_ap": self.class_ap,
            "size_ap": self.size_ap,
        } | seeds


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
    class_ap = _mean_table([report.class_ap for report in reports])
    size_ap = _mean_table([report.size_ap for report in reports])
    per_seed = [report.scores for report in reports]
    return Report(first.protocol, scores, missing, class_ap, per_seed=per_seed, size_ap=size_ap)


def _mean_table(tables: list[dict[str, dict[str, float]]]) -> dict[str, dict[str, float]]:
    return {
        level: {name: mean(table[level][name] for table in tables) for name in names}
        for level, names in tables[0].items()
    }


def bootstrap(report: Report) -> dict[str, dict[str, float]]:
    """The 95% interval, `low` to `high`, of CIDEr, BLEU-4 and ROUGE-L when scenes are drawn again."""
    return {name: _interval(draws) for name, draws in _resample(report).items()}


def compare(report: Report, baseline: Report) -> dict[str, dict[str, float]]:
    """Paired bootstrap: per score, the `difference` from the baseline, its interval and a two-sided `p`."""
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
            **_interval(gaps),
            "p": min(2 * (rarer + 1) / (RESAMPLES + 1), 1.0),
        }
    return comparison


def _resample(report: Report) -> dict[str, np.ndarray]:
    """Scores of the same seeded draws for every report. One scene alone gives nothing to draw from."""
    draws: dict[str, np.ndarray] = {}
    for suffix, tally in report.tallies.items():
        if (scenes := len(tally)) > 1:
            weights = np.random.default_rng(0).multinomial(scenes, np.full(scenes, 1 / scenes), RESAMPLES)
            scores = tally_scores(torch.from_numpy(weights).double() @ tally, report.protocol != "strict")
            draws |= {name + suffix: values.numpy() for name, values in scores.items()}
    return draws


def _interval(draws: np.ndarray) -> dict[str, float]:
    low, high = np.percentile(draws, [2.5, 97.5]).tolist()
    return {"low": low, "high": high}
