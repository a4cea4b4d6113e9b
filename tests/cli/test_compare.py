import json
import math
import weakref
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers

from lit_rl import Observation
from lit_rl.cli.compare import Compare
from lit_rl.cli.responding import passes
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import Reward
from lit_rl.runs.folder import read_rows
from tests import rows, tiny
from tests.rewards.judges.server import serving, verdict

ROWS = [{"prompt": prompt, "size": "long" if len(prompt) > 5 else "short"} for prompt in tiny.PROMPTS]
TASK = ["--input=in.jsonl", "--model.reward=tests.tiny.vowels", "--model.sampling.max_new_tokens=6", "--candidates=2"]


@pytest.fixture
def compare(cli):
    rows.save("in.jsonl", ROWS)
    Path("other.txt").write_text("the cat sat\n\nso it goes\n")

    def run(*args):
        cli("compare", *args, "--output=out.json")
        return json.loads(Path("out.json").read_text())

    return run


def exported(folder, algorithm, source, data=None, **settings):
    module = tiny.module(algorithm, source=source, lr=0.01, **settings)
    tiny.fit(module, data)
    module.export(folder)
    return module


def changes(result):
    return {
        name: [entry[key] for key in ("difference", "low", "high")] for name, entry in result.items() if "low" in entry
    }


def test_a_run_against_its_start_agrees_with_predict_and_transformers(cli, compare, saved, monkeypatch):
    start, task = saved("gpt2"), ["--model=RLOO", *TASK[1:3], "--data.prompt_template=q: {prompt} a:"]
    training = "--data.train=in.jsonl", "--trainer.max_steps=1", "--model.lr=0.01", "--trainer.default_root_dir=run"
    cli("fit", *task, f"--model.policy={start}", *training)
    opened, open_side = [], Compare._open

    def watched(self, side):
        assert not any(policy() for policy in opened), "The first model is still in memory."
        module, data = open_side(self, side)
        assert module.reference is None
        opened.append(weakref.ref(module.policy))
        return module, data

    monkeypatch.setattr(Compare, "_open", watched)
    rest = "--input=in.jsonl", "--candidates=2"
    result = compare("run", *rest, "--by=size", "--perplexity=other.txt", "--min_reward=0.2")
    assert len(opened) == 2 and "The largest gains" in Path("out.html").read_text()

    for side, model, flags in [
        ("a", start, [*task, f"--model.policy={start}"]),
        ("b", "run/export", ["--ckpt_path=run"]),
    ]:
        cli("predict", *flags, *rest, "--output=each.jsonl")
        samples = list(read_rows(Path("each.jsonl")))
        scores = [sample["reward"] for sample in samples]
        best = list(map(max, scores[::2], scores[1::2]))
        assert result["reward"][side] == pytest.approx(fmean(scores))
        assert result["best@2"][side] == pytest.approx(fmean(best))
        assert result["pass@2"][side] == pytest.approx(fmean(score >= 0.2 for score in best))
        short = fmean(sample["reward"] for sample in samples if sample["size"] == "short")
        assert result["by"]["size"]["short"]["reward"][side] == pytest.approx(short)
        plain, encode = transformers.AutoModelForCausalLM.from_pretrained(model), tiny.tokenizer_for("gpt2").encode
        log_probs = torch.cat(
            [tiny.plain_log_probs(plain, [tiny.BOS], encode(x)) for x in ("the cat sat", "so it goes")]
        )
        assert result["perplexity"][side] == pytest.approx(math.exp(-log_probs.mean().item()), rel=1e-4)
    assert result["kl"]["a"] == 0 < result["kl"]["low"] and result["reward"]["difference"] != 0

    same = changes(compare("run/export", "run", *rest, "--perplexity=other.txt", "--min_reward=0.2"))
    assert same == {name: [0, 0, 0] for name in changes(result)}
    assert changes(compare(start, "run", *rest))["reward"] == changes(result)["reward"]


