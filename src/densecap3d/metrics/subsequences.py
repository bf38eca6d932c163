"""Longest common subsequences, by the bit-parallel recurrence of Crochemore et al. (2001)."""

import numpy as np
import torch
from torch import Tensor

from densecap3d.metrics.ngrams import ObjectTable, TokenReferences, Words
from densecap3d.text.vocabulary import PAD

BITS = 62  # positions per integer, which leaves room for the carry and the sign
ONES = (1 << BITS) - 1


class SubsequenceIndex(ObjectTable):
    """The references of D objects for ROUGE-L: where each word stands in each reference, as bits."""

    places: Tensor  # (blocks of BITS positions, cells)
    length: Tensor  # (D, R) words per reference, -1 where there is none

    def __init__(self, references: TokenReferences) -> None:
        super().__init__()
        words = Words.flatten(references)
        self.unknown = int(words.token.max(initial=PAD)) + 1
        cell = self.allot(words.owner, words.token, self.unknown + 1, words.references) + words.reference
        block, bit = np.divmod(words.position, BITS)
        places = np.zeros((block.max(initial=0) + 1, self.cells), np.int64)
        np.add.at(places.reshape(-1), block * self.cells + cell, 1 << bit)
        self.store(places=places, length=words.length)

    def forward(self, tokens: Tensor, objects: Tensor) -> Tensor:
        """(N, R): the words that (N, T) candidates share in order with each reference of their objects."""
        length = self.length[objects]
        # Each word that lengthens the subsequence carries a bit out of the last block.
        carries = list(length.new_zeros(tokens.shape[1], *length.shape))
        for block in self.places:
            places = self.gather(block, objects, tokens.clamp(max=self.unknown))
            free = torch.full_like(length, ONES)
            for step, place in enumerate(places.transpose(0, 1).contiguous()):
                taken = free & place
                total = free + taken + carries[step]
                carries[step] = total >> BITS
                free = (total & ONES) | (free ^ taken)
        return sum(carries, torch.zeros_like(length)) * (length >= 0)
