"""The Hungarian algorithm on a batch of cost matrices."""

import numpy as np
import torch
from torch import Tensor

from densecap3d.ops.backends import operator


@operator("linear_assignment", lambda cost: cost.new_empty(cost.shape[:-1], dtype=torch.int64), on_host=True)
def linear_assignment(cost: Tensor) -> Tensor:
    """For (..., K, P) costs, the (..., K) column of each row in the cheapest one-to-one pairing, or -1.

    Rows of infinite cost take no part. The whole batch reaches the host in one transfer.
    """
    return _solve(cost)


def _solve(cost: Tensor) -> Tensor:
    from scipy.optimize import linear_sum_assignment  # slow to import, and only training needs it

    costs = cost.flatten(0, -3).cpu().numpy()
    paired = np.full(costs.shape[:2], -1)
    for matrix, row in zip(costs, paired, strict=True):
        real = np.flatnonzero(np.isfinite(matrix[:, 0]))
        rows, columns = linear_sum_assignment(matrix[real])
        row[real[rows]] = columns
    return torch.from_numpy(paired).view(cost.shape[:-1]).to(cost.device, non_blocking=True)
