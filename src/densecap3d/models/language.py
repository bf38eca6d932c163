"""The causal transformer that writes captions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d.models.attention import BlockSpec, Cache, Memory
from densecap3d.models.layers import Dropout, Linear, full_precision, linear, sinusoids
from densecap3d.text.vocabulary import EOS, PAD


class Prompt(NamedTuple):
    """What the decoder is told about each of C objects."""

    start: Tensor  # (C, L, width) embedded tokens; the last one predicts the first word
    memories: Sequence[Memory] = ()  # per block, what cross-attention reads for each object


class CaptionDecoder(nn.Module):
    """Predicts each word of a caption from a prompt and the words before it.

    Args:
        spec: The shape of the blocks.
        layers: How many blocks.
        words: The size of the vocabulary.
        length: The most tokens in a caption, `eos` included.
        cross: Whether the blocks attend to the prompt's memories.
        tied: Share the embedding with the classifier, as GPT-2 does. Otherwise the embedding is scaled by
            the root of the width and the classifier is a layer of its own, as in the first Transformer.
    """

    positions: Tensor

    def __init__(
        self, spec: BlockSpec, layers: int, words: int, length: int, *, cross: bool, tied: bool
    ) -> None:
        super().__init__()
        self.length = length
        self.scale = 1.0 if tied else spec.width**0.5
        self.embedding = nn.Embedding(words, spec.width)
        self.register_buffer("positions", sinusoids(length, spec.width), persistent=False)
        self.dropout = Dropout(spec.dropout)
        self.blocks = spec.stack(layers, cross=cross)
        self.norm = spec.norm(spec.width)
        self.classifier = None if tied else Linear(spec.width, words)

    def place(self, tokens: Tensor, position: int) -> Tensor:
        """Give (..., T, width) tokens the positions from `position` on."""
        return self.dropout(tokens + self.positions[position : position + tokens.shape[-2]])

    def embed(self, words: Tensor, position: int) -> Tensor:
        """The input for (..., T) words. A caption's first word has position 1."""
        return self.place(self.embedding(words) * self.scale, position)

    def remember(self, tokens: Tensor) -> list[Memory]:
        """Project (B, S, width) tokens for the cross-attention of each block."""
        return [block.cross_attention.remember(tokens, tokens) for block in self.blocks]

    def forward(self, inputs: Tensor, memories: Sequence[Memory], caches: Sequence[Cache] = ()) -> Tensor:
        """Run (rows, T, width) inputs. With caches, any call after the first brings one token a row."""
        steps = inputs.shape[1]
        mask = torch.ones(steps, steps, dtype=torch.bool, device=inputs.device).tril() if steps > 1 else None
        for depth, block in enumerate(self.blocks):
            memory = memories[depth] if memories else None
            inputs = block(inputs, mask, memory=memory, visible=caches[depth].extend if caches else None)
        return inputs

    def word_log_probs(self, states: Tensor) -> Tensor:
        """The distribution of the next word after each output of `forward`."""
        states = self.norm(states)
        logits = self.classifier(states) if self.classifier else linear(states, self.embedding.weight)
        return full_precision(logits).log_softmax(-1)

    def log_probs(self, prompt: Prompt, captions: Tensor) -> Tensor:
        """The log-probability of each token of (C, G, T) captions, G an object, and 0 for padding."""
        tokens = captions.flatten(0, 1)
        start = prompt.start.repeat_interleave(captions.shape[1], 0)
        states = self(torch.cat([start, self.embed(tokens[:, :-1], 1)], 1), prompt.memories)
        states, tokens = states[:, -tokens.shape[1] :].flatten(0, 1), tokens.flatten()
        # A CPU leaves the padding out of the classifier. A GPU would have to wait to learn how much there is.
        rows = tokens != PAD if tokens.is_cpu else slice(None)
        losses = F.nll_loss(
            self.word_log_probs(states[rows]), tokens[rows], ignore_index=PAD, reduction="none"
        )
        log_probs = losses.new_zeros(len(tokens))
        log_probs[rows] = -losses
        return log_probs.view(captions.shape)

    def targets(self, words: Tensor, most_words: int) -> Tensor:
        """Cut (C, T) padded words to `most_words`, add `eos`, and cut that to the decoder's length."""
        words = F.pad(words[:, :most_words], (0, 1), value=PAD)
        return words.scatter(1, (words != PAD).sum(1, keepdim=True), EOS)[:, : self.length]
