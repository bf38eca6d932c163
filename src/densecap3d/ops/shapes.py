"""The choice between the two ways in which a step runs. Both compute the same function.

A CPU skips padding, so its shapes follow the data. A GPU would have to wait for the host to learn such a
shape, and a compiler would start again at each, so there shapes are fixed.
"""

import os

import torch

FIXED_EVERYWHERE = os.environ.get("DENSECAP3D_FIXED_SHAPES") == "1"
"""Take a GPU's branches on a CPU too, which is how they are tested."""


def ragged(device: torch.device) -> bool:
    """Whether shapes may follow the data on this device."""
    return device.type == "cpu" and not FIXED_EVERYWHERE and not torch.compiler.is_compiling()


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, in which the host can neither read nor send a value."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
