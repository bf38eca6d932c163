"""Small layers that several networks share. Channels come last."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from densecap3d.ops import dense


def sinusoids(length: int, width: int) -> Tensor:
    """The Transformer's (length, width) position table, sines and cosines interleaved."""
    angles = torch.arange(length)[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def xavier_init(module: nn.Module) -> None:
    """Draw every matrix of the module anew, Xavier-uniform."""
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)


class Linear(nn.Linear):
    """`nn.Linear`, on the quickest kernel of its device."""

    def forward(self, values: Tensor) -> Tensor:
        """(..., inputs) -> (..., outputs)."""
        return dense.linear(values, self.weight, self.bias)


class Dropout(nn.Dropout):
    """`nn.Dropout`, on the quickest generator of its device."""

    @property
    def rate(self) -> float:
        """The share that is dropped in the present mode."""
        return self.p if self.training else 0.0

    def forward(self, values: Tensor) -> Tensor:
        """Any shape."""
        return dense.dropout(values, self.rate)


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
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) if norm else nn.Identity() for width in widths[1:])
        self.dropout = Dropout(dropout)
        self.output = Linear(widths[-1], outputs) if outputs else nn.Identity()

    def forward(self, values: Tensor) -> Tensor:
        """(..., widths[0]) -> (..., outputs). Batch norm pools all leading axes."""
        rows = values.flatten(0, -2)
        for layer, norm in zip(self.linears, self.norms, strict=True):
            rows = self.dropout(norm(layer(rows)).relu())
        return self.output(rows).unflatten(0, values.shape[:-1])


def projector(inputs: int, width: int) -> nn.Sequential:
    """Linear map, layer norm, ReLU and linear map."""
    return nn.Sequential(Linear(inputs, width), nn.LayerNorm(width), nn.ReLU(), Linear(width, width))


class FourierEmbedding(nn.Module):
    """Sines and cosines of a position along fixed random directions (Tancik et al., 2020)."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.randn(3, width // 2))

    @torch.no_grad()
    def forward(self, xyz: Tensor) -> Tensor:
        """(..., 3) positions from 0 to 1 -> (..., width)."""
        # Not a matrix product, which mixed precision would round.
        angles = (2 * torch.pi * xyz[..., None] * self.frequencies).sum(-2)
        return torch.cat([angles.sin(), angles.cos()], -1)
