"""A GPU's branches and CUDA's autocast rules, on CPU tensors. It shows values and counts, and no times."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard
from torch.library import _scoped_library
from torch.nn import functional as F

from densecap3d.ops import shapes

aten = torch.ops.aten
IN_FLOAT32 = (
    *(aten.layer_norm.default, aten.softmax.int, aten.log_softmax.int, aten.exp.default, aten.log.default),
    *(aten.sum.default, aten.sum.dim_IntList, aten.cumsum.default, aten.linalg_vector_norm.default),
    *(aten.pow.Tensor_Scalar, aten.reciprocal.default),
)
"""What CUDA's autocast widens, and a CPU's does not."""


def _widened(operation: Any, *args: Any, **kwargs: Any) -> Any:
    def widen(value: Any) -> Any:
        return (
            value.float()
            if isinstance(value, Tensor) and value.dtype in (torch.half, torch.bfloat16)
            else value
        )

    with _ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return operation(*map(widen, args), **kwargs)


def _narrowed_einsum(equation: str, operands: list[Tensor], **kwargs: Any) -> Tensor:
    half = [operand.to(torch.get_autocast_dtype("cpu")) for operand in operands]
    with _ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return aten.einsum.default(equation, half, **kwargs)


@contextmanager
def as_on_a_gpu(fused_dropout: bool = True) -> Iterator[None]:
    """With `fused_dropout`, dropout and attention are one operation each; attention drops nothing."""
    attention = F.scaled_dot_product_attention
    fused = {
        "dropout": lambda values, rate: torch.native_dropout(values, rate, True)[0],
        "scaled_dot_product_attention": lambda q, k, v, mask=None, rate=0.0: attention(q, k, v, mask),
    }
    with (
        _scoped_library("aten", "IMPL") as library,
        patch.object(shapes, "FIXED_EVERYWHERE", True),
        patch("densecap3d.ops.dense.F", _Functional(fused if fused_dropout else {})),
    ):
        with warnings.catch_warnings(action="ignore"):  # about replacing the CPU's rules
            for operation in IN_FLOAT32:
                library.impl(operation, partial(_widened, operation), "AutocastCPU")
            library.impl(aten.einsum.default, _narrowed_einsum, "AutocastCPU")
        yield


class _Functional:
    """`torch.nn.functional`, with some functions replaced."""

    def __init__(self, replaced: dict[str, Any]) -> None:
        vars(self).update(vars(F) | replaced)
