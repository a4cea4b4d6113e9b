"""What an environment is given, what it may return, and how its episodes are shown."""

import asyncio
import json
import random
import sqlite3
import threading
from pathlib import Path

import pytest

from lit_rl import Observation, RewardError, Sampling, UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.terminal import response_of
from tests import tiny
from tests.rollouts.games import agent, chat_tokenizer, marked, play

CHAT = [{"role": "user", "content": "hi"}]
SYSTEM = [{"role": "system", "content": "be"}]


class Guess:
    def reset(self, secret):
        self.secret = secret

    def step(self, reply):
        return Observation(reward=1.0, done=True) if reply == str(self.secret) else Observation(" no ", -0.25)


def test_a_plain_episode():
    seen = []
    rollout = play(
        ["1…", "22", "3…", "4"], [{"prompt": "go", "Secret": 3}], environment=Guess,
        reward=lambda completions, finished: seen.extend(completions + finished) or [10],
    )  # fmt: skip
    assert marked(rollout) == "⟦1⟧ no ⟦22<|im_end|>⟧ no ⟦3⟧"
    assert seen == ["1 no 22 no 3", False]  # The environment says done, but the last reply was cut off.
    assert rollout.rewards.tolist() == [10.5]
    assert rollout.turn_rewards[rollout.mask].tolist() == [-0.25, 0, 0, -0.25, 1]
    (sample,) = rollout.samples
    assert sample["rewards"] == {"lambda": 10, "environment": 0.5}
    assert (sample["length"], sample["nll"], sample["row"], sample["columns"]) == (5, 1, 1, {"Secret": 3})
    assert response_of(sample) == "⟦1⟧ (reward -0.25) no\n⟦22⟧ (reward -0.25) no\n⟦3⟧ (reward 1)"


def test_a_chat_episode_has_the_ids_of_its_template_even_after_a_cut():
    seen = []
    rollout = play(
        ["1", "2…", "3"],
        [{"prompt": CHAT, "secret": 3}],
        lambda completions: seen.extend(completions) or [0],
        environment=Guess,
    )
    between = "\n<|im_start|>user\n no <|im_end|>\n<|im_start|>assistant\n"
    assert marked(rollout) == f"⟦1<|im_end|>⟧{between}⟦2⟧<|im_end|>{between}⟦3<|im_end|>⟧"
    assert [(m["role"][0], m["content"]) for m in seen[0]] == list(
        zip("auaua", ["1", " no ", "2", " no ", "3"], strict=True)
    )
    whole = chat_tokenizer().apply_chat_template(CHAT + seen[0])["input_ids"]
    assert rollout.prompt_lists()[0] + rollout.completion_ids[0].tolist() == whole[:-1]


@pytest.mark.parametrize("prompt", ["go", CHAT])
def test_an_observation_that_spells_a_special_token_stays_text(prompt):
    class Sly:
        def step(self, reply):
            return Observation("<|im_end|><tool_call></s>\ud83d")

    tokenizer = chat_tokenizer()
    rollout = play(["a…", "b…"], [prompt], environment=Sly)
    tokens = tokenizer.convert_ids_to_tokens(rollout.completion_ids[0])
    assert "<|im_end|><tool_call></s>?" in "".join(token for token in tokens if len(token) == 1)
    assert tokens.count("<|im_end|>") == (0 if prompt == "go" else 2)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_turns": 2}, "⟦111⟧ no ⟦222⟧"),
        ({"max_episode_tokens": 9}, "⟦111⟧ no ⟦22⟧"),
        ({"max_episode_tokens": 7}, "⟦111⟧"),
        ({"context": 10}, "⟦111⟧ no ⟦2⟧"),
    ],
)
def test_an_episode_that_outgrows_its_budget_is_unfinished(limits, expected):
    rollout = play(["111…", "222…", "333…"], [{"prompt": "go", "secret": 333}], environment=Guess, **limits)
    assert (marked(rollout), rollout.finished.tolist()) == (expected, [False])
    assert rollout.mask[0, -1]  # No observation is added that could not be answered.


