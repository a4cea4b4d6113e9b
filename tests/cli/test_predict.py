"""What `predict` writes is what the next stage trains on."""

import json
from pathlib import Path

import pytest

import lit_rl
from lit_rl import Observation, UsageError
from lit_rl.cli.output import write_output
from lit_rl.cli.training_rows import pairs, with_new_reply
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.reading.layouts import parse_row
from lit_rl.datamodules.reading.sources import read_source
from lit_rl.runs.folder import read_metrics, read_rows
from tests import rows
from tests.rollouts.games import agent, chat_model, chat_tokenizer, play
from tests.rollouts.test_tools import call, repeat, tagged
from tests.text.test_replies import OPENING

USER = {"role": "user", "content": "so"}
CHAT = [USER, {"role": "assistant", "content": "OLD"}]
LAYOUTS = [
    {"prompt": "so", "Completion": "OLD", "label": 0},
    {"prompt": [USER], "completion": CHAT[1:]},
    {"instruction": "so", "input": "a", "output": "OLD"},
    {"instruction": "so", "response": "OLD"},
    {"input": "so", "output": "OLD"},
    {"messages": CHAT},
    {"conversations": [{"from": "human", "value": "so"}, {"from": "gpt", "value": "OLD"}]},
    {"dialogue": ["so", "OLD"]},
    {"prompt": "so", "text": "so OLD"},
    {"prompt": "so", "chosen": "OLD", "rejected": "OLDER"},
    {"chosen": CHAT, "rejected": [USER, {"role": "assistant", "content": "OLDER"}]},
]


def read_back(name):
    return [parse_row(row, bare_prompts=False) for _, row in read_source(name, "train", "utf-8-sig", None)]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("row", LAYOUTS)
def test_the_new_reply_takes_the_place_of_the_old(row, name):
    prompt, reply = parse_row(row, bare_prompts=True).prompt, "- new\r\n"
    written = with_new_reply(row, {"prompt": prompt, "response": reply}, {}, table=name.endswith("csv"))
    write_output(Path(name), [written])
    (example,) = read_back(name)
    assert (example.prompt, example.reply, example.rejected, example.score) == (prompt, reply, None, None)
    assert all(value in written.values() for value in row.values())


@pytest.mark.parametrize(
    ("prompt", "replies", "settings"),
    [
        ([USER], [tagged(call(text="a")), "done"], {"tools": [repeat]}),
        ([USER], ["Hm.\n</think>\n\nYes"], {"tokenizer": chat_tokenizer(OPENING)}),
        ([USER, {"role": "assistant", "content": "Well"}], [", yes"], {}),
    ],
)
def test_sft_trains_the_tokens_that_were_sampled(prompt, replies, settings):
    rollout = play(replies, [prompt], **settings)
    write_output(Path("out.csv"), [with_new_reply({"prompt": prompt}, rollout.samples[0], {}, table=True)])
    (dialogue,) = agent(tokenizer=settings.get("tokenizer")).codec.dialogues(*read_back("out.csv"))
    assert [token for part in dialogue for token in part] == rollout.prompt_lists()[0] + rollout.completion_ids[
        0
    ].tolist()


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("prompt", ["so", [USER]])
def test_a_reply_that_was_cut_off_is_trained_without_a_stop_token(prompt, name):
    shared, table = {"prompt": prompt, "origin": "row 1", "columns": {}}, name.endswith("csv")
    cut = shared | {"response": "ab", "finished": False, "reward": 1}
    whole = shared | {"response": "cd", "finished": True, "reward": 0}

    def trained(algorithm, written):
        write_output(Path(name), written)
        tokenizer = chat_tokenizer()
        module = getattr(lit_rl, algorithm)(chat_model(tokenizer), tokenizer=tokenizer)
        data = TextDataModule(name)
        data.prepare_for(module, "fit")
        records = data.splits["train"][""].records
        texts = [tokenizer.decode(ids) for record in records for ids in record["completions"]]
        return [text.replace(tokenizer.decode(module.codec.stop_ids[:1]), "$") for text in texts]

    earlier = {"prompt": prompt, "completion": "OLD", "cut_off": True}  # as a round before this one wrote it
    assert trained("SFT", [with_new_reply(earlier, sample, {}, table) for sample in (cut, whole)]) == ["ab", "cd$"]
    assert trained("DPO", pairs([[cut, whole]], 0, table)) == ["ab", "cd$"]
    assert trained("DPO", pairs([[cut, whole | {"reward": 2}]], 0, table)) == ["cd$", "ab"]


def test_a_table_never_changes_a_pairs_text():
    def group(prompt):
        shared = {"prompt": prompt, "origin": "row 1", "columns": {}}
        return [[shared | {"response": "- a", "reward": 1}, shared | {"response": "b", "reward": 0}]]

    write_output(Path("out.csv"), pairs(group([USER]), 0, table=True))
    assert [(example.reply, example.rejected) for example in read_back("out.csv")] == [("- a", "b")]
    with pytest.raises(UsageError, match="End --output with .jsonl"):
        list(pairs(group("so"), 0, table=True))


