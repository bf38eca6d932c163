"""The reward of self-critical sequence training."""

from collections import defaultdict
from itertools import count
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from densecap3d.metrics.functional import cider
from densecap3d.metrics.ngrams import NgramIndex
from densecap3d.structures.scan import ObjectKey, References
from densecap3d.text.vocabulary import EOS, PAD, SPECIALS, Tokenizer, Vocabulary


class CiderReward:
    """CIDEr-D of words + `eos` against uncut references, with the document frequencies of all of them.

    Reference words outside the vocabulary get ids of their own, so `unk` earns nothing. With any
    other tokeniser, captions are spelt out on the host, so that the reward counts words and not pieces.
    """

    def __init__(self, references: References, vocabulary: Tokenizer) -> None:
        self.pieces = None if isinstance(vocabulary, Vocabulary) else vocabulary
        if not isinstance(vocabulary, Vocabulary):
            vocabulary = Vocabulary.from_captions(
                " ".join(one).split() for group in references.values() for one in group
            )
        self.words = vocabulary
        known = {word: index for word, index in vocabulary.ids.items() if index >= len(SPECIALS)}
        word_id = defaultdict(count(len(vocabulary)).__next__, known).__getitem__
        encoded = [
            [[*map(word_id, " ".join(tokens).split()), EOS] for tokens in captions]
            for captions in references.values()
        ]
        self.rows = {key: row for row, key in enumerate(references)}
        self.index = NgramIndex(encoded).float()

    def to(self, device: torch.device | str) -> Self:
        """Move the index, in place."""
        self.index.to(device)
        return self

    def __call__(self, tokens: Tensor, keys: list[ObjectKey]) -> Tensor:
        """(C, G) rewards from 0 to 10 for G captions of each of C objects.

        `tokens` is (C, G, T): words, `EOS`, then `PAD`. A caption of T words gets its `EOS` here.
        """
        objects = torch.tensor([self.rows[key] for key in keys], dtype=torch.int64)
        return self.score(tokens, objects.to(tokens.device, non_blocking=True))

    def score(self, tokens: Tensor, objects: Tensor) -> Tensor:
        """The same for (C,) objects that are given by their `rows`, on the device."""
        captions = tokens.flatten(0, 1)
        if self.pieces:
            words = [self.words.encode(self.pieces.decode(ids).split()) for ids in captions.tolist()]
            captions = pad_sequence([torch.tensor([*ids, EOS]) for ids in words], True, PAD).to(tokens.device)
        captions = torch.nn.functional.pad(captions, (0, 1), value=PAD)
        ended = ((captions == EOS) | (captions == PAD)).cumsum(1)
        captions = captions.masked_fill(ended > 0, PAD).scatter_(1, (ended == 0).sum(1, keepdim=True), EOS)
        owners = objects.repeat_interleave(tokens.shape[1])
        return cider(self.index(captions, owners)).view(tokens.shape[:2])
