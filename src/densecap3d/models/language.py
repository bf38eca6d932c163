"""The causal transformer that writes the papers' captions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.models.attention import BlockSpec, KeyValue
from densecap3d.models.captioner import Captioner, Decoding, Prompt
from densecap3d.models.layers import Dropout, Linear, sinusoids
from densecap3d.ops.dense import linear
from densecap3d.ops.shapes import ragged
from densecap3d.text.vocabulary import PAD, SOS


class CaptionDecoder(Captioner):
    """Predicts each word of a caption from a prompt and the words before it.

    Args:
        spec: The shape of the blocks.
        layers: How many blocks.
        words: The size of the vocabulary.
        length: The most tokens in a caption, `eos` included.
        cross: Whether the blocks attend to the prompt's context.
        tied: Share the embedding with the classifier, as GPT-2 does. Otherwise the embedding is scaled by
            the root of the width and the classifier is a layer of its own, as in the first Transformer.
        sos: Put that marker, at position 0, between the prompt and the words.
        first_position: The position of a caption's first word.
    """

    positions: Tensor

    def __init__(
        self,
        spec: BlockSpec,
        layers: int,
        words: int,
        length: int,
        *,
        cross: bool,
        tied: bool,
        sos: bool = False,
        first_position: int = 1,
    ) -> None:
        super().__init__()
        self.length, self.sos, self.first_position = length, sos, first_position
        self.scale = 1.0 if tied else spec.width**0.5
        self.embedding = nn.Embedding(words, spec.width)
        self.register_buffer("positions", sinusoids(first_position + length, spec.width), persistent=False)
        self.dropout = Dropout(spec.dropout)
        self.blocks = spec.stack(layers, cross=cross)
        self.norm = spec.norm(spec.width)
        self.classifier = None if tied else Linear(spec.width, words)

    def place(self, tokens: Tensor, position: int) -> Tensor:
        return self.dropout(tokens + self.positions[position : position + tokens.shape[-2]])

    def embed(self, words: Tensor, positions: Tensor) -> Tensor:
        """(..., T) words and rows of the position table -> (..., T, width)."""
        return self.dropout(torch.add(positions, self.embedding(words), alpha=self.scale))

    def read(self, prompt: Prompt) -> tuple[Tensor, list[KeyValue]]:
        """The (C, L, width) tokens before the words, and each block's keys and values of the context."""
        start, context, rows = prompt
        if self.sos:
            sos = torch.full((len(start), 1), SOS, device=start.device)
            start = torch.cat([start, self.embed(sos, self.positions[:1])], 1)
        if context is None:
            return start, []
        memories = [block.cross_attention.project_kv(context, context) for block in self.blocks]
        if rows is not None:  # the objects of a scene share one projection of its tokens
            memories = [KeyValue(*(ops.index_flat(part, rows) for part in memory)) for memory in memories]
        return start, memories

    def forward(
        self,
        inputs: Tensor,
        memories: Sequence[KeyValue],
        mask: Tensor,
        cache: "CachedDecoding | None" = None,
    ) -> Tensor:
        """(rows, T, width) inputs -> (rows, T, width) states."""
        for depth, block in enumerate(self.blocks):
            kv_cache = partial(cache.store, depth) if cache else None
            inputs = block(inputs, mask, memory=memories[depth] if memories else None, kv_cache=kv_cache)
        return inputs

    def word_log_probs(self, states: Tensor) -> Tensor:
        """(..., width) states -> the (..., vocab_size) distribution of the word after each."""
        states = self.norm(states)
        logits = self.classifier(states) if self.classifier else linear(states, self.embedding.weight)
        return ops.full_precision(logits).log_softmax(-1)

    def log_probs(self, prompt: Prompt, captions: Tensor) -> Tensor:
        (start, memories), (_, count, steps) = self.read(prompt), captions.shape
        positions = self.positions[self.first_position : self.first_position + steps - 1]
        words = self.embed(captions.flatten(0, 1)[:, :-1], positions)
        inputs = torch.cat([start.repeat_interleave(count, 0), words], 1)
        causal = torch.ones(inputs.shape[1], inputs.shape[1], dtype=torch.bool, device=inputs.device).tril()
        return self._score(self(inputs, memories, causal)[:, -steps:], captions)

    def _score(self, states: Tensor, captions: Tensor) -> Tensor:
        """The log-probabilities of (C, G, T) captions, from the (C x G, T, width) states before them."""
        states, tokens = states.flatten(0, 1), captions.flatten()
        if not ragged(tokens.device):
            losses = F.nll_loss(self.word_log_probs(states), tokens, ignore_index=PAD, reduction="none")
            return -losses.view(captions.shape)
        real = tokens != PAD
        losses = F.nll_loss(self.word_log_probs(states[real]), tokens[real], reduction="none")
        return losses.new_zeros(len(tokens)).masked_scatter(real, -losses).view(captions.shape)

    def begin(self, prompt: Prompt, count: int, *, forks: bool) -> "CachedDecoding":
        return CachedDecoding(self, prompt, count, forks)


