"""Each warning, provoked in a real run."""

from dataclasses import replace
from pathlib import Path

import pytest

from lit_rl import RLOO, Sampling
from lit_rl.callbacks import HealthMonitor
from lit_rl.callbacks.health import CHECKS
from lit_rl.rewards import Reward
from lit_rl.runs.folder import read_rows
from tests import tiny


class OtherSampler(RLOO):
    def sample(self, prompts, sampling, *args):
        return super().sample(prompts, replace(sampling, temperature=0.05), *args)


def letter_a(completions):
    return [text.count("a") / 8 for text in completions]


def variety(completions):
    return [len(set(text)) for text in completions]


def greedy(**settings):
    defaults = {"reward": letter_a, "lr": 1e-2, "kl_coef": 1e-3, "sampling": Sampling(8, 8)}
    return tiny.module("RLOO", **defaults | settings)


def stopping():
    probabilities = [0.97 if token == tiny.EOS else 0.03 / 40 for token in range(len(tiny.SYMBOLS))]
    return tiny.module("RLOO", source=tiny.constant_model(probabilities))


RUNS = {
    "flat_rewards": lambda: tiny.module("RLOO", reward=lambda prompts: [len(prompt) for prompt in prompts]),
    "unfinished": lambda: tiny.module("RLOO", "t5", sampling=Sampling(4, 4)),
    "empty": stopping,
    "entropy": greedy,
    "kl": greedy,
    "sampler_gap": lambda: tiny.module(OtherSampler),
    "repetition": lambda: greedy(tokenizer=tiny.word_tokenizer(tiny.SYMBOLS[4:])),
    "judge": lambda: greedy(reward=[letter_a, Reward(variety, weight=0)]),
}


@pytest.mark.parametrize("check", CHECKS)
def test_a_fault_is_reported_and_can_stop_the_run(check):
    monitor = HealthMonitor(window=2, stop=True, ignore=[other for other in CHECKS if other != check])
    with pytest.warns(match=r"Step \d+: "):
        history = tiny.fit(RUNS[check](), steps=60, batch_size=7, callbacks=[monitor])
    assert [(row["check"], row["step"]) for row in read_rows(Path("warnings.jsonl"))] == [(check, len(history.metrics))]


def test_each_warning_comes_once():
    tiny.fit(RUNS["flat_rewards"](), steps=5, batch_size=7, callbacks=[HealthMonitor(window=1)])
    assert [row["check"] for row in read_rows(Path("warnings.jsonl"))] == ["flat_rewards"]


@pytest.mark.parametrize(("algorithm", "size", "steps"), [("RLOO", 7, 12), ("REINFORCE", 1, 40), ("SFT", 7, 6)])
def test_a_healthy_run_raises_none(algorithm, size, steps):
    monitor = HealthMonitor()
    tiny.fit(tiny.module(algorithm, lr=1e-4), steps=steps, batch_size=size, callbacks=[monitor])
    assert monitor.raised == []
