"""Calls each reward once, checks what it returns, and adds up the parts."""

import asyncio
import copy
import inspect
import math
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from lit_rl.errors import RewardError, UsageError, require
from lit_rl.rewards.base import Reward, Rewards
from lit_rl.types import Prompt

STANDARD_INPUTS = ("prompts", "completions", "completion_ids", "finished")
Scores = list[float | None]


class WeightedSum:
    """A plain object rather than a module, which keeps reward models out of DDP and checkpoints."""

    def __init__(self, rewards: Rewards | None) -> None:
        listed = [] if rewards is None else rewards if isinstance(rewards, list | tuple) else [rewards]
        self.parts: dict[str, Reward] = {}
        for given in listed:
            reward = given if isinstance(given, Reward) else Reward(given)
            require(
                reward.function is not None or type(reward).__call__ is not Reward.__call__,
                "A Reward needs a function, or a subclass with its own __call__.",
            )
            name = stem = (reward.name or type(reward).__name__).strip("<>")
            require(math.isfinite(reward.weight), f"The weight of the reward {name} must be a finite number.")
            count = 1
            while name in self.parts:
                count += 1
                name = f"{stem}_{count}"
            self.parts[name] = reward

    def __bool__(self) -> bool:
        return bool(self.parts)

    def to(self, device: torch.device) -> None:
        for reward in self.parts.values():
            reward.to(device)

    def missing_columns(self, columns: Collection[str]) -> dict[str, str]:
        """Each reward that needs something which the data lacks, and what. No reward is called."""
        available = {name.lower() for name in (*STANDARD_INPUTS, *columns)}
        return {
            name: key
            for name, reward in self.parts.items()
            for key in (*(key for key, required in _parameters(reward)[0].items() if required), *reward.needs)
            if key.lower() not in available
        }

    def check_columns(self, columns: Collection[str]) -> None:
        for name, key in self.missing_columns(columns).items():
            raise UsageError(
                f"The reward {name} needs `{key}`, but the data has no such column. A reward can take: "
                f"{', '.join(sorted({*STANDARD_INPUTS, *columns}))}. A task passes others on with Example(columns=...)."
            )

    @torch.no_grad()
    def __call__(
        self,
        prompts: Sequence[Prompt],
        responses: Sequence[str],
        columns: Sequence[dict[str, Any]],
        origins: Sequence[str],
        **tokens: list[Any],
    ) -> tuple[Scores, dict[str, Scores]]:
        """Each response's total, and each part. A total is None where no weighted part gave a number."""
        names = dict.fromkeys(name for row in columns for name in row)
        inputs = {name: [row.get(name) for row in columns] for name in names} | tokens
        inputs["prompts"] = list(prompts)
        inputs["completions"] = [
            response if isinstance(prompt, str) else [{"role": "assistant", "content": response}]
            for prompt, response in zip(prompts, responses, strict=True)
        ]
        parts = {name: _score(name, reward, inputs, origins, responses) for name, reward in self.parts.items()}
        weighted = [(reward.weight, parts[name]) for name, reward in self.parts.items() if reward.weight]
        terms = [[w * x for w, part in weighted if (x := part[i]) is not None] for i in range(len(responses))]
        return [sum(row) if row else None for row in terms], parts


def _parameters(reward: Reward) -> tuple[dict[str, bool], bool]:
    """Whether each named parameter is required, and whether there is a **kwargs."""
    target: Any = reward
    while type(target).__call__ is Reward.__call__:
        target = target.function
    target = target.forward if isinstance(target, torch.nn.Module) else target
    parameters = inspect.signature(target).parameters.values()
    named = {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _score(
    name: str, reward: Reward, inputs: dict[str, list[Any]], origins: Sequence[str], responses: Sequence[str]
) -> Scores:
    named, takes_all = _parameters(reward)
    spelling = {key.lower(): key for key in named}
    # Copies, so that a reward which edits its arguments harms neither the data nor the next reward.
    arguments = {
        spelling.get(key.lower(), key): [copy.deepcopy(value) for value in values]
        for key, values in inputs.items()
        if takes_all or key.lower() in spelling
    }
    rows = list(dict.fromkeys(origins))
    batch = "; ".join(rows[:8]) + (f" and {len(rows) - 8} more" if len(rows) > 8 else "")
    try:
        result = reward(**arguments)
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs an event loop.
                result = thread.submit(asyncio.run, result).result()
        if inspect.isgenerator(result) or isinstance(result, map):
            result = list(result)
    except Exception as error:
        chats = isinstance(inputs["completions"][0], list) and "'list'" in str(error)
        hint = ' For chats, each completion is a list of messages: its text is completion[0]["content"].' * chats
        raise RewardError(
            f"The reward {name} raised {type(error).__name__}: {error}\nIt was scoring {batch}.{hint}"
        ) from error

    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(responses):
        got = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise RewardError(
            f"The reward {name} returned {got} for {len(responses)} completions ({batch}). "
            "Return a list with one number, or None, per completion."
        )
    scores: Scores = []
    for value, origin, response in zip(values, origins, responses, strict=True):
        value = value.tolist() if hasattr(value, "tolist") else value
        value = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
        if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
            raise RewardError(
                f"The reward {name} returned {value!r} for {origin}, whose response was {response[:200]!r}. "
                "Return a finite number, or None to leave a response unscored."
            )
        scores.append(None if value is None else float(value))
    return scores
