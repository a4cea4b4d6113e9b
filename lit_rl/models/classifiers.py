"""Sequence classifiers for the families that see and have no such class in transformers."""

from functools import cache
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GenericForSequenceClassification

_ENDING = "ForSequenceClassification"


def family_base(config_class: type) -> type:
    """The class that all of a family's models derive from, such as `LlavaPreTrainedModel`."""
    return next(c for c in transformers.MODEL_MAPPING[config_class].__mro__ if c.__name__.endswith("PreTrainedModel"))


def on_body_of(model: Any, settings: dict[str, Any]) -> Any:
    """A new classifier that takes over the body of a model that generates.

    Only the family's own classes know the older names under which its weights may be stored.
    """
    model.config.update(settings)
    with torch.device("meta"):
        classifier = made_for(model.config.__class__)(model.config)
    classifier.model, classifier.score = model.base_model, classifier.score.to_empty(device=model.device)
    torch.nn.init.normal_(classifier.score.weight, std=0.02)
    return classifier.eval()


@cache
def made_for(config_class: type) -> type:
    """What transformers writes for any other family: its generic head on the family's body.

    The class has the `from_pretrained` and `from_config` of an auto class.
    """

    def from_config(cls: Any, config: Any, dtype: torch.dtype = torch.float32, **_: Any) -> Any:
        return cls(config).to(dtype)

    members = {"__module__": __name__, "config_class": config_class, "from_config": classmethod(from_config)}
    name = config_class.__name__.removesuffix("Config") + _ENDING
    return type(name, (GenericForSequenceClassification, family_base(config_class)), members)


def __getattr__(name: str) -> type:
    """A process that `ddp_spawn` starts finds the class by its name."""
    if not name.endswith(_ENDING):
        raise AttributeError(name)
    return made_for(getattr(transformers, name.removesuffix(_ENDING) + "Config"))
