"""Prompts that a caller hands over directly, as to `generate`, rather than through a data module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lit_rl.errors import naming, require
from lit_rl.text.codec import Codec
from lit_rl.text.media import IMAGE_COLUMNS, image_parts, refuse_media
from lit_rl.types import Example, Prompt, Prompts, padded, pictures_of

Row = Prompt | Mapping[str, Any]  # a prompt, or a dict with `prompt` and other columns


def split_row(row: Row, prompt_is_optional: bool = False) -> tuple[Prompt, dict[str, Any]]:
    """Its prompt, and its other columns."""
    if not isinstance(row, Mapping):
        return row, {}
    refuse_media(row)
    row = {"prompt": row["messages"], **row} if "messages" in row else row
    require(
        "prompt" in row or (prompt_is_optional and "role" not in row),
        f"A row needs a `prompt`, but this one has {', '.join(map(str, row))}. A chat is a list of messages, so one "
        "chat is given as [[message, ...]].",
    )
    prompt = row.get("prompt", "")
    if row.get("system"):
        prompt = Example([prompt] if isinstance(prompt, str) else prompt).as_chat(row["system"]).turns
    columns = {name: value for name, value in row.items() if name != "prompt"}
    if image_parts(prompt) or any(row.get(name) is not None for name in IMAGE_COLUMNS):
        from lit_rl.text.placing import with_images

        example = with_images(Example([prompt] if isinstance(prompt, str) else prompt, columns=columns))
        return (example.turns if example.is_chat else prompt), example.columns
    return prompt, columns


def with_their_images(prompts: Sequence[Prompt], columns: Mapping[str, Any]) -> list[Prompt]:
    """Each column has a value for each prompt."""
    shown = {name: values for name, values in columns.items() if name in IMAGE_COLUMNS}
    for name, values in shown.items():
        require(len(values) == len(prompts), f"`{name}` needs one entry for each prompt.")
    placed = []
    for i, prompt in enumerate(prompts):
        with naming(f"prompt {i + 1}"):
            placed.append(split_row({"prompt": prompt} | {name: values[i] for name, values in shown.items()})[0])
    return placed


def tokenise(codec: Codec, rows: Sequence[Row], prompt_is_optional: bool = False) -> Prompts:
    """Frames each prompt as the training rows were framed."""
    require(not isinstance(rows, str | Mapping), "Give a list of prompts, even for one: [prompt].")
    rows = list(rows)
    origins, prompts, columns, lists = [f"prompt {number + 1}" for number in range(len(rows))], [], [], []
    for origin, row in zip(origins, rows, strict=True):
        with naming(origin):
            prompt, others = split_row(row, prompt_is_optional)
            prompts.append(codec.like_training(prompt))
            columns.append(others)
            lists.append(codec.prompt_ids(prompts[-1], others))
    ids, mask = padded(lists, "left")
    return Prompts(
        prompt_ids=ids,
        prompt_mask=mask,
        prompts=[_as_rewards_see(prompt) for prompt in prompts],
        columns=columns,
        origins=origins,
        pictures=pictures_of(ids),
        index=torch.arange(len(ids)),
    )


def _as_rewards_see(prompt: Any) -> Prompt:
    """Messages, or one string."""
    return prompt if isinstance(prompt, str) or isinstance(prompt[0], dict) else "".join(prompt)
