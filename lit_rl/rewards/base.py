from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from lit_rl.errors import require, require_at_least, require_choice, require_positive
from lit_rl.text.replies import ParsedReply, opens_thought, read_text

RewardFunction = Callable[..., Any]


class Reward:
    """Scores completions. Wrap a function, or subclass and write `__call__`.

    A reward is called with those of `prompts`, `completions`, `completion_ids`, `finished`, `parsed_replies` and the
    row's other columns that it accepts, each a list, and with TRL's `trainer_state`, `log_metric` and `log_extra`.
    For each completion it returns a number, None, or a dict with `score` and further figures to log. For chat rows,
    each prompt and each completion is a list of messages.

    Args:
        function: What to call, if this class is not subclassed. Another `Reward` keeps each setting not given here.
        name: Its mean is logged as `train/reward/<name>`. By default the function's or class's name.
        weight: Its factor in the sum, by default 1. At 0 it is logged, and never trained on.
        retries: Further tries after an exception or a time-out, with a pause that doubles each time. A
            `UsageError` is not tried again.
        timeout: The seconds that one try may take.
        per_call: The most completions to give to one call. The calls run side by side, and each has its own
            tries. Set it to 1 if the function sends a request for each completion.
        per_group: Give each call exactly the samples of one prompt.
        max_concurrent: The most calls under way at once on each rank, by default 16.
        on_error: After the last try, "raise" (the default) ends the run, and "skip" leaves those samples unscored.
    """

    # Defaults for subclasses that do not call __init__.
    function: RewardFunction | None = None
    name: str = ""
    weight: float = 1.0
    retries: int = 0
    timeout: float | None = None
    per_call: int | None = None
    per_group: bool = False
    max_concurrent: int | None = None
    on_error: str = "raise"
    relative: bool = False  # whether its scores are ranks, which mean nothing outside their group
    needs: tuple[str, ...] = ()  # columns that it reads through **kwargs, to be checked before training
    reads_pictures = False  # whether it gets `Picture`s, in its messages' image parts and inside **kwargs
    refusal_of_images: str | None = None  # why it cannot score data that has images

    def __init__(
        self,
        function: RewardFunction | None = None,
        name: str | None = None,
        weight: float | None = None,
        retries: int = 0,
        timeout: float | None = None,
        per_call: int | None = None,
        per_group: bool = False,
        max_concurrent: int | None = None,
        on_error: Literal["raise", "skip"] | None = None,
    ) -> None:
        require_at_least(0, retries=retries)
        require_positive(timeout=timeout, per_call=per_call, max_concurrent=max_concurrent)
        require_choice("on_error", on_error or "raise", ("raise", "skip"))
        if function is not None:
            require(callable(function), f"A reward must be a function or a Reward, not {function!r}.")
            self.function = function
        named = getattr(function, "func", function) or self  # functools.partial keeps the name on `func`
        inner = named if isinstance(named, Reward) and named is not self else Reward
        self.name = name or self.name or inner.name or getattr(named, "__name__", type(named).__name__)
        self.weight = inner.weight if weight is None else weight
        self.retries = retries or inner.retries or self.retries
        self.timeout = timeout or inner.timeout or self.timeout
        self.per_call = per_call or inner.per_call or self.per_call
        self.per_group = per_group or inner.per_group or self.per_group
        require(not (per_call and self.per_group), "per_group already says what a call gets. Remove per_call.")
        self.max_concurrent = max_concurrent or inner.max_concurrent or self.max_concurrent
        self.on_error = on_error or (self if inner is Reward else inner).on_error
        self.relative = inner.relative or self.relative
        if inner.needs:
            self.needs = (*self.needs, *inner.needs)

    @property
    def unwrapped(self) -> "Reward":
        """The innermost `Reward` that this one merely wraps, or itself."""
        return self.function.unwrapped if forwards(self) and isinstance(self.function, Reward) else self

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if self.function is None:
            raise NotImplementedError("Give Reward a function, or subclass it and write __call__.")
        return self.function(*args, **inputs)

    __call__.forwards = True  # type: ignore[attr-defined]

    def to(self, device: torch.device) -> None:
        """Move any models that this reward holds as attributes, and keep them in eval mode."""
        for value in held_by(self):
            if isinstance(value, torch.nn.Module):
                value.to(device).eval()
            elif isinstance(value, Reward):
                value.to(device)


# The list comes first, or the command line cannot save a config that holds one.
Rewards = list[Reward | RewardFunction] | Reward | RewardFunction


def held_by(reward: Reward) -> Iterator[Any]:
    """Its attributes, and the rewards in those that are dicts, such as a product's factors."""
    for value in vars(reward).values():
        yield from (x for x in value.values() if isinstance(x, Reward)) if isinstance(value, dict) else [value]


def forwards(reward: Any) -> bool:
    """Whether its `__call__` declares that it only passes the call on to `reward.function`."""
    return callable(reward) and getattr(reward.__call__, "forwards", False) is True


def text_of(value: Any) -> str:
    """A string as it is, or the content of the last of some messages."""
    return value if isinstance(value, str) else value[-1]["content"]


def answers_of(completions: list[Any], inputs: dict[str, Any]) -> list[str]:
    """What each completion says, without thoughts, calls or observations. In a chat that is its last reply.

    `inputs` are the reward's other keywords. Called by hand, without `parsed_replies`, it goes by the text alone.
    """
    prompts = inputs.get("prompts") or [""] * len(completions)
    parsed: list[list[ParsedReply]] = inputs.get("parsed_replies") or [
        [read_text(text_of(completion), isinstance(prompt, str) and opens_thought(prompt))]
        for completion, prompt in zip(completions, prompts, strict=True)
    ]
    return [
        "\n".join(reply.text for reply in (replies if isinstance(completion, str) else replies[-1:]))
        for completion, replies in zip(completions, parsed, strict=True)
    ]


def column_of(columns: dict[str, Any], name: str) -> list[Any]:
    return {key.lower(): values for key, values in columns.items()}[name.lower()]
