"""Gathering rows. Gradients of repeated rows are summed in float32, and on a CPU in a fixed order."""

from typing import Any

import torch
from torch import Tensor


def index_flat(values: Tensor, rows: Tensor) -> Tensor:
    """Rows of the flattened batch: (B, N, C) and (...) give (..., C)."""
    table = values.flatten(0, -2)
    half = table.element_size() < 4 and table.requires_grad
    select = _HalfRows.apply if half else _select
    return select(table, rows.flatten()).unflatten(0, rows.shape)


def batched_gather(values: Tensor, index: Tensor) -> Tensor:
    """Rows of each scene: (B, N, C) and (B, ...) give (B, ..., C)."""
    return index_flat(values, flat_rows(index, values.shape[1]))


def index_scenes(values: Tensor, scene: Tensor, row: Tensor) -> Tensor:
    """`values[scene, row]` of (B, N, C) values."""
    return index_flat(values, scene * values.shape[1] + row)


def flat_rows(index: Tensor, count: int) -> Tensor:
    """Turn (B, ...) rows of scenes with `count` rows each into rows of the flattened batch."""
    starts = torch.arange(0, len(index) * count, count, device=index.device)
    return index + starts.view(-1, *[1] * (index.ndim - 1))


def _select(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows)


class _HalfRows(torch.autograd.Function):
    """PyTorch would add the gradients with half-precision atomics, which lose about 1%."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = table.shape
        return _select(table, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        sums = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return sums.index_add_(0, ctx.saved_tensors[0], grad.float()).to(grad.dtype), None
