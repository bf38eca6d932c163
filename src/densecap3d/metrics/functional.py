"""CIDEr-D, BLEU-4 and ROUGE-L on token tensors, on their native scales and equal to pycocoevalcap's."""

import torch
from torch import Tensor

from densecap3d.metrics.ngrams import ORDERS, Matches
from densecap3d.metrics.subsequences import SubsequenceIndex
from densecap3d.text.vocabulary import PAD

CIDER_SIGMA = 6.0
ROUGE_BETA = 1.2
BLEU_STATISTICS = 2 * ORDERS + 2


def cider(matches: Matches) -> Tensor:
    """(N,) CIDEr-D, from 0 to 10."""
    weight = matches.weight * matches.real
    # Over the c places of an n-gram, `earlier` runs from 0 to c - 1: the sums are min(c, count) and c ** 2.
    clipped = matches.counts * (matches.counts - matches.earlier[..., None]).clamp_(0, 1)
    product = clipped.to(weight.dtype).mul_(weight[..., None]).sum(2)
    norms = (weight * (2 * matches.earlier + 1)).sum(2, keepdim=True).sqrt() * matches.norm
    similarity = (product / norms.masked_fill(norms == 0, 1)).mean(0)
    # pycocoevalcap counts bigrams for the length, so no word and one word are alike.
    gap = (matches.length[:, None].clamp(min=1) - matches.reference_length.clamp(min=1)).to(weight.dtype)
    penalty = torch.exp(gap.square() / (-2 * CIDER_SIGMA**2))
    return 10 * (similarity * penalty).sum(1) / (matches.reference_length >= 0).sum(1)


def bleu_statistics(matches: Matches) -> Tensor:
    """(N, 10) counts that add up over a corpus: correct 1- to 4-grams, all of them, and both lengths."""
    correct = (matches.earlier < matches.counts.amax(3)).sum(2)
    references = matches.reference_length
    gap = references - matches.length[:, None]
    distance = 2 * gap.abs() + (gap > 0)  # the shorter of two equally close references wins
    closest = distance.masked_fill(references < 0, torch.iinfo(distance.dtype).max).argmin(1, keepdim=True)
    return torch.cat(
        [correct.T, matches.real.sum(2).T, matches.length[:, None], references.gather(1, closest)], 1
    )


def bleu(statistics: Tensor) -> Tensor:
    """BLEU-4, from 0 to 1, of (..., 10) statistics: one sentence's, or their sum over a corpus."""
    correct, total, length, reference_length = statistics.double().split([ORDERS, ORDERS, 1, 1], -1)
    precision = ((correct + 1e-15) / (total + 1e-9)).prod(-1) ** (1 / ORDERS)
    brevity = (1 - (reference_length + 1e-9) / (length + 1e-15)).clamp(max=0).exp()
    return precision * brevity.squeeze(-1)


def rouge_l(index: SubsequenceIndex, tokens: Tensor, objects: Tensor) -> Tensor:
    """(N,) ROUGE-L, from 0 to 1, of (N, T) candidates, padded with `PAD`, for their (N,) objects."""
    common = index(tokens, objects).double()
    precision = common.amax(1) / (tokens != PAD).sum(1).clamp(min=1)
    recall = (common / index.length[objects].clamp(min=1)).amax(1)
    return (1 + ROUGE_BETA**2) * precision * recall / (recall + ROUGE_BETA**2 * precision).clamp(min=1e-12)