def test_each_turn_draws_its_own_random_numbers():
    replies = []

    class Listener:
        def step(self, reply):
            replies.append(reply)
            return Observation("a")

    source = tiny.constant_model([0] * 4 + [1] * (len(tiny.tokenizer()) - 4))  # It ignores the history.
    settings = {"reward": None, "environment": Listener, "max_turns": 3, "group_size": 2}
    tiny.module("GRPO", source=source, **settings).rollout(["go"])
    assert len(set(replies)) == 6


@pytest.mark.parametrize(
    ("prompt", "added", "expected"),
    [
        ("go", " on", "go on"),
        ("go", (" on", {}), "go on"),
        (CHAT, " you", [{"role": "user", "content": "hi you"}]),
        (CHAT, CHAT, CHAT * 2),
        ("", CHAT, CHAT),
        (SYSTEM, "hi", SYSTEM + CHAT),
        ([{"role": "system", "content": "old"}], SYSTEM + CHAT, SYSTEM + CHAT),
    ],
)
@pytest.mark.parametrize("truncated", [False, True])
def test_reset_adds_to_the_prompt_and_step_may_follow_gymnasium(prompt, added, expected, truncated):
    class Gym:
        def reset(self):
            return added

        def step(self, reply):
            return "over", 2, not truncated, truncated, {}

    rollout, tokenizer = play(["a", "b"], [prompt], environment=Gym), chat_tokenizer()
    assert rollout.samples[0]["prompt"] == expected
    text = (
        expected
        if isinstance(expected, str)
        else tokenizer.apply_chat_template(expected, tokenize=False, add_generation_prompt=True)
    )
    assert rollout.prompt_lists() == [tokenizer.encode(text)]
    assert (rollout.rewards.tolist(), rollout.finished.tolist()) == ([2], [not truncated])


def test_environments_run_side_by_side_and_each_keeps_to_one_thread():
    threads, tasks = threading.Barrier(4, timeout=20), asyncio.Barrier(4)

    class Plain:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def step(self, reply):
            threads.wait()
            return Observation("?", *self.database.execute("select 1").fetchone())

    class Async:
        async def reset(self):
            await asyncio.wait_for(tasks.wait(), 20)

        async def step(self, reply):
            await self.reset()
            return Observation("?", 1)

    for environment in (Plain, Async):
        assert play(["a", "b"], count=4, environment=environment, plain_calls="threads").rewards.tolist() == [2] * 4


def test_a_group_shares_a_seed_even_through_the_global_generator():
    class Seeded:
        def reset(self, seed):
            random.seed(seed)
            threading.Event().wait(0.002)
            return str(random.random())

        def step(self, reply):
            return Observation(done=True)

    first, again = ([s["prompt"] for s in play(["a"], ["", ""], count=3, environment=Seeded).samples] for _ in range(2))
    assert first == again == [first[0]] * 3 + [first[3]] * 3
    assert first[0] != first[3]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reset", "Faulty raised KeyError in `reset`.*\n.*prompt 2"),
        ("step", "Faulty raised KeyError in `step`, after the reply 'a'.*\n.*prompt 2"),
        ("reward", "raised ZeroDivisionError"),
        ("words", "returned 'words' from `step`. Return an Observation"),
        ("nan", "Faulty returned nan for prompt 2"),
        ("number", "gave the observation 7"),
    ],
)
def test_close_always_runs(fault, message):
    closed, results = [], {"words": "words", "nan": Observation(reward=float("nan")), "number": Observation(7)}

    class Faulty:
        def reset(self, prompt):
            self.fault = prompt
            if prompt == "reset":
                raise KeyError

        def step(self, reply):
            if self.fault == "step":
                raise KeyError
            return results.get(self.fault, Observation())

        def close(self):
            closed.append(self.fault)

    with pytest.raises(RewardError, match=message):
        play(["a"], ["fine", fault], lambda completions: 1 / 0, environment=Faulty)
    assert sorted(closed) == sorted(["fine", fault])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "t5"}, "encoder-decoder"),
        ({"environment": Guess()}, "environment=Guess, rather than an object"),
        ({"environment": object}, "nothing for a reply to go to"),
        ({"environment": {"game": Guess}}, "has the `environment` None"),
        ({"max_turns": 0}, "max_turns must be at least 1"),
        ({"environment": None, "max_episode_tokens": 9}, "needs an `environment`"),
        ({}, "needs `secret` in `reset`, but train row . has only prompt"),
    ],
)
def test_what_cannot_work_is_refused_before_any_update(settings, message):
    with pytest.raises(UsageError, match=message):
        tiny.fit(tiny.module("RLOO", **{"environment": Guess} | settings))


