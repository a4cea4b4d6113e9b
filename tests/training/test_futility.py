"""A run that only seems to train is stopped, and one that may yet learn is not."""

from types import SimpleNamespace

import pytest
import torch

from lit_rl import SFT, UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.training.futility import Futility
from tests import tiny


def test_four_skips_in_every_five_updates():
    class Spoilt(SFT):
        def loss(self, batch):
            return super().loss(batch) * (torch.nan if self.global_step % 5 else 1)

    with pytest.raises(UsageError, match="(?s)not finite in 8 of the last 10 updates.*Step 10 is saved"):
        tiny.fit(tiny.module(Spoilt), steps=30, callbacks=[SafeCheckpoint()])


def stop_of(steps):
    """The step at which these samples and metrics end a run, and why."""
    rule = Futility()
    for number, (samples, metrics) in enumerate(steps, 1):
        known = {"recent_skips": [], "needs_reward": True, "reward": SimpleNamespace(parts={})}
        try:
            rule.on_train_batch_end(None, SimpleNamespace(samples=samples, latest_metrics=metrics, **known))
        except UsageError as error:
            return f"{number}: {error}"
    return "never"


def failing(error, calls=1):
    return [{"tool_calls": calls, "tool_errors": 1, "tool_error": error}] * 4, {}


def judged(unscored):
    return [], {"train/unscored/judge": unscored}


@pytest.mark.parametrize(
    ("steps", "ending"),
    [
        ([failing("ConnectionError: down")] * 99, "5: Every tool call has failed for 5 steps, most often with Conn"),
        ([failing("KeyError: 'url'")] * 99, "25: Every tool call"),
        ([failing("add needs the argument b.")] * 99, "never"),
        (([failing("ValueError: no number")] * 20 + [failing("ValueError: no number", 2)]) * 5, "never"),
        ([judged(0.0)] * 10 + [judged(1.0)] * 99, "15: The reward judge has stopped scoring"),
        (([judged(1.0)] * 9 + [judged(0.5)]) * 9, "never"),
        ([([], {"train/trained": 0})] * 99, "20: The last 20 steps had nothing to learn from"),
        ([([], {"train/length": 3})] * 99, "20: The last 20 steps had nothing to learn from: no response got"),
    ],
)
def test_rules(steps, ending):
    assert stop_of(steps).startswith(ending)
