"""Work on the weights that is done once for a rollout, instead of once for each token.

Linear layers are cast to autocast's type, or laid out for products with few rows, and LoRA is folded in. All of it
happens in copies, which stand in for the model's own weights only while it samples.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rl.models.kernels import fp32_linear, has_own_formula, in_panels, replaced_forward, suits_panels
from lit_rl.models.load import is_adapted
from lit_rl.models.policy import Policy
from lit_rl.models.towers import tower_layers

# The copies take at most this many bytes, or this share of a GPU. Layers that do not fit run as they are.
ROOM, GPU_SHARE = 2**32, 1 / 4


def usual_room(device: torch.device) -> int:
    return int(GPU_SHARE * torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else ROOM


class PreparedWeights:
    """The copies for a policy as it is now, under the autocast that is now on. They take at most `room` bytes."""

    def __init__(self, policy: Policy, room: int | None = None) -> None:
        self.policy, device = policy, policy.device
        self.forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        self.merged: dict[tuple[nn.Module, str], Tensor] = {}
        self._in_head = set(policy.core.get_output_embeddings().modules())  # Their outputs are not rounded.
        self.room = usual_room(device) if room is None else room
        with policy.autocast():
            casts = torch.is_autocast_enabled(device.type)
            self.dtype = torch.get_autocast_dtype(device.type) if casts else torch.float32
        self._banned = torch.tensor(policy.banned, device=device) if policy.banned else None
        if policy.sharded:  # A sharded layer has its weights only while it runs.
            return
        with torch.autocast(device.type, enabled=False):
            done = tower_layers(policy.core)  # A picture's features must not depend on who asks for them first.
            done |= self._adapters(done) if is_adapted(policy.model) else set()
            done |= set(policy.core.get_encoder().modules()) if policy.has_encoder else set()  # It runs only once.
            for layer in policy.core.modules():
                if _is_dense(layer) and layer not in done:
                    self._dense(layer)

    @property
    def head(self) -> Callable[[Tensor], Tensor]:
        """From hidden states to fp32 logits, which are -inf for the policy's banned tokens."""
        forward = self.forwards.get(self.policy.core.get_output_embeddings())
        head = forward if forward and self.policy.shortcuts.linear_head else self.policy.head
        banned = self._banned
        return head if banned is None else lambda hidden: head(hidden).index_fill_(1, banned, -torch.inf)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            for layer, forward in self.forwards.items():
                undo.enter_context(replaced_forward(layer, forward))
            for (layer, name), merged in self.merged.items():  # Other copies of the policy share the parameter itself.
                undo.callback(setattr, layer, name, getattr(layer, name))
                setattr(layer, name, nn.Parameter(merged, requires_grad=False))
            yield

    def _fits(self, weight: Tensor, dtype: torch.dtype) -> bool:
        """Whether there is room for a copy. If so, the room is taken."""
        size = weight.numel() * dtype.itemsize
        if fits := size <= self.room:
            self.room -= size
        return fits

    def _dense(self, layer: Any) -> None:
        weight, bias = _matrix(layer), layer.bias
        if weight.dtype == self.dtype:
            if suits_panels(weight) and self._fits(weight, self.dtype):
                self.forwards[layer] = in_panels(weight, bias, layer.forward)
        elif self.dtype != torch.float32 and self._fits(weight, self.dtype):
            if layer in self._in_head:
                self.forwards[layer] = partial(fp32_linear, weight=weight.to(self.dtype), bias=bias)
            else:
                bias = None if bias is None else bias.to(self.dtype)
                self._narrow(layer, partial(F.linear, weight=weight.to(self.dtype), bias=bias))

    def _narrow(self, layer: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        """A model may turn autocast off around a layer, as some do for their routers. That layer runs as it is."""
        usual, kind = layer.forward, self.policy.device.type
        self.forwards[layer] = lambda x: forward(x) if torch.is_autocast_enabled(kind) else usual(x)

    def _adapters(self, skipped: set[nn.Module]) -> set[nn.Module]:
        """Prepare each layer with one plain LoRA. Returns the layers inside them that need nothing more."""
        from peft.tuners.lora import LoraLayer, ParamWrapper

        done: set[nn.Module] = set()
        for layer in self.policy.core.modules():
            if not isinstance(layer, LoraLayer) or "forward" in vars(layer) or layer in skipped:
                continue
            if layer.merged or layer.disable_adapters or layer.lora_variant:
                continue
            names, base = [name for name in layer.active_adapters if name in layer.lora_A], layer.base_layer
            if len(names) != 1 or layer.lora_B[names[0]].bias is not None:
                continue
            down, up = layer.lora_A[names[0]], layer.lora_B[names[0]]
            done |= {down, up}
            if isinstance(layer, ParamWrapper):  # on experts, for which peft makes this sum in every pass
                weight, place = layer.get_param(), (layer.get_base_layer(), layer.parameter_name)
                if self._fits(weight, weight.dtype):
                    self.merged[place] = self.merged.get(place, weight) + layer.get_delta_weight(names[0])
                    self.forwards[layer] = base.__call__
            elif isinstance(base, nn.Linear | Conv1D) and has_own_formula(base):
                scaled = up.weight * layer.scaling[names[0]]
                if self.dtype != torch.float32 and layer in self._in_head:
                    continue
                if self.dtype != torch.float32:  # Merging into a narrow type would round a small update away.
                    self._narrow(layer, partial(_adapted, base, down.weight.to(self.dtype), scaled.to(self.dtype)))
                elif _is_dense(base) and self._fits(base.weight, self.dtype):
                    done.add(base)
                    weight = torch.addmm(_matrix(base), scaled, down.weight)
                    plain = partial(F.linear, weight=weight, bias=base.bias)
                    self.forwards[layer] = (
                        in_panels(weight, base.bias, layer.forward) if suits_panels(weight) else plain
                    )
                else:
                    self.forwards[layer] = partial(_adapted, base, down.weight, scaled)
        return done


def _is_dense(layer: Any) -> bool:
    """Whether it is a plain product, whose `forward` nobody has replaced."""
    return type(layer) in (nn.Linear, Conv1D) and has_own_formula(layer)


def _matrix(layer: Any) -> Tensor:
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _adapted(base: nn.Module, down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    output = base(x)
    return torch.addmm(output.flatten(0, -2), F.linear(x, down).flatten(0, -2), up.T).view_as(output)
