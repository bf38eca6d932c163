"""The contract of a captioner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d.text.vocabulary import EOS, PAD, Tokenizer, Vocabulary


class Prompt(NamedTuple):
    """What a captioner is told about each of C objects."""

    start: Tensor  # (C, L, width) the tokens that come before the words
    context: Tensor | None = None  # (C, M, width) tokens to attend to; or (B, S, width), to choose from
    rows: Tensor | None = None  # (C, M) that choice, as rows of the flattened batch

    def select(self, objects: Tensor | slice) -> "Prompt":
        """The prompt of some of the objects."""
        if self.rows is not None:
            return Prompt(self.start[objects], self.context, self.rows[objects])
        return Prompt(self.start[objects], None if self.context is None else self.context[objects])


class Decoding(ABC):
    """A captioner's state while it writes G captions for each of C objects, a word at a time."""

    log_probs: Tensor
    """(C, G, vocab_size) of each caption's next word."""

    @abstractmethod
    def extend(self, words: Tensor, parents: Tensor | None) -> None:
        """Append (C, G) words, each to the caption that (C, G) `parents` names, or else to its own."""

    @abstractmethod
    def keep(self, objects: Tensor) -> None:
        """Go on with these objects only."""


class Captioner(nn.Module, ABC):
    """A prompt to log-probabilities of words.

    A subclass's constructor first takes the width of the prompt and the size of the training vocabulary.
    Whatever its tokeniser, the first four ids are `PAD`, `UNK`, `SOS` and `EOS`.
    """

    length: int
    """The most tokens in a caption, `eos` included."""
    tokenizer: Tokenizer

    def setup(self, vocabulary: Vocabulary, exported: Mapping[str, str] | None) -> None:
        """Choose the tokeniser, given the training words and, from a checkpoint, what `export` gave."""
        self.tokenizer = vocabulary

    def export(self) -> dict[str, str]:
        """What a checkpoint must hold, beside the weights, to build this captioner again."""
        return {}

    def place(self, tokens: Tensor, position: int) -> Tensor:
        """Give (C, L, width) tokens of a prompt the positions from `position` on, if they need any."""
        return tokens

    @abstractmethod
    def log_probs(self, prompt: Prompt, captions: Tensor) -> Tensor:
        """The log-probability of each token of (C, G, T) captions, G an object, and 0 for padding."""

    @abstractmethod
    def begin(self, prompt: Prompt, count: int, *, forks: bool) -> Decoding:
        """Start `count` captions for each object. Unless it `forks`, each only ever extends itself."""

    def targets(self, words: Tensor, most_words: int) -> Tensor:
        """Cut (C, T) padded words to `most_words`, add `eos`, and cut that to the captioner's length."""
        words = F.pad(words[:, :most_words], (0, 1), value=PAD)
        return words.scatter(1, (words != PAD).sum(1, keepdim=True), EOS)[:, : self.length]
