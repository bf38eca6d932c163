"""The caption scores as torchmetrics classes.

Each takes `update(tokens, objects)`: (N, T) word ids padded with `PAD`, and the (N,) rows of their objects
in the index. `compute()` gives the score x 100 over all updates of all processes.
"""

import torch
from torch import Tensor
from torchmetrics import Metric

from densecap3d.metrics.functional import BLEU_STATISTICS, bleu, bleu_statistics, cider, rouge_l
from densecap3d.metrics.ngrams import NgramIndex
from densecap3d.metrics.subsequences import SubsequenceIndex


class _CaptionMetric(Metric):
    """Sums `width` statistics over the captions."""

    higher_is_better = True
    is_differentiable = False
    full_state_update = False
    total: Tensor
    captions: Tensor

    def __init__(self, width: int = 1) -> None:
        super().__init__()
        self.add_state("total", torch.zeros(width, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("captions", torch.tensor(0), dist_reduce_fx="sum")

    def add(self, statistics: Tensor) -> None:
        self.total += statistics.sum(0)
        self.captions += len(statistics)

    def compute(self) -> Tensor:
        return 100 * self.total[0] / self.captions


class Cider(_CaptionMetric):
    """Mean CIDEr-D, with the document frequencies of the whole index."""

    def __init__(self, index: NgramIndex) -> None:
        super().__init__()
        self.index = index

    def update(self, tokens: Tensor, objects: Tensor) -> None:
        self.add(cider(self.index(tokens, objects)))


class Bleu4(_CaptionMetric):
    """Corpus-level BLEU-4."""

    def __init__(self, index: NgramIndex) -> None:
        super().__init__(BLEU_STATISTICS)
        self.index = index

    def update(self, tokens: Tensor, objects: Tensor) -> None:
        self.add(bleu_statistics(self.index(tokens, objects)))

    def compute(self) -> Tensor:
        return 100 * bleu(self.total)


class RougeL(_CaptionMetric):
    """Mean ROUGE-L."""

    def __init__(self, index: SubsequenceIndex) -> None:
        super().__init__()
        self.index = index

    def update(self, tokens: Tensor, objects: Tensor) -> None:
        self.add(rouge_l(self.index, tokens, objects))
