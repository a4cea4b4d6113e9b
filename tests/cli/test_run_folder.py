"""Which step a run exports, and where each trial of a sweep goes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.testing import assert_close

import lit_rl
from lit_rl.runs.folder import read_metrics
from tests import rows, tiny


def peak(completions, trainer_state):
    """Validation is best after step 2. Training has something to learn."""
    return [-10 * abs(trainer_state.global_step - 2) + score for score in tiny.vowels(completions)]


def monitored(policy):
    model = ["--model=PPO", f"--model.policy={policy}", f"--model.reward={__name__}.peak", "--model.lr=0.01"]
    model += ["--model.update_epochs=1", "--model.sampling.max_new_tokens=4", "--checkpoint.monitor=val/reward"]
    data = [f"--data.{split}={json.dumps(tiny.PROMPTS[:4])}" for split in ("train", "validation")]
    trainer = ["--trainer.default_root_dir=run", "--trainer.num_sanity_val_steps=0", "--trainer.max_steps=3"]
    return ["fit", *model, *data, *trainer]


def exported(folder="run/export"):
    return json.loads(Path(folder, "lit_rl.json").read_text())


def assert_the_best_is_exported(run, export=None, step=2):
    export = export or Path(run, "export")
    best, last = (torch.load(Path(run, f"checkpoints/{name}.ckpt")) for name in ("best", "last"))
    assert best["global_step"] == step < last["global_step"]
    weights = {f"policy.model.{k}": x for k, x in load_file(Path(export, "model.safetensors")).items()}
    weights |= load_file(Path(export, "heads.safetensors"))
    assert_close(weights, {name: best["state_dict"][name] for name in weights}, atol=0, rtol=0)
    assert not all(torch.equal(x, last["state_dict"][name]) for name, x in weights.items())
    card = ModelCard.load(Path(export, "README.md"))
    assert f"after step {step}, which had the run's best val/reward" in card.text
    reward = next(result.metric_value for result in card.data.eval_results if result.metric_type == "reward")
    assert reward == pytest.approx(best["callbacks"]["SafeCheckpoint"]["best"], rel=1e-4)


def test_the_best_step_is_exported_however_the_run_goes_on(cli, saved):
    cli(*monitored(saved("gpt2")))
    assert_the_best_is_exported("run")
    cli("fit", "--ckpt_path=run", "--trainer.max_steps=4", "--model.lr=0.02", "--data.prompt_template=q:{prompt}")
    assert_the_best_is_exported("run")
    assert exported()["settings"]["lr"] == 0.01 and "q:" not in json.dumps(exported()["state"])
    cli("fit", "--ckpt_path=run")  # Nothing is left to train.
    assert_the_best_is_exported("run")
    cli("export", "run", "again")
    assert_the_best_is_exported("run", "again")
    cli("fit", "--ckpt_path=run", "--trainer.max_steps=5", "--trainer.default_root_dir=fork")
    assert_the_best_is_exported("fork")

    shutil.copy("run/checkpoints/last.ckpt", "alone.ckpt")  # The best that it remembers is nowhere to be found.
    cli(*monitored(saved("gpt2")), "--ckpt_path=alone.ckpt", "--trainer.max_steps=6", "--trainer.default_root_dir=new")
    assert_the_best_is_exported("new", step=5)
    cli("fit", "--ckpt_path=run", "--trainer.max_steps=5", "--checkpoint.monitor=null")
    cli("export", "run", "again")
    assert exported()["state"]["step"] == exported("again")["state"]["step"] == 5


def test_the_best_adapter_is_exported_after_early_stopping(cli, saved):
    stop = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/reward", "mode": "max", "patience": 1}}
    flags = "--trainer.max_steps=20", "--model.lora.r=2", f"--trainer.callbacks+={json.dumps(stop)}"
    cli(*monitored(saved("gpt2")), *flags)
    assert exported()["state"]["step"] == 2 and read_metrics(Path("run/metrics.csv"))[-1]["step"] == 3
    assert_close(*(tiny.weights(lit_rl.load(path)) for path in ("run/export", "run/checkpoints/best.ckpt")))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--data.validation=null", "never validates"),
        ("--trainer.limit_val_batches=0", "never validates"),
        ("--trainer.enable_checkpointing=false", "needs checkpoints"),
    ],
)
def test_a_monitor_that_could_choose_nothing_is_refused(cli, saved, flag, cause):
    assert cause in cli(*monitored(saved("gpt2")), flag, fails=True)


def test_each_trial_of_the_manuals_sweep_has_its_own_folder(cli, tiny_hub, monkeypatch):
    import wandb

    page = (Path(__file__).parents[2] / "docs/sharing.md").read_text(encoding="utf-8")
    sweep = yaml.safe_load(re.search("(?s)```yaml\n(.*?)```", page)[1])
    command = [word for word in sweep["command"] if not word.startswith("${")]
    short = ["--trainer.max_steps=1", "--data.batch_size=2", "--trainer.num_sanity_val_steps=0"]
    short += ["--trainer.limit_val_batches=1", f"--data.train={rows.save('rows.json', tiny.PROMPTS)}"]
    logged, log = [], wandb.Run.log
    monkeypatch.setattr(
        wandb.Run, "log", lambda run, data: logged.append((run.id, run.sweep_id, data)) or log(run, data)
    )
    monkeypatch.setenv("WANDB_CACHE_DIR", "wandb")
    for trial, rate in (("first", 1e-05), ("second", 0.0002)):
        chosen = dict.fromkeys(sweep["parameters"], rate)
        Path("chosen.yaml").write_text(yaml.dump({name: {"value": value} for name, value in chosen.items()}))
        for name, value in {"SWEEP_ID": "sweep", "RUN_ID": trial, "SWEEP_PARAM_PATH": "chosen.yaml"}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)  # as `wandb agent` does
        try:
            cli(*command, *(f"--{name}={value}" for name, value in chosen.items()), *short)
        finally:
            wandb.teardown()
        assert exported(f"runs/sweep/{trial}/export")["settings"]["lr"] == rate
        assert any(ids == [trial, "sweep"] and sweep["metric"]["name"] in data for *ids, data in logged)
    cli("validate", "--ckpt_path=runs/sweep/second", "--trainer.callbacks=[]")
    assert Path("runs/sweep/second/validate").is_dir()
