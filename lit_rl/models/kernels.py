"""Faster kernels for the same arithmetic. Results change by rounding alone."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lit_rl.internals import onednn_product

# PyTorch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which
# PyTorch also ships, does not. The choice rests on the processor and not on a timing, so that runs repeat.
# `torch.backends.mkldnn.enabled = False` turns it off.
MKL_IS_SLOW = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
HAS_MKL = torch.backends.mkl.is_available()
# Up to this many rows, MKL is faster with the weight as the first factor.
WEIGHT_FIRST = 512 if "AMD" in torch.cpu.get_capabilities()["cpu_name"] else 64
SMALLEST_PRODUCT = 2**22  # multiplications; below this, setting oneDNN up costs more than it saves
PANEL = 48  # outputs: three AVX-512 registers, or six of AVX2
PART = 1024  # outputs
FEW_ROWS, SMALLEST_PANELLED = 128, 2**16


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
        return onednn_product(x, dense, bias)
    if x.is_cpu and bias is None and 4 <= len(x) <= WEIGHT_FIRST and weight.is_contiguous():
        # Small parts are transposed back while they are still in the cache.
        output = x.new_empty(len(x), len(weight))
        for part, columns in zip(weight.split(PART), output.split(PART, 1), strict=True):
            columns.copy_((part @ x.T).T)
        return output
    return F.linear(x, weight, bias)


def fp32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` whose sums stay in fp32, though its factors have autocast's type or the weight's.

    It is for logits. bf16 holds those between 16 and 32 only to the nearest 0.125, which moves a probability by 6%.
    """
    output = _Fp32Product.apply(*_factors(x.flatten(0, -2), weight)).unflatten(0, x.shape[:-1])
    return output if bias is None else output + bias


def fp32_product(x: Tensor, weight: Tensor) -> Tensor:
    """The same for matrices, where no gradient is needed."""
    x, weight = _factors(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        if weight.itemsize >= 4:
            return product(x, weight).float()
        if _keeps_sums(x.device, x.dtype):
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        x, output = x.float(), x.new_empty(len(x), len(weight), dtype=torch.float32)
        for part, columns in zip(weight.split(PART), output.split(PART, 1), strict=True):  # No whole copy is held.
            columns.copy_(x @ part.T.float())
        return output


def _factors(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    return x.to(dtype), weight.to(dtype)


@cache
def _keeps_sums(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this device's narrow products can hand over the fp32 sums that they form anyway. A recent GPU's can."""
    ones = torch.ones(8, 8, device=device, dtype=dtype)
    try:
        torch.mm(ones, ones.T, out_dtype=torch.float32)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


class _Fp32Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return fp32_product(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight), (wants_x, wants_weight) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.to(weight.dtype)
        return gradient @ weight if wants_x else None, gradient.T @ x if wants_weight else None


@contextmanager
def fp32_outputs(layer: Any) -> Iterator[None]:
    """Within it, a plain linear layer that would round its outputs does not, also where it is under an adapter."""
    layer = getattr(layer, "base_layer", layer)
    if type(layer) is not nn.Linear or not has_own_formula(layer):
        yield
        return

    def forward(x: Tensor) -> Tensor:
        narrow = layer.weight.itemsize < 4 or torch.is_autocast_enabled(x.device.type)
        return fp32_linear(x, layer.weight, layer.bias) if narrow else _forward(layer, x)

    with replaced_forward(layer, forward):
        yield


@contextmanager
def replaced_forward(layer: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    usual = vars(layer).get("forward")
    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del layer.forward
        vars(layer).update({"forward": usual} if usual else {})


def suits_panels(weight: Tensor) -> bool:
    return HAS_MKL and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_PANELLED


def in_panels(weight: Tensor, bias: Tensor | None, usual: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`x @ weight.T + bias` for a weight that will meet a few rows at a time, many times over.

    MKL rearranges the weight in every product, which with few rows takes longer than the arithmetic. Narrow panels
    it reads as they lie. `usual` is the same function without this preparation.
    """
    size, width = weight.shape
    whole, rest = divmod(size, PANEL)
    count = whole + bool(rest)
    panels = weight.new_empty(count, width, PANEL)
    panels[:whole] = weight[: size - rest].unflatten(0, (whole, PANEL)).mT
    panels[whole:] = F.pad(weight[size - rest :].T, (0, PANEL - rest))

    def multiply(x: Tensor) -> Tensor:
        rows = x.numel() // width
        if not 0 < rows <= FEW_ROWS:
            return usual(x)
        output = torch.bmm(x.contiguous().as_strided((count, rows, width), (0, width, 1)), panels)  # x for each panel
        output = output.transpose(0, 1).reshape(*x.shape[:-1], -1)
        output = output[..., :size].contiguous() if rest else output
        return output if bias is None else output.add_(bias)

    return multiply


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


def has_own_formula(layer: nn.Module) -> bool:
    """Whether nobody has replaced a linear layer's `forward`, unless by the faster product of `use_fast_kernels`."""
    return "forward" not in vars(layer) or getattr(layer.forward, "func", None) is _forward


def _rms_norm(layer: Any, eps: float, x: Tensor) -> Tensor:
    if not x.dtype == layer.weight.dtype == torch.float32:  # Families differ in where they round.
        return type(layer).forward(layer, x)
    if not x.is_cpu:
        return F.rms_norm(x, x.shape[-1:], layer.weight, eps)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)  # On a CPU, `rms_norm` is no single kernel.
    return x * torch.addcmul(torch.scalar_tensor(eps), length, length, value=1 / x.shape[-1]).rsqrt() * layer.weight


@torch.no_grad()
def _as_rms_norm(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """`_rms_norm` for this layer, if a trial shows that it is the layer's formula."""
    eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    plain = [p.ndim for p in layer.parameters()] == [1] and len(inspect.signature(layer.forward).parameters) == 1
    if not (plain and isinstance(eps, float) and hasattr(layer, "weight")):
        return None
    forward = partial(_rms_norm, layer, eps)
    x = torch.linspace(-1, 3, 2 * len(layer.weight), device=layer.weight.device).view(1, 2, -1) * eps**0.5
    return forward if torch.allclose(forward(x), layer(x), rtol=1e-5, atol=1e-7) else None


def use_fast_kernels(model: nn.Module) -> None:
    """Swap the kernels in place. The model's classes, weights and saved files stay as they are."""
    for layer in model.modules():
        if "forward" in vars(layer):
            continue
        if type(layer) is NewGELUActivation:  # The same formula, in one pass instead of eight.
            layer.forward = partial(F.gelu, approximate="tanh")
        elif type(layer).__name__.endswith("RMSNorm") and (forward := _as_rms_norm(layer)):
            layer.forward = forward
        elif MKL_IS_SLOW and type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer)
