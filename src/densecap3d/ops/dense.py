"""Linear maps, dropout and attention: PyTorch's own functions, with quicker ways to them on a CPU."""

from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from densecap3d.ops.indexing import flat_rows, index_flat
from densecap3d.ops.points import ball_query, squared_distances
from densecap3d.ops.precision import cast
from densecap3d.ops.shapes import ragged

AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
LARGE_PRODUCT = 2**26  # multiply-adds; below that, a kernel for a new shape costs more than it saves
PIECE = 2**20  # attention weights, which fit a CPU's cache
FEW_NEIGHBORS = 16  # below this many tokens in a radius, gathering them beats masking all the others


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. Large products on a CPU run as 1 x 1 convolutions, which PyTorch gives to oneDNN.

    That uses AVX-512 wherever there is any, while MKL does not on AMD's processors and takes twice as long.
    """
    weight, bias = cast(weight), None if bias is None else cast(bias)
    if not (ragged(values.device) and AVX512 and values.numel() * len(weight) >= LARGE_PRODUCT):
        return F.linear(values, weight, bias)
    image = values.reshape(1, -1, 1, values.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[..., None, None], bias).permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1)


def dropout(values: Tensor, rate: float) -> Tensor:
    """`F.dropout`. A CPU draws 16 bits per value with NumPy, as PyTorch's generator is the bottleneck."""
    if rate == 0:
        return values
    if not ragged(values.device):
        return F.dropout(values, rate)
    count = values.numel()
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((count + 3) // 4)
    keep = torch.from_numpy(bits.view(np.uint16)[:count] >= round(rate * 2**16)).view(values.shape)
    return _Masked.apply(values, keep.view(torch.uint8), 1 / (1 - rate))


class _Masked(torch.autograd.Function):
    """values x keep x scale, holding one byte per value for the backward pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.keep, ctx.scale = keep, scale
        return keep.to(values.dtype).mul_(scale).mul_(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Masked.forward(ctx, grad, ctx.keep, ctx.scale), None, None


class SparseMask(NamedTuple):
    """The few keys that each of the B x S tokens attends to."""

    rows: Tensor  # (B x S, K) rows of the flattened batch
    real: Tensor  # (B x S, 1, 1, K) false for padding


Mask = Tensor | SparseMask | None
"""True where a query may attend. A tensor broadcasts to (B, heads, T, S)."""


def radius_mask(xyz: Tensor, radius: float) -> Mask:
    """Let each of (B, S, 3) tokens attend to those within the radius."""
    if ragged(xyz.device) and xyz.shape[1] > 64 * FEW_NEIGHBORS:
        rows = flat_rows(ball_query(xyz, xyz, radius, FEW_NEIGHBORS), xyz.shape[1]).flatten(0, 1)
        real = rows != rows[:, :1]
        real[:, 0] = True
        if (most := int(real.sum(1).max())) < FEW_NEIGHBORS:
            return SparseMask(rows[:, :most], real[:, None, None, :most])
    return (squared_distances(xyz, xyz) < radius**2)[:, None]


def split_heads(query: Tensor, key: Tensor, value: Tensor, heads: int, mask: Mask) -> tuple[Any, ...]:
    """(B, heads, T or S, width / heads) queries, keys and values, and their mask as a tensor or None.

    The (..., width) queries are dealt out evenly and in order over the batch of the (B, S, width) keys, so
    that all beams and all words of one object share one copy of its keys.
    """
    if isinstance(mask, SparseMask):
        key, value, mask = index_flat(key, mask.rows), index_flat(value, mask.rows), mask.real
    parts = query.view(len(key), -1, query.shape[-1]), key, value
    return *(part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts), mask


def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """The (B, heads, T, S) weights of scaled dot-product attention, after dropout."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf)
    return dropout(scores.softmax(-1), rate)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """`F.scaled_dot_product_attention`.

    A CPU has no fused kernel with dropout, so there large weights are made in pieces and never kept.
    """
    if not (rate and ragged(q.device)):
        return F.scaled_dot_product_attention(q, k, v, mask, rate)

    def mix(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return attention_weights(q, k, mask, rate) @ v

    count = max(PIECE // (q.shape[1] * q.shape[2] * k.shape[2]), 1)
    if count >= len(q):
        return mix(q, k, v, mask)
    masks = mask.split(count) if mask is not None and mask.ndim == 4 else repeat(mask)
    pieces = zip(q.split(count), k.split(count), v.split(count), masks, strict=False)
    return torch.cat([checkpoint(mix, *piece, use_reentrant=False) for piece in pieces])
