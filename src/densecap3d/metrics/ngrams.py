"""Reference n-grams, indexed once, and the look-up of candidates among them.

An n-gram's id is the rank of the pair (id of its first n - 1 words, last word) among all such pairs. Ids
are therefore exact and small whatever the vocabulary: nothing is hashed, so nothing can collide.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from densecap3d.text.vocabulary import PAD

ORDERS = 4
LAST_KEY = np.iinfo(np.int64).max
RAREST = 9.0
"""The most that an estimated inverse document frequency can be: that of one document in about 8,000."""

TokenReferences = Sequence[Sequence[Sequence[int]]]
"""Per object, per reference, the word ids, all above `PAD`."""


class Words(NamedTuple):
    """The M words of all references of D objects, which have at most R references each."""

    token: np.ndarray  # (M,)
    owner: np.ndarray  # (M,) the object
    reference: np.ndarray  # (M,) which of the object's references
    position: np.ndarray  # (M,) within the reference
    references: np.ndarray  # (D,) how many each object has
    length: np.ndarray  # (D, R) words per reference, -1 where there is none

    @classmethod
    def flatten(cls, references: TokenReferences) -> Self:
        count = np.fromiter(map(len, references), np.int64)
        if not count.size or not count.all():
            raise ValueError("there must be at least one object, and a reference for every object")
        sentences = list(chain.from_iterable(references))
        sizes = np.fromiter(map(len, sentences), np.int64)
        token = np.fromiter(chain.from_iterable(sentences), np.int64, sizes.sum())
        exists = np.arange(count.max()) < count[:, None]
        length = np.full(exists.shape, -1)
        length[exists] = sizes
        owner, reference = (index.repeat(sizes) for index in exists.nonzero())
        position = np.arange(len(token)) - (sizes.cumsum() - sizes).repeat(sizes)
        return cls(token, owner, reference, position, count, length)


class Tables(nn.Module):
    """Arrays that follow a module from device to device, but stay out of its checkpoints."""

    def store(self, **arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)


def find(table: Tensor, keys: Tensor) -> Tensor:
    """The row of each key in a sorted table that ends in `LAST_KEY`; that last row for absent keys."""
    row = torch.searchsorted(table, keys)
    return row.masked_fill_(table.take(row) != keys, len(table) - 1)


class ObjectTable(Tables):
    """One cell per reference for every item (a word or an n-gram) that an object's references hold.

    The cells of all items lie end to end, so an object with many references costs the others nothing.
    """

    keys: Tensor
    start: Tensor

    def allot(self, owner: np.ndarray, item: np.ndarray, items: int, count: np.ndarray) -> np.ndarray:
        """Index the (M,) occurrences of items below `items`, and return the first cell of each."""
        self.items, self.width = items, int(count.max())
        keys, entry = np.unique(owner * items + item, return_inverse=True)
        start = np.append(0, count[keys // items].cumsum())
        self.cells = int(start[-1]) + self.width  # the spare ones stay empty, and stand for absent items
        self.store(keys=np.append(keys, LAST_KEY), start=start)
        return start[entry]

    def gather(self, cells: Tensor, objects: Tensor, item: Tensor) -> Tensor:
        """The (N, T, R) cells of (N, T) items. Those past an object's own references hold rubbish."""
        start = self.start.take(find(self.keys, objects[:, None] * self.items + item))
        return cells.unfold(0, self.width, 1).index_select(0, start.flatten()).view(*item.shape, self.width)


class Order(ObjectTable):
    """The n-grams of one length."""

    grams: Tensor  # (G + 1,) sorted (prefix, word) pairs
    weight: Tensor  # (G + 1,) squared inverse document frequency
    counts: Tensor  # per cell, how often the reference holds the n-gram
    norm: Tensor  # (D, R) the length of each reference's tf-idf vector

    def __init__(
        self, words: Words, at: np.ndarray, grams: np.ndarray, gram: np.ndarray, idf: np.ndarray | None
    ) -> None:
        """`gram` holds, for the words `at` which an n-gram ends, its row in `grams` and in any `idf`."""
        super().__init__()
        owner, reference = words.owner[at], words.reference[at]
        cell = self.allot(owner, gram, len(grams) + 1, words.references) + reference
        counts = np.bincount(cell, minlength=self.cells).astype(np.int16)
        if idf is None:
            documents = np.bincount(self.keys[:-1].numpy() % self.items, minlength=self.items)
            weight = np.log(len(words.references) / documents.clip(min=1)) ** 2
        else:
            weight = np.append(idf, RAREST).clip(max=RAREST) ** 2
        squares = np.bincount(owner * self.width + reference, counts[cell] * weight[gram], words.length.size)
        norm = np.sqrt(squares).reshape(words.length.shape)
        self.store(grams=np.append(grams, LAST_KEY), weight=weight, counts=counts, norm=norm)