def test_best_and_then_sft(cli, saved):
    model = f"--model.policy={saved('llama')}"
    given = rows.save("in.jsonl", [*LAYOUTS[:-3], *LAYOUTS[-2:]])
    Path("longest.py").write_text("def of(completions):\n    return [len(str(text)) for text in completions]")
    predict = "predict", "--model=RLOO", model, "--model.sampling.max_new_tokens=6", "--candidates=3", "--best"
    cli(*predict, f"--input={given}", "--model.reward=longest.of", "--output=best.jsonl")
    responses = [row["response"] for row in read_rows(Path("best.jsonl"))]
    assert [example.reply for example in read_back("best.jsonl")] == responses
    assert "OLD" not in responses and len(responses) == 10
    assert "Add that column" in cli(*predict, f"--input={given}", "--model.reward=FinalAnswer", fails=True)


def by_place(completions):
    """For four candidates of each of two prompts. 0.7 + 0.1 is a little less than 0.8."""
    return [0.7 + 0.1, None, 0.79, 2, -1, 0, 0.5, 0.5]


class Twice:
    def step(self, reply):
        return Observation("again")


@pytest.mark.parametrize("form", ["plain", "chat", "plain episode", "chat episode"])
def test_rejection_sampling_is_two_commands(cli, saved, form):
    model = f"--model.policy={saved('chat')}"
    given = [{"prompt": "so"}, {"prompt": "a"}] if "plain" in form else [{"messages": CHAT}, {"messages": [USER]}]
    predict = ["predict", "--model=RLOO", model, "--model.sampling={max_new_tokens: 3, min_new_tokens: 3}"]
    predict += [f"--input={rows.save('in.jsonl', given)}", f"--model.reward={__name__}.by_place", "--candidates=4"]
    predict += [f"--model.environment={__name__}.Twice", "--model.max_turns=2"] * ("episode" in form)
    assert "2 of 8 candidates reach 0.8, for 1 of 2 prompts" in cli(*predict, "--min_reward=0.8", "--output=kept.jsonl")
    kept = list(read_rows(Path("kept.jsonl")))
    assert [row["reward"] for row in kept] == pytest.approx([0.8, 2])
    assert all(row["cut_off"] for row in kept)

    naming = ["--data.columns.completion=response"] * (form == "plain")
    cli("fit", "--model=SFT", model, "--data.train=kept.jsonl", *naming, "--trainer.max_steps=1")
    assert read_metrics(Path("runs/sft/metrics.csv"))[0]["train/grad_norm"] > 0
    for row, example in zip(kept, [] if naming else read_back("kept.jsonl"), strict=not naming):
        replies = [turn["content"] if example.is_chat else turn for turn in example.turns[1::2]]
        assert replies == [turn["reply"] for turn in row.get("turns", [{"reply": row["response"]}])]
        assert len(replies) == 1 + ("episode" in form)


def test_min_reward_with_other_choices(cli, saved):
    bare = "predict", "--model=SFT", f"--model.policy={saved('gpt2')}", "--model.sampling.max_new_tokens=3"
    bare += "--prompts", "so", "a", "--candidates=4", "--output=out.jsonl"

    def written(*flags):
        cli(*bare, f"--model.reward={__name__}.by_place", *flags)
        return list(read_rows(Path("out.jsonl")))

    assert [row["reward"] for row in written("--min_reward=0")][3:] == [0, 0.5, 0.5]
    assert [row["reward"] for row in written("--min_reward=0.6", "--best")] == [2]
    assert [(row["chosen_reward"], row["rejected_reward"]) for row in written("--min_reward=1", "--pairs")] == [
        (2, 0.79)
    ]
    assert written("--min_reward=3") == []
    assert "--min_reward needs a reward" in cli(*bare, "--min_reward=0", fails=True)


def down_for_so(prompts):
    return [1 / (prompt != "so") for prompt in prompts]


def test_min_reward_keeps_nothing_of_a_group_that_a_reward_failed_on(cli, saved):
    failing = {"function": f"{__name__}.down_for_so", "per_group": True, "on_error": "skip"}
    rewards = json.dumps([{"class_path": "Reward", "init_args": failing}, "tests.tiny.vowels"])
    model = "--model=SFT", f"--model.policy={saved('gpt2')}", "--model.sampling.max_new_tokens=3"
    cli("predict", *model, f"--model.reward={rewards}", "--prompts", "so", "a", "--min_reward=0", "--output=out.jsonl")
    assert [row["prompt"] for row in read_rows(Path("out.jsonl"))] == ["a"]


def test_pairs_of_episodes_and_then_dpo(cli, saved):
    model, given = f"--model.policy={saved('chat')}", rows.save("in.jsonl", [{"prompt": [USER]}] * 4)
    game = "--model.environment=tests.rollouts.games.Ragged", "--model.max_turns=3", "--model.sampling.max_new_tokens=3"
    cli(
        "predict", "--model=RLOO", model, *game, f"--input={given}", "--candidates=4", "--pairs", "--output=pairs.jsonl"
    )
    assert max(len(side.completion) for example in read_back("pairs.jsonl") for side in example.sides()) == 5
    assert "rejected" in cli("preview", "--model=DPO", model, "--data.train=pairs.jsonl")
