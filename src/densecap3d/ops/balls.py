"""The neighbours of a ball query as the rows of one matrix, with batch norm, ReLU and pooling over them.

A ball query pads each ball with copies of its first point, and those copies count in batch norm.
`PaddedBalls` keeps them, so shapes are fixed, as a GPU likes. `PackedBalls` drops them, half of the
rows or more, and weights the first point instead. Both compute the same function.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from densecap3d.ops.jit import kernel, starmap
from densecap3d.ops.precision import full_precision
from densecap3d.ops.shapes import ragged

Array = np.ndarray
SHARED_ROWS = 50_000  # fewer rows than this are done sooner than a thread starts


class PaddedBalls:
    """All S slots of (M, S) balls. `rows` is each slot's point and `owners` its ball."""

    def __init__(self, neighbors: Tensor) -> None:
        self.slots = neighbors.shape[1]
        self.rows = neighbors.flatten()
        self.owners = torch.arange(len(self.rows), device=neighbors.device) // self.slots

    def activate(self, values: Tensor, norm: nn.Module, pool: bool) -> Tensor:
        """Batch norm and ReLU of (rows, C) values; with `pool`, each ball's maximum of that."""
        values = norm(values)
        return (values.unflatten(0, (-1, self.slots)).max(1).values if pool else values).relu()


class PackedBalls:
    """The distinct slots of (M, S) balls on the CPU, with the interface of `PaddedBalls`."""

    def __init__(self, neighbors: Tensor) -> None:
        self.slots = neighbors.shape[1]
        self.starts, rows, owners = _pack(neighbors.numpy())
        self.rows, self.owners = torch.from_numpy(rows), torch.from_numpy(owners)
        shares = torch.get_num_threads() if len(rows) >= SHARED_ROWS else 1
        self.shares = list(pairwise(self.starts.searchsorted(np.linspace(0, len(rows), shares + 1))))

    def activate(self, values: Tensor, norm: Any, pool: bool) -> Tensor:
        return _NormReLU.apply(full_precision(values), norm.weight, norm.bias, norm, self, pool)

    def run(self, function: Any, *arguments: Any) -> list[Any]:
        """Call a kernel on each thread's share of the balls, from its `first` to before its `last`."""
        return starmap(function, [(self.starts, self.slots, *share, *arguments) for share in self.shares])


def arrange_balls(neighbors: Tensor, norms: nn.ModuleList) -> PaddedBalls | PackedBalls:
    """The layout for (M, S) balls that these norms will see.

    Packing computes the norms itself, so it is left out for one that is replaced or has a hook.
    """
    plain = all(type(n) is nn.BatchNorm1d and not (n._forward_hooks or n._forward_pre_hooks) for n in norms)
    return (PackedBalls if ragged(neighbors.device) and plain else PaddedBalls)(neighbors)


class _NormReLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, gain: Tensor, bias: Tensor, norm: Any, balls: PackedBalls, pool: bool
    ) -> Tensor:
        x = values.numpy()
        total = (len(balls.starts) - 1) * balls.slots
        mean, variance = norm.running_mean.numpy(), norm.running_var.numpy()
        if norm.training:
            first, second = np.sum(balls.run(_power_sums, x), 0) / total
            moments = first, np.maximum(second - first**2, 0)
            mean += norm.momentum * (moments[0] - mean)
            variance += norm.momentum * (moments[1] * total / max(total - 1, 1) - variance)
            norm.num_batches_tracked += 1
            mean, variance = moments
        mean, spread = mean.astype(x.dtype), np.sqrt(variance + norm.eps).astype(x.dtype)
        scale = gain.numpy() / spread
        result = values.new_empty(len(balls.starts) - 1 if pool else len(x), x.shape[1])
        winners = np.zeros(result.shape, np.int32) if pool else None
        if pool:
            balls.run(_activate_and_pool, x, mean, scale, bias.numpy(), result.numpy(), winners)
        else:
            balls.run(_activate, x, mean, scale, bias.numpy(), result.numpy())
        ctx.save_for_backward(values, result)
        ctx.state = balls, mean, spread, scale, winners, 1 / total if norm.training else 0.0
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, result = (saved.detach().numpy() for saved in ctx.saved_tensors)
        balls, mean, spread, scale, winners, share = ctx.state
        arrays = x, result, grad.contiguous().numpy(), winners, mean
        plain, centred = np.sum(balls.run(_gradient_sums, *arrays), 0).astype(x.dtype)
        # Each row also moves the batch's mean and variance, once for every slot that it fills.
        offset, slope = scale * plain * share, scale * centred / spread**2 * share
        outgoing = grad.new_empty(x.shape)
        balls.run(_gradient, *arrays, scale, offset, slope, outgoing.numpy())
        return outgoing, torch.from_numpy(centred / spread), torch.from_numpy(plain), None, None, None


