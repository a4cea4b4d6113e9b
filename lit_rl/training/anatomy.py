"""What a model weighs, and what a pass through it holds for each token.

It is read from the shapes of the layers, so it needs no weights and no list of families. The count is that of a
transformer's layer: norms, attention and a feed-forward part, which may be gated or a mixture.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lit_rl.internals import attention_of
from lit_rl.models.network import layer_stacks

NF4_BYTES = 0.5 + 1 / 64 + 4 / 64 / 256  # for a weight, with the two levels of its scales


class Matrix(NamedTuple):
    """A linear layer. `rank` is that of its adapter, if it has one."""

    inputs: int
    outputs: int
    element: float
    trains: bool
    rank: int
    attends: bool

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class Part:
    """Some of a model's weights: how many there are, their bytes, and how many of them train."""

    count: int
    bytes: float
    trained: int


class Layer(NamedTuple):
    """One layer's linear parts, and the bytes of the others.

    Args:
        norms: What its norms keep of a token. They keep `unfused` more where an RMS norm is no single kernel.
        routed: What an expert keeps of a token.
        frozen_experts: The weights of its experts, unless they train.
    """

    matrices: list[Matrix]
    norms: int
    unfused: int
    routed: float
    frozen_experts: int


class Stack:
    """Transformer layers with their config. They may be adapted, quantised, sharded or on the meta device."""

    def __init__(self, config: Any, layers: list[nn.Module], width: int) -> None:
        self.config, self.width = config, width
        self.heads: int = self.setting("num_attention_heads", 1)
        self.key_heads: int = self.setting("num_key_value_heads", self.heads)
        self.head_width: int = self.setting("head_dim", width // self.heads)
        self.experts_per_token: int = self.setting("num_experts_per_tok", 0)
        self.holds_scores = attention_of(config) == "eager"
        self.layers = [self._read(layer) for layer in layers]
        self.matrices = [matrix for layer in self.layers for matrix in layer.matrices]
        self.inner = max([self.width, *(m.inputs for m in self.matrices if not m.attends)])

    def _read(self, layer: nn.Module) -> Layer:
        """A norm keeps its input in fp32. One that is no single kernel keeps its result too, if its weight trains."""
        norms = unfused = 0
        for norm in layer.modules():
            name, weight = type(norm).__name__, getattr(norm, "weight", None)
            if "Norm" in name and weight is not None:
                size = 4 * weight.numel() * (1 if weight.numel() >= self.width else self.heads)
                result = size * (weight.requires_grad and not isinstance(norm, nn.LayerNorm))
                norms, unfused = norms + size + result * ("RMS" not in name), unfused + result * ("RMS" in name)
        experts = [p for name, p in layer.named_parameters() if p.ndim == 3 and "expert" in name]
        routed = sum((sum(p.shape[1:]) + min(p.shape[1:]) / 2) * p.element_size() for p in experts)
        frozen = sum(p.numel() * p.element_size() for p in experts if not p.requires_grad)
        return Layer(list(_matrices(layer)), norms, unfused, routed, frozen)

    def setting(self, name: str, default: int) -> int:
        """A size from the config. Where it differs between layers, the largest."""
        configs = self.config.per_layer_config if getattr(self.config, "is_heterogeneous", False) else [self.config]
        values = [getattr(config, name, None) or default for config in configs]
        return max(max(value) if isinstance(value, list | tuple) else value for value in values)

    def saved(self, element: int, length: int, accelerator: bool) -> list[float]:
        """The bytes that each layer keeps of a token for the backward pass, in a row of this `length`.

        `element` is the size of the type that products are computed in.
        """
        found = []
        for layer in self.layers:
            attention, rest = ([m for m in layer.matrices if m.attends is attends] for attends in (True, False))
            widened = sum(m.outputs for m in rest if m.outputs != self.width)
            narrowed = sum(m.inputs for m in rest if m.inputs != self.width)
            # Queries, keys, values and their result. A gate also keeps its activation.
            numbers = sum(m.outputs for m in attention) + widened + max(widened - narrowed, 0)
            for part in filter(None, (attention, rest)):
                # What learns keeps its input. Layers share one, unless autocast gives each a copy.
                inputs = sum(m.inputs + m.rank for m in part if m.trains or m.rank)
                shared = self.width + max(m.inputs for m in part) + sum(m.rank for m in part)
                numbers += inputs if element < 4 else min(inputs, shared)
            scores = self.holds_scores * self.heads * length * (4 + element * (element < 4))
            norms = layer.norms + layer.unfused * (not accelerator)
            found.append(numbers * element + norms + scores + layer.routed * self.experts_per_token)
        return found

    def copies(self, element: int) -> list[float]:
        """The bytes of the copies of its weights that each layer keeps: autocast's, and experts with their adapter."""
        return [
            sum(element * (m.size * (m.element > element) + m.rank * (m.inputs + m.outputs)) for m in layer.matrices)
            * (element < 4)
            + layer.frozen_experts
            for layer in self.layers
        ]

    def passing(self, element: int, length: int) -> float:
        """The bytes for each token that a layer holds only while it runs."""
        inner = max(self.inner, self.experts_per_token * self.setting("moe_intermediate_size", self.inner))
        adapted = any(m.rank for m in self.matrices)
        scores = self.holds_scores * self.heads * length * 8
        return 12 * self.width + max((3 + adapted) * inner * element, scores)

    def unpacked(self, element: int) -> float:
        """The bytes of the largest 4-bit matrix while a product uses it."""
        return element * max((m.size for m in self.matrices if m.element < 1), default=0)


class Anatomy(Stack):
    """The sizes of a transformers model. Its layers are those that read text."""

    def __init__(self, model: Any) -> None:
        self.config = config = model.config.get_text_config(decoder=True)
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
        text = model if config is model.config or model.config.is_encoder_decoder else model.get_decoder()
        layers: list[nn.Module] = [layer for stack in layer_stacks(text) for layer in stack] or [model]
        super().__init__(config, layers, self.setting("hidden_size", table.shape[1]))
        self.whole, parts = weigh(model), [weigh(layer) for layer in layers]
        self.layer = max(parts, key=lambda part: part.bytes)
        self.root = Part(*(getattr(self.whole, n) - sum(getattr(p, n) for p in parts) for n in vars(self.whole)))
        self.head = next(_matrices(head), None) if head is not None else None
        self.tied = head is not None and head.weight is table
        self.trained_table = table.numel() * table.requires_grad
        self.residual = table.element_size()

    def prepared(self, element: int, accelerator: bool) -> float:
        """The bytes of the copies that the sampler would make if it had room for all."""
        dense = [m for m in (*self.matrices, self.head) if m and m.element == 4]
        return element * sum(m.size for m in dense if element < 4 or m.rank or not accelerator)


def weigh(module: nn.Module) -> Part:
    count, size, trained, seen = 0, 0.0, 0, set()
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                packed = name == "weight" and hasattr(layer, "quant_state")
                number = _sides(layer).numel() if packed else parameter.numel()
                count, trained = count + number, trained + number * parameter.requires_grad
                size += number * (NF4_BYTES if packed else parameter.element_size())
    return Part(count, size, trained)


def _sides(layer: Any) -> torch.Size:
    return layer.weight.shape if isinstance(layer, Conv1D) else torch.Size((layer.in_features, layer.out_features))


def _matrices(module: nn.Module, path: str = "") -> Iterator[Matrix]:
    base: Any = getattr(module, "base_layer", module)
    if isinstance(base, nn.Linear | Conv1D):
        element = NF4_BYTES if hasattr(base, "quant_state") else base.weight.element_size()
        (inputs, outputs), rank = _sides(base), sum(getattr(module, "r", {}).values())
        yield Matrix(inputs, outputs, element, base.weight.requires_grad, rank, "att" in path.lower())
        return
    for name, child in module.named_children():
        if not name.startswith("lora_"):
            yield from _matrices(child, f"{path}.{name}")
