"""Steps per minute with and without lag, through a stand-in server that sleeps for as long as training takes.

Run it from the repository's root, as `python -m benchmarks.overlap`.
"""

import tempfile
import time
from statistics import fmean
from typing import Any

import lightning as L

from lit_rl import VLLM, Sampling
from tests import tiny
from tests.engines.stand_in import StandIn

STEPS, WARM, ROUNDS = 27, 1, 3
PASSES = 24  # over each rollout, so that training outweighs a tiny model's fixed costs


class Pace(L.Callback):
    """Keeps the server's sleep equal to the latest step's training, and notes when each step ends."""

    def __init__(self) -> None:
        self.trainings: list[float] = []
        self.ends: list[float] = []

    def sleep(self, route: str, _: Any) -> None:
        if route == "/v1/completions" and self.trainings:  # A rollout's requests all wait side by side.
            time.sleep(self.trainings[-1])

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
        phases = "log_probs", "reference", "update"
        self.trainings.append(sum(module.latest_metrics[f"time/{name}"] for name in phases))
        self.ends.append(time.perf_counter())


def speed(max_lag: int) -> tuple[float, float]:
    """Steps a minute, and a step's time over its training's, which depends less on how busy the machine is."""
    server, pace = StandIn(tiny.model("gpt2"), tiny.tokenizer_for("gpt2")), Pace()
    server.before = pace.sleep
    settings = {"sampling": Sampling(max_new_tokens=2), "group_size": 2, "update_epochs": PASSES}
    module = tiny.module("GRPO", engine=VLLM(server.url, folder=tempfile.gettempdir()), max_lag=max_lag, **settings)
    tiny.fit(module, tiny.PROMPTS[:6], STEPS, batch_size=2, callbacks=[pace])
    server.stop()
    ends = pace.ends[WARM:-1]  # The last step has nothing left to sample.
    seconds = (ends[-1] - ends[0]) / (len(ends) - 1)
    return 60 / seconds, seconds / fmean(pace.trainings[WARM + 1 : -1])


if __name__ == "__main__":
    for _ in range(ROUNDS):
        (slow, long), (fast, short) = speed(0), speed(1)
        print(
            f"Steps a minute: {slow:.1f} without lag and {fast:.1f} with it, a ratio of {fast / slow:.2f}. "
            f"A step's time over its training's: {long:.2f} and {short:.2f}, a ratio of {long / short:.2f}.",
            flush=True,
        )
