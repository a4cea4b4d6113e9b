"""A row's pictures as an environment's `reset` and an agent receive them."""

from typing import Any

from lit_rl.text.media import IMAGE_COLUMNS, image_parts, map_image_parts, opened, text_only


def for_environment(arguments: dict[str, Any]) -> dict[str, Any]:
    """As for a reward: the prompt is only text, and the image columns hold Pillow images."""
    return {name: text_only(value) if name.lower() == "prompt" else value for name, value in _opened(arguments).items()}


def for_agent(arguments: dict[str, Any]) -> dict[str, Any]:
    """The prompt can be sent to the endpoint as it is, and its pictures then keep their ids."""
    return {name: _sendable(value) if name.lower() == "prompt" else value for name, value in _opened(arguments).items()}


def _opened(arguments: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in arguments if name.lower() in IMAGE_COLUMNS]
    return arguments | dict(zip(names, opened([arguments[name] for name in names]), strict=True))


def _sendable(prompt: Any) -> Any:
    if not image_parts(prompt):
        return prompt
    from lit_rl.text.showing import openai_part

    return map_image_parts(prompt, lambda part: openai_part(part["image"]))
