import errno
import os
import resource
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.testing import assert_close

import lit_rl
from lit_rl import UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from tests import tiny

LAST = Path("checkpoints/last.ckpt")


def fit(module, data=None, steps=1, resume=False, **settings):
    return tiny.fit(module, data, steps, callbacks=[SafeCheckpoint()], ckpt_path="last" if resume else None, **settings)


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("algorithm", ["PPO", "ILQL", "RewardModel"])
def test_a_checkpoint_opens_whole_and_without_pickle(saved, algorithm, named, lora):
    module = tiny.module(algorithm, source=saved("gpt2") if named else None, lora=lora, lr=1e-2)
    fit(module, steps=2)
    assert torch.load(LAST, weights_only=True)["lit_rl"]["format_version"] == 1
    for loaded in (lit_rl.load("."), type(module).load_from_checkpoint(LAST)):
        for name, value in module.state_dict().items():
            if "original_module" not in name:  # peft keeps the untrained head that it replaced, and never uses it.
                assert_close(loaded.state_dict()[name], value)


def test_a_resume_within_an_epoch_keeps_a_named_schedule():
    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

    whole, first, second = (tiny.module("SFT", lr=1e-2, scheduler="cosine", warmup_steps=1) for _ in range(3))
    tiny.fit(whole, steps=-1, max_epochs=3)
    tiny.fit(first, steps=-1, max_epochs=3, callbacks=[SafeCheckpoint(), Stop()])
    assert len(fit(second, steps=-1, max_epochs=3, resume=True)["lr"]) == 3
    assert torch.equal(tiny.weights(second), tiny.weights(whole))


def test_frozen_parts_come_back_from_their_source(saved):
    for module in (
        tiny.module("ILQL", source=saved("gpt2"), freeze_policy=True),
        tiny.module("RLOO", source=saved("bart"), freeze_encoder=True),
    ):
        fit(module)
        assert len(torch.load(LAST)["state_dict"]) < len(module.state_dict())
        assert_close(lit_rl.load(LAST).state_dict(), module.state_dict())
        LAST.unlink()


def test_a_lora_checkpoint_is_about_its_adapter_and_optimiser():
    tiny.model("llama", hidden_size=512, intermediate_size=2048).save_pretrained("base")
    tiny.tokenizer_for("llama").save_pretrained("base")
    module = tiny.module("GRPO", source="base", lora={"r": 4}, group_size=2)
    fit(module)
    adapter = 4 * len(tiny.weights(module))  # Its two moments and the reference's copy come on top.
    assert LAST.stat().st_size < 4.5 * adapter < Path("base/model.safetensors").stat().st_size / 10


def test_a_changed_base_model_is_refused():
    tiny.tokenizer_for("gpt2").save_pretrained("base")
    tiny.model("gpt2").save_pretrained("base")
    fit(tiny.module("SFT", source="base", lora={"r": 2}))
    tiny.model("gpt2", seed=1).save_pretrained("base")
    with pytest.raises(UsageError, match="other weights"):
        fit(tiny.module("SFT", source="base", lora={"r": 2}), steps=2, resume=True)
    with pytest.raises(UsageError, match="other weights"):
        lit_rl.load(LAST)


def test_changed_data_is_reported():
    fit(tiny.module("SFT"))
    with pytest.warns(match="training data or its order has changed"):
        fit(tiny.module("SFT"), tiny.SCORED[1:], steps=2, resume=True)


def test_a_new_batch_size_goes_on_from_the_same_row():
    first = fit(tiny.module("REINFORCE"), TextDataModule(tiny.PROMPTS, batch_size=2, shuffle=False))
    with pytest.warns(match="from 2 to 3 rows. Going on from row 2"):
        rest = fit(tiny.module("REINFORCE"), TextDataModule(tiny.PROMPTS, batch_size=3, shuffle=False), 4, True)
    assert [s["prompt"] for step in first.samples + rest.samples for s in step] == tiny.PROMPTS + tiny.PROMPTS[:3]


def test_a_resume_takes_a_new_learning_rate():
    fit(tiny.module("SFT", lr=1e-2))
    assert fit(tiny.module("SFT", lr=1e-3), steps=2, resume=True)["lr"] == pytest.approx([1e-3])


def test_a_truncated_checkpoint():
    fit(tiny.module("SFT"))
    os.truncate(LAST, LAST.stat().st_size // 2)
    with pytest.raises(UsageError, match="ckpt is truncated"):
        lit_rl.load(".")
    with pytest.raises(UsageError, match="ckpt is truncated"):
        fit(tiny.module("SFT"), steps=2, resume=True)


def test_a_write_that_runs_out_of_room_leaves_the_earlier_checkpoint_whole():
    fit(tiny.module("SFT"))
    earlier, limits = LAST.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))
    try:
        with pytest.raises(UsageError, match=f"Could not write .*last.ckpt: {os.strerror(errno.EFBIG)}"):
            fit(tiny.module("SFT"), steps=2, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert LAST.read_bytes() == earlier
    assert os.listdir(LAST.parent) == [LAST.name]


def test_an_unwritable_folder_is_reported_before_training():
    Path("checkpoints").write_text("in the way")
    history = tiny.History()
    with pytest.raises(UsageError, match="Could not write"):
        tiny.fit(tiny.module("SFT"), callbacks=[SafeCheckpoint(), history])
    assert not history.metrics


@pytest.mark.parametrize(
    ("settings", "steps"), [({"every_n_steps": 2}, [2, 4, 5]), ({"every_minutes": 1e-9}, [1, 2, 3, 4, 5])]
)
def test_saving_by_steps_or_by_time(settings, steps):
    saves = []

    class Spy(SafeCheckpoint):
        def on_save_checkpoint(self, trainer, *_):
            saves.append(trainer.global_step)

    tiny.fit(tiny.module("SFT"), steps=5, callbacks=[Spy(**settings)])
    assert saves == steps


def test_the_best_checkpoint_is_kept_across_a_resume():
    def peak(completions):
        return [-abs(module.global_step - 2)] * len(completions)

    for steps, resume in ((3, None), (5, "last")):
        module, data = tiny.module("SFT", reward=peak), TextDataModule(tiny.SCORED, ["a"])
        tiny.fit(module, data, steps, callbacks=[SafeCheckpoint(monitor="val/reward")], ckpt_path=resume)
    assert [torch.load(f"checkpoints/{name}.ckpt")["global_step"] for name in ("best", "last")] == [2, 5]
