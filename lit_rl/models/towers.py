"""The vision part of a model that also sees: all that lies outside its language model and its head."""

from typing import Any

import transformers
from torch import nn

from lit_rl.errors import require

VISION = (None, "frozen", "trained")


def sees(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def lacks_classifier(config: Any) -> bool:
    """Whether it sees, and transformers has no sequence classifier for it."""
    known = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return sees(config) and not config.is_encoder_decoder and not known


def tower_parts(model: Any) -> dict[str, nn.Module | nn.Parameter]:
    """The outermost layers and lone weights of the vision part, by name. Other models have none."""
    if not sees(model.config) or model.config.is_encoder_decoder:
        return {}
    text = [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]
    parts: dict[str, nn.Module | nn.Parameter] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        parts.update(module.named_parameters(prefix, recurse=False))
        for name, child in module.named_children():
            path = f"{prefix}.{name}".lstrip(".")
            if not any(inner in text for inner in child.modules()):
                parts[path] = child
            elif child not in text:
                visit(child, path)

    if model.base_model not in text and model not in text:
        visit(model.base_model, "" if model.base_model is model else model.base_model_prefix)
    return parts


def tower_layers(model: Any) -> set[nn.Module]:
    return {layer for part in tower_parts(model).values() if isinstance(part, nn.Module) for layer in part.modules()}


def tower_weights(model: Any) -> dict[str, nn.Parameter]:
    found: dict[str, nn.Parameter] = {}
    for name, part in tower_parts(model).items():
        found.update(part.named_parameters(name) if isinstance(part, nn.Module) else {name: part})
    return found


def set_vision(model: Any, vision: str | None, adapted: bool) -> None:
    """Freeze the vision part, or let it train. A part that the user has frozen only in places stays so."""
    weights = tower_weights(model)
    require(
        weights or vision is None,
        f"vision={vision!r} is set, but a {type(model).__name__} has no vision part that lit_rl can use. Remove it, or "
        "choose a decoder-only model that sees.",
    )
    if vision == "trained" and any(weight.requires_grad for weight in weights.values()):
        return
    for name, weight in weights.items():
        weight.requires_grad_(vision == "trained" and (not adapted or ".lora_" in name))
    require(
        vision != "trained" or any(weight.requires_grad for weight in weights.values()),
        "vision='trained' is set, but the adapter has no layer in the vision part. Add such layers to `lora`'s "
        "target_modules or modules_to_save. To change a saved adapter, export it with merge=True first.",
    )


def placeholders(config: Any) -> list[int]:
    """The tokens that only stand in for the features of a picture or a video."""
    found = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
    return sorted({token for token in found if isinstance(token, int) and token >= 0})
