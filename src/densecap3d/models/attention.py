"""Multi-head attention and the pre-norm transformer block that every stack here is made of."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from densecap3d.models.layers import Dropout, Linear, gather

PIECE = 2**20  # attention weights, which fit a CPU's cache


class Recordable(nn.Module):
    """A module that appends what it attended to to `records`, inside `recording` only."""

    records: list[dict[str, Tensor]] | None = None


@contextmanager
def recording(root: nn.Module) -> Iterator[dict[str, list[dict[str, Tensor]]]]:
    """Collect, by module name, one record per call of each `Recordable` under `root`."""
    modules = {name: module for name, module in root.named_modules() if isinstance(module, Recordable)}
    records: dict[str, list[dict[str, Tensor]]] = {name: [] for name in modules}
    earlier = {name: module.records for name, module in modules.items()}
    try:
        for name, module in modules.items():
            module.records = records[name]
        yield records
    finally:
        for name, module in modules.items():
            module.records = earlier[name]


class Memory(NamedTuple):
    """Projected keys and values, (B, S, width) each."""

    keys: Tensor
    values: Tensor

    def select(self, rows: Tensor) -> "Memory":
        """Some entries of the batch."""
        return Memory(*(part.index_select(0, rows) for part in self))

    def regroup(self, rows: Tensor) -> "Memory":
        """A new batch whose entries are made of (B', S') rows of this whole batch."""
        return Memory(gather(self.keys, rows), gather(self.values, rows))


@dataclass
class Cache:
    """What one block has seen of the sentences being decoded."""

    past: Memory | None = None

    def extend(self, new: Memory) -> Memory:
        self.past = (
            new
            if self.past is None
            else Memory(*(torch.cat(pair, 1) for pair in zip(self.past, new, strict=True)))
        )
        return self.past


class Attention(Recordable):
    """Scaled dot-product attention, with the projection of keys and values as a step of its own."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (Linear(width, width) for _ in range(4))
        self.dropout = Dropout(dropout)

    def remember(self, keys: Tensor, values: Tensor) -> Memory:
        return Memory(self.key(keys), self.value(values))

    def forward(self, queries: Tensor, memory: Memory, mask: Tensor | None = None) -> Tensor:
        """Attend where the mask is true. It is (T, S), (B, 1, T, S) or (B, 1, 1, S).

        The queries are split evenly and in order over the memory's batch, so that all beams and all words
        of one object share one copy of its memory.
        """
        projected = self.query(queries).view(len(memory.keys), -1, queries.shape[-1])
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (projected, *memory))
        dropout = self.dropout.p if self.training else 0.0
        if self.records is not None:
            weights = self._weights(q, k, mask)
            self.records.append({"weights": weights, "values": v})
            mixed = weights @ v
        elif dropout and q.is_cpu:
            mixed = self._in_pieces(q, k, v, mask)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        return self.output(mixed.transpose(1, 2).reshape(queries.shape))

    def _weights(self, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        if mask is not None:
            scores += torch.where(mask, 0.0, -torch.inf)
        return self.dropout(scores.softmax(-1))

    def _in_pieces(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """The CPU has no fused kernel with dropout, so large weights are made in pieces and never kept."""

        def mix(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            return self._weights(q, k, mask) @ v

        count = max(PIECE // (q.shape[1] * q.shape[2] * k.shape[2]), 1)
        if count >= len(q):
            return mix(q, k, v, mask)
        masks = mask.split(count) if mask is not None and mask.ndim == 4 else repeat(mask)
        pieces = zip(q.split(count), k.split(count), v.split(count), masks, strict=False)
        return torch.cat([checkpoint(mix, *piece, use_reentrant=False) for piece in pieces])


@dataclass(frozen=True)
class BlockSpec:
    """The shape of a block. `hidden_dropout` says whether dropout also acts inside the feed-forward part."""

    width: int
    heads: int
    hidden: int
    dropout: float
    norm: Callable[[int], nn.Module] = nn.LayerNorm
    activation: Callable[[], nn.Module] = nn.ReLU
    hidden_dropout: bool = True

    def stack(self, layers: int, *, cross: bool = False) -> "Blocks":
        return Blocks(Block(self, cross) for _ in range(layers))


class Block(nn.Module):
    """Self-attention, cross-attention if asked for, and a feed-forward part, each pre-norm and residual."""

    def __init__(self, spec: BlockSpec, cross: bool) -> None:
        super().__init__()
        self.self_norm = spec.norm(spec.width)
        self.self_attention = Attention(spec.width, spec.heads, spec.dropout)
        if cross:
            self.cross_norm = spec.norm(spec.width)
            self.cross_attention = Attention(spec.width, spec.heads, spec.dropout)
        self.feed_norm = spec.norm(spec.width)
        self.expand = Linear(spec.width, spec.hidden)
        self.activation = spec.activation()
        self.hidden_dropout = Dropout(spec.dropout * spec.hidden_dropout)
        self.contract = Linear(spec.hidden, spec.width)
        self.dropout = Dropout(spec.dropout)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        position: Tensor | None = None,
        memory: Memory | None = None,
        visible: Callable[[Memory], Memory] | None = None,
    ) -> Tensor:
        """Update (B, T, width) tokens.

        `position` is added to queries and keys, `memory` is for cross-attention, and `visible` turns the
        tokens' own keys and values into those that they may attend to.
        """

        def placed(values: Tensor) -> Tensor:
            return values if position is None else values + position

        normed = self.self_norm(x)
        queries = placed(normed)
        own = self.self_attention.remember(queries, normed)
        x = x + self.dropout(self.self_attention(queries, visible(own) if visible else own, mask))
        if memory is not None:
            x = x + self.dropout(self.cross_attention(placed(self.cross_norm(x)), memory))
        hidden = self.hidden_dropout(self.activation(self.expand(self.feed_norm(x))))
        return x + self.dropout(self.contract(hidden))


class Blocks(nn.ModuleList):
    """A list of blocks."""

    def __iter__(self) -> Iterator[Block]:
        return super().__iter__()  # type: ignore[return-value]
