"""Small layers that several networks share. Channels come last."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
LARGE_PRODUCT = 2**26  # multiply-adds; below that, a kernel for a new shape costs more than it saves


def gather(values: Tensor, rows: Tensor) -> Tensor:
    """Rows of the whole batch: (B, N, C) and (...) give (..., C).

    Unlike that of plain indexing, its gradient sums repeated rows in a fixed order on the CPU.
    """
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Rows of each scene: (B, N, C) and (B, ...) give (B, ..., C)."""
    return gather(values, flat_rows(index, values.shape[1]))


def pick(values: Tensor, scene: Tensor, row: Tensor) -> Tensor:
    """`values[scene, row]`."""
    return gather(values, scene * values.shape[1] + row)


def flat_rows(index: Tensor, count: int) -> Tensor:
    """Turn (B, ...) rows of scenes with `count` rows each into rows of the whole batch."""
    starts = torch.arange(0, len(index) * count, count, device=index.device)
    return index + starts.view(-1, *[1] * (index.ndim - 1))


def full_precision(values: Tensor) -> Tensor:
    """Widen the output of a mixed-precision layer to float32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


@torch.no_grad()
def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """(..., M, 3) and (..., N, 3) give (..., M, N), from differences: a matrix product flips close calls."""
    x, y, z = (a[..., axis, None] - b[..., None, :, axis].contiguous() for axis in range(3))
    return x.square_().addcmul_(y, y).addcmul_(z, z)


def sinusoids(length: int, width: int) -> Tensor:
    """The Transformer's (length, width) position table, sines and cosines interleaved."""
    angles = torch.arange(length)[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def xavier_init(module: nn.Module) -> None:
    """Draw every matrix of the module anew, Xavier-uniform."""
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. Large products on a CPU run as 1 x 1 convolutions, which PyTorch gives to oneDNN.

    That uses AVX-512 wherever there is any, while MKL does not on AMD's processors and takes twice as long.
    """
    if not (values.is_cpu and AVX512 and values.numel() * len(weight) >= LARGE_PRODUCT):
        return F.linear(values, weight, bias)
    image = values.reshape(1, -1, 1, values.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[..., None, None], bias).permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1)


class Linear(nn.Linear):
    """A linear layer on `linear`."""

    def forward(self, values: Tensor) -> Tensor:
        return linear(values, self.weight, self.bias)


class Dropout(nn.Dropout):
    """Dropout that draws 16 bits per value on the CPU, where PyTorch's own generator is the bottleneck."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return values
        if not values.is_cpu:
            return super().forward(values)
        count = values.numel()
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((count + 3) // 4)
        keep = torch.from_numpy(bits.view(np.uint16)[:count] >= round(self.p * 2**16)).view(values.shape)
        return _Masked.apply(values, keep.view(torch.uint8), 1 / (1 - self.p))


class _Masked(torch.autograd.Function):
    """values x keep x scale, holding one byte per value for the backward pass."""

    @staticmethod
    def forward(ctx: torch.autograd.Function, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.keep, ctx.scale = keep, scale  # type: ignore[attr-defined]
        return keep.to(values.dtype).mul_(scale).mul_(values)

    @staticmethod
    def backward(ctx: torch.autograd.Function, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Masked.forward(ctx, grad, ctx.keep, ctx.scale), None, None  # type: ignore[attr-defined]


class BatchNorm(nn.BatchNorm1d):
    """Batch norm over all axes but the last."""

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.flatten(0, -2)).view_as(values)


class MLP(nn.Module):
    """Rounds of linear map, batch norm, ReLU and dropout through `widths`, then a plain map to `outputs`."""

    def __init__(
        self,
        widths: Sequence[int],
        outputs: int | None = None,
        *,
        norm: bool = True,
        bias: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.linears = nn.ModuleList(Linear(a, b, bias=bias or not norm) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(BatchNorm(width) if norm else nn.Identity() for width in widths[1:])
        self.dropout = Dropout(dropout)
        self.output = Linear(widths[-1], outputs) if outputs else nn.Identity()

    def forward(self, values: Tensor) -> Tensor:
        for layer, norm in zip(self.linears, self.norms, strict=True):
            values = self.dropout(norm(layer(values)).relu())
        return self.output(values)
