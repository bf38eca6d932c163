"""Scoring sentences: from strings to token tensors, and from sentence scores to a corpus's."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain, count
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from densecap3d.formats.limits import MAX_CAPTION_TOKENS, check_count
from densecap3d.metrics.functional import BLEU_STATISTICS, bleu, bleu_statistics, cider, rouge_l
from densecap3d.metrics.meteor import Meteor
from densecap3d.metrics.ngrams import NgramIndex
from densecap3d.metrics.subsequences import SubsequenceIndex
from densecap3d.structures.errors import InputError
from densecap3d.text.vocabulary import PAD

Key = TypeVar("Key", bound=Hashable)

METRICS = ("cider", "bleu4", "meteor", "rouge")
# The columns of a tally, whose rows add up: 1, CIDEr-D, sentence BLEU-4, ROUGE-L, then BLEU's statistics.
COUNT, CIDER, BLEU, ROUGE, POOLED = range(5)
BATCH_PAIRS = 1 << 22  # a batch compares each position with every other, and with every reference


class Corpus:
    """The reference sentences of D objects, indexed once.

    As in pycocoevalcap, CIDEr and BLEU split at any white space, but ROUGE-L at each single space.
    """

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        ids: dict[str, int] = defaultdict(count(PAD + 1).__next__)
        self._references = [_encode(texts, None, ids) for texts in references]
        self.ngrams = NgramIndex(self._references)
        self.subsequences = SubsequenceIndex([_encode(texts, " ", ids) for texts in references])
        self.ids = dict(ids)

    def tally(self, candidates: Sequence[str]) -> Tensor:
        """(D, 14): a row of the columns above for one candidate per object."""
        ids = self._open_ids()
        tally = torch.ones(len(candidates), POOLED + BLEU_STATISTICS, dtype=torch.float64)
        for tokens, objects in _batches(_encode(candidates, None, ids), self.subsequences.width):
            matches = self.ngrams(tokens, objects)
            tally[objects, CIDER] = cider(matches)
            tally[objects, POOLED:] = bleu_statistics(matches).double()
        for tokens, objects in _batches(_encode(candidates, " ", ids), self.subsequences.width):
            tally[objects, ROUGE] = rouge_l(self.subsequences, tokens, objects)
        tally[:, BLEU] = bleu(tally[:, POOLED:])
        return tally

    def score(self, candidates: Sequence[str]) -> dict[str, float]:
        """CIDEr-D, BLEU-4 and ROUGE-L x 100 of one candidate per object."""
        return {name: float(score) for name, score in tally_scores(self.tally(candidates).sum(0)).items()}

    def cider(self, candidates: Sequence[str], objects: Sequence[int]) -> np.ndarray:
        """(N,) CIDEr-D, from 0 to 10, of any number of candidates, each for the object in that row."""
        return self._cider(_encode(candidates, None, self._open_ids()), torch.tensor(objects))

    @cached_property
    def attainable_cider(self) -> np.ndarray:
        """(D,) the CIDEr-D, from 0 to 10, that each object would get with the best of its own references."""
        counts = torch.tensor(list(map(len, self._references)))
        scores = self._cider(list(chain(*self._references)), torch.repeat_interleave(counts))
        return np.maximum.reduceat(scores, (counts.cumsum(0) - counts).numpy())

    def _cider(self, sentences: list[list[int]], objects: Tensor) -> np.ndarray:
        scores = np.zeros(len(sentences))
        for tokens, rows in _batches(sentences, self.subsequences.width):
            scores[rows.numpy()] = cider(self.ngrams(tokens, objects[rows])).numpy()
        return scores

    def _open_ids(self) -> dict[str, int]:
        """The references' word ids, and a new one for any other word."""
        return defaultdict(count(PAD + 1 + len(self.ids)).__next__, self.ids)


def tally_scores(tally: Tensor, pooled: bool = True) -> dict[str, Tensor]:
    """Scores x 100 from (..., 14) sums of tally rows. BLEU-4 is corpus-level if `pooled`, else a mean."""
    mean = 100 * tally / tally[..., COUNT, None]
    bleu4 = 100 * bleu(tally[..., POOLED:]) if pooled else mean[..., BLEU]
    return {"cider": mean[..., CIDER], "bleu4": bleu4, "rouge": mean[..., ROUGE]}


def score_captions(
    candidates: Mapping[Key, str],
    references: Mapping[Key, Sequence[str]],
    metrics: Sequence[str] = ("cider", "bleu4", "rouge"),
) -> dict[str, float]:
    """Scores x 100 of one tokenised candidate per key of `references`; other candidates are ignored.

    Asking for "meteor" starts a Java process, and raises `MeteorError` if that fails.
    """
    if unknown := [name for name in metrics if name not in METRICS]:
        raise InputError(f"unknown metric {unknown[0]!r}: choose among {', '.join(METRICS)}")
    if not references:
        raise InputError("there are no references to score against")
    for key, texts in references.items():
        if isinstance(texts, str) or not texts:
            raise InputError(f"the references of {key!r} must be a list of one or more sentences")
        if not isinstance(candidates.get(key), str):
            raise InputError(f"{key!r} has references, so it needs one candidate, as a string")
    ordered, sentences = [candidates[key] for key in references], list(references.values())
    with ExitStack() as stack:
        job = stack.enter_context(Meteor()).submit([ordered], sentences) if "meteor" in metrics else None
        scores = Corpus(sentences).score(ordered)
        if job:
            scores["meteor"] = job.result()[0].corpus
    return {name: scores[name] for name in metrics}


def _encode(texts: Sequence[str], separator: str | None, ids: dict[str, int]) -> list[list[int]]:
    word_id = ids.__getitem__
    return [list(map(word_id, text.split(separator))) for text in texts]


def _batches(sentences: list[list[int]], references: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Padded sentences of similar length, with their rows, so that a long one does not pad all others."""
    length = np.fromiter(map(len, sentences), np.int64)
    check_count("a candidate", length.max(initial=0) - 2, MAX_CAPTION_TOKENS, "tokens between its markers")
    words = np.fromiter(chain(*sentences, [PAD]), np.int64)
    start, band = length.cumsum() - length, length // 6
    for alike in (np.flatnonzero(band == value) for value in np.unique(band)):
        position = np.arange(max(length[alike].max(), 1))
        size = max(BATCH_PAIRS // (len(position) * max(len(position), references)), 1)
        for rows in np.split(alike, range(size, len(alike), size)):
            tokens = words[np.where(position < length[rows, None], start[rows, None] + position, -1)]
            yield torch.from_numpy(tokens), torch.from_numpy(rows)
