"""Stops a run that only seems to be training. Like any early end, its last finished step is saved."""

import re
from collections import Counter
from typing import Any

from lightning import Callback, Trainer

from lit_rl.errors import require
from lit_rl.types import Sample

SKIPS_IN_A_ROW, SKIPS_OF_LATE = 5, 8
IDLE_STEPS = 20
# A tool that raises is reported as "ItsError: why". Any other text says that the call itself was not valid.
RAISED = re.compile(r"(\w+): ")
# With these, a tool that works may be rejecting the arguments of a policy that is still learning.
REJECTIONS = re.compile("(Value|Type|Key|Index|Syntax|Name|ZeroDivision|Assertion|Decode|Validation|FileNotFound)Error")
SILENT_STEPS, CHANCE = 5, 1e-4


class Futility(Callback):
    """Every fit has one. It reads only what all ranks know alike, so they stop together."""

    def __init__(self) -> None:
        self._idle = 0
        self._raised: list[list[str]] = []  # each step's errors from within tools, since a call last succeeded
        self._scored: Counter[str] = Counter()  # for each reward, the steps in which it gave some verdict
        self._seen: Counter[str] = Counter()
        self._silent: Counter[str] = Counter()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.recent_skips.clear()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        metrics = {name.removeprefix("train/"): value for name, value in pl_module.latest_metrics.items()}
        _check_gradients(list(pl_module.recent_skips))
        self._check_tools(pl_module.samples)
        self._check_rewards(pl_module, metrics)
        unscored = getattr(pl_module, "needs_reward", False) and "length" in metrics and "reward" not in metrics
        self._idle = self._idle + 1 if unscored or metrics.get("trained") == 0 else 0
        require(
            self._idle < IDLE_STEPS,
            f"The last {IDLE_STEPS} steps had nothing to learn from: "
            + (
                "no response got a reward. Check why the rewards return None." if unscored else "`rollout` kept no row."
            ),
        )

    def _check_tools(self, samples: list[Sample]) -> None:
        if any(sample.get("tool_calls", 0) > sample.get("tool_errors", 0) for sample in samples):
            self._raised = []
        elif errors := [error for sample in samples if RAISED.match(error := sample.get("tool_error") or "")]:
            self._raised.append(errors)
            errors = [error for step in self._raised for error in step]
            error = Counter(errors).most_common(1)[0][0]
            steps, episodes = (25, 50) if REJECTIONS.search(error.partition(":")[0]) else (5, 10)
            require(
                len(self._raised) < steps or len(errors) < episodes,
                f"Every tool call has failed for {len(self._raised)} steps, most often with {error:.500}\nMend the "
                "tool. If that is its answer to a poor call, have it return the text instead of raising.",
            )

    def _check_rewards(self, module: Any, metrics: dict[str, float]) -> None:
        """A reward may be meant for some rows only, so its silence must be too long for chance, given its past."""
        by_source = [key for key in metrics if "/unscored/" in key]
        for key in by_source or [key for key in metrics if key.startswith("unscored/")]:
            name = key.partition("unscored/")[2]
            if metrics[key] < 1:
                self._scored[key] += 1
                self._seen[key] += 1 + self._silent.pop(key, 0)
            elif getattr(module.reward.parts.get(name), "weight", 1):
                self._silent[key] += 1
                silent, usual = self._silent[key], 1 - self._scored[key] / (self._seen[key] + 1)
                require(
                    silent < SILENT_STEPS or usual**silent > CHANCE,
                    f"The reward {name} has stopped scoring: it gave None for every response in {silent} steps in a "
                    "row. Check any service that it calls. If it is meant for some rows only, shuffle the rows, or "
                    "give the training data as named sources.",
                )


def _check_gradients(skips: list[bool]) -> None:
    mend = "which were skipped. Lower `lr`, check the loss and the size of the rewards, or use bf16-mixed or fp32."
    require(
        sum(skips[-SKIPS_IN_A_ROW:]) < SKIPS_IN_A_ROW,
        f"The gradient was not finite in {SKIPS_IN_A_ROW} updates in a row, {mend}",
    )
    require(
        sum(skips) < SKIPS_OF_LATE,
        f"The gradient was not finite in {sum(skips)} of the last {len(skips)} updates, {mend}",
    )
