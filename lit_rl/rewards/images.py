"""What a reward gets of a row's pictures: Pillow images in their columns, and messages that are only text."""

from collections import UserList
from collections.abc import Callable
from functools import cached_property
from typing import Any

from lit_rl.rewards.base import Reward
from lit_rl.text.media import IMAGE_COLUMNS, is_picture, opened, text_only
from lit_rl.user_code import keywords_of


def as_it_sees(reward: Reward, function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Images are decoded for a reward that names their column. Inside **kwargs, they are decoded if they are read."""
    changed: dict[str, Any] = {}
    reads_pictures = reward.unwrapped.reads_pictures
    for name, values in arguments.items():
        if name.lower() in ("prompts", "completions") and not reads_pictures:
            changed[name] = list(map(text_only, values))
        elif name.lower() in IMAGE_COLUMNS:
            values = [[] if value is None and name.lower() == "images" else value for value in values]
            if name in keywords_of(function)[0]:
                values = opened(values)
            changed[name] = _Undecoded(values) if any(map(_has_picture, values)) and not reads_pictures else values
    return arguments | changed


def _has_picture(value: Any) -> bool:
    return any(map(is_picture, value if isinstance(value, list) else [value]))


class _Undecoded(UserList):
    def __init__(self, values: list[Any]) -> None:
        self._values = values

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return opened(self._values)

    def __len__(self) -> int:
        return len(self._values)