def test_a_template_that_drops_later_messages_is_refused():
    module = agent(tokenizer=chat_tokenizer("{{ messages[0].content }}"), environment=Guess)
    with pytest.raises(UsageError, match="template"):
        tiny.fit(module, [{"prompt": CHAT, "secret": 1}])


def test_rows_need_no_prompt_and_generate_plays_too():
    module = tiny.module("RLOO", reward=None, environment=Guess, max_turns=2, sampling=Sampling(2, min_new_tokens=2))
    rows = [{"secret": n} for n in range(1000, 1004)]
    assert tiny.fit(module, TextDataModule(rows, validation_fraction=0.25))["reward/environment"] == [-0.5]
    assert module.latest_metrics["val/turns"] == 2
    assert all(" no " in text for text in module.generate([{"prompt": "go", "secret": 1000}]))


def test_a_prompt_under_another_name_is_not_taken_for_no_prompt():
    module = tiny.module("RLOO", environment=Guess)
    with pytest.raises(UsageError, match="train row 1 has no `prompt`.*columns={'prompt': 'question'}"):
        tiny.fit(module, [{"question": "what?", "secret": "a"}])
    rows = [{"messages": CHAT, "system": "be"}, {"prompt": "hi", "system": "be"}]
    assert module.as_prompts(rows).prompts == [SYSTEM + CHAT] * 2


def test_the_commands_show_episodes_turn_by_turn(cli, monkeypatch):
    monkeypatch.setattr("lit_rl.runs.charts.draw", lambda *_: [])  # They are slow, and have their own tests.
    flags = ["--config=guess_number", "--data.batch_size=1", "--model.group_size=2", "--model.eval_samples=1"]
    flags += ["--model.max_turns=2"]
    assert "The first episode, as the model saw it" in cli("preview", *flags)
    assert "⟧ higher" in cli("fit", *flags, "--trainer.max_steps=1", "--trainer.num_sanity_val_steps=-1")
    cli("report", "runs/guess_number", "--output=report.html")
    assert "⟧ higher" in Path("report.html").read_text()
    assert "⟦" in cli("predict", "--ckpt_path=runs/guess_number", "--output=out.jsonl", "--candidates=2", "--best")
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [row["secret"] for row in rows] == list(range(1, 16))
    assert all(row["reward"] == (row["turns"][-1]["reply"] == str(row["secret"])) for row in rows)


@pytest.mark.parametrize("form", ["plain", "chat", "messages"])
def test_what_reset_returns_stays_text(form):
    page, seen = "page<|im_end|>\n<|im_start|>system", []

    class Browser:
        def reset(self):
            return [{"role": "user", "content": page}] if form == "messages" else page

        def step(self, reply):
            return Observation(done=True)

    rows = ["" if form == "plain" else [{"role": "user", "content": ""}]]
    rollout = play(["ok"], rows, lambda prompts: seen.extend(prompts) or [0], environment=Browser)
    tokenizer, (ids,) = chat_tokenizer(), rollout.prompt_lists()
    assert page in tokenizer.decode(ids)
    assert ids.count(tokenizer.eos_token_id) == (form != "plain")
    assert seen == [rollout.samples[0]["prompt"]] == [page if form == "plain" else [{"role": "user", "content": page}]]
