import json
import re

import pytest

from benchmarks import kills
from lit_rl.runs.folder import read_metrics, read_rows
from tests import tiny
from tests.cli.test_run_folder import assert_the_best_is_exported, monitored
from tests.distributed import launching


def fit(model, policy, *flags):
    model = [f"--model={model}", f"--model.policy={policy}", "--model.reward=tests.tiny.vowels"]
    data = [f"--data.train={json.dumps(tiny.PROMPTS)}", "--data.batch_size=1", "--model.sampling.max_new_tokens=4"]
    return ["lit_rl", "fit", *model, *data, "--trainer.max_steps=2", "--trainer.default_root_dir=run", *flags]


def assert_both_ranks_trained(folder):
    assert all(row["train/grad_norm"] > 0 for row in read_metrics(folder / "run/metrics.csv"))
    assert len({row["prompt"] for row in read_rows(folder / "run/samples.jsonl")}) == 4
    assert (folder / "run/export/model.safetensors").exists()


def test_the_example_subclass_from_the_command_line(tmp_path, saved):
    launching.run([fit("rank_grpo.RankGRPO", saved("gpt2"), "--trainer.devices=2")], tmp_path)
    assert_both_ranks_trained(tmp_path)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_export_the_best_step(tmp_path, saved, strategy):
    command = ["lit_rl", *monitored(saved("gpt2")), "--trainer.devices=2", f"--trainer.strategy={strategy}"]
    launching.run([command] * 2, tmp_path, launching.ranks(2))
    assert_the_best_is_exported(tmp_path / "run")


def test_two_nodes_under_torchrun(tmp_path, saved):
    torchrun = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={launching.free_port()}")
    flags = "--trainer.num_nodes=2", "--trainer.devices=1", "--trainer.strategy=fsdp2", "--model.update_epochs=2"
    flags += "--trainer.precision=bf16-mixed", "--trainer.gradient_clip_val=1.0"
    command = fit("cispo.CISPO", saved("gpt2"), *flags)
    launching.run([[*torchrun, f"--node-rank={node}", "-m", *command] for node in (0, 1)], tmp_path)
    assert_both_ranks_trained(tmp_path)


@pytest.mark.timeout(400)
def test_sigkill_changes_nothing(capsys):
    kills.main(["--kills=2"])
    assert re.search(r"After 2 kills.* identical", capsys.readouterr().out)
