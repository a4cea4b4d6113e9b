"""Writes the policy as it is in mid-run, for a server to load."""

import copy
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import logging

from lit_rl.models.adapters import is_adapted
from lit_rl.models.network import Network
from lit_rl.models.precision import kept_in_fp32
from lit_rl.runs.export import token_config
from lit_rl.runs.shards import whole


def published_names(network: Network) -> list[str]:
    """The adapter's tensors, or else the whole model's. Ask before sharding: `state_dict` undoes FSDP's gathering."""
    state = network.model.state_dict(keep_vars=True)
    return [name for name, tensor in state.items() if tensor.requires_grad or not is_adapted(network.model)]


def current_weights(network: Network, names: list[str], dtype: torch.dtype, wanted: bool = True) -> dict[str, Tensor]:
    """Those tensors on the CPU. All ranks of a sharded model must call it, and those not `wanted` keep nothing."""
    state: dict[str, Tensor] = {name: attrgetter(name)(network.model) for name in names}
    adapter = is_adapted(network.model)
    kept = kept_in_fp32(network.core, dtype)
    found: dict[int, Tensor] = {}  # by identity, so that tied weights stay tied
    for name, tensor in state.items():
        if id(tensor) not in found:
            value = whole(tensor.detach())
            narrow = value.is_floating_point() and not adapter and name not in kept
            found[id(tensor)] = value.to("cpu", dtype if narrow else value.dtype) if wanted else torch.empty(0)
    return {name: found[id(tensor)] for name, tensor in state.items()}


def write_weights(network: Network, state: dict[str, Tensor], folder: Path) -> None:
    if is_adapted(network.model):
        network.model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        return
    model = copy.copy(network.model)  # Saving changes a config, and refuses some stored decoding settings.
    model.config, model.generation_config = copy.deepcopy(model.config), token_config(model)
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model.save_pretrained(folder, state_dict=state)
    finally:
        if shown:
            logging.enable_progress_bar()
