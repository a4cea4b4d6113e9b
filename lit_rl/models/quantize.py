"""Quantised weights, and what bitsandbytes has to be kept from doing."""

import importlib.util
import logging
import sys
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from lit_rl.errors import require
from lit_rl.models.deferred import Deferred, DeferredParameter, listing, settle, stored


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


def require_bitsandbytes() -> None:
    require(
        importlib.util.find_spec("bitsandbytes"),
        "quantize='nf4' needs bitsandbytes. Install lit_rl's `quantize` extra: pip install '.[quantize]'.",
    )


def to_nf4(model: Any, dtype: torch.dtype, skipped: list[str] | None) -> None:
    """Give the model 4-bit layers, as transformers would. Each weight is quantised at its first use."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )
    before = dict(model.named_modules())
    model.hf_quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
    model.hf_quantizer.preprocess_model(model, device_map=None)
    for name, layer in model.named_modules():
        if layer is not (plain := before[name]):
            layer.bias, weight = plain.bias, layer.weight
            settings = {key: value for key, value in vars(weight).items() if key != "quant_state"}
            packed = torch.zeros((), dtype=torch.uint8).expand((weight.numel() + 1) // 2, 1)
            layer.weight = weight = nn.Parameter(packed, requires_grad=False)
            vars(weight).update(settings, bnb_quantized=True, read=partial(_quantised, plain, settings))
            weight.__class__ = _deferred_nf4()
    model.hf_quantizer.postprocess_model(model)


def _quantised(plain: Any, settings: dict[str, Any]) -> Tensor:
    """A CPU takes a minute for each billion weights, so it borrows the current GPU. In a Trainer, that is its own."""
    from bitsandbytes.nn import Params4bit

    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        values = stored(plain.weight).to(plain.weight.dtype)
        values = values.T if isinstance(plain, Conv1D) else values
        return Params4bit(values, requires_grad=False, **settings | {"module": None}).to(device).to("cpu")


@cache
def _deferred_nf4() -> type:
    import bitsandbytes as bnb

    class Params4bit(DeferredParameter, bnb.nn.Params4bit):  # peft knows a 4-bit weight by this name.
        def fill(self) -> None:
            done: Any = self.read()
            settle(self, done.data)
            self.__class__ = bnb.nn.Params4bit
            self.quant_state = self.module.quant_state = done.quant_state

        def __getattr__(self, name: str) -> Any:
            if name != "quant_state":
                raise AttributeError(name)
            if listing.get():
                return None
            self.fill()
            return self.quant_state

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            self.fill()
            return self.__deepcopy__(memo)

        def __reduce_ex__(self, protocol: Any) -> Any:
            """For `ddp_spawn`. A parameter's own would leave out the scales, and the class that moves them."""
            self.fill()
            return type(self), (self.data, False), self.__getstate__()

    return Params4bit


def is_quantised(layer: nn.Module) -> bool:
    return hasattr(layer, "quant_state")


def packed_weight(layer: Any) -> tuple[Tensor, Any]:
    """A 4-bit layer's bytes and their scales. A deferred weight stays so."""
    weight: Any = layer.weight.read() if isinstance(layer.weight, Deferred) else layer.weight
    return weight.data, weight.quant_state


def stored_quantisation(config: Any) -> dict[str, Any]:
    own = getattr(config, "quantization_config", None)
    return own or getattr(config.get_text_config(decoder=True), "quantization_config", None) or {}


def back_on_cpu(model: Any) -> Any:
    """Where every module starts. transformers puts a checkpoint that is already 4-bit on a GPU."""
    if model.device.type == "cuda":
        model.to("cpu")
        torch.cuda.empty_cache()
    return model


def dequantising(config: Any) -> dict[str, Any]:
    """The arguments of `from_pretrained` that apply a checkpoint's scales. Its GPU kernels have no gradient."""
    kinds = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}
    kind = kinds.get(stored_quantisation(config).get("quant_method", ""))
    return {"quantization_config": kind(dequantize=True)} if kind else {}


def head_layers(model: Any) -> list[str]:
    """What lies on top of a classifier's body. It may be new, and it trains, so it cannot be 4-bit."""
    body = model.base_model_prefix
    return [f"{body}.pooler", *(name for name, _ in model.named_children() if name != body)]


def keep_gradients(model: Any) -> None:
    """Stop 4-bit layers in eval mode from repacking themselves, which drops them out of autograd."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
