"""However a fit ends, its last finished step is saved, and resumes to the bits of an undisturbed run."""

import asyncio
import os
import signal
import threading
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lit_rl
from lit_rl import UsageError
from lit_rl.callbacks import MetricsLogger, SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import Reward
from lit_rl.runs.folder import LAST, read_metrics
from tests import tiny

SETTINGS = {"PPO": {"update_epochs": 2, "kl_target": 0.1}, "REINFORCE": {"baseline": "running"}}


def module_of(algorithm, **settings):
    return tiny.module(algorithm, lr=1e-2, **SETTINGS[algorithm] | settings)


class Failing(L.Callback):
    def __init__(self, call, error):
        self.left, self.error = call, error

    def on_before_backward(self, *_):
        self.left -= 1
        if not self.left:
            raise self.error


@pytest.mark.parametrize(
    ("algorithm", "call", "error"), [("REINFORCE", 3, UsageError("no room")), ("PPO", 6, OSError("disk"))]
)
def test_a_step_under_way_is_undone(algorithm, call, error):
    """REINFORCE has already moved its baseline, and PPO has made the first of its two updates."""
    whole, resumed = module_of(algorithm), module_of(algorithm)
    with pytest.raises((UsageError, OSError), match="Step 2 is saved"):
        tiny.fit(module_of(algorithm), steps=4, callbacks=[SafeCheckpoint(), Failing(call, error)])
    assert len(tiny.fit(resumed, steps=4, callbacks=[SafeCheckpoint()], ckpt_path="last").metrics) == 2
    tiny.fit(whole, steps=4)
    assert torch.equal(tiny.weights(resumed), tiny.weights(whole))


def test_half_a_step_that_cannot_be_undone_is_saved_under_another_name(monkeypatch):
    monkeypatch.setattr("lit_rl.runs.rescue.MOST_COPIED", 0)
    with pytest.raises(OSError, match="Step 1 is saved in .*interrupted.ckpt, with some updates"):
        tiny.fit(module_of("PPO"), steps=3, callbacks=[SafeCheckpoint(), Failing(4, OSError())])
    assert not Path(LAST).exists()


def test_another_runs_last_checkpoint_is_left_alone():
    Path("last.ckpt").write_text("theirs")
    with pytest.raises(OSError, match="last-v1.ckpt"):
        tiny.fit(tiny.module("SFT"), steps=3, callbacks=[ModelCheckpoint(".", save_top_k=0), Failing(2, OSError())])
    assert (Path("last.ckpt").read_text(), torch.load("last-v1.ckpt")["global_step"]) == ("theirs", 1)


def test_a_stream_that_raises():
    import datasets

    broken = [True]

    def rows():
        for number in range(3000):
            if number == 701 and broken:
                raise ConnectionError("The stream broke.")
            yield {"prompt": "a", "completion": "abc"[number % 3] * (1 + number % 2)}

    def fit(module, history, **settings):
        data = TextDataModule(datasets.IterableDataset.from_generator(rows), batch_size=100, shuffle=False)
        tiny.fit(module, data, 9, callbacks=[SafeCheckpoint(), history], **settings)

    before, resumed, whole = tiny.History(), tiny.module("SFT"), tiny.module("SFT")
    with pytest.raises(Exception, match="(?s)The stream broke.*is saved"):
        fit(tiny.module("SFT"), before)
    assert torch.load(LAST)["global_step"] == len(before.metrics) > 4
    broken.clear()
    fit(resumed, tiny.History(), ckpt_path="last")
    fit(whole, tiny.History(), default_root_dir="whole")
    assert torch.equal(tiny.weights(resumed), tiny.weights(whole))


def stopped(module, number):
    with pytest.raises(SystemExit) as ending:
        tiny.fit(module, steps=5, callbacks=[SafeCheckpoint(), MetricsLogger()])
    assert ending.value.code == 128 + number
    step = torch.load(LAST)["global_step"]
    assert len(read_metrics(Path("metrics.csv"))) == step
    return step


def test_a_step_that_ctrl_c_spoilt_is_dropped_even_if_the_reward_hides_it():
    def spoilt(completions):
        try:
            if module.global_step == 2:
                signal.raise_signal(signal.SIGINT)
        except BaseException:
            return [0.0] * len(completions)
        return tiny.vowels(completions)

    module, clean = module_of("REINFORCE", reward=spoilt), module_of("REINFORCE")
    assert stopped(module, signal.SIGINT) == 2
    tiny.fit(clean, steps=2)
    assert torch.equal(tiny.weights(lit_rl.load(LAST)), tiny.weights(clean))


def terminate_soon():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("lag", [0, 1])
def test_sigterm_while_a_reward_is_retrying(lag):
    calls = []

    async def down(completions):
        calls.append(1)
        if len(calls) == 3:
            while module.global_step < 2:
                await asyncio.sleep(0.01)
            terminate_soon()
        if len(calls) >= 3:
            raise ConnectionError
        return tiny.vowels(completions)

    module = tiny.module("RLOO", reward=Reward(down, retries=1000), max_lag=lag)
    assert stopped(module, signal.SIGTERM) == 2
