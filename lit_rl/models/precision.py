"""Which type each weight has, and which layers compute in fp32 whatever the others do."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.errors import require
from lit_rl.internals import fp32_patterns
from lit_rl.models.deferred import recast


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The weights and buffers that transformers leaves in fp32 when it loads the model as `dtype`."""
    patterns = [pattern.replace("*", ".*") for pattern in fp32_patterns(model, dtype)]
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    return {name for name in names if any(re.search(p, name.replace(".base_layer.", ".")) for p in patterns)}


def set_precision(model: Any, frozen: torch.dtype) -> None:
    """Frozen matrices take the given type. What trains stays fp32, where small steps are not rounded away."""
    floats = {name: parameter for name, parameter in model.named_parameters() if parameter.is_floating_point()}
    for name, parameter in floats.items():
        require(
            parameter.element_size() > 1,
            f"{name} is {parameter.dtype}, which means nothing without its scales and cannot be trained through. "
            "Give the name of the model's bf16 version, or dequantise it first.",
        )
    kept = kept_in_fp32(model, frozen)
    for name, parameter in floats.items():
        low = not parameter.requires_grad and parameter.ndim > 1 and name not in kept
        recast(parameter, frozen if low else torch.float32)


def exempt_from_autocast(model: Any) -> None:
    """Autocast would round a router's fp32 weight again, and a rounded score can choose another expert."""
    for name in kept_in_fp32(model, torch.bfloat16):
        owner, _, attribute = name.rpartition(".")
        layer = model.get_submodule(owner)
        if attribute == "weight" and layer.weight.ndim == 2 and not list(layer.children()):
            layer.forward = partial(_in_fp32, layer)


def _in_fp32(layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(x.device.type, enabled=False):
        return type(layer).forward(layer, x.float() if x.is_floating_point() else x, *args, **kwargs)
