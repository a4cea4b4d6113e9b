import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock

import lit_rl
from lit_rl.rewards import Classifier
from lit_rl.runs.folder import read_metrics, read_rows
from tests import rows, tiny
from tests.rollouts import games

HOSTILE = "<script>alert(1)</script> [bold]x[/bold] \x1b[31m $a^$"


@pytest.fixture
def online(saved):
    """The arguments of a small run in the folder `run`."""
    model = ["--model=RLOO", f"--model.policy={saved('gpt2')}", "--model.reward=tests.tiny.vowels"]
    data = [f"--data.train={rows.save('train.json', tiny.PROMPTS)}", f"--data.validation={json.dumps([HOSTILE, 'b'])}"]
    trainer = ["--trainer.max_steps=2", "--trainer.default_root_dir=run", "--trainer.num_sanity_val_steps=-1"]
    return [*model, "--model.sampling.max_new_tokens=6", *data, *trainer]


def test_preview_shows_what_is_trained_of_a_chat_with_reasoning_and_a_tool(cli):
    tokenizer = games.chat_tokenizer()
    for part in (tokenizer, tiny.model("llama", vocab_size=len(tokenizer))):
        part.save_pretrained("model")
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "reasoning_content": "Hm.", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two."},
    ]
    shown = cli(
        "preview", "--model=SFT", "--model.policy=model", "--data.train", rows.save("a.jsonl", [{"messages": messages}])
    )
    first = '⟦<think>Hm.</think>\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>⟧'
    assert f"assistant\n{first}\n<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n⟦Two.<|im_end|>⟧" in shown


def test_a_saved_config_does_not_cancel_the_checkpoint_before_it(cli, online):
    cli("fit", *online, "--model.lr=0.1")

    def responses(*args):
        cli("predict", *args, "--output=out.jsonl", "--sampling.temperature=0")
        return [row["response"] for row in read_rows(Path("out.jsonl"))]

    trained = responses("--ckpt_path=run")
    assert responses("--ckpt_path=run", "--config=run/config.yaml") == trained
    assert responses("--config=run/config.yaml", "--ckpt_path=null") != trained


