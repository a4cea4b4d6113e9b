"""Adds up the parts of a reward, and checks that the data has what they need."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch

from lit_rl.errors import UsageError, require
from lit_rl.rewards.base import Reward, Rewards
from lit_rl.rewards.calling import Call, Scores, function_of, score_side_by_side
from lit_rl.rewards.extras import EXTRAS, Circumstances
from lit_rl.rewards.verdicts import Verdicts, filled, total
from lit_rl.text.messages import Message
from lit_rl.types import Prompt, Sample
from lit_rl.user_code import keywords_of

STANDARD_INPUTS = ("prompts", "completions", "completion_ids", "finished", "parsed_replies")


class WeightedSum:
    """A plain object rather than a module, which keeps reward models out of DDP and checkpoints."""

    def __init__(self, rewards: Rewards | None) -> None:
        listed = [] if rewards is None else rewards if isinstance(rewards, list | tuple) else [rewards]
        self.inputs: tuple[str, ...] = STANDARD_INPUTS  # what it is given besides the columns
        self.progress: dict[str, Any] = {"epoch": 0.0}  # the fields of the `trainer_state` that its parts are given
        self.parts: dict[str, Reward] = {}
        for given in listed:
            reward = given if isinstance(given, Reward) else Reward(given)
            require(callable(function_of(reward)), "A Reward needs a function, or a subclass with its own __call__.")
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

    def missing_columns(self, columns: Collection[str]) -> list[tuple[str, str]]:
        """The name of a part and a column that it needs, for each that the data lacks. No reward is called."""
        available = {name.lower() for name in (*self.inputs, *EXTRAS, *columns)}
        return [
            (name, key)
            for name, reward in self.parts.items()
            for key in (
                *(key for key, required in keywords_of(function_of(reward))[0].items() if required),
                *reward.needs,
            )
            if key.lower() not in available
        ]

    def check_columns(self, columns: Mapping[str, str]) -> None:
        """`columns` maps each name to the first row that has it."""
        for name, origin in columns.items():
            require(
                not self or name.lower() not in self.inputs or name.lower() == "images",  # Episodes add to those.
                f"{origin}: a reward is given its own `{name.lower()}`, which would hide the column `{name}`. "
                f"Give the column another name, as in columns={{'my_{name.lower()}': {name!r}}}.",
            )
        for name, key in self.missing_columns(columns):
            raise UsageError(
                f"The reward {name} needs `{key}`, but the data has no such column. A reward can take: "
                f"{', '.join(sorted({*self.inputs, *columns}))}. A task passes others on with Example(columns=...)."
            )

    @torch.no_grad()
    def __call__(
        self,
        prompts: Sequence[Prompt],
        responses: Sequence[str | list[Message]],
        columns: Sequence[dict[str, Any]],
        origins: Sequence[str],
        figures: Sequence[dict[str, Any]] = (),
        circumstances: Sequence[Circumstances] = (),
        **others: list[Any],
    ) -> tuple[Scores, dict[str, Scores]]:
        """Each response's total, and each part. A total is None where no weighted part gave a number.

        `figures` has a dict for each response, which receives what the parts log about it, as `<part>/<name>`.
        Without `circumstances`, adjacent responses with the same origin are a group.
        """
        inputs = _by_column(columns) | others
        inputs["prompts"] = list(prompts)
        inputs["completions"] = [
            [{"role": "assistant", "content": response}]
            if isinstance(response, str) and not isinstance(prompt, str)
            else response
            for prompt, response in zip(prompts, responses, strict=True)
        ]
        circumstances = circumstances or [
            Circumstances((i,)) for i, (_, run) in enumerate(groupby(origins)) for _ in run
        ]
        shared = inputs, origins, figures or [{} for _ in origins], self.progress, circumstances
        parts = score_side_by_side([Call(name, reward, *shared) for name, reward in self.parts.items()])
        return [total(row) for row in self.verdicts(parts, len(responses))], parts

    def verdicts(self, parts: Mapping[str, Scores], count: int) -> list[Verdicts]:
        """For each of `count` responses, the weighted scores that its total is made of."""
        weights = {name: reward.weight for name, reward in self.parts.items() if reward.weight}
        return [
            {name: None if (score := parts[name][i]) is None else weight * score for name, weight in weights.items()}
            for i in range(count)
        ]

    @property
    def ranking(self) -> list[str]:
        """The names of the parts whose scores are ranks within a group."""
        return [name for name, part in self.parts.items() if part.relative]

    def without_ranks(self, samples: list[Sample]) -> list[Sample]:
        """The samples as if no part had ranked them, for means and pass@k. Any policy's mean rank is the same."""
        if not self.ranking:
            return samples
        weights = {name: part.weight for name, part in self.parts.items()}
        prefixes, result = tuple(f"{name}/" for name in self.ranking), []
        for _, run in groupby(samples, lambda sample: sample.get("origin")):
            group = list(run)
            # The 0 has every missing rank filled in, as it was in the total.
            ranks = filled([{"": 0.0} | {n: s.get("rewards", {}).get(n) for n in self.ranking} for s in group])
            for sample, own in zip(group, ranks, strict=True):
                if "rewards" in sample:
                    rest = {name: x for name, x in sample["rewards"].items() if name not in own}
                    figures = {k: x for k, x in sample.get("figures", {}).items() if not k.startswith(prefixes)}
                    reward = None
                    if sample["reward"] is not None and any(
                        x is not None and weights.get(n, 1) for n, x in rest.items()
                    ):
                        reward = sample["reward"] - sum(weights[name] * x for name, x in own.items() if x)
                    sample = sample | {"reward": reward, "rewards": rest, "figures": figures}
                result.append(sample)
        return result


def _by_column(rows: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Rows of different sources may spell one column in different cases."""
    spellings: dict[str, str] = {}
    columns: dict[str, list[Any]] = {}
    for number, row in enumerate(rows):
        for name, value in row.items():
            if (name := spellings.setdefault(name.lower(), name)) not in columns:
                columns[name] = [None] * len(rows)
            if value is not None:
                columns[name][number] = value
    return columns
