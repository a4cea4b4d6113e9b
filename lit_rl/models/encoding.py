"""From a picture to its features and positions, by the model's own processor, vision part and position rule."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_rl.errors import require
from lit_rl.models.network import Network
from lit_rl.models.sight import Encoded, Features
from lit_rl.text.pictures import picture_of

Inputs = dict[str, Any]


def processed(network: Network, *pictures: int) -> tuple[Tensor, dict[str, Tensor], Inputs]:
    """The processor's ids `[L]` for these pictures, their token types, each `[L]`, and its other inputs."""
    require(
        network.sight is not None and network.processing is not None,
        f"A {type(network.core).__name__} cannot see the images in its input. The policy, and any teacher or "
        "reference, must be models that see.",
    )
    assert network.processing is not None
    inputs = network.processing.inputs(*map(picture_of, pictures))
    ids = inputs.pop("input_ids")[0]
    inputs.pop("attention_mask", None)
    require(
        not any("cross_attention" in name for name in inputs),
        f"A {type(network.core).__name__} reads images through cross-attention, which lit_rl does not support. "
        "Choose a model that has an image's tokens in its text.",
    )
    types = {name: inputs.pop(name)[0] for name in list(inputs) if name.endswith("token_type_ids")}
    if network.reads_like is not None:
        theirs = network.reads_like.inputs(*map(picture_of, pictures))["input_ids"][0]
        require(
            torch.equal(ids, theirs),
            f"The teacher or reference turns an image into other tokens than the policy does ({len(ids)} against "
            f"{len(theirs)}), so KL cannot compare the two. If the policy was exported with `processor_kwargs`, give "
            "them again, since they then apply to both. Otherwise choose one whose processor counts as the policy's.",
        )
    return ids, types, inputs


def on_device(network: Network, inputs: Mapping[str, Any]) -> Inputs:
    return {name: x.to(network.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def encoded(network: Network, picture: int) -> Encoded:
    """Made once for the batches under way, and for all copies of the network that have its vision part."""
    kind, keeps = network.device.type, network.keeps_features
    with network.autocast():
        precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    key = picture, keeps, precision, network.trains_vision  # A copy made while the vision part trained has its own.
    if network.sight is not None and (found := network.sight.get(key)) is not None:
        return found
    ids, types, inputs = processed(network, picture)
    assert network.sight is not None
    own = ids == network.core.config.image_token_id
    features = None
    if keeps:
        features = _features(network, inputs)
        features = features._replace(values=features.values.cpu())
    types_of_own = {name: x[own] for name, x in types.items()}
    return network.sight.put(key, Encoded(*_geometry(network, ids, own, types, inputs), types_of_own, features))


def features_of(network: Network, picture: int) -> Features:
    """With gradient, if the vision part trains."""
    return encoded(network, picture).features or _features(network, processed(network, picture)[2])


def _features(network: Network, inputs: Inputs) -> Features:
    """A picture goes alone, so that its features do not depend on its neighbours in a batch."""
    body = network.core.base_model
    with torch.no_grad() if network.keeps_features else nullcontext(), network.autocast():
        output = _called(body.get_image_features, on_device(network, inputs), return_dict=True)
    layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
    values = [torch.cat([part.reshape(-1, part.shape[-1]) for part in layer]) for layer in layers]
    return Features(torch.stack(values), type(output), not isinstance(output.pooler_output, Tensor))


def _geometry(
    network: Network, ids: Tensor, own: Tensor, types: dict[str, Tensor], inputs: Inputs
) -> tuple[Tensor, Tensor]:
    """The `offsets` and `steps` of `Encoded`. With M-RoPE they are read off the picture between two text tokens."""
    rule = getattr(network.core.base_model, "get_rope_index", None)
    if rule is None:
        return ids.new_zeros(int(own.sum()), 0), torch.zeros_like(ids[own])
    framed = {name: F.pad(x, (1, 1))[None] for name, x in (types | {"input_ids": ids}).items()}
    positions, own = _called(rule, inputs | framed)[0][:, 0].T, F.pad(own, (1, 1))
    places = torch.arange(len(own))
    offsets = positions - places[:, None]
    shifts = offsets[(places * ~own).cummax(0).values, 0]  # that of the latest text token
    return (offsets - shifts[:, None])[own], F.pad(shifts.diff(), (0, 1))[own]


def _called(function: Callable[..., Any], inputs: Inputs, **options: Any) -> Any:
    names = inspect.signature(function).parameters
    return function(**{name: value for name, value in inputs.items() if name in names}, **options)
