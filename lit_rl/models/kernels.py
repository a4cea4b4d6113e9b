"""Faster kernels for the same arithmetic. Results change by rounding alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

# PyTorch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which
# PyTorch also ships, does not. The choice rests on the processor and not on a timing, so that runs repeat.
# `torch.backends.mkldnn.enabled = False` turns it off.
MKL_IS_SLOW = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
SMALLEST_PRODUCT = 2**22  # multiplications; below this, setting oneDNN up costs more than it saves


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return bool(
        MKL_IS_SLOW
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= SMALLEST_PRODUCT
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
    )


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for matrices, where no gradient is needed."""
    if _suits_onednn(x, weight):
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, dense, bias, "none", [], "")
    if x.is_cpu and bias is None and 4 <= len(x) <= 64 and weight.is_contiguous():
        # With few rows, MKL is much faster in this order. Small parts are transposed back within the cache.
        return torch.cat([(part @ x.T).T for part in weight.split(2048)], 1)
    return F.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        d_x, d_weight, d_bias = None, None, None
        if ctx.needs_input_grad[0]:
            d_x = product(gradient, weight.T)
        if ctx.needs_input_grad[1]:  # In the weight's own layout, or autograd would copy it.
            d_weight = product(gradient.T, x.T) if weight.is_contiguous() else product(x.T, gradient.T).T
        if ctx.needs_input_grad[2]:
            d_bias = gradient.sum(0)
        return d_x, d_weight, d_bias


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    if not _suits_onednn(x, weight):
        return type(layer).forward(layer, x)
    return _Linear.apply(x.flatten(0, -2), weight, layer.bias).unflatten(0, x.shape[:-1])


@contextmanager
def grouped_attention(device: torch.device) -> Iterator[None]:
    """Given a mask, transformers copies the cache for each query head. Only CUDA's kernels need that."""
    switch = "TRANSFORMERS_SDPA_FORCE_GQA"
    if ours := device.type == "cpu" and switch not in os.environ:
        os.environ[switch] = "1"
    try:
        yield
    finally:
        if ours:
            del os.environ[switch]


def use_fast_kernels(model: nn.Module) -> None:
    """Swap the kernels in place. The model's classes, weights and saved files stay as they are."""
    for layer in model.modules():
        if "forward" in vars(layer):
            continue
        if type(layer) is NewGELUActivation:  # The same formula, in one pass instead of eight.
            layer.forward = partial(F.gelu, approximate="tanh")
        elif MKL_IS_SLOW and type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer)
