from collections.abc import Callable
from typing import Any

import torch

from lit_rl.errors import require

RewardFunction = Callable[..., Any]


class Reward:
    """Scores completions. Wrap a function, or subclass and write `__call__`.

    A reward is called with those of `prompts`, `completions`, `completion_ids`, `finished` and the row's
    other columns that it accepts, each a list. It returns one number, or None, per completion. For chat
    rows, each prompt and each completion is a list of messages.

    Args:
        function: What to call, if this class is not subclassed.
        name: Its mean is logged as `train/reward/<name>`. By default the function's or class's name.
        weight: Its factor in the sum. 0 makes it a judge, which is logged and never trained on.
    """

    # Defaults for subclasses that do not call __init__.
    function: RewardFunction | None = None
    name: str = ""
    weight: float = 1.0
    needs: tuple[str, ...] = ()  # columns that it reads through **kwargs, to be checked before training

    def __init__(self, function: RewardFunction | None = None, name: str | None = None, weight: float = 1.0) -> None:
        if function is not None:
            require(callable(function), f"A reward must be a function or a Reward, not {function!r}.")
            self.function = function
        named = getattr(function, "func", function) or self  # functools.partial keeps the name on `func`
        self.name = name or self.name or getattr(named, "__name__", type(named).__name__)
        self.weight = weight

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if self.function is None:
            raise NotImplementedError("Give Reward a function, or subclass it and write __call__.")
        return self.function(*args, **inputs)

    def to(self, device: torch.device) -> None:
        """Move any models that this reward holds as attributes, and keep them in eval mode."""
        for value in vars(self).values():
            if isinstance(value, torch.nn.Module):
                value.to(device).eval()
            elif isinstance(value, Reward):
                value.to(device)


# The list comes first, or the command line cannot save a config that holds one.
Rewards = list[Reward | RewardFunction] | Reward | RewardFunction


def text_of(value: Any) -> str:
    """A string as it is, or the content of the last of some messages."""
    return value if isinstance(value, str) else value[-1]["content"]


def column_of(columns: dict[str, Any], name: str) -> list[Any]:
    return {key.lower(): values for key, values in columns.items()}[name.lower()]