@pytest.mark.parametrize(("algorithm", "settings"), [("SFT", {"lora": {"r": 2}}), ("DPO", {}), ("ILQL", {})])
def test_the_start_of_an_export_is_the_model_that_it_was_trained_from(compare, saved, algorithm, settings):
    exported("tuned", algorithm, saved("llama"), **settings)
    result = compare("tuned", *TASK, "--sampling={temperature: 1, top_k: 0}")
    plain = tiny.module(
        "SFT", source=saved("llama"), reward=tiny.vowels, eval_sampling={"temperature": 1}, eval_samples=2
    )
    plain.seed = 0
    rewards = plain.source.for_evaluation(plain.as_prompts(tiny.PROMPTS)).rewards
    assert result["reward"]["a"] == pytest.approx(rewards.mean().item())
    assert ("kl" in result) == (algorithm != "ILQL")


SEEN = []


def spy(prompts):
    SEEN.append(prompts[0])
    return [0] * len(prompts)


def test_each_run_keeps_its_framing_and_a_plain_model_borrows_one(cli, compare, saved):
    exported("kind", "SFT", saved("gpt2"), TextDataModule(tiny.SCORED, system_prompt="be kind"))
    flags = f"--model.policy={saved('gpt2')}", "--data.system_prompt=be curt", "--trainer.max_steps=1"
    cli("fit", "--model=RLOO", *flags, TASK[2], f"--model.reward={__name__}.spy", "--data.train=in.jsonl")
    SEEN.clear()
    compare("runs/rloo", "kind", "--prompts", "so")
    compare(saved("llama"), "runs/rloo", "--prompts", "so")
    assert [prompt[0]["content"] for prompt in SEEN] == ["be kind", "be curt", "be curt", "be curt"]


def test_other_tokenizers_are_compared_without_kl(compare, saved):
    result = compare(saved("gpt2"), saved("chat"), *TASK, "--perplexity=other.txt")
    assert "kl" not in result and result["reward"]["low"] < result["reward"]["difference"] < result["reward"]["high"]
    assert "no KL" in result["about"]["notes"][0] and "per byte" in result["about"]["notes"][0]


class Twice:
    def step(self, reply):
        return Observation("again", reward=len(reply))


def test_a_model_from_sft_plays_the_same_episodes(compare, saved):
    exported("tuned", "SFT", saved("gpt2"))
    episodes = "--model=GRPO", f"--model.environment={__name__}.Twice", "--model.max_turns=2"
    result = compare("tuned", *episodes, "--input=in.jsonl", "--model.sampling={max_new_tokens: 3, min_new_tokens: 3}")
    assert result["length"]["a"] == result["length"]["b"] == 6 and result["kl"]["low"] > 0
    assert result["reward/environment"]["b"] == result["reward"]["b"] > 0


def test_a_judge_that_ranks_gives_a_win_rate_in_both_orders(compare, saved):
    with serving() as server:
        judge = {"model": "any", "rubric": "Longer is better.", "url": server.url}
        ranking = json.dumps({"class_path": "Judge", "init_args": judge | {"per_group": True}})
        models = saved("gpt2"), saved("chat"), "--input=in.jsonl", "--model.sampling.max_new_tokens=6"
        result = compare(*models, f"--model.reward={ranking}")
        assert "reward" not in result and result["verdict"]["decided_by"] == "win_rate"
        lengths = compare(*models, "--model.reward=tests.cli.test_compare.sizes")
        b, a = SEEN[-2:]
        assert lengths["reward"]["a"] == pytest.approx(fmean(a))
        wins = fmean((1 + (y > x) - (y < x)) / 2 for x, y in zip(a, b, strict=True))
        assert (result["win_rate"]["a"], result["win_rate"]["b"]) == pytest.approx((1 - wins, wins)) and wins != 0.5

        server.answer = lambda question: verdict({"reply_1": 1, "reply_2": 2})
        biased = compare(*models, *(f"--judge.{name}={value}" for name, value in judge.items()))
        assert biased["win_rate"]["b"] == 0.5 and "changed its verdict in 7" in biased["about"]["notes"][-1]
        assert "says little" in biased["about"]["notes"][-1] and "says little" not in result["about"]["notes"][-1]


