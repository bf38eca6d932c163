"""Finding out, before a long job, that a GPU cannot be used, and why."""

import os
from pathlib import Path

import torch

from densecap3d.ops.backends import backend_name
from densecap3d.ops.points import farthest_point_sample
from densecap3d.structures.errors import InputError

NVIDIA_DEVICES = Path("/dev")
ON_THE_CPU = "To use the CPU, set --trainer.accelerator cpu"


def known_device(name: torch.device | str) -> torch.device:
    """The device "cpu", "cuda" or "cuda:N", if it is there."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if str(name) not in ("cpu", *gpus, *["cuda"] * bool(gpus)):
        raise InputError(f"there is no device {str(name)!r} here: choose from {', '.join(['cpu', *gpus])}")
    return torch.device(name)


def check_gpu_is_seen() -> None:
    """Refuse to fall back to the CPU on a machine whose NVIDIA GPU PyTorch does not see."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if torch.cuda.is_available() or hidden or not any(map(_may_open, NVIDIA_DEVICES.glob("nvidia[0-9]*"))):
        return
    if torch.version.cuda is None:
        remedy = "this torch is built without CUDA. Install a CUDA build, as https://pytorch.org shows"
    else:
        remedy = f"the driver may be too old for CUDA {torch.version.cuda}. Update it, or use the cu126 build"
    raise InputError(f"this machine has a GPU that torch cannot use: {remedy}. {ON_THE_CPU}")


def check_kernels(device: torch.device) -> None:
    """Run one of PyTorch's kernels and one of ours on a GPU."""
    try:
        xyz = torch.ones(1, 8, 3, device=device).cumsum(1)
        xyz.sum().item()
    except RuntimeError as error:
        raise InputError(
            f"this torch cannot run on {torch.cuda.get_device_name(device)} ({_first_line(error)}). "
            f"A V100 or older needs torch's cu126 build. {ON_THE_CPU}"
        ) from None
    try:
        farthest_point_sample(xyz, 2)
    except InputError:
        raise
    except Exception as error:  # whatever the C compiler, or Triton, fails with
        raise InputError(
            f"the {backend_name(device)} back end does not run ({_first_line(error)}). Triton needs a C "
            "compiler and Python.h, as in Debian's gcc and python3-dev; or set DENSECAP3D_BACKEND=numba"
        ) from None


def _may_open(device: Path) -> bool:
    """A cluster lets a job open only the GPUs that it was given."""
    try:
        os.close(os.open(device, os.O_RDONLY))
    except OSError:
        return False
    return True


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
