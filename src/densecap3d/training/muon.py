"""The Muon optimiser (Jordan et al., 2024), with Adam for all that is not a hidden layer's matrix."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

NARROWEST = 24  # leaves to Adam the layers that read a few raw channels, or write a few scores


def hidden_matrices(network: nn.Module) -> set[Tensor]:
    """The weights that Muon suits: those of linear layers, but for narrow ones and the word classifier."""
    layers = (
        layer for name, layer in network.named_modules() if not name.endswith(("classifier", "lm_head"))
    )
    return {one.weight for one in layers if isinstance(one, nn.Linear) and min(one.weight.shape) >= NARROWEST}


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of (N, rows, columns) matrices near 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Adam):
    """Moves the `matrices` among the groups' parameters along their orthogonalised Nesterov momentum.

    Such a step is scaled to the size of one of Adam's (Liu et al., 2025), so one rate serves all groups.
    Unlike `torch.optim.Muon`, this takes other parameters too, handles all matrices of one shape at once,
    and skips a step on `found_inf` without asking the host.
    """

    def __init__(self, groups: list[dict[str, Any]], matrices: set[Tensor]) -> None:
        # Adam keeps the momentum and applies the decay everywhere. An infinite epsilon cancels its own move.
        split = [
            group | {"params": parameters, "orthogonal": orthogonal, "eps": math.inf if orthogonal else 1e-8}
            for group in groups
            for orthogonal in (False, True)
            if (parameters := [value for value in group["params"] if (value in matrices) == orthogonal])
        ]
        super().__init__(split, fused=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = super().step(closure)
        for group in self.param_groups:
            if group["orthogonal"]:
                by_shape = defaultdict(list)
                for matrix in group["params"]:
                    if matrix.grad is not None:
                        by_shape[matrix.shape].append(matrix)
                for matrices in by_shape.values():
                    self._move(matrices, group["lr"], group["betas"][0])
        return loss

    @torch.no_grad()
    def _move(self, matrices: list[Any], rate: float, momentum: float) -> None:
        means = torch.stack([self.state[matrix]["exp_avg"] for matrix in matrices])
        moves = orthogonalise(torch.stack([matrix.grad for matrix in matrices]).lerp_(means, momentum))
        if (failed := getattr(self, "found_inf", None)) is not None:
            moves.masked_fill_(failed.bool(), 0)
        torch._foreach_add_(matrices, moves.unbind(), alpha=-rate * 0.2 * max(moves.shape[1:]) ** 0.5)
