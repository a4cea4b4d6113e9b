import json

import pytest
import wandb
from lightning.pytorch.loggers import WandbLogger

from lit_rl.callbacks import WandbTables
from lit_rl.datamodules import TextDataModule
from lit_rl.engines.vllm import VLLM
from lit_rl.rewards import Reward
from lit_rl.training.logged_settings import _plain
from tests import tiny
from tests.callbacks.test_wandb_tables import own_folders  # noqa: F401


@pytest.mark.xdist_group("wandb")
@pytest.mark.parametrize("bare", [False, True])
def test_wandb_has_the_settings_of_the_model_the_data_and_the_trainer(bare):
    class Reading(tiny.History):
        def on_train_end(self, *_):
            config.update(wandb.run.config.as_dict())

    config, how = {}, {"logger": WandbLogger(offline=True)} if bare else {}
    module = tiny.module("GRPO", reward=Reward(tiny.vowels, weight=2), group_size=2)
    callbacks = [Reading()] if bare else [Reading(), WandbTables()]
    data = TextDataModule(tiny.PROMPTS, batch_size=3, max_train_rows=5)
    tiny.fit(module, data, callbacks=callbacks, gradient_clip_val=0.5, **how)
    wandb.finish()
    model, data, trainer = (config[name] for name in ("model", "data", "trainer"))
    assert (model["class"], model["group_size"], model["lr"]) == ("GRPO", 2, module.default_lr)
    assert model["reward"]["vowels"]["weight"] == 2 and model["optimizer"]["weight_decay"] == 0
    assert (data["batch_size"], data["max_train_rows"], data["train"]) == (3, 5, "list")
    assert (trainer["max_steps"], trainer["gradient_clip_val"], trainer["precision"]) == (1, 0.5, "32-true")


def test_secrets_are_left_out(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    given = {"api_key": "hunter2", "url": "https://me:hunter2@localhost/v1?key=hunter2", "mask_token": "<m>"}
    assert _plain(given) == {"url": "https://localhost/v1", "mask_token": "<m>"}
    assert "hunter2" not in json.dumps(_plain(VLLM("http://localhost:8000")))


def test_validation_as_a_whole_covers_the_rows_of_every_set():
    module = tiny.module("RLOO", reward=lambda prompts: [float(prompt == "a") for prompt in prompts])
    (metrics,) = tiny.trainer().validate(module, TextDataModule(validation={"x": ["a"], "y": ["b", "c", "d"]}))[:1]
    assert [module.latest_metrics[f"val/{name}"] for name in ("reward", "pass@1", "x/reward")] == [0.25, 0.25, 1]
    assert "val/pass@2" not in metrics
