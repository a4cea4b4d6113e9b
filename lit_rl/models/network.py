"""What a policy and a scorer have in common: no dropout, a precision, and activation checkpointing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from lit_rl.errors import require
from lit_rl.models.kernels import use_fast_kernels
from lit_rl.models.load import Loaded, is_adapted, set_precision


class Network(nn.Module):
    """A transformers model, kept in eval mode so that every pass over a row gives the same numbers."""

    def __init__(self, loaded: Loaded, dtype: torch.dtype, activation_checkpointing: bool = False) -> None:
        super().__init__()
        self.model = loaded.model
        self.source, self.fingerprint = loaded.source, loaded.fingerprint
        self.frozen_dtype, self.sharded = dtype, False
        self.checkpoints_activations = activation_checkpointing
        if activation_checkpointing:
            require(
                self.core.supports_gradient_checkpointing,
                f"{type(self.core).__name__} does not support activation_checkpointing. Turn it off.",
            )
            self.core.activation_checkpointing_enable({"use_reentrant": False})
            self.core.disable_input_require_grads()  # Only re-entrant checkpointing needs that.
        set_precision(self.model, dtype)
        use_fast_kernels(self.model)
        self.eval()

    @property
    def core(self) -> Any:
        """The transformers model, without its peft wrapper. Any adapter is inside its layers."""
        return self.model.get_base_model() if is_adapted(self.model) else self.model

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        if self.checkpoints_activations:
            # A layer checkpoints only in training mode, where it would also apply its own float dropout.
            for layer in self.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.training = True
                    for name, value in list(vars(layer).items()):
                        if "drop" in name and isinstance(value, float):
                            setattr(layer, name, 0.0)
        return self

    def prepare_to_shard(self) -> None:
        require(layer_stacks(self), f"{type(self.core).__name__} has no list of layers to shard. Use strategy='ddp'.")

    def autocast(self) -> AbstractContextManager[Any]:
        """Lets fp32 layers work beside frozen ones of a narrower type."""
        if self.frozen_dtype == torch.float32 or torch.is_autocast_enabled(self.device.type):
            return nullcontext()
        return torch.autocast(self.device.type, self.frozen_dtype, cache_enabled=False)


def layer_stacks(module: nn.Module) -> list[nn.ModuleList]:
    """Each list of transformer layers: one in a causal model, two in an encoder-decoder model."""
    lists = [part for part in module.modules() if isinstance(part, nn.ModuleList) and len(part)]
    return [layers for layers in lists if isinstance(layers[0], GradientCheckpointingLayer)]


def align_left(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Move each row's real tokens to its start, and drop the columns that are then empty."""
    order = (~mask).argsort(dim=1, stable=True)[:, : int(mask.sum(1).max())]
    return ids.gather(1, order), mask.gather(1, order)
