"""4-bit weights, and what bitsandbytes has to be kept from doing."""

import importlib.util
import logging
import sys
from typing import Any

import torch
import transformers

from lit_rl.errors import require


def import_bitsandbytes() -> None:
    """Import it, if it is installed, before peft or transformers does, and with the `kernels` package hidden.

    On a CPU with AVX-512 bf16 the import would otherwise download a kernel from the hub and run it. That kernel is for
    repacked layers, which `keep_gradients` rules out.
    """
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    log, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], log.disabled = None, True  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        log.disabled = False
        if kernels:
            sys.modules["kernels"] = kernels


def nf4_options(dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of `from_pretrained` for 4-bit weights."""
    require(
        importlib.util.find_spec("bitsandbytes"),
        "quantize='nf4' needs bitsandbytes. Install lit_rl's `quantize` extra: pip install '.[quantize]'.",
    )
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    # Lightning moves the model to its device later. Without this, every rank would start on GPU 0.
    return {"quantization_config": config, "device_map": {"": "cpu"}}


def head_layers(model: Any) -> list[str]:
    """What lies on top of a classifier's body. It may be new, and it trains, so it cannot be 4-bit."""
    body = model.base_model_prefix
    return [f"{body}.pooler", *(name for name, _ in model.named_children() if name != body)]


def keep_gradients(model: Any) -> None:
    """Stop 4-bit layers in eval mode from repacking themselves, which drops them out of autograd."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
