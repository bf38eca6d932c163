"""Words to ids and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile
from typing import Protocol, Self

SPECIALS = ("pad_", "unk", "sos", "eos")
PAD, UNK, SOS, EOS = range(len(SPECIALS))


class Tokenizer(Protocol):
    """The words of a caption to a captioner's ids, and back. Ids below 4 are the `SPECIALS`."""

    def encode(self, tokens: Iterable[str]) -> list[int]:
        """The ids of a caption's words, without markers."""

    def decode(self, ids: Iterable[int]) -> str:
        """The words before the first `EOS` or `PAD`, joined by spaces."""


class Vocabulary:
    """The words of a caption head. `words` starts with `SPECIALS`."""

    def __init__(self, words: Sequence[str] = SPECIALS) -> None:
        self.words = tuple(words)
        self.ids = {word: index for index, word in enumerate(self.words)}

    @classmethod
    def from_captions(cls, captions: Iterable[Sequence[str]]) -> Self:
        """Every word of the tokenised captions, commonest first and alphabetical among equals."""
        counts = Counter(chain.from_iterable(captions))
        words = sorted(counts.keys() - SPECIALS, key=lambda word: (-counts[word], word))
        return cls([*SPECIALS, *words])

    def extended(self, other: "Vocabulary") -> Self:
        """These words under their ids, and after them the other's new ones."""
        return type(self)([*self.words, *(word for word in other.words if word not in self.ids)])

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, tokens: Iterable[str]) -> list[int]:
        """Ids of the tokens. Unknown words, and words spelt like a marker, become `UNK`."""
        ids = (self.ids.get(token, UNK) for token in tokens)
        return [index if index > EOS else UNK for index in ids]

    def tokens(self, ids: Iterable[int]) -> list[str]:
        """The words before the first `EOS` or `PAD`."""
        return [self.words[index] for index in takewhile(lambda index: index not in (EOS, PAD), ids)]

    def decode(self, ids: Iterable[int]) -> str:
        """The sentence that the ids spell."""
        return " ".join(self.tokens(ids))
