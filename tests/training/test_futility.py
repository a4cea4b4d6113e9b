"""A run that only seems to train is stopped, and one that may yet learn is not."""

import pytest
import torch

from lit_rl import GRPO, SFT, UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.rewards import Reward
from lit_rl.training.futility import Futility
from lit_rl.types import Completions, padded
from tests import tiny
from tests.rollouts import games


def test_four_skips_in_every_five_updates():
    class Spoilt(SFT):
        def loss(self, batch):
            return super().loss(batch) * (torch.nan if self.global_step % 5 else 1)

    with pytest.raises(UsageError, match="(?s)not finite in 8 of the last 10 updates.*Step 10 is saved"):
        tiny.fit(tiny.module(Spoilt), steps=30, callbacks=[SafeCheckpoint()])


def test_five_bad_gradients_in_a_row_are_saved():
    class Spoilt(SFT):
        def loss(self, batch):
            return super().loss(batch) * (torch.nan if self.global_step else 1)

    with pytest.raises(UsageError, match="(?s)5 updates in a row.*Step 6 is saved"):
        tiny.fit(tiny.module(Spoilt), steps=30, callbacks=[SafeCheckpoint()])


def test_a_short_run_in_which_every_tool_call_fails():
    def look() -> str:
        """Looks."""
        raise KeyError("URL")

    class Calling(GRPO):
        def sample(self, prompts, *_):
            ids, mask = padded([self.codec.encode('<tool_call>{"name": "look"}</tool_call><|im_end|>')] * len(prompts))
            given = {"prompt_ids": prompts.prompt_ids, "prompt_mask": prompts.prompt_mask, "finished": mask[:, 0]}
            return Completions(**given, completion_ids=ids, mask=mask, old_log_probs=-5.0 * mask)

    module = games.agent(Calling, tools=[look], max_turns=1, group_size=2, kl_coef=0)
    with pytest.raises(UsageError, match="(?s)Every tool call has failed for 3 steps.*KeyError.*Step 3 is saved"):
        tiny.fit(module, ["a", "b"], steps=3, callbacks=[SafeCheckpoint()])


def stop_of(steps):
    """The step at which these samples and metrics end a run, and why."""
    module = tiny.module("RLOO", reward=Reward(lambda completions, answer: [], "judge"))
    rule = Futility(module, module.needs())
    for number, (module.samples, module.latest_metrics) in enumerate(steps, 1):
        try:
            rule.on_train_batch_end()
        except UsageError as error:
            return f"{number}: {error}"
    return "never"


def failing(error, calls=1):
    return [{"tool_calls": calls, "tool_errors": 1, "tool_error": error}] * 4, {}


def judged(unscored, answer=7):
    return [{"columns": {"answer": answer}}], {"train/unscored/judge": unscored}


@pytest.mark.parametrize(
    ("steps", "ending"),
    [
        ([failing("ConnectionError: down")] * 99, "5: Every tool call has failed for 5 steps, most often with Conn"),
        ([failing("KeyError: 'url'")] * 99, "25: Every tool call"),
        ([failing("add needs the argument b.")] * 200, "100: Every tool call"),
        ([judged(0.0)] * 10 + [judged(1.0, answer=None)] * 99, "never"),
        (([failing("ValueError: no number")] * 20 + [failing("ValueError: no number", 2)]) * 5, "never"),
        ([judged(0.0)] * 10 + [judged(1.0)] * 99, "15: The reward judge has stopped scoring"),
        (([judged(1.0)] * 9 + [judged(0.5)]) * 9, "never"),
        ([([], {"train/trained": 0})] * 99, "20: The last 20 steps had nothing to learn from"),
        ([([], {"train/length": 3})] * 99, "20: The last 20 steps had nothing to learn from: no response got"),
    ],
)
def test_rules(steps, ending):
    assert stop_of(steps).startswith(ending)
