"""Modules without their weights. Every shape and type is there, which is all that a memory plan reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models
from torch import nn
from transformers.pytorch_utils import Conv1D

from lit_rl.models.towers import tower_layers

NO_TOKENIZER = "<no tokenizer>"  # the name of the one that stands in
outlining: ContextVar[bool] = ContextVar("outlining", default=False)


@contextmanager
def without_weights() -> Iterator[None]:
    """A model that is given by name is built from its config alone, on the meta device."""
    token = outlining.set(True)
    try:
        yield
    finally:
        outlining.reset(token)


def outline(auto: Any, config: Any, dtype: torch.dtype, quantised: bool = False, trusted: bool = False) -> Any:
    """The model that `auto` would load. A layer that would be quantised has a `quant_state`, as it then would."""
    with torch.device("meta"):
        model = auto.from_config(config, dtype=dtype, trust_remote_code=trusted)
    tower = tower_layers(model)
    for layer in model.base_model.modules():
        if quantised and type(layer) in (nn.Linear, Conv1D) and layer not in tower:
            layer.quant_state = None
        if "Norm" in type(layer).__name__:  # They are small, and a network tries its kernels on them.
            layer.to_empty(device="cpu")
            for parameter in layer.parameters():
                nn.init.ones_(parameter)
    return model.eval()


def stand_in_tokenizer() -> Any:
    """For a model that comes without one. It cannot tell how long a text is."""
    core = Tokenizer(models.WordLevel({"</s>": 0, "?": 1}, "?"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", name_or_path=NO_TOKENIZER)
