"""Multiplies rewards, so that a high score from one cannot make up for a failure in another."""

import math
from typing import Any

from lit_rl.errors import require
from lit_rl.rewards.base import Reward, RewardFunction
from lit_rl.rewards.calling import Call, function_of, score_side_by_side
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rewards.extras import EXTRAS, CallInfo, Circumstances
from lit_rl.user_code import keywords_of


class Product(Reward):
    """The product of several rewards, none of which may give less than 0.

    The factors are called in order, and a response that gets 0 from one is not given to the rest, so put the cheap
    ones first. Otherwise, the product is None wherever a factor gives None.

    Args:
        factors: Functions or `Reward`s, each of which keeps its own retries and time-out.
        name: The name in the metrics. A factor is logged as `<name>/<factor>`, over the responses that it was given.
        weight: The product's weight in the sum.
    """

    reads_pictures = True  # Each factor is then given images in its own way.

    def __init__(self, factors: list[Reward | RewardFunction], name: str = "product", weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        self.factors = WeightedSum(factors).parts
        require(self.factors, f"The product {name} has no factors. Give it a list of rewards.")
        require("score" not in self.factors, 'A factor cannot be called "score". Use Reward(function, name=...).')
        for key, factor in self.factors.items():
            require(factor.weight == 1, f"The factor {key} has a weight. Remove it, and weigh the product {name}.")
            require(not factor.relative, f"The factor {key} gives ranks, which cannot be multiplied. Have it score.")
            named = keywords_of(function_of(factor))[0]
            self.needs += (*factor.needs, *(keyword for keyword, required in named.items() if required))
            self.per_group |= factor.per_group

    def __call__(
        self, completions: list[Any], call_info: CallInfo | None = None, trainer_state: Any = None, **columns: Any
    ) -> list[dict[str, Any]]:
        count = len(completions)
        info = call_info or CallInfo([Circumstances((0,))] * count, (), [f"completion {i}" for i in range(count)])
        inputs = {key: values for key, values in columns.items() if key not in EXTRAS} | {"completions": completions}
        progress = vars(trainer_state) if trainer_state else {}
        figures: list[dict[str, Any]] = [{} for _ in completions]
        left = list(range(count))
        for name, factor in self.factors.items():
            if not left:
                break
            rows = range(count) if factor.per_group else left  # The product's call is then one group.
            given = {key: [values[row] for row in rows] for key, values in inputs.items()}
            origins, own = [info.origins[row] for row in rows], [figures[row] for row in rows]
            call = Call(name, factor, given, origins, own, progress, [info.circumstances[row] for row in rows])
            for row, score in zip(rows, score_side_by_side([call])[name], strict=True):
                require(
                    score is None or score >= 0,
                    f"The factor {name} gave {score} for {info.origins[row]}, and two negative factors would multiply "
                    "to a prize. Have it give 0 for a failure, or add it to the product as a reward of its own.",
                )
                figures[row][name] = score
            left = [row for row in left if figures[row][name] != 0]
        return [row | {"score": _product([row.get(name) for name in self.factors])} for row in figures]


def _product(scores: list[Any]) -> float | None:
    return 0.0 if 0 in scores else None if None in scores else math.prod(scores)
