"""Batch-norm statistics that belong to the present weights."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from densecap3d.structures.batch import Batch


@torch.no_grad()
def measure_statistics(
    norms: list[Any], forward: Callable[[Batch], object], batches: Iterable[Batch]
) -> None:
    """Replace the running statistics of batch-norm layers by their mean over some batches.

    A running mean mixes the outputs of the last few steps' weights. At a high learning rate those differ so
    much from the present ones that a validation scores far too low. PyTorch's `update_bn` would also thaw
    frozen layers and turn dropout on.

    Args:
        norms: The layers to measure. All others stay in the mode that they are in.
        forward: Runs the network on a batch.
        batches: Training batches.
    """
    settings = [(norm.training, norm.momentum) for norm in norms]
    try:
        for count, batch in enumerate(batches, 1):
            for norm in norms:
                norm.training = True
                norm.momentum = 1 / count  # which makes the running mean a plain one
            forward(batch)
    finally:
        for norm, (training, momentum) in zip(norms, settings, strict=True):
            norm.training = training
            norm.momentum = momentum
