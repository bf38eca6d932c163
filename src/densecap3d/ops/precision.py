"""Mixed precision with few kernel launches."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which builds a plan for every new shape."""

_copies: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("half-precision weights", default=None)


def half_type(device: torch.device) -> torch.dtype | None:
    """bf16 on a GPU that has it, fp16 on an older one, and None on a CPU."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def full_precision(values: Tensor) -> Tensor:
    """Widen the output of a mixed-precision layer to float32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


@contextmanager
def forward_pass(layers: list[nn.Linear], device: torch.device) -> Iterator[None]:
    """Choose the attention kernels and, under autocast, cast these layers' weights all at once.

    Autocast launches one kernel for each weight at each use, and another for its gradient.
    """
    copies: dict[Tensor, Tensor] = {}
    if layers and torch.is_autocast_enabled(device.type):
        weights = [value for layer in layers for value in (layer.weight, layer.bias) if value is not None]
        copies = dict(
            zip(weights, _CastAll.apply(torch.get_autocast_dtype(device.type), *weights), strict=True)
        )
    token = _copies.set(copies)
    try:
        with sdpa_kernel(ATTENTION_KERNELS):
            yield
    finally:
        _copies.reset(token)


def cast(weight: Tensor) -> Tensor:
    """The weight's half-precision copy if `forward_pass` made one, or else the weight."""
    if torch.compiler.is_compiling() or not (copies := _copies.get()):
        return weight
    return copies.get(weight, weight)


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        copies = _converted(list(weights), dtype)
        ctx.set_materialize_grads(False)  # an unused weight must get no gradient, or it would decay
        ctx.mark_non_differentiable(*(c for c, w in zip(copies, weights, strict=True) if not w.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        wide = iter(_converted([grad for grad in grads if grad is not None], torch.float32))
        return None, *(None if grad is None else next(wide) for grad in grads)


def _converted(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies
