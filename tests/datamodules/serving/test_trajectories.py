"""Pairs whose sides are several turns each."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lit_rl import UsageError
from lit_rl.cli.output import write_output
from lit_rl.cli.preview import _show_record
from lit_rl.cli.training_rows import pairs
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.reading.layouts import parse_row
from lit_rl.models.splitting import one_sequence_per_row
from tests import tiny
from tests.rollouts.games import agent, play
from tests.rollouts.test_environments import Guess
from tests.rollouts.test_tools import call as spelt_call
from tests.rollouts.test_tools import repeat, tagged
from tests.text.test_chats import FORGETS, PLAIN, RESULT, call, marked, module, reply, sequences, tokenizer, user

EARLIER = [user("p"), reply("o"), user()]
GOOD, BAD = [call(), RESULT, reply("2")], [call("g"), RESULT, call("g"), RESULT, reply("no")]
PAIR = {"prompt": EARLIER, "chosen": GOOD, "rejected": BAD}
THOUGHTS = {"prompt": [user()], "chosen": [reply("<think>t</think>a"), user("r"), reply("b")], "rejected": "c"}


@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        {"messages": EARLIER, "chosen": GOOD, "rejected": BAD},
        {"chosen": EARLIER + GOOD, "rejected": EARLIER + BAD},
        {"prompt": EARLIER, "chosen": EARLIER + GOOD, "rejected": EARLIER + BAD},
    ],
)
def test_only_what_the_assistant_wrote_after_the_prompt_is_trained(row):
    prompt, result = "<user>p<end> <assistant>o<end> <user>q<end> <assistant>", " <tool>2<end> <assistant>"
    assert marked(row, PLAIN, "DPO") == [
        f"{prompt}[f(1)<end>]{result}[2<end>]",
        f"{prompt}[g(1)<end>]{result}[g(1)<end>]{result}[no<end>]",
    ]


def test_a_plain_prompt_stays_before_a_trajectory_with_a_users_turn():
    row = {"prompt": "q", "chosen": [reply(), user("r"), reply("b")], "rejected": "c"}
    assert [side.turns for side in parse_row(row, False).sides()] == [[user(), *row["chosen"]], [user(), reply("c")]]


def test_a_shared_first_call_does_not_move_the_rows_prompt():
    row = {"prompt": [user()], "chosen": GOOD, "rejected": [call(), RESULT, *BAD]}
    assert parse_row(row, bare_prompts=True).prompt == [user()]


def test_dialogues_may_be_made_into_chats():
    row = {"chosen": ["q", "a", "r", "b"], "rejected": ["q", "c", "s", "d"]}
    sides = parse_row(row, False).as_chat("be").sides()
    assert [side.completion for side in sides] == [
        [reply(), user("r"), reply("b")],
        [reply("c"), user("s"), reply("d")],
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"rejected": BAD[:-1]}, "must each end with a reply"),
        ({"chosen": [user(), *GOOD], "rejected": [user("other"), *BAD]}, "must answer the same prompt"),
        ({"chosen": GOOD, "rejected": BAD, "task": "q"}, "columns={'prompt': 'task'}"),
        ({"prompt": "q", "chosen": ["a", "b"], "rejected": ["c", "d"]}, "make a row of each pair"),
    ],
)
def test_a_pair_that_could_be_misread_is_refused(row, message):
    with pytest.raises(UsageError, match=message):
        parse_row(row, False)


def plain_sum(model, texts):
    """The summed log-prob of the replies, each after its own prompt."""
    ids = [[tokenizer().encode(text, add_special_tokens=False) for text in turn] for turn in texts]
    return sum(tiny.plain_log_probs(model, prompt, completion).sum() for prompt, completion in ids)


@pytest.mark.parametrize("chat", [PLAIN, FORGETS], ids=["one sequence", "several"])
def test_dpo_against_plain_transformers(chat):
    trained = module(chat, "DPO", optimizer=tiny.sgd(), beta=0.5, micro_batch_size=2)
    plain, start = copy.deepcopy(trained.policy.model), copy.deepcopy(trained.policy.model)
    tiny.fit(trained, [THOUGHTS, {"prompt": [user()], "chosen": "x", "rejected": "y"}], steps=2)

    empty, cue = "<think></think>" * (chat is FORGETS), "<user>q<end>\n<assistant>"
    first = "a" if chat is FORGETS else "<think>t</think>a"
    later = f"{cue}{first}<end>\n<user>r<end>\n<assistant>"
    good = [(cue, "<think>t</think>a<end>"), (later, f"{empty}b<end>")]
    both = [(good, [(cue, f"{empty}c<end>")]), ([(cue, f"{empty}x<end>")], [(cue, f"{empty}y<end>")])]
    optimizer = tiny.sgd()(plain.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        for sides in both:
            chosen, rejected = (plain_sum(plain, side) - plain_sum(start, side).detach() for side in sides)
            (-F.logsigmoid(0.5 * (chosen - rejected)) / 2).backward()
        optimizer.step()
    assert not torch.equal(tiny.weights(plain), tiny.weights(start))
    assert_close(tiny.weights(trained), tiny.weights(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_sequence_of_a_side_keeps_to_the_limit(side):
    row = THOUGHTS | {"prompt": [user("q" * 20)]}
    with pytest.warns(UserWarning, match="cut 1"):
        rows = sequences(row, module(FORGETS, "DPO"), max_length=40, truncation_side=side)
    apart, _ = one_sequence_per_row(rows)
    assert len(rows) == 2 and len(apart) == 3 and apart.sizes.max() == 40


def test_preview_names_the_side_of_each_sequence(capsys):
    trained, data = module(FORGETS, "DPO"), TextDataModule([THOUGHTS])
    data.prepare_for(trained, "fit")
    _show_record(data.splits["train"][""].records[0], trained.tokenizer)
    shown = capsys.readouterr().out
    assert (shown.count("chosen"), shown.count("rejected"), shown.count("<user>q")) == (2, 1, 3)


def test_a_reward_model_reads_each_whole_trajectory():
    scorer = tiny.module("RewardModel", "classifier", tokenizer=copy.deepcopy(tokenizer()))
    scorer.tokenizer.chat_template = PLAIN
    texts = sequences(PAIR, scorer)
    whole = [parse_row({"messages": EARLIER + side}, False).turns for side in (GOOD, BAD)]
    assert texts.prompt_lists() == [scorer.tokenizer.apply_chat_template(chat)["input_ids"] for chat in whole]


@pytest.mark.parametrize(
    ("name", "prompt", "better", "worse", "settings"),
    [
        ("a.csv", [user()], [tagged(spelt_call(text="a")), "done"], ["no", ""], {"tools": [repeat]}),
        ("a.jsonl", [user(), reply("We")], ["1", "3"], ["2", "2", "2"], {"environment": Guess}),
        ("a.jsonl", "go", ["1…", "3"], ["2…", "2…", "2"], {"environment": Guess}),
    ],
)
def test_dpo_trains_the_episodes_that_predict_pairs_up(name, prompt, better, worse, settings):
    played = [play(replies, [{"prompt": prompt, "secret": 3}], **settings) for replies in (better, worse)]
    group = [rollout.samples[0] | {"reward": -place} for place, rollout in enumerate(played)]
    write_output(Path(name), pairs([group], 0, table=name.endswith("csv")))
    trained, data = agent("DPO"), TextDataModule(name)
    data.prepare_for(trained, "fit")
    (record,) = data.splits["train"][""].records
    for rollout, ids, mask in zip(played, record["completions"], record["masks"], strict=True):
        assert record["ids"] + ids == rollout.prompt_lists()[0] + rollout.completion_ids[0].tolist()
        actions = rollout.mask[0].tolist()
        assert mask[-len(actions) :] == actions


def test_a_table_cannot_hold_a_pair_of_plain_dialogues():
    group = [play([x], [{"prompt": "go", "secret": 3}], environment=Guess).samples[0] for x in "23"]
    with pytest.raises(UsageError, match="End --output with .jsonl"):
        list(pairs([group], 0, table=True))


def test_episodes_that_open_differently_make_no_pair():
    shared = {"prompt": "q", "origin": "row 1", "columns": {}, "response": "a", "turns": [], "sequences": 2}
    group = [shared | {"messages": [user(text), reply()], "reward": len(text)} for text in ("a", "bb")]
    with pytest.warns(UserWarning, match="give no pair"):
        assert not list(pairs([group], 0, table=False))
