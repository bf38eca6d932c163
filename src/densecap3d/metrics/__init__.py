"""Caption and detection scores, the evaluation protocols, and the SCST reward."""

from densecap3d.metrics.corpus import Corpus, score_captions
from densecap3d.metrics.detection import THRESHOLDS
from densecap3d.metrics.evaluator import Evaluator
from densecap3d.metrics.functional import bleu, bleu_statistics, cider, rouge_l
from densecap3d.metrics.matching import Protocol, SceneResult
from densecap3d.metrics.meteor import Meteor, MeteorError
from densecap3d.metrics.modules import Bleu4, Cider, RougeL
from densecap3d.metrics.ngrams import NgramIndex
from densecap3d.metrics.report import Report, bootstrap, compare, summarise_seeds
from densecap3d.metrics.reward import CiderReward
from densecap3d.metrics.subsequences import SubsequenceIndex

__all__ = [
    "THRESHOLDS",
    "Bleu4",
    "Cider",
    "CiderReward",
    "Corpus",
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
    "cider",
    "compare",
    "rouge_l",
    "score_captions",
    "summarise_seeds",
]
