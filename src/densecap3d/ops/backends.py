"""Which back end runs an operation, and what each must provide."""

import os
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor

from densecap3d.structures.errors import InputError

VARIABLE = "DENSECAP3D_BACKEND"
PACKAGES = {"numba": ("numba",), "triton": ("triton",), "pyg": ("torch_cluster", "torch_scatter")}

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Backend(Protocol):
    """A module of kernels. Its inputs are contiguous and not empty, and coordinates are float32."""

    def farthest_point_sample(self, xyz: Tensor, count: int) -> Tensor:
        """(B, N, 3) -> (B, count)."""

    def ball_query(self, xyz: Tensor, centers: Tensor, squared_radius: float, count: int) -> Tensor:
        """(B, N, 3), (B, M, 3) -> (B, M, count)."""

    def holds_points(self, xyz: Tensor, low: Tensor, high: Tensor, count: int) -> Tensor:
        """(B, N, 3), corners (B, P, 3) -> (B, P) whether at least `count` points lie in or on each box."""

    def survivors(self, alive: Tensor, beats: Tensor) -> Tensor:
        """(B, P), (B, P, P) -> (B, P) who is left after each i still alive, in turn, removes `beats[i]`."""


@cache
def installed(name: str) -> bool:
    """Whether a back end's packages are there, without importing them."""
    return all(find_spec(package) for package in PACKAGES[name])


def backend_name(device: torch.device) -> str:
    """The back end that serves tensors on a device."""
    if name := os.environ.get(VARIABLE):
        if name not in PACKAGES:
            raise InputError(f"{VARIABLE} is {name!r}; choose from {', '.join(PACKAGES)}")
        if not installed(name):
            raise InputError(f"{VARIABLE} is {name!r}, which needs {' and '.join(PACKAGES[name])} installed")
        # Loader workers group on the CPU, where Triton can only be interpreted.
        if name != "triton" or device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
            return name
    return next(filter(installed, ("triton", "pyg")), "numba") if device.type == "cuda" else "numba"


def load(name: str) -> Backend:
    """Import a back end."""
    return cast(Backend, import_module(f"densecap3d.ops.{name}_backend"))


def select(device: torch.device) -> tuple[Backend, torch.device]:
    """The back end for tensors on a device, and the device on which it takes them."""
    name = backend_name(device)
    if name == "numba" or device.type != "cuda":
        device = torch.device("cpu")
    return load(name), device


def coordinates(xyz: Tensor, device: torch.device) -> Tensor:
    """A (B, N, 3) tensor as back ends take it. Kernels do not check bounds, so its shape is checked here."""
    if xyz.ndim != 3 or xyz.shape[2] != 3 or xyz.shape[1] == 0:
        raise InputError(f"coordinates must have shape (B, N, 3) with N >= 1, not {tuple(xyz.shape)}")
    return xyz.detach().to(device, torch.float32).contiguous()


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without the second that it takes to import the compiler."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        eager = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return eager(*args, **kwargs)

    return call


def operator(
    name: str, empty_result: Callable[..., Tensor]
) -> Callable[[Callable[Arguments, Tensor]], Callable[Arguments, Tensor]]:
    """Register a function as a custom operator, which the compiler keeps whole instead of breaking its graph.

    `empty_result` takes the same arguments and gives a tensor of the result's shape. An eager call goes
    straight to the function.
    """

    def register(function: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
        custom = torch.library.custom_op(f"densecap3d::{name}", function, mutates_args=())
        custom.register_fake(empty_result)

        @wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
            return (custom if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return register
