"""Multi-head attention and the pre-norm transformer block that every stack here is made of."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from densecap3d.models.layers import Dropout, Linear
from densecap3d.ops import dense
from densecap3d.ops.dense import Mask

Records = list[dict[str, Tensor]]


class Recordable(nn.Module):
    """A module that appends what it attended to to `records`, inside `recording` only."""

    records: Records | None = None


@contextmanager
def recording(root: nn.Module) -> Iterator[dict[str, Records]]:
    """Collect, by module name, one record per call of each `Recordable` under `root`."""
    modules = {name: module for name, module in root.named_modules() if isinstance(module, Recordable)}
    records: dict[str, Records] = {name: [] for name in modules}
    earlier = {name: module.records for name, module in modules.items()}
    try:
        for name, module in modules.items():
            module.records = records[name]
        yield records
    finally:
        for name, module in modules.items():
            module.records = earlier[name]


class KeyValue(NamedTuple):
    """Projected keys and values, (B, S, width) each."""

    keys: Tensor
    values: Tensor


class Attention(Recordable):
    """Multi-head attention, with the projection of keys and values as a step of its own."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (Linear(width, width) for _ in range(4))
        self.dropout = Dropout(dropout)

    def project_kv(self, keys: Tensor, values: Tensor) -> KeyValue:
        """Project (B, S, width) keys and values."""
        return KeyValue(self.key(keys), self.value(values))

    def forward(
        self, queries: Tensor, kv: KeyValue, mask: Mask = None, records: Records | None = None
    ) -> Tensor:
        """(B x G, T, width) -> the same, where each G rows in a run attend to one row of `kv`.

        `records` gets the (B, heads, G x T, S) `weights` and the (B, heads, S, width / heads) `values`.
        """
        q, k, v, mask = dense.split_heads(self.query(queries), *kv, self.heads, mask)
        records = self.records if records is None else records
        if records is None:
            mixed = dense.attention(q, k, v, mask, self.dropout.rate)
        else:
            weights = dense.attention_weights(q, k, mask, self.dropout.rate)
            records.append({"weights": weights, "values": v})
            mixed = weights @ v
        return self.output(mixed.transpose(1, 2).reshape(queries.shape))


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

    def stack(self, layers: int, *, cross: bool = False) -> Any:
        """An `nn.ModuleList` of such blocks, with cross-attention if asked for."""
        return nn.ModuleList(Block(self, cross) for _ in range(layers))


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
        mask: Mask = None,
        *,
        position: Tensor | None = None,
        memory: KeyValue | None = None,
        kv_cache: Callable[[KeyValue], KeyValue] | None = None,
        records: Records | None = None,
    ) -> Tensor:
        """(B, T, width) -> (B, T, width).

        Args:
            x: The tokens.
            mask: Which tokens each may attend to.
            position: (B, T, width), added to queries and keys.
            memory: What cross-attention reads.
            kv_cache: Stores the tokens' keys and values, and returns them with all earlier ones.
            records: Gets the self-attention's weights and values.
        """

        def placed(values: Tensor) -> Tensor:
            return values if position is None else values + position

        normed = self.self_norm(x)
        queries = placed(normed)
        own = self.self_attention.project_kv(queries, normed)
        if kv_cache is not None:
            own = kv_cache(own)
        x = x + self.dropout(self.self_attention(queries, own, mask, records))
        if memory is not None:
            x = x + self.dropout(self.cross_attention(placed(self.cross_norm(x)), memory))
        hidden = self.hidden_dropout(self.activation(self.expand(self.feed_norm(x))))
        return x + self.dropout(self.contract(hidden))
