"""An agent on the command line, from a fit to its report."""

from pathlib import Path

from lit_rl.runs.folder import read_metrics, read_rows
from tests import rows


def test_an_agent_is_trained_validated_shown_and_used_to_predict(cli, saved, monkeypatch):
    monkeypatch.setattr("lit_rl.runs.charts.draw", lambda *_: [])  # They are slow, and have their own tests.
    rows.save("rows.jsonl", [{"prompt": [{"role": "user", "content": text}]} for text in ("one", "two")])
    model = ["--model", "GRPO", "--model.policy", saved("chat"), "--model.group_size", 2]
    model += ["--model.agent", "tests.rollouts.agents.test_training.forgetful", "--model.sampling.max_new_tokens", 3]
    data = ["--data.train", "rows.jsonl", "--data.validation", "rows.jsonl", "--data.batch_size", 2]
    assert "sequence 2 of 2" in cli("preview", *model, *data)

    cli("fit", *model, *data, "--trainer.max_steps", 2, "--trainer.default_root_dir", "run")
    metrics = read_metrics(Path("run/metrics.csv"))
    assert {row[key] for row in metrics for key in ("train/sequences", "val/sequences") if key in row} == {2}
    assert "val/reward/agent" in cli("validate", "--ckpt_path", "run")
    cli("report", "run", "--output", "report.html")
    assert "(call 2, sequence 2)\nuser: notes\n⟦" in Path("report.html").read_text(encoding="utf-8")

    cli("predict", "--ckpt_path", "run", "--input", "rows.jsonl", "--candidates", 2, "--best", "--output", "best.jsonl")
    chats = [row["messages"] for row in read_rows(Path("best.jsonl"))]
    assert [(len(chat), chat[0]["content"], chat[2]["content"]) for chat in chats] == [
        (4, x, "more") for x in ("one", "two")
    ]