def test_help_and_recipes_answer_without_pytorch():
    code = "import sys; from lit_rl.cli import main; main(['-h']); main(['recipes']); print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "predict" in output and "quickstart" in output and output.endswith("False\n")


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("args", [["recipes"], ["recipes", "quickstart"]])
def test_a_reader_that_has_left_ends_the_command_quietly(args, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    options = {"stdout": writer, "stderr": subprocess.PIPE, "env": os.environ | {"PYTHONUNBUFFERED": unbuffered}}
    done = subprocess.run([sys.executable, "-m", "lit_rl", *args], **options)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_run_from_start_to_export(cli, online):
    output = cli("fit", *online, "--ckpt_path=last")
    assert "Before (step 0)" in output and "After (step 2)" in output
    assert "[bold]x[/bold] \\x1b[31m" in output and "\x1b[31m" not in output
    assert "already holds a checkpoint" in cli("fit", *online, fails=True)

    cli("fit", "--ckpt_path=run", "--trainer.max_steps=3", "--model.lr=0.003")
    metrics = read_metrics(Path("run/metrics.csv"))
    assert [row["step"] for row in metrics] == [0, 1, 1, 2, 2, 3, 3]
    assert metrics[-2]["train/lr"] == pytest.approx(0.003)
    config = Path("run/config.yaml").read_text()
    assert yaml.safe_load(config)["model"]["init_args"]["lr"] == 0.003

    cli("validate", "--ckpt_path=run")
    cli("test", "--ckpt_path=run/export", "--data.test=train.json")
    assert read_metrics(Path("run/validate/metrics.csv"))[-1]["val/kl"] == pytest.approx(metrics[-1]["val/kl"])
    assert read_metrics(Path("run/test/metrics.csv"))[-1]["test/reward"] > 0
    assert (Path("run/config.yaml").read_text(), read_metrics(Path("run/metrics.csv"))) == (config, metrics)

    cli("export", "run", "elsewhere")
    assert torch.equal(tiny.weights(lit_rl.load("elsewhere")), tiny.weights(lit_rl.load("run/export")))


def test_a_second_run_in_one_folder_is_refused(cli, online):
    with FileLock("run/.lock"):
        assert "Another run is using" in cli("fit", *online, fails=True)
    assert not Path("run/config.yaml").exists()


def test_sft_then_a_reward_model_then_ppo(cli, saved):
    chats, pairs = rows.save("chats.jsonl", rows.CHATS), rows.save("pairs.jsonl", rows.PAIRS)
    steps = "--trainer.max_steps=2"
    cli("fit", "--model=SFT", f"--model.policy={saved('llama')}", "--model.lora.r=2", f"--data.train={chats}", steps)
    scorer = "fit", "--model=RewardModel", f"--data.train={pairs}", steps
    assert "export --merge" in cli(*scorer, "--model.backbone=runs/sft/export", fails=True)
    cli("export", "runs/sft", "--merge")
    cli(*scorer, "--model.backbone=runs/sft/merged")
    reward = ["--model.reward=Classifier", "--model.reward.model=runs/rewardmodel/export"]
    flags = ["--model.policy=runs/sft/export", *reward, "--model.sampling.max_new_tokens=4", f"--data.train={pairs}"]
    cli("fit", "--model=PPO", *flags, steps)
    samples = list(read_rows(Path("runs/ppo/samples.jsonl")))
    scores = Classifier("runs/rewardmodel/export")(*([s[key] for s in samples] for key in ("prompt", "response")))
    assert [sample["reward"] for sample in samples] == pytest.approx(scores, abs=1e-5)
    assert read_metrics(Path("runs/ppo/metrics.csv"))[0]["train/kl"] == pytest.approx(0, abs=1e-5)


def test_predict(cli, online):
    cli("fit", *online)
    Path("in.csv").write_text("id,Prompt,response\n007,so,mine\n002,a,\n001,so,\n")
    predict = ["predict", "--ckpt_path=run", "--input=in.csv", "--candidates=3"]
    output = cli(*predict, "--output=all.jsonl")
    every = list(read_rows(Path("all.jsonl")))
    assert [row["id"] for row in every] == ["007"] * 3 + ["002"] * 3 + ["001"] * 3
    assert list(every[0]) == ["id", "Prompt", "response", "new_response", "reward", "rewards", "cut_off"]
    assert [row["reward"] for row in every] == tiny.vowels([row["new_response"] for row in every])
    assert f"Mean reward: {sum(row['reward'] for row in every) / 9:.3f}" in output

    cli(*predict, "--output=best.jsonl", "--best")
    best = [max(every[i : i + 3], key=lambda row: row["reward"]) for i in (0, 3, 6)]
    assert list(read_rows(Path("best.jsonl"))) == best

    beams = ["--sampling.num_beams=3", "--sampling.no_repeat_ngram_size=2"]
    cli("predict", "--ckpt_path=run/export", "--prompts", "so", "--candidates=2", *beams, "--output=beams.jsonl")
    first, second = (row["response"] for row in read_rows(Path("beams.jsonl")))
    assert second != first == lit_rl.load("run").generate(["so"], num_beams=3, no_repeat_ngram_size=2)[0]


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_predict_writes_tables_in_which_text_stays_text(cli, online, name, delimiter):
    notes = ["=1+1", "@SUM(A1)", " +x", "- item", "-1.5", "007", 'a,"b"\r\nc\td', "Zürich ☃"]
    given = [{"prompt": "so", "=note": note, "number": -2, "nested": {"a": [None]}} for note in notes]
    predict = "predict", *online, f"--input={rows.save('in.jsonl', given)}"
    cli(*predict, "--output=out.jsonl")
    cli(*predict, f"--output={name}")
    with open(name, encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file, delimiter=delimiter))
    assert [row["'=note"] for row in table] == [f"'{note}" for note in notes[:4]] + notes[4:]
    assert (table[0]["number"], json.loads(table[0]["nested"])) == ("-2", {"a": [None]})
    expected = [(row["response"], row["reward"]) for row in read_rows(Path("out.jsonl"))]
    assert [(row["response"].removeprefix("'"), float(row["reward"])) for row in table] == expected
    assert "End the name with .jsonl, .csv or .tsv" in cli(*predict, "--output=out.xlsx", fails=True)


