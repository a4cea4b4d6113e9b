import warnings
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean
from typing import Any

from lightning import Trainer

from lit_rl.algorithms.base import Algorithm
from lit_rl.algorithms.online import OnlineAlgorithm
from lit_rl.algorithms.online_dpo import OnlineDPO
from lit_rl.callbacks.recorder import Recorder
from lit_rl.errors import require_at_least, require_choice, require_positive
from lit_rl.runs.folder import WARNINGS, append_rows, rewind_rows
from lit_rl.runs.ranks import on_first_rank
from lit_rl.runs.stored_reference import has_other_reference
from lit_rl.types import Sample

CHECKS = ("flat_rewards", "unfinished", "empty", "entropy", "kl", "sampler_gap", "repetition", "judge")
# A window is judged only once it holds this many responses, so that a batch of one raises no false alarm.
MIN_SAMPLES = 32


class HealthMonitor(Recorder):
    """Warns, once each, about signs that an online run is going wrong. They are kept in `warnings.jsonl`.

    It compares the means of the latest `window` steps with limits, and with the run's first `window` steps.

    Args:
        window: Steps to average over.
        max_kl: Nats per token from the reference above which KL has run away.
        stop: End the run at the first warning. It is still saved and exported.
        ignore: Checks to leave out: "flat_rewards", "unfinished", "empty", "entropy", "kl", "sampler_gap",
            "repetition" or "judge".
    """

    files = (WARNINGS,)

    def __init__(
        self, window: int = 5, max_kl: float = 1.0, stop: bool = False, ignore: list[str] | None = None
    ) -> None:
        require_at_least(1, window=window)
        require_positive(max_kl=max_kl)
        for check in ignore or ():
            require_choice("An entry of ignore", check, CHECKS)
        self.window, self.max_kl, self.stop, self.ignore = window, max_kl, stop, list(ignore or ())
        self.load_state_dict({"first": {}, "recent": [], "raised": []})

    def state_dict(self) -> dict[str, Any]:
        return {"first": self._first, "recent": list(self._recent), "raised": self.raised}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first: dict[str, float] = dict(state_dict["first"])
        self._recent: deque[dict[str, float]] = deque(state_dict["recent"])
        self.raised: list[str] = list(state_dict["raised"])

    def rewind(self, trainer: Trainer, step: int) -> None:
        rewind_rows(self.folder(trainer) / WARNINGS, step)
        if step < 0:
            self.load_state_dict({"first": {}, "recent": [], "raised": []})

    def on_train_batch_end(self, trainer: Trainer, pl_module: Algorithm, *args: Any, **kwargs: Any) -> None:
        before = len(self.raised)
        super().on_train_batch_end(trainer, pl_module)
        if self.stop and on_first_rank(trainer, lambda: len(self.raised) > before):
            trainer.should_stop = True

    def record(self, trainer: Trainer, module: Algorithm, split: str) -> None:
        if split != "train" or not isinstance(module, OnlineAlgorithm) or not module.samples:
            return
        metrics = {name.removeprefix("train/"): float(value) for name, value in module.latest_metrics.items()}
        self._recent.append(metrics | _from_samples(module.samples))
        steps = max(self.window, -(-MIN_SAMPLES // len(module.samples)))
        while len(self._recent) > steps:
            self._recent.popleft()
        if len(self._recent) < steps:
            return
        names = {name for row in self._recent for name in row}
        now = {name: fmean(row[name] for row in self._recent if name in row) for name in names}
        for name in [name for name in names if f"square/{name}" in names]:
            now[f"std/{name}"] = max(now[f"square/{name}"] - now[name] ** 2, 0) ** 0.5
        self._first = self._first or now
        for check, message in self._faults(module, self._first, now):
            if check not in (*self.raised, *self.ignore):
                self.raised.append(check)
                if isinstance(module, OnlineDPO):
                    message = message.replace("kl_coef", "beta").replace(" set kl_target,", "")
                row = {"step": trainer.global_step, "check": check, "message": message}
                append_rows(self.folder(trainer) / WARNINGS, [row])
                warnings.warn(f"Step {trainer.global_step}: {message}", stacklevel=1)

    def _faults(
        self, module: OnlineAlgorithm, first: dict[str, float], now: dict[str, float]
    ) -> Iterator[tuple[str, str]]:
        flat = (
            now.get("flat_groups") == 1
            or now.get("trained_flat_groups") == 1
            or now.get("std/reward", 0) <= 1e-6 * abs(now.get("reward", 0))
        )
        if flat and module.needs_reward:
            yield "flat_rewards", (
                "The rewards do not vary between the responses to a prompt, so there is nothing to learn from. "
                "Check the `reward` with `lit-rl preview`, or raise group_size or sampling.temperature."
            )  # fmt: skip
        # A base model that continues plain text is not expected to stop.
        should_finish = now["chat"] or module.codec.has_encoder or module.sampling.stops or first["finished"] > 0.5
        if should_finish and now["finished"] < 0.02 and not module.source.rules.factories:  # A game may well be lost.
            yield "unfinished", (
                "Responses never finish: they are cut off at the length limit. Raise sampling.max_new_tokens, "
                "check sampling.stop, or add the reward UnfinishedPenalty."
            )  # fmt: skip
        if now["empty"] > 0.5:
            yield "empty", (
                f"{now['empty']:.0%} of responses are empty. Set sampling.min_new_tokens, and check that the "
                "reward does not favour saying nothing."
            )  # fmt: skip
        if now.get("entropy", 0) < 0.2 * first.get("entropy", 0):
            yield "entropy", (
                f"Entropy has collapsed from {first['entropy']:.2f} to {now['entropy']:.2f} nats per token, so "
                "responses hardly vary. Raise kl_coef, or lower lr."
            )  # fmt: skip
        start = first.get("kl", 0) if has_other_reference(module) else 0  # Another model is far away from the first.
        if now.get("kl", 0) - start > max(self.max_kl * now["length"], 2 * (module.kl_target or 0)):
            yield "kl", (
                f"KL has run away, to {now['kl']:.1f} nats per response of {now['length']:.0f} tokens. Read the "
                "samples. Raise kl_coef, set kl_target, or lower lr."
            )  # fmt: skip
        if now.get("sampler_gap", 0) > 0.1:
            yield "sampler_gap", (
                f"There is a sampler gap: its log-probs differ from the gradient pass's by "
                f"{now['sampler_gap']:.2f} per token, which biases the gradient. Use a higher `precision` or "
                "`dtype`, and check any override of `sample` or `rollout`."
            )  # fmt: skip
        if now["repetition"] > first["repetition"] + 0.2:
            yield "repetition", (
                f"Repetition is rising: {now['repetition']:.0%} of word pairs repeat within their response, up "
                f"from {first['repetition']:.0%}. Raise kl_coef, or penalise repetition in the reward."
            )  # fmt: skip
        for name in [name for name, part in module.reward.parts.items() if not part.weight]:
            judge = f"reward/{name}"
            if _shift(first, now, "reward") > 0.75 and _shift(first, now, judge) < -0.75:
                yield "judge", (
                    f"The reward has climbed from {first['reward']:.2f} to {now['reward']:.2f} while the judge "
                    f"{name} has fallen from {first[judge]:.2f} to {now[judge]:.2f}, so the reward may be gamed. "
                    "Read the samples. Raise kl_coef, or give the judge a weight."
                )  # fmt: skip


def _shift(first: dict[str, float], now: dict[str, float], name: str) -> float:
    """How far a mean has moved, in standard deviations of one response's value."""
    if name not in first or name not in now:
        return 0.0
    return (now[name] - first[name]) / (max(first[f"std/{name}"], now[f"std/{name}"]) + 1e-8)


def _from_samples(samples: list[Sample]) -> dict[str, float]:
    scores = [{"reward": s["reward"]} | {f"reward/{k}": v for k, v in s["rewards"].items()} for s in samples]
    scored = {name: [row[name] for row in scores if row.get(name) is not None] for name in scores[0]}
    last_replies = [sample["turns"][-1]["reply"] if sample.get("turns") else sample["response"] for sample in samples]
    return {
        "repetition": fmean(map(_repetition, last_replies)),
        "chat": fmean(not isinstance(sample["prompt"], str) for sample in samples),
    } | {f"square/{name}": fmean(x * x for x in values) for name, values in scored.items() if values}


def _repetition(text: str) -> float:
    words = text.split()
    pairs = list(pairwise(words))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
