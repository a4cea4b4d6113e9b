"""Finds the processor of a model that sees, and the chat template that goes with it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lit_rl.errors import require
from lit_rl.models.load import load_tokenizer, processor_stored_with, resolve_name
from lit_rl.models.towers import sees
from lit_rl.text.own_templates import with_template
from lit_rl.text.template import QUESTION

if TYPE_CHECKING:
    from lit_rl.text.processing import Processing


def tokenizer_and_processing(
    model: Any, source: Any, tokenizer: Any, processor: Any, settings: Mapping[str, Any] | None, trusted: bool
) -> "tuple[Any, Processing | None]":
    """For the `model` that came from `source`, given the module's arguments. One that cannot see has no processing."""
    require(not hasattr(tokenizer, "image_processor"), "`tokenizer` is a processor. Pass it as `processor` instead.")
    token = getattr(model.config, "image_token_id", None) if sees(model.config) else None
    found = None if token is None else processor_stored_with(source) if processor is None else processor
    if token is None or found is None:
        require(
            processor is None and not settings,
            "`processor` and `processor_kwargs` are for a model that sees. If this is one, set vision='frozen', and "
            "pass `processor` unless one is stored with it. Otherwise remove them.",
        )
        return load_tokenizer(tokenizer, source, trusted), None
    from lit_rl.text.processing import Processing

    is_named = isinstance(found, str | os.PathLike)
    processing = Processing(resolve_name(found) if is_named else found, token, settings, trusted)
    if settings or processor is not None:
        _ = processing.processor  # What the user gave is checked at once.
    if tokenizer is None and processor is not None:
        own = processing.processor.tokenizer
    else:
        own = load_tokenizer(tokenizer, source, trusted)
    keeps_its_own = tokenizer is not None and own.chat_template
    template = with_bos(own, own.chat_template if keeps_its_own else processing.chat_template or own.chat_template)
    return own if template == own.chat_template else with_template(own, template), processing


def giver_of_tokenizer(tokenizer: Any, processor: Any) -> str | None:
    """The name of the argument that the tokenizer comes from, unless that is the model."""
    return "tokenizer" if tokenizer is not None else "processor" if processor is not None else None


def with_bos(tokenizer: Any, template: Any) -> Any:
    """A processor adds the BOS that a template leaves out, and a tokenizer does not. With this template they agree."""
    if not isinstance(template, str) or tokenizer.encode("")[:1] != [tokenizer.bos_token_id]:
        return template
    chat = [{"role": "user", "content": [{"type": "text", "text": "?"}]}]
    for form in (chat, [QUESTION]):
        with suppress(Exception):  # A template may read only one form, and can raise anything.
            text = tokenizer.apply_chat_template(form, chat_template=template, tokenize=False)
            return template if text.startswith(tokenizer.bos_token) else "{{- bos_token }}" + template
    return template


def load_processor(folder: str, trusted: bool) -> Any:
    from lit_rl.text.processing import loaded

    return loaded(folder, trusted)
