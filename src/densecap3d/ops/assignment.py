"""The Hungarian algorithm on a batch of cost matrices."""

import numpy as np
import torch
from torch import Tensor

from densecap3d.ops.backends import backend_name, operator


def _empty_pairs(cost: Tensor) -> Tensor:
    return cost.new_empty(cost.shape[:-1], dtype=torch.int64)


@operator("linear_assignment", _empty_pairs)
def linear_assignment(cost: Tensor) -> Tensor:
    """For (..., K, P) costs, the (..., K) column of each row in the cheapest one-to-one pairing, or -1.

    Rows of infinite cost take no part. Triton solves on the GPU; any other back end leaves it to SciPy.
    """
    matrices = cost.flatten(0, -3)
    if backend_name(cost.device) == "triton":
        from densecap3d.ops import triton_backend

        paired = triton_backend.linear_assignment(matrices.contiguous())
    else:
        paired = _solve(matrices)
    return paired.view(cost.shape[:-1])


def _solve(matrices: Tensor) -> Tensor:
    """(M, K, P) -> (M, K). All matrices reach the host in one transfer."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and only training needs it

    costs = matrices.cpu().numpy()
    paired = np.full(costs.shape[:2], -1)
    for matrix, pairs in zip(costs, paired, strict=True):
        real = np.flatnonzero(np.isfinite(matrix[:, 0]))
        rows, columns = linear_sum_assignment(matrix[real])
        pairs[real[rows]] = columns
    return torch.from_numpy(paired).to(matrices.device, non_blocking=True)
