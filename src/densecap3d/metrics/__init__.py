"""Caption and detection scores, the evaluation protocols, and the SCST reward."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from densecap3d.metrics.corpus import Corpus, score_captions
    from densecap3d.metrics.cut import choose_cut
    from densecap3d.metrics.dense import DenseCaptionScore
    from densecap3d.metrics.detection import THRESHOLDS
    from densecap3d.metrics.evaluator import Evaluator
    from densecap3d.metrics.functional import bleu, bleu_statistics, cider, rouge_l
    from densecap3d.metrics.matching import Protocol, SceneResult
    from densecap3d.metrics.meteor import Meteor, MeteorError
    from densecap3d.metrics.modules import Bleu4, Cider, RougeL
    from densecap3d.metrics.ngrams import NgramIndex
    from densecap3d.metrics.report import Report, bootstrap, paired_bootstrap, summarise_seeds
    from densecap3d.metrics.reward import CiderReward
    from densecap3d.metrics.subsequences import SubsequenceIndex

__all__ = [
    "THRESHOLDS",
    "Bleu4",
    "Cider",
    "CiderReward",
    "Corpus",
    "DenseCaptionScore",
    "Evaluator",
    "Meteor",
    "MeteorError",
    "NgramIndex",
    "Protocol",
    "Report",
    "RougeL",
    "SceneResult",
    "SubsequenceIndex",
    "bleu",
    "bleu_statistics",
    "bootstrap",
    "choose_cut",
    "cider",
    "paired_bootstrap",
    "rouge_l",
    "score_captions",
    "summarise_seeds",
]

# Imported on first use, in this order: `compare` needs no PyTorch, and `score` no torchmetrics.
_MODULES = ("meteor", "corpus", "matching", "report", "evaluator", "cut", "reward", "modules", "dense")


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if (value := getattr(import_module(f"{__name__}.{module}"), name, None)) is not None:
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
