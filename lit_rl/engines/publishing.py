"""Writes the policy as it is in mid-run, for a server to load."""

import copy
from operator import attrgetter
from pathlib import Path

import torch
from lightning import Trainer
from torch import Tensor
from transformers.utils import logging

from lit_rl.models.adapters import is_adapted
from lit_rl.models.deferred import unread_state
from lit_rl.models.network import Network
from lit_rl.models.precision import kept_in_fp32
from lit_rl.runs.collecting import collect
from lit_rl.runs.export import token_config


def published_names(network: Network) -> list[str]:
    """The adapter's tensors, or else the whole model's. Ask before sharding: `state_dict` undoes FSDP's gathering."""
    state = unread_state(network.model)
    return [name for name, tensor in state.items() if tensor.requires_grad or not is_adapted(network.model)]


def current_weights(
    network: Network, names: list[str], dtype: torch.dtype, trainer: Trainer | None = None, near: Path = Path()
) -> dict[str, Tensor]:
    """Those tensors on the first rank's CPU. All ranks must call it. Shards are joined in a file `near` there."""
    state: dict[str, Tensor] = {name: attrgetter(name)(network.model) for name in names}
    adapter = is_adapted(network.model)
    kept = kept_in_fp32(network.core, dtype)
    distinct = {id(tensor): name for name, tensor in state.items()}  # by identity, so that tied weights stay tied
    tensors = [state[name].detach() for name in distinct.values()]
    dtypes = [
        dtype if tensor.is_floating_point() and not adapter and name not in kept else tensor.dtype
        for name, tensor in zip(distinct.values(), tensors, strict=True)
    ]
    if trainer and network.sharded:
        tensors = collect(trainer, tensors, near, dtypes)
    elif not trainer or trainer.is_global_zero:
        tensors = [tensor.to("cpu", kind) for tensor, kind in zip(tensors, dtypes, strict=True)]
    found = dict(zip(distinct, tensors, strict=True))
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