@pytest.mark.parametrize("chat", [False, True])
def test_predict_makes_pairs_that_dpo_trains_on(cli, online, saved, chat):
    Path("some.py").write_text("def of(prompts):\n    return [1, 3, None, 2, 5, 5, 5, 5]")
    predict = "predict", *online, "--model.reward=some.of", f"--data.as_chat={chat}", "--prompts", "so", "a"
    cli(*predict, "--candidates=4", "--output=all.jsonl")
    assert "Wrote 1 rows" in cli(*predict, "--candidates=4", "--pairs", "--output=pairs.jsonl")
    (pair,), (worst, best, *_) = read_rows(Path("pairs.jsonl")), read_rows(Path("all.jsonl"))
    assert pair == {
        "prompt": [{"role": "user", "content": "so"}] if chat else "so",
        **{"chosen": best["response"], "rejected": worst["response"], "chosen_reward": 3, "rejected_reward": 1},
        **{f"{side}_cut_off": True for side, row in (("chosen", best), ("rejected", worst)) if row.get("cut_off")},
    }
    cli("fit", "--model=DPO", f"--model.policy={saved('gpt2')}", "--data.train=pairs.jsonl", "--trainer.max_steps=1")
    assert read_metrics(Path("runs/dpo/metrics.csv"))[0]["train/grad_norm"] > 0
    assert "Wrote 0 rows" in cli(*predict, "--candidates=4", "--pairs", "--margin=2", "--output=none.jsonl")
    assert "--candidates of 2 or more" in cli(*predict, "--pairs", "--output=pairs.jsonl", fails=True)


def test_the_report_shows_the_rate_that_a_default_came_to(cli, online):
    cli("fit", *online, "--model.scheduler=linear")
    cli("fit", *online, "--trainer.default_root_dir=other", "--model.lr=0.003")
    cli("report", "run", "other")
    assert re.search(r"model\.lr</td>\s*<td[^>]*>1e-05</td>\s*<td[^>]*>0\.003<", Path("run/report.html").read_text())


def test_a_template_with_a_colon_stays_text(cli, online):
    assert "q: the cat a:" in cli("preview", *online, "--data.prompt_template=q: {prompt} a:")
    assert "q: the cat" in cli("preview", *online, "--data.prompt_template", "q: {prompt}")
    assert "s:note: be kind" in cli("preview", *online, "--data.system_prompt=note: be kind")


def test_predict_and_the_report_show_pass_at_k(cli, online):
    Path("first.py").write_text("def passes(completions):\n    return [n % 4 == 0 for n in range(len(completions))]")
    cli("fit", *online, "--model.reward=first.passes", "--model.eval_samples=4", "--data.validation=[so]")
    output = cli("predict", "--ckpt_path=run", "--prompts", "so", "so", "--candidates=4", "--best")
    assert "pass@1: 0.250, pass@2: 0.500, pass@4: 1.000" in output
    cli("report", "run")
    page = Path("run/report.html").read_text()
    assert "<th>val/pass@1</th><th>val/pass@4</th>" in page and "<figcaption>pass@4<" in page


@pytest.mark.parametrize(("algorithm", "column"), [("ILQL", "response"), ("RewardModel", "reward")])
def test_predict_with_what_python_saved(cli, algorithm, column):
    module = tiny.module(algorithm)
    tiny.fit(module, tiny.SCORED, callbacks=[lit_rl.callbacks.SafeCheckpoint()], default_root_dir="python")
    module.export("exported")
    given = rows.save("in.jsonl", [{"prompt": "so", "completion": " dog"}])
    expected = (
        module.generate(["so"], temperature=0) if algorithm == "ILQL" else module.score(["so"], [" dog"]).tolist()
    )
    for source in ("python", "exported"):
        cli("predict", f"--ckpt_path={source}", f"--input={given}", "--sampling.temperature=0", "--output=out.jsonl")
        assert [row[column] for row in read_rows(Path("out.jsonl"))] == expected


def test_preview_shows_tokens_and_counts_and_writes_nothing(cli, saved):
    data = [["a", "b", "c", "d"], ["x" * 30, "y"], ["e", " "]]
    flags = [f"--data.train={json.dumps(data)}", f"--data.validation={json.dumps(data[:1])}", "--data.max_length=10"]
    output = cli("preview", "--model=SFT", f"--model.policy={saved('gpt2')}", *flags)
    assert "a⟦b⟧c⟦d</s>⟧" in output and "(10 tokens, cut)\nxxxxxxxx⟦y</s>⟧" in output
    assert re.search(r"train +│ 2 +│ 5, 8, 10, 10 +│ 1 +│ 1: an empty output \(first at train row 3", output)
    assert re.search(r"validation +│ 1 .*│ 1 +│\n", output)
    assert not Path("runs").exists()


