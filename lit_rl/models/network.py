"""What a policy and a scorer have in common: no dropout, a precision, and activation checkpointing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from lit_rl.errors import require
from lit_rl.internals import attention_of, using_attention
from lit_rl.models.adapters import is_adapted
from lit_rl.models.kernels import use_fast_kernels
from lit_rl.models.load import Loaded
from lit_rl.models.precision import exempt_from_autocast, set_precision
from lit_rl.models.towers import tower_layers, tower_weights
from lit_rl.types import FIRST_PICTURE_ID, Rows

if TYPE_CHECKING:  # A model that only reads text imports neither.
    from lit_rl.models.sight import Sight
    from lit_rl.text.processing import Processing

# Not cuDNN, which builds a plan for each new shape, and has given wrong results with few key heads.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Network(nn.Module):
    """A transformers model, kept in eval mode so that every pass over a row gives the same numbers."""

    sight: "Sight | None" = None  # if it has a vision part
    processing: "Processing | None" = None
    reads_like: "Processing | None" = None  # the policy's, where this is a teacher with a processor of its own

    def __init__(self, loaded: Loaded, dtype: torch.dtype, activation_checkpointing: bool = False) -> None:
        super().__init__()
        self.model = loaded.model
        self.source, self.fingerprint = loaded.source, loaded.fingerprint
        self.whole, self.new_embeddings = loaded.whole, loaded.new_embeddings
        self.frozen_dtype, self.sharded = dtype, False
        self.gathered_dtype: torch.dtype | None = None  # of a sharded model's linear layers, if it is a narrow one
        self.is_sampling = False
        tower = tower_weights(self.core)
        self.trains_vision = any(weight.requires_grad for weight in tower.values())  # A frozen copy inherits this.
        if tower and getattr(self.core.config, "image_token_id", None) is not None:
            from lit_rl.models.sight import Sight

            self.sight = Sight()
            self.register_load_state_dict_post_hook(_forget_pictures)
        layers = [layer for layer in self.modules() if isinstance(layer, GradientCheckpointingLayer)]
        require(
            layers or self.core.supports_gradient_checkpointing or not activation_checkpointing,
            f"{type(self.core).__name__} does not support activation_checkpointing. Turn it off.",
        )
        for layer in layers:
            if activation_checkpointing:
                layer.forward = partial(_checkpointed, layer, self.text_config)
            elif getattr(layer.forward, "func", None) is _checkpointed:  # An earlier module had this model.
                del layer.forward
        set_precision(self.core, dtype)
        exempt_from_autocast(self.core)
        use_fast_kernels(self.model)
        self.eval()

    @property
    def core(self) -> Any:
        """The transformers model, without its peft wrapper. Any adapter is inside its layers."""
        return self.model.get_base_model() if is_adapted(self.model) else self.model

    @property
    def adapter_config(self) -> Any:
        return self.model.active_peft_config if is_adapted(self.model) else None

    @property
    def text_config(self) -> Any:
        """The config of the language model, which in a model that also sees or hears is one part."""
        config = self.core.config
        return config if config.is_encoder_decoder else config.get_text_config(decoder=True)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def packs(self) -> bool:
        """Whether a pass skips padding, so that nothing is gained by dividing a batch by length."""
        return False

    def holds_trunks(self, rows: Rows) -> bool:
        """Whether a beginning of these rows that one pass has computed can serve the next."""
        return False

    @property
    def narrow_dtype(self) -> torch.dtype | None:
        """The type in which it must compute, because some of its weights have it."""
        return self.gathered_dtype or (None if self.frozen_dtype == torch.float32 else self.frozen_dtype)

    @property
    def keeps_features(self) -> bool:
        """Whether a picture's features stay right from one pass to the next."""
        return not self.trains_vision

    def has_pictures(self, *ids: Tensor) -> bool:
        """Only a model that sees makes the host wait for the answer."""
        return self.sight is not None and any(bool((x >= FIRST_PICTURE_ID).any()) for x in ids)

    @cached_property
    def lost(self) -> dict[str, str]:
        """The fast paths that this model cannot take, each with its cause."""
        return {}

    def report_lost(self, path: str, cause: str) -> None:
        """Warn, once for each `path`, that this model runs without it."""
        if path not in self.lost:
            self.lost[path] = cause
            name = type(self.core).__name__
            warnings.warn(
                f"{name} runs without {path}, which is slower but gives the same results: {cause}.", stacklevel=2
            )

    def beside(self, other: "Network") -> Self:
        """On the other's device. Any move reads the weights, so none is made in vain."""
        return self if self.device == other.device else self.to(other.device)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def check_sharded(self) -> None:
        """Refuse a model that cannot work now that it is sharded. All ranks call it, and may make passes."""

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Many small passes follow, for which a sharded model stays gathered if it can."""
        self.is_sampling = True
        try:
            yield
        finally:
            self.is_sampling = False

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Surrounds every pass. It chooses the attention kernels, and lets fp32 layers work beside narrower ones."""
        kind = self.device.type
        mixed = self.narrow_dtype is not None and not torch.is_autocast_enabled(kind)
        casting = torch.autocast(kind, self.narrow_dtype, cache_enabled=False) if mixed else nullcontext()
        with sdpa_kernel(ATTENTION_KERNELS), casting:
            yield


def _forget_pictures(network: Any, _: Any) -> None:
    """Their features were made by the weights that it had before."""
    network.sight.clear()


def _checkpointed(layer: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    """A layer's forward pass, which the backward pass repeats with the same attention.

    transformers' own checkpointing needs training mode, which turns dropout on.
    """
    forward = partial(type(layer).forward, layer)
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    attention = attention_of(config)

    def run(*_: Any) -> Any:
        with sdpa_kernel(ATTENTION_KERNELS), using_attention(config, attention):
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def layer_stacks(module: nn.Module) -> list[nn.ModuleList]:
    """Each list of transformer layers: one in a causal model, two in an encoder-decoder model.

    Those of a vision part come first, as they do in a pass.
    """
    lists = [part for part in module.modules() if isinstance(part, nn.ModuleList) and len(part)]
    stacks = [layers for layers in lists if isinstance(layers[0], GradientCheckpointingLayer)]
    tower = tower_layers(module.core) if isinstance(module, Network) and module.sight else ()
    return sorted(stacks, key=lambda layers: layers[0] not in tower)


def align_left(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Move each row's real tokens to its start, and drop the columns that are then empty."""
    order = (~mask).argsort(dim=1, stable=True)[:, : int(mask.sum(1).max())]
    return ids.gather(1, order), mask.gather(1, order)
