"""Stops a run that only seems to be training. Like any early end, its last finished step is saved."""

import re
from collections import Counter
from typing import Any

from lightning import Callback

from lit_rl.errors import UsageError, require
from lit_rl.rewards.calling import skips_of
from lit_rl.rewards.combined import WeightedSum
from lit_rl.training.needs import Needs, PolicyNeeds
from lit_rl.training.step import Step
from lit_rl.types import Sample

SKIPS_IN_A_ROW, SKIPS_OF_LATE = 5, 8
IDLE_STEPS, FAILING_STEPS = 20, 3
# A tool that raises is reported as "ItsError: why". Any other text says that the call itself was not valid.
RAISED = re.compile(r"(\w+): ")
# With these, a tool that works may be rejecting the arguments of a policy that is still learning.
REJECTIONS = re.compile("(Value|Type|Key|Index|Syntax|Name|ZeroDivision|Assertion|Decode|Validation|FileNotFound)Error")
SILENT_STEPS, CHANCE = 5, 1e-4


class Futility(Callback):
    """Every fit has one. It reads only what all ranks know alike, so they stop together."""

    def __init__(self, module: Step, needs: Needs) -> None:
        self.module, self._idle = module, 0
        online = needs if isinstance(needs, PolicyNeeds) and needs.view == "prompts" else None
        self.reward = online.reward if online else WeightedSum(None)
        self.is_rewarded = bool(online and (online.reward or online.has_environment))
        self._failures: list[list[str]] = []  # each step's errors of tool calls, since a call last succeeded
        self._any_call_worked = False
        self._failing: list[str] = []  # a failure from each step in a row in which most episodes failed
        self._any_step_worked = False
        self._skipping: dict[
            str, list[str]
        ] = {}  # for each reward, a cause from each step in a row that it mostly failed
        self._has_worked: set[str] = set()
        self._scored: Counter[str] = Counter()  # for each reward, the steps in which it gave some verdict
        self._seen: Counter[str] = Counter()
        self._silent: Counter[str] = Counter()
        module.updater.recent_skips.clear()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        metrics = {name.removeprefix("train/"): value for name, value in self.module.latest_metrics.items()}
        _check_gradients(list(self.module.updater.recent_skips))
        self._check_tools(self.module.samples)
        self._check_episodes(self.module.samples)
        self._check_skips(self.module.samples)
        self._check_rewards(metrics)
        unscored = self.is_rewarded and "length" in metrics and "reward" not in metrics
        self._idle = self._idle + 1 if unscored or metrics.get("trained") == 0 else 0
        require(
            self._idle < IDLE_STEPS,
            f"The last {IDLE_STEPS} steps had nothing to learn from: "
            + (
                "no response got a reward. Check why the rewards return None." if unscored else "`rollout` kept no row."
            ),
        )

    def on_train_end(self, *_: Any) -> None:
        if not self._any_step_worked:
            self._allow_failing(steps=1)
        for name in self._skipping.keys() - self._has_worked:
            self._allow_skips(name, steps=1)
        if not self._any_call_worked:  # A short run must not pass for a good one either.
            self._allow_failures(steps=3, episodes=10)

    def _check_episodes(self, samples: list[Sample]) -> None:
        failures = [sample["failure"] for sample in samples if "failure" in sample]
        self._failing = [*self._failing, failures[0]] if 2 * len(failures) > len(samples) else []
        self._any_step_worked |= not self._failing
        self._allow_failing(FAILING_STEPS)

    def _allow_failing(self, steps: int) -> None:
        if len(self._failing) >= steps:
            raise UsageError(
                f"Most episodes have failed for {len(self._failing)} steps, and were not scored. The first said: "
                f"{self._failing[0]}\nMend what failed or, if it needs longer, raise tool_timeout."
            )

    def _check_skips(self, samples: list[Sample]) -> None:
        for name in [name for name, part in self.reward.parts.items() if part.weight]:
            skips = [skip for sample in samples for skip in skips_of(sample.get("figures", {}), name)[:1]]
            failing = {part for part, _ in skips}  # A product gives only some of the samples to its later factors.
            asked = sum(not failing.isdisjoint(sample.get("figures", ())) for sample in samples)
            if 2 * len(skips) > (len(samples) if name in failing else asked):
                self._skipping.setdefault(name, []).append(skips[0][1])
                self._allow_skips(name, FAILING_STEPS)
            else:
                self._skipping.pop(name, None)
                self._has_worked.add(name)

    def _allow_skips(self, name: str, steps: int) -> None:
        causes = self._skipping[name]
        require(
            len(causes) < steps,
            f"The reward {name} has failed on most samples for {len(causes)} steps, and left them unscored. Mend it, "
            f"and resume the run. The last failure was this:\n{causes[-1]}",
        )

    def _check_tools(self, samples: list[Sample]) -> None:
        if any(sample.get("tool_calls", 0) > sample.get("tool_errors", 0) for sample in samples):
            self._failures, self._any_call_worked = [], True
        elif errors := [sample["tool_error"] for sample in samples if sample.get("tool_error")]:
            self._failures.append(errors)
            raised = RAISED.match(self._usual_failure())
            self._allow_failures(*(100, 200) if not raised else (25, 50) if REJECTIONS.search(raised[1]) else (5, 10))

    def _usual_failure(self) -> str:
        return Counter(error for step in self._failures for error in step).most_common(1)[0][0]

    def _allow_failures(self, steps: int, episodes: int) -> None:
        if len(self._failures) >= steps and sum(map(len, self._failures)) >= episodes:
            raise UsageError(
                f"Every tool call has failed for {len(self._failures)} steps, most often with "
                f"{self._usual_failure():.500}\nMend the tool. If that is its answer to a poor call, have it return "
                "the text instead of raising. If the calls are not valid, first teach their form with SFT."
            )

    def _check_rewards(self, metrics: dict[str, float]) -> None:
        """A reward may be meant for some rows only, so its silence must be too long for chance, given its past."""
        by_source = [key for key in metrics if "/unscored/" in key]
        for key in by_source or [key for key in metrics if key.startswith("unscored/")]:
            name = key.partition("unscored/")[2]
            if metrics[key] < 1:
                self._scored[key] += 1
                self._seen[key] += 1 + self._silent.pop(key, 0)
            elif getattr(self.reward.parts.get(name), "weight", 1) and self._has_rows_for(name):
                self._silent[key] += 1
                silent, usual = self._silent[key], 1 - self._scored[key] / (self._seen[key] + 1)
                require(
                    silent < SILENT_STEPS or usual**silent > CHANCE,
                    f"The reward {name} has stopped scoring: it gave None for every response in {silent} steps in a "
                    "row. Check any service that it calls. If it is meant for some rows only, shuffle the rows, or "
                    "give the training data as named sources.",
                )

    def _has_rows_for(self, name: str) -> bool:
        """Whether some row of the step has a value in each column that this reward asks for."""
        filled = ([key for key, x in row.get("columns", {}).items() if x is not None] for row in self.module.samples)
        return any(name not in dict(self.reward.missing_columns(columns)) for columns in filled)


def check_ranks(reward: WeightedSum, group_size: int) -> None:
    require(
        group_size > 1 or not reward.ranking,
        f"The reward {', '.join(reward.ranking)} ranks the samples of a prompt, but there is only one. Raise "
        "group_size, or have it score each reply by itself.",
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