def test_preview_of_a_rollout(cli, online):
    flat = {"class_path": "Constant", "init_args": {"value": 0.25, "name": "[red]"}}
    output = cli("preview", *online, f"--model.reward={json.dumps([flat])}")
    assert "[red]" in output and output.count("0.250") == 56 + 8 and "7 of 7 groups have equal rewards" in output


def test_report_overlays_runs_in_progress_and_keeps_text_as_text(cli, online):
    cli("fit", *online)
    cli("fit", *online, "--trainer.default_root_dir=other", "--model.kl_coef=0.5")
    for name, begun in (("metrics.csv", "3,0.1"), ("samples.jsonl", '{"step": 3, "pro')):
        with open(f"other/{name}", "a") as file:
            file.write(begun)
    cli("report", "run", "other")
    page = Path("run/report.html").read_text()
    assert "&lt;script&gt;alert(1)&lt;/script&gt; [bold]x[/bold] \\x1b[31m" in page
    assert not re.search("<script|\x1b|https?:", page)
    titles = re.findall("<figcaption>(.*?)<", page)
    assert titles[:3] == ["Reward", "Reward against KL", "Reward part: vowels"] and "Entropy (nats per token)" in titles
    assert re.findall(r"<tr><td>([\w.]+)</td>", page.partition("Settings that differ")[2]) == ["model.kl_coef"]


def test_report_of_a_sweep_and_of_a_label_task(cli, tiny_hub):
    cli("fit", "--config=randomwalks_ilql", "--trainer.max_steps=1", "--trainer.num_sanity_val_steps=0")
    cli("fit", "--config=api_qlora", "--trainer.max_steps=1", f"--data.train={rows.save('api.jsonl', rows.API)}")
    cli("report", "runs/randomwalks_ilql", "runs/api_qlora", "--output=both.html")
    page = Path("both.html").read_text()
    assert "Reward by guidance" in page and "<th>Partially answerable</th>" in page


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.kl_cof=0.1", "kl_cof"),
        ("--model=PPPO", "PPPO"),
        ("--config=quikstart", "The recipes are"),
        ("--data.train=promts.jsonl", "There is no file promts.jsonl"),
        ("--data.columns.prompt=question", "question"),
        ("--data.validation.a=a.txt", "as one value"),
        ("--model.policy=nobody/nothing", "Cannot load the model"),
        ("--model.policy=distilbert/distilbert-base-uncased-finetuned-sst-2-english", "wrap it in `Classifier`"),
        ("--model.reward=null", "needs a `reward`"),
        ("--model.reward=mine.missing", "mine"),
        ("--model.reward=mine.broken", "broken raised KeyError"),
        ("--model.group_size=1", "group_size must be at least 2"),
        ("--model.sampling.temperature=0", "eval_sampling"),
        ("--model.sampling.max_new_tokens=600", "Lower max_new_tokens"),
        ("--model.quantize=nf4", "Add `lora`"),
        ("--trainer.accumulate_grad_batches=2", "batch_size=16"),
        ("--trainer.precision=bf16-true", "bf16-mixed"),
        ("--trainer.strategy=fsdp", "fsdp2"),
        ("--trainer.strategy=deepspeed", "fsdp2"),
        ("--trainer.accelerator=tpu", "accelerator"),
        ("--ckpt_path=nowhere", "does not exist"),
        ("--model.group_sise=4", "Did you mean --model.group_size?"),
        ("--model.num_generations=4", "Did you mean --model.group_size?"),
        ("--model.scheduler=cosin", "Choose one of 'cosine', 'linear'"),
        ("--model.reward=mine.py:broken", "as module.name"),
        ("--model.reward=mien.broken", "as module.name"),
        ("--model.policy=distilbert/distilgtp2", "There is no such folder in distilbert"),
        ("--model.lora.target_modules=[q_proj]", "linear layers are c_attn, c_proj, c_fc"),
        ("--trainer.val_check_interval=50", "--trainer.check_val_every_n_epoch null"),
        ("--trainer.callbacks+=LearningRateMonitor", "--trainer.logger true"),
    ],
)
def test_a_mistake_gets_a_short_message(cli, online, tiny_hub, flag, message):
    Path("mine.py").write_text("def broken(completions):\n    return {}['x']\n")
    rows.save("train.json", [{"prompt": "a"}])
    error = cli("fit", *online, flag, fails=True).partition("error: ")[2]
    assert message in error and len(error) < 700, error
    assert not Path("run/checkpoints/last.ckpt").exists()