class Matches(NamedTuple):
    """The 1- to 4-grams that end at each of T positions of N candidates, and R references per candidate."""

    real: Tensor  # (4, N, T) bool, false in the padding and before the n-th word
    earlier: Tensor  # (4, N, T) how often the candidate has already held this n-gram
    weight: Tensor  # (4, N, T) its squared inverse document frequency
    counts: Tensor  # (4, N, T, R) how often each reference holds it
    norm: Tensor  # (4, N, R) the length of each reference's tf-idf vector
    length: Tensor  # (N,) words in the candidate
    reference_length: Tensor  # (N, R) -1 where there is no reference


class NgramIndex(Tables):
    """The references of D objects for CIDEr-D and BLEU. Each object is one document.

    With a `rarity`, which gives the inverse document frequency of word ids, nothing is counted across the
    objects: an n-gram is as rare as its words together.
    """

    length: Tensor

    def __init__(
        self, references: TokenReferences, rarity: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> None:
        super().__init__()
        words = Words.flatten(references)
        self.unknown = int(words.token.max(initial=PAD)) + 1
        at, gram = np.arange(len(words.token)), words.token
        idf = word_idf = rarity(np.arange(self.unknown)) if rarity else None
        orders = [Order(words, at, np.arange(self.unknown), gram, idf)]
        for n in range(1, ORDERS):
            longer = np.flatnonzero(words.position[at] >= n)
            at = at[longer]
            pairs = gram[longer - 1] * (self.unknown + 1) + words.token[at]
            grams, gram = np.unique(pairs, return_inverse=True)
            if idf is not None and word_idf is not None:
                idf = idf[grams // (self.unknown + 1)] + word_idf[grams % (self.unknown + 1)]
            orders.append(Order(words, at, grams, gram, idf))
        self.orders = nn.ModuleList(orders)
        self.store(length=words.length)

    def forward(self, tokens: Tensor, objects: Tensor) -> Matches:
        """Look up (N, T) candidates, padded with `PAD`, in the references of their (N,) objects.

        Ids that no reference holds are allowed. Shapes depend on no value, so a GPU is never waited for.
        """
        tokens = nn.functional.pad(tokens, (1, 0), value=PAD)  # no n-gram reaches back past this column
        word = gram = tokens.clamp(max=self.unknown)
        weight, counts, norm = [], [], []
        for n, order in enumerate(cast(Sequence[Order], self.orders)):
            if n:
                gram = find(order.grams, gram.roll(1, 1) * (self.unknown + 1) + word)
            weight.append(order.weight.take(gram))
            counts.append(order.gather(order.counts, objects, gram))
            norm.append(order.norm[objects])
        filled, reference_length = tokens != PAD, self.length[objects]
        position = torch.arange(tokens.shape[1], device=tokens.device)
        real = filled & (position > torch.arange(ORDERS, device=tokens.device)[:, None, None])
        own = torch.stack(counts) * (reference_length >= 0)[:, None].short()
        return Matches(
            real,
            _earlier(tokens),
            torch.stack(weight),
            own,
            torch.stack(norm),
            filled.sum(1),
            reference_length,
        )


def _earlier(tokens: Tensor) -> Tensor:
    """(4, N, T): how often the n-gram that ends at each position has ended at an earlier one."""
    by_time = tokens.T.int().contiguous()  # with the candidates last, every step runs over long rows
    position = torch.arange(len(by_time), device=tokens.device)
    same = ((by_time[:, None] == by_time) & (position[:, None] < position)[..., None]).short()
    earlier = same.new_zeros(ORDERS, *by_time.shape)
    for n in range(ORDERS):
        torch.sum(same, 0, out=earlier[n, n:])
        same = same[1:, 1:] & same[:-1, :-1]
    return earlier.transpose(1, 2).contiguous()