@kernel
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


@kernel
def _copies(starts: Array, slots: int, ball: int, row: int) -> int:
    return slots - (starts[ball + 1] - row) + 1 if row == starts[ball] else 1


@kernel
def _power_sums(starts: Array, slots: int, first: int, last: int, x: Array) -> Array:
    sums = np.zeros((2, x.shape[1]))
    plain, squares = sums[0], sums[1]
    for ball in range(first, last):
        for row in range(starts[ball], starts[ball + 1]):
            copies = float(_copies(starts, slots, ball, row))
            for c in range(x.shape[1]):
                plain[c] += copies * x[row, c]
                squares[c] += copies * x[row, c] * x[row, c]
    return sums


@kernel
def _activate(
    starts: Array,
    slots: int,
    first: int,
    last: int,
    x: Array,
    mean: Array,
    scale: Array,
    bias: Array,
    out: Array,
) -> None:
    zero = x.dtype.type(0)
    for row in range(starts[first], starts[last]):
        source, target = x[row], out[row]
        for c in range(x.shape[1]):
            value = (source[c] - mean[c]) * scale[c] + bias[c]
            target[c] = zero if value < 0 else value


@kernel
def _activate_and_pool(
    starts: Array,
    slots: int,
    first: int,
    last: int,
    x: Array,
    mean: Array,
    scale: Array,
    bias: Array,
    out: Array,
    winners: Any,
) -> None:
    for ball in range(first, last):
        best, winner = out[ball], winners[ball]
        best[:] = 0
        for row in range(starts[ball], starts[ball + 1]):
            for c in range(x.shape[1]):
                value = (x[row, c] - mean[c]) * scale[c] + bias[c]
                better = (value > best[c]) | (value != value)  # NaN spreads, as it does in PyTorch
                best[c] = value if better else best[c]
                winner[c] = np.int32(row) if better else winner[c]


@kernel
def _gradient_sums(
    starts: Array,
    slots: int,
    first: int,
    last: int,
    x: Array,
    out: Array,
    grad: Array,
    winners: Any,
    mean: Array,
) -> Array:
    sums = np.zeros((2, x.shape[1]))
    plain, centred = sums[0], sums[1]
    for row in range(starts[first], starts[last]) if winners is None else range(first, last):
        for c in range(x.shape[1]):
            passed = grad[row, c] * (out[row, c] > 0)
            source = row if winners is None else winners[row, c]
            plain[c] += passed
            centred[c] += passed * (x[source, c] - mean[c])
    return sums


@kernel
def _gradient(
    starts: Array,
    slots: int,
    first: int,
    last: int,
    x: Array,
    out: Array,
    grad: Array,
    winners: Any,
    mean: Array,
    scale: Array,
    offset: Array,
    slope: Array,
    outgoing: Array,
) -> None:
    for ball in range(first, last):
        for row in range(starts[ball], starts[ball + 1]):
            copies = x.dtype.type(_copies(starts, slots, ball, row))
            source = row if winners is None else ball
            for c in range(x.shape[1]):
                active = out[source, c] > 0
                if winners is not None:
                    active &= winners[ball, c] == np.int32(row)
                direct = grad[source, c] * scale[c] * active
                outgoing[row, c] = direct - copies * (offset[c] + slope[c] * (x[row, c] - mean[c]))