class CachedDecoding(Decoding):
    """Keys and values are written once, into a cache that has a slot for every word of every beam.

    The beams of an object share a row of the cache, and each attends to its own ancestors through a mask.
    So a fork copies no keys. Captions that never fork have a row each.
    """

    def __init__(self, decoder: CaptionDecoder, prompt: Prompt, count: int, forks: bool) -> None:
        start, self.memories = decoder.read(prompt)
        self.decoder, self.beams, self.copies = decoder, *((count, 1) if forks else (1, count))
        (objects, first, _), device = start.shape, start.device
        self.capacity = first + self.beams * (decoder.length - 1)
        self.cache: list[KeyValue] = []
        # A view of what is filled saves a CPU work. Fixed shapes see the whole cache, and mask the rest.
        self.filled = first if ragged(device) else None
        self.slots = torch.arange(first, device=device)
        causal = self.slots[:, None] >= torch.arange(self.capacity, device=device)
        states = decoder(start, self.memories, causal[:, : self.filled], self)
        self.log_probs = decoder.word_log_probs(states[:, -1:]).expand(-1, count, -1)

        if self.copies > 1:
            self.cache = [KeyValue(*(x.repeat_interleave(count, 0) for x in kv)) for kv in self.cache]
        self.ancestors = causal[-1].repeat(objects * self.copies, self.beams, 1)  # (rows, beams, capacity)
        self.slots = torch.arange(first - self.beams, first, device=device)
        self.position = torch.full([1], decoder.first_position - 1, device=device)

    def store(self, depth: int, new: KeyValue) -> KeyValue:
        """Write a block's (rows, len(slots), width) keys and values, and return its whole cache."""
        if depth == len(self.cache):
            self.cache.append(KeyValue(*(x.new_zeros(len(x), self.capacity, x.shape[2]) for x in new)))
        pairs = zip(self.cache[depth], new, strict=True)
        return KeyValue(*(old.index_copy_(1, self.slots, x)[:, : self.filled] for old, x in pairs))

    def extend(self, words: Tensor, parents: Tensor | None) -> None:
        self.slots, self.position = self.slots + self.beams, self.position + 1
        self.filled = self.filled and self.filled + self.beams
        if parents is not None:
            self.ancestors = self.ancestors.gather(1, parents[..., None].expand_as(self.ancestors))
        own = self.slots[:, None].expand(len(self.ancestors), -1, 1)
        self.ancestors = self.ancestors.scatter(2, own, True)
        decoder = self.decoder
        inputs = decoder.embed(
            words.reshape(-1, self.beams), decoder.positions.index_select(0, self.position)
        )
        states = decoder(inputs, self.memories, self.ancestors[:, None, :, : self.filled], self)
        self.log_probs = decoder.word_log_probs(states).view(*words.shape, -1)

    def keep(self, objects: Tensor) -> None:
        def select(values: Tensor, copies: int) -> Tensor:
            return values.unflatten(0, (-1, copies)).index_select(0, objects).flatten(0, 1)

        self.ancestors, self.log_probs = select(self.ancestors, self.copies), select(self.log_probs, 1)
        self.cache = [KeyValue(*(select(x, self.copies) for x in kv)) for kv in self.cache]
        self.memories = [KeyValue(*(select(x, 1) for x in kv)) for kv in self.memories]


def gpt2_decoder(
    spec: BlockSpec, layers: int, words: int, length: int, *, cross: bool, first_position: int = 1
) -> CaptionDecoder:
    """A decoder with GPT-2's blocks and first weights."""
    spec = replace(spec, activation=partial(nn.GELU, "tanh"), hidden_dropout=False)
    decoder = CaptionDecoder(
        spec, layers, words, length, cross=cross, tied=True, first_position=first_position
    )
    for layer in decoder.modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            nn.init.normal_(layer.weight, std=0.02)
        if isinstance(layer, nn.Linear):
            nn.init.zeros_(layer.bias)
    return decoder
