"""No fit or validation overwrites what another left in a run folder."""

import json
import os
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch

import lit_rl
from lit_rl import UsageError
from lit_rl.callbacks import MetricsLogger, SafeCheckpoint, SampleLogger
from lit_rl.datamodules import TextDataModule
from lit_rl.runs.folder import LAST, read_metrics, read_rows
from tests import rows, tiny


def fit(module=None, steps=2, more=(), **settings):
    module = module or tiny.module("SFT")
    tiny.fit(module, steps=steps, callbacks=[SafeCheckpoint(), MetricsLogger(), *more], **settings)
    return module


def steps_in(folder="."):
    return [row["step"] for row in read_metrics(Path(folder, "metrics.csv"))]


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def test_another_model_is_refused_however_often_it_tries():
    fit()
    before, other = contents(), tiny.module("SFT")
    for _ in range(2):
        with pytest.raises(UsageError, match="already holds a checkpoint.*ckpt_path='last'"):
            fit(other, 1)
    assert contents() == before


def test_two_at_once_are_refused():
    class Second(L.Callback):
        def on_train_batch_end(self, *_):
            with pytest.raises(UsageError, match="Another run is using"):
                tiny.fit(tiny.module("SFT"), callbacks=[SampleLogger()])

    fit(more=[Second()])
    assert steps_in() == [1, 2]


def test_records_without_a_checkpoint_are_put_aside():
    for steps in (2, 1):
        tiny.fit(tiny.module("SFT"), steps=steps, callbacks=[MetricsLogger()])
    assert (steps_in("earlier/1"), steps_in()) == ([1, 2], [1])


def test_the_same_module_carries_on():
    module, data = fit(steps=3), TextDataModule(tiny.SCORED, batch_size=4)
    trainer = tiny.trainer(1, callbacks=[SafeCheckpoint(), MetricsLogger()])
    trainer.fit(module, data)
    trainer.fit_loop.epoch_loop.max_steps = 2
    trainer.fit(module, data)
    assert (steps_in("earlier/1"), steps_in(), os.listdir("earlier")) == ([1, 2, 3], [1, 2], ["1"])
    assert [torch.load(Path(folder, LAST))["global_step"] for folder in ("earlier/1", ".")] == [3, 2]


def test_going_back_to_an_older_checkpoint_keeps_the_newer():
    fit(steps=1)
    Path("one.ckpt").write_bytes(Path(LAST).read_bytes())
    fit(steps=3, ckpt_path="last")
    fit(steps=2, ckpt_path="one.ckpt")
    assert (steps_in("earlier/1"), steps_in()) == ([1, 2, 3], [1, 2])
    assert torch.load(Path("earlier/1", LAST))["global_step"] == 3


def wander(completions):
    os.makedirs("elsewhere", exist_ok=True)
    os.chdir("elsewhere")
    return tiny.vowels(completions)


def test_a_changed_working_directory_and_a_finished_run(cli, saved, tmp_path):
    rows.save("rows.jsonl", [{"prompt": prompt} for prompt in tiny.PROMPTS])
    command = ["fit", "--model=RLOO", f"--model.policy={saved('gpt2')}", f"--model.reward={__name__}.wander"]
    command += ["--model.sampling.max_new_tokens=2", "--data.train=rows.jsonl", "--trainer.max_steps=1"]
    command += ["--trainer.default_root_dir=run", "--ckpt_path=last"]
    cli(*command, "--model.lr=0.125")
    os.chdir(tmp_path)
    assert not contents("elsewhere") and steps_in("run") == [1]
    before = contents("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lit_rl.runs.owner.rank_zero_info", print)
        assert "Nothing was left to train" in cli(*command, "--model.lr=0.5")
    assert "0.125" in Path("run/export/lit_rl.json").read_text()
    assert contents("run") == before


def test_each_validation_stands_apart_with_its_step():
    module = fit(tiny.module("RLOO"), 3)
    module.export("export")
    for model in (tiny.module("RLOO"), *(lit_rl.load(path, reward=tiny.vowels) for path in ("export", LAST))):
        tiny.trainer(callbacks=[MetricsLogger(), SampleLogger()]).validate(model, TextDataModule(validation=["a"]))
    assert [steps_in(name) for name in ("validate", "validate-2", "validate-3", ".")] == [[0], [3], [3], [1, 2, 3]]
    assert {row["step"] for row in read_rows(Path("validate-2/samples.jsonl"))} == {3}
    assert json.loads(Path("validate-2/model.json").read_text())["step"] == 3


def test_a_resume_takes_new_optimiser_settings():
    class NoGradient(lit_rl.SFT):
        def loss(self, batch):
            return 0 * super().loss(batch)

    before = tiny.weights(fit(tiny.module(NoGradient, lr=0.1), 1))
    module = tiny.module(NoGradient, lr=0.1, optimizer=partial(torch.optim.AdamW, weight_decay=0.5))
    torch.testing.assert_close(tiny.weights(fit(module, ckpt_path="last")), before * (1 - 0.1 * 0.5))
    with pytest.raises(UsageError, match="state of AdamW, which SGD cannot use"):
        fit(tiny.module("SFT", optimizer=tiny.sgd()), 3, ckpt_path="last")
