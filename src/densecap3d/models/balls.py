"""The neighbours of a ball query as the rows of one matrix, with batch norm, ReLU and pooling over them.

A ball query pads each ball with copies of its first point, and those copies count in batch norm.
`PaddedBalls` keeps them, so shapes are fixed, as a GPU likes. `PackedBalls` drops them, half of the
rows or more, and weights the first point instead. Both compute the same function.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn

from densecap3d.models.layers import full_precision


class PaddedBalls:
    """All S slots of (M, S) balls. `rows` is each slot's point and `owners` its ball."""

    def __init__(self, neighbors: Tensor) -> None:
        self.slots = neighbors.shape[1]
        self.rows = neighbors.flatten()
        self.owners = torch.arange(len(self.rows), device=neighbors.device) // self.slots

    def activate(self, values: Tensor, norm: nn.BatchNorm1d, pool: bool) -> Tensor:
        """Batch norm and ReLU of (rows, C) values; with `pool`, each ball's maximum of that."""
        values = norm(values)
        return (values.unflatten(0, (-1, self.slots)).max(1).values if pool else values).relu()


class PackedBalls:
    """The distinct slots of (M, S) balls on the CPU, with the interface of `PaddedBalls`."""

    def __init__(self, neighbors: Tensor) -> None:
        self.slots = neighbors.shape[1]
        self.starts, rows, owners = _pack(neighbors.numpy())
        self.rows, self.owners = torch.from_numpy(rows), torch.from_numpy(owners)

    def activate(self, values: Tensor, norm: nn.BatchNorm1d, pool: bool) -> Tensor:
        return _NormReLU.apply(full_precision(values), norm.weight, norm.bias, norm, self, pool)


class _NormReLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, gain: Tensor, bias: Tensor, norm: Any, balls: PackedBalls, pool: bool
    ) -> Tensor:
        x = values.numpy()
        total = (len(balls.starts) - 1) * balls.slots
        mean, variance = norm.running_mean.numpy(), norm.running_var.numpy()
        if norm.training:
            moments = _moments(x, balls.starts, balls.slots)
            mean += norm.momentum * (moments[0] - mean)
            variance += norm.momentum * (moments[1] * total / max(total - 1, 1) - variance)
            norm.num_batches_tracked += 1
            mean, variance = moments
        mean, spread = mean.astype(x.dtype), np.sqrt(variance + norm.eps).astype(x.dtype)
        scale = gain.numpy() / spread
        result = values.new_empty(len(balls.starts) - 1 if pool else len(x), x.shape[1])
        winners = np.zeros(result.shape, np.int32) if pool else None
        if pool:
            _activate_and_pool(x, balls.starts, mean, scale, bias.numpy(), result.numpy(), winners)
        else:
            _activate(x, mean, scale, bias.numpy(), result.numpy())
        ctx.save_for_backward(values, result)
        ctx.state = balls, mean, spread, scale, winners, 1 / total if norm.training else 0.0
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, result = (saved.detach().numpy() for saved in ctx.saved_tensors)
        balls, mean, spread, scale, winners, share = ctx.state
        incoming = grad.contiguous().numpy()
        plain, centred = _gradient_sums(x, result, incoming, mean, winners).astype(x.dtype)
        # Each row also moves the batch's mean and variance, once for every slot that it fills.
        offset, slope = scale * plain * share, scale * centred / spread**2 * share
        # Nothing else reads the input, so unless the graph is kept, its memory can take the gradient.
        kept = torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
        outgoing = np.empty_like(x) if kept else x
        terms = mean, scale, offset, slope
        _gradient(x, result, incoming, balls.starts, balls.slots, *terms, winners, outgoing)
        return *map(torch.from_numpy, (outgoing, centred / spread, plain)), None, None, None


_kernel = numba.njit(cache=True, nogil=True)
Array = np.ndarray


@_kernel
def _pack(neighbors: Array) -> tuple[Array, Array, Array]:
    starts = np.zeros(len(neighbors) + 1, np.int64)
    rows, owners = np.empty(neighbors.size, np.int64), np.empty(neighbors.size, np.int64)
    end = 0
    for ball, points in enumerate(neighbors):
        for slot, point in enumerate(points):
            if slot and point == points[0]:
                break
            rows[end], owners[end] = point, ball
            end += 1
        starts[ball + 1] = end
    return starts, rows[:end], owners[:end]


@_kernel
def _copies(starts: Array, slots: int, ball: int, row: int) -> int:
    return slots - (starts[ball + 1] - row) + 1 if row == starts[ball] else 1


@_kernel
def _moments(x: Array, starts: Array, slots: int) -> tuple[Array, Array]:
    sums, squares = np.zeros(x.shape[1]), np.zeros(x.shape[1])
    for ball in range(len(starts) - 1):
        for row in range(starts[ball], starts[ball + 1]):
            copies = float(_copies(starts, slots, ball, row))
            for c in range(x.shape[1]):
                sums[c] += copies * x[row, c]
                squares[c] += copies * x[row, c] * x[row, c]
    total = (len(starts) - 1) * slots
    return sums / total, np.maximum(squares / total - (sums / total) ** 2, 0)


@_kernel
def _activate(x: Array, mean: Array, scale: Array, bias: Array, result: Array) -> None:
    zero = x.dtype.type(0)
    for row in range(len(x)):
        for c in range(x.shape[1]):
            value = (x[row, c] - mean[c]) * scale[c] + bias[c]
            result[row, c] = zero if value < 0 else value


@_kernel
def _activate_and_pool(
    x: Array, starts: Array, mean: Array, scale: Array, bias: Array, result: Array, winners: Any
) -> None:
    for ball in range(len(starts) - 1):
        best, winner = result[ball], winners[ball]
        best[:] = 0
        for row in range(starts[ball], starts[ball + 1]):
            for c in range(x.shape[1]):
                value = (x[row, c] - mean[c]) * scale[c] + bias[c]
                better = (value > best[c]) | (value != value)  # NaN spreads, as it does in PyTorch
                best[c] = value if better else best[c]
                winner[c] = np.int32(row) if better else winner[c]


@_kernel
def _gradient_sums(x: Array, result: Array, grad: Array, mean: Array, winners: Any) -> Array:
    sums = np.zeros((2, x.shape[1]))
    plain, centred = sums[0], sums[1]
    for row in range(len(grad)):
        for c in range(x.shape[1]):
            passed = grad[row, c] * (result[row, c] > 0)
            source = row if winners is None else winners[row, c]
            plain[c] += passed
            centred[c] += passed * (x[source, c] - mean[c])
    return sums


@_kernel
def _gradient(
    x: Array,
    result: Array,
    grad: Array,
    starts: Array,
    slots: int,
    mean: Array,
    scale: Array,
    offset: Array,
    slope: Array,
    winners: Any,
    outgoing: Array,
) -> None:
    centred = np.empty_like(mean)
    for ball in range(len(starts) - 1):
        for row in range(starts[ball], starts[ball + 1]):
            for c in range(x.shape[1]):  # a copy: a loop that writes over its input is not vectorised
                centred[c] = x[row, c] - mean[c]
            copies = x.dtype.type(_copies(starts, slots, ball, row))
            source = row if winners is None else ball
            for c in range(x.shape[1]):
                active = result[source, c] > 0
                if winners is not None:
                    active &= winners[ball, c] == np.int32(row)
                direct = grad[source, c] * scale[c] * active
                outgoing[row, c] = direct - copies * (offset[c] + slope[c] * centred[c])
