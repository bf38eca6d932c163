"""Compiling numba kernels, and running them on PyTorch's share of the cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import torch


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use. Kernels are serial, since numba's thread pools do not survive a worker's fork."""
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return numba.njit(function, nogil=True, error_model="numpy")


def starmap(function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> list[Any]:
    """The result of each call, on as many threads as PyTorch uses."""
    threads = min(torch.get_num_threads(), len(calls))
    if threads < 2:
        return [function(*call) for call in calls]
    with ThreadPoolExecutor(threads) as pool:  # a lasting pool would be dead in a forked worker
        return list(pool.map(lambda call: function(*call), calls))