def test_a_judge_is_not_shown_a_thought_that_the_prompt_opened(compare, saved):
    with serving() as server:
        judge = "--judge.model=any", "--judge.rubric=Longer is better.", f"--judge.url={server.url}"
        task = "--prompts", "so", "a", "--data.prompt_template={prompt}<think>", "--model.sampling.max_new_tokens=6"
        result = compare(saved("chat"), thinker(saved), *task, *judge)
    assert result["length"]["a"] > 1 and result["win_rate"]["b"] == 0.5 and not server.questions


def thinker(saved):
    other = transformers.AutoModelForCausalLM.from_pretrained(saved("chat"))
    other.get_input_embeddings().weight.data *= -5
    other.save_pretrained("other")
    transformers.AutoTokenizer.from_pretrained(saved("chat")).save_pretrained("other")
    return "other"


def falling(prompts, trainer_state):
    return [-trainer_state.global_step] * len(prompts)


def test_a_run_stands_for_its_best_step(cli, compare, saved):
    model = "--model=RLOO", f"--model.policy={saved('gpt2')}", f"--model.reward={__name__}.falling", TASK[2]
    data = "--data.train=in.jsonl", "--data.validation=in.jsonl", "--trainer.val_check_interval=1"
    cli("fit", *model, *data, "--trainer.max_steps=2", "--checkpoint.monitor=val/reward")
    assert compare("runs/rloo", "--prompts", "so")["about"]["b"] == "runs/rloo (step 1)"


def moody(prompts):
    """It charges both models alike, but gives B, which goes first, no verdict on the first row."""
    SEEN.append(None)
    return [None if len(SEEN) == 1 and not row else -5 for row in range(len(prompts))]


def first_is_best(prompts):
    return [len(SEEN) == 1] * len(prompts)


def test_a_missing_verdict_is_no_gain_and_a_missing_column_is_no_go(compare, saved):
    rows.save("in.jsonl", [{"prompt": prompt, "difference": "x"} for prompt in tiny.PROMPTS])
    rewards = f"--model.reward=[{__name__}.moody, {__name__}.first_is_best, FinalAnswer]"
    SEEN.clear()
    result = compare(saved("gpt2"), saved("gpt2"), *TASK[:3:2], rewards, "--by=difference")
    assert (result["reward"]["difference"], result["reward"]["count"]) == (1, len(tiny.PROMPTS) - 1)
    assert result["reward"]["change"] == "better" and not result["verdict"]["go"]
    assert result["verdict"]["reasons"][-1] == "reward/correct could not be measured."


def test_a_candidate_without_a_verdict_neither_passes_nor_fails():
    group = [{"reward": total, "rewards": {"own": own}} for total, own in [(1, 1), (0, 0), (0.5, None), (None, None)]]
    assert passes(group, {"own": Reward(tiny.vowels)}, 0.5) == [True, False, None, None]


def test_a_lone_reward_that_refuses_its_settings_says_only_that(cli, saved):
    settings = {"model": "any", "rubric": "Good.", "url": "http://localhost/v1", "key_variable": "sk-pasted-by-mistake"}
    judge = json.dumps({"class_path": "Judge", "init_args": settings})
    said = cli("fit", "--model=GRPO", f"--model.policy={saved('gpt2')}", f"--model.reward={judge}", fails=True)
    assert "error: key_variable is the name of" in said and "sk-pasted" not in said


def sizes(completions):
    SEEN.append([len(text) for text in completions])
    return SEEN[-1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Name one run, or two models"),
        (["gpt2"], "has no start"),
        (["./missing", "gpt2"], "Cannot load the tokenizer"),
        (["gpt2", "gpt2", "--by=topic"], "no column `topic`. They have: size"),
        (["gpt2", "gpt2", "--tolerance.rewrd=1"], "no measure 'rewrd'"),
        (["gpt2", "gpt2", "--perplexity=in.jsonl"], "a `text` column"),
        (["gpt2", "gpt2", "--output=out.csv"], "End --output with .json"),
    ],
)
def test_refusals_come_before_any_sampling(cli, compare, saved, monkeypatch, args, message):
    monkeypatch.setattr("lit_rl.cli.compare.respond", None)
    Path("gpt2").symlink_to(saved("gpt2"))
    assert message in cli("compare", *args, *TASK, fails=True)
