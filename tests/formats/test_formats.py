"""Files that earlier releases wrote. They are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import lit_rl
from lit_rl import UsageError
from lit_rl.runs.folder import read_metrics
from lit_rl.runs.manifest import FORMAT_VERSION
from tests.formats.write import behaviour

HERE = Path(__file__).parent
RUNS = [f"{file.parent.parent.name}/{file.parent.name}" for file in sorted(HERE.glob("*/*/expected.json"))]
RUNS += [f"../{run.relative_to(HERE.parent)}" for run in sorted(HERE.parent.glob("released/*/stored/*"))]


def test_every_format_has_files():
    assert {run.partition("/")[0] for run in RUNS} - {".."} == {str(number + 1) for number in range(FORMAT_VERSION)}


@pytest.mark.parametrize("part", ["checkpoints/last.ckpt", "export"])
@pytest.mark.parametrize("run", RUNS)
def test_it_opens_whole(run, part):
    expected, found = json.loads((HERE / run / "expected.json").read_text()), behaviour(lit_rl.load(HERE / run / part))
    assert found["numbers"] == pytest.approx(expected["numbers"], rel=1e-4, abs=1e-5)
    assert found["texts"] == expected["texts"]
    assert found["state"].items() >= expected["state"].items()


@pytest.mark.parametrize("run", RUNS)
def test_it_resumes_from_its_config(cli, run):
    shutil.copytree(HERE / run, "run")
    assert "has changed" not in cli("fit", "--ckpt_path=run", "--trainer.max_steps=3")
    assert [row["step"] for row in read_metrics(Path("run/metrics.csv"))] == [3]


def test_a_saved_engine_opens(cli):
    """As release 1060662 wrote it."""
    engine = {"class_path": "lit_rl.VLLM", "init_args": {"url": "http://127.0.0.1:8000", "dtype": None, "retries": 8}}
    Path("run.yaml").write_text(json.dumps({"model": {"class_path": "lit_rl.GRPO", "init_args": {"engine": engine}}}))
    assert "url: http://127.0.0.1:8000" in cli("fit", "--config=run.yaml", "--print_config")


def test_a_newer_format_is_refused(cli):
    shutil.copytree(HERE / "1/PPO", "run")
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    checkpoint["lit_rl"]["format_version"] = FORMAT_VERSION + 1
    torch.save(checkpoint, "newer.ckpt")
    Path("run/export/lit_rl.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    for path in ("newer.ckpt", "run/export"):
        with pytest.raises(UsageError, match="from a newer lit_rl.*Upgrade"):
            lit_rl.load(path)
    Path("newer.yaml").write_text(f"# lit_rl config, format {FORMAT_VERSION + 1}\nnew_setting: 1\n")
    assert "from a newer lit_rl" in cli("fit", "--config=newer.yaml", fails=True)
