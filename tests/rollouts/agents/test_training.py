"""Training through the endpoint, against environments and a naive loop."""

import asyncio
import os
import threading
import time

import openai
import pytest
import torch

import lit_rl
from lit_rl import Observation, RewardError, Sampling, UsageError, user_code
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.models.splitting import one_sequence_per_row
from tests import tiny
from tests.engines.test_episodes import Scripted
from tests.rollouts import games
from tests.rollouts.agents.scripted import TOKENIZER, async_client, chat, client, play, said, user, whole_text

ROWS = [[user("one")], [user("the second")]]
SAMPLING = Sampling(5, temperature=0.7, stop=list(range(30, 50)))
STOPS = list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
pytestmark = pytest.mark.filterwarnings("ignore:Episodes whose agent")


def module(algorithm="GRPO", **settings):
    defaults = {"reward": None, "sampling": SAMPLING, "optimizer": tiny.sgd(), "group_size": 3}
    return games.agent(algorithm, TOKENIZER, layers=1, **defaults | settings)


class Game:
    def reset(self):
        self.replies = []

    def step(self, reply):
        self.replies.append(reply)
        over = len(self.replies) == 3 or len(reply) == 2
        return Observation("no" * len(reply), over * (sum(map(ord, "".join(self.replies))) % 7), over)


def game(endpoint, prompt):
    world, create = Game(), chat(endpoint)
    world.reset()
    while True:
        prompt.append(said(create(messages=prompt, temperature=0, top_p=0.1)))
        seen = world.step(prompt[-1]["content"])
        if seen.done:
            return seen.reward
        prompt.append(user(seen.text))


async def forgetful(endpoint, prompt):
    create = chat(endpoint, async_client)
    first = said(await create(messages=prompt))
    notes = said(await create(messages=[user("notes")]))
    last = said(await create(messages=[*prompt, first, user("more")], stop=STOPS))
    return sum(map(ord, notes["content"] + last["content"])) % 7


@pytest.mark.parametrize("algorithm", ["GRPO", "PPO"])
def test_a_game_gives_the_same_gradient_as_an_environment_and_as_an_agent(algorithm):
    start, modules = tiny.weights(module(algorithm)), []
    for world in ({"environment": Game}, {"agent": game}):
        torch.manual_seed(0)
        modules.append(module(algorithm, update_epochs=1, group_size=2, **world))
        history = tiny.fit(modules[-1], ROWS, steps=2, batch_size=2)
    assert history["sequences"] == [1, 1] and min(history["turns"]) > 1
    assert (tiny.weights(modules[0]) - start).abs().max() > 1e-3
    torch.testing.assert_close(*map(tiny.weights, modules), atol=1e-5, rtol=0)


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_a_divided_episode_matches_a_naive_loop_and_counts_once(micro_batch_size):
    calls = {}

    class Noting(lit_rl.RLOO):
        def sample(self, prompts, sampling, seeds, guide=None):
            done = super().sample(prompts, sampling, seeds, guide)
            for seed, (prompt, ids) in zip(seeds, tiny.unpadded(done), strict=True):
                text = TOKENIZER.convert_ids_to_tokens(ids)
                ends = [i + 1 for i, token in enumerate(text) if token in STOPS and tuple(seed[5:]) == (2,)]
                calls.setdefault(tuple(seed[3:5]), []).append((prompt, ids[: min(ends, default=None)]))
            return done

    trained = module(Noting, agent=forgetful, kl_coef=0, micro_batch_size=micro_batch_size)
    history = tiny.fit(trained, ROWS, batch_size=2)
    assert history["sequences"] == [2] and len(history.samples[0]) == 6

    model = games.chat_model(TOKENIZER, num_hidden_layers=1)
    rewards = torch.tensor([sample["reward"] for sample in history.samples[0]]).view(2, 3)
    advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 2).flatten()
    sums = [sum(tiny.plain_log_probs(model, *call, 0.7).sum() for call in calls[key]) for key in sorted(calls)]
    (-(advantages * torch.stack(sums)).mean()).backward()
    expected = torch.cat([(p - 0.1 * p.grad).detach().flatten() for p in model.parameters()])
    assert advantages.any()
    torch.testing.assert_close(tiny.weights(trained), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("REINFORCE", {"max_lag": 1}),
        ("PPO", {"kl_estimator": "k3", "updates_per_epoch": 2, "update_epochs": 1}),
        ("OnlineDPO", {"reward": lambda completions: [7 * i for i in range(len(completions))]}),  # It breaks any tie.
        ("Distill", {"teacher": tiny.model("gpt2", vocab_size=len(TOKENIZER))}),
    ],
)
def test_every_pass_reads_the_sequences_as_they_were_sampled(algorithm, settings):
    history = tiny.fit(module(algorithm, agent=forgetful, group_size=2, **settings), ROWS, steps=2, batch_size=1)
    assert history["sampler_gap"][0] < 1e-4 and history["divided"] == [1, 1]


def test_a_teachers_prompt_opens_every_sequence():
    teacher = tiny.model("gpt2", vocab_size=len(TOKENIZER))
    distill = module("Distill", agent=forgetful, teacher=teacher, teacher_prompt="Say {word}.", group_size=1)
    rollout = distill.rollout([{"prompt": row, "word": "so"} for row in ROWS])
    own, taught = (
        one_sequence_per_row(rows)
        for rows in (rollout, distill.teacher_prompt.before(rollout, distill.reference, distill.codec))
    )
    system = "<|im_start|>system\nSay so.<|im_end|>\n"
    assert list(map(whole_text, taught[0].split(1))) == [system + whole_text(row) for row in own[0].split(1)]
    assert len(own[0]) == 4 and own[1].equal(taught[1])


def test_an_engine_samples_for_an_agent():
    asked = []
    trained = module(agent=forgetful, engine=Scripted(asked.append), sampling=Sampling(1))
    assert tiny.fit(trained, ROWS, batch_size=1)["turns"] == [3]
    assert sum("notes" in TOKENIZER.decode(request.prompt) for request in asked) == 3


def test_an_agent_gets_its_columns_and_may_leave_the_score_to_a_reward():
    async def agent(endpoint, question, bonus=None):
        create = chat(endpoint, async_client)
        await asyncio.gather(*(create(messages=[user(question)]) for _ in range(2)))
        return bonus

    def length(completions):
        return [len(text) for text in completions]

    rows = [{"question": "a", "bonus": 0.5, "other": 1}, {"question": "b"}]
    samples = play(agent, "four", rows=rows, reward=length).samples
    assert [sample["rewards"] for sample in samples] == [{"length": 4, "agent": 0.5}, {"length": 4, "agent": None}]
    assert [(sample["reward"], sample["sequences"]) for sample in samples] == [(4.5, 2), (4, 2)]
    with pytest.raises(UsageError, match="The agent needs `question`"):
        play(agent, "four")
    with pytest.raises(RewardError, match="The agent returned '<key>'"):
        play(lambda endpoint: chat(endpoint)(messages=[user("hi")]) and endpoint.key, "ok")


def test_an_async_agent_may_use_a_plain_client():
    async def agent(endpoint):
        return len(said(chat(endpoint)(messages=[user("hi")]))["content"])

    assert play(agent, "four", rows=["a", "b"]).rewards.tolist() == [4, 4]


def test_an_async_agent_with_a_plain_client_may_outlast_the_time_out(monkeypatch):
    monkeypatch.setattr(user_code, "GRACE", 0)

    async def agent(endpoint):
        create = chat(endpoint)
        for _ in range(5):
            create(messages=[user("hi")])
            time.sleep(0.11)
        return 1

    assert play(agent, "ok", tool_timeout=0.4).rewards.tolist() == [1]


def test_an_agent_that_raises_hangs_or_never_calls_goes_unscored(monkeypatch):
    monkeypatch.setattr("lit_rl.rollouts.calls.WATCH", 0.05)
    released, keys = threading.Event(), []

    def agent(endpoint, prompt):
        keys.append(endpoint.key)
        if prompt != "silent":
            chat(endpoint)(messages=[user(prompt)])
        if prompt == "raises":
            raise ValueError(f"with {endpoint.key}")
        return released.wait(30) if prompt == "hangs" else 1

    rows = ["raises", "hangs", "silent", "works"]
    rollout = play(agent, "ok", rows=rows, tool_timeout=0.5, reward=lambda completions: [1] * len(completions))
    released.set()
    assert [sample["reward"] for sample in rollout.samples] == [None, None, None, 2]
    for sample, words in zip(rollout.samples, ["ValueError: with <key>", "hung", "no reply"], strict=False):
        assert words in sample["failure"]
    assert not any(key in str(rollout.samples) for key in keys)


def test_time_spent_waiting_for_the_sampler_is_not_the_agents():
    engine = Scripted(lambda request: time.sleep(0.8 * ("notes" in TOKENIZER.decode(request.prompt))))
    trained = module(agent=forgetful, engine=engine, sampling=Sampling(1), tool_timeout=0.5)
    assert tiny.fit(trained, ROWS, batch_size=1)["failed"] == [0]


def test_a_reply_that_its_client_gave_up_on_is_not_trained():
    given_up = threading.Event()

    def agent(endpoint):
        with pytest.raises(openai.APITimeoutError):
            client(endpoint).with_options(timeout=0.2, max_retries=0).chat.completions.create(
                model=endpoint.model, messages=[user("slow")]
            )
        chat(endpoint)(messages=[user("quick")])
        given_up.set()
        return len(said(chat(endpoint)(messages=[user("quick")]))["content"])

    engine = Scripted(lambda request: "slow" in TOKENIZER.decode(request.prompt) and given_up.wait(20))
    history = tiny.fit(module("REINFORCE", agent=agent, engine=engine, sampling=Sampling(1), group_size=1), ROWS, 1, 1)
    assert [turn["sent"] for turn in history.samples[0][0]["turns"]] == [[user("quick")]] * 2


@pytest.mark.parametrize("agent", [game, forgetful])
def test_a_rollout_that_is_interrupted_closes_its_endpoint(agent, monkeypatch):
    monkeypatch.setattr("lit_rl.rollouts.calls.WATCH", 0.05)

    class Interrupted(lit_rl.GRPO):
        def sample(self, *_):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        module(Interrupted, agent=agent).rollout(ROWS)
    assert "lit_rl endpoint" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("steps", [1, 9])
def test_if_most_agents_fail_the_run_saves_and_stops_with_a_traceback(steps, tmp_path):
    trained = module(agent=lambda endpoint: 1 / 0)
    with pytest.raises(UsageError, match=r"(?s)Traceback.*1 / 0.*ZeroDivisionError"):
        tiny.fit(trained, ROWS, steps, batch_size=1, callbacks=[SafeCheckpoint()], default_root_dir=tmp_path)
    assert list(tmp_path.rglob("*.ckpt"))
    with pytest.raises(RewardError, match="failed in 1 of 1"):
        trained.generate(["hi"])


def test_many_episodes_at_once_leave_nothing_behind():
    count, barrier = 512 if os.sysconf("SC_OPEN_MAX") > 2048 else 128, None

    async def agent(endpoint):
        nonlocal barrier
        barrier = barrier or asyncio.Barrier(count)
        await barrier.wait()
        await chat(endpoint, async_client)(messages=[user("hi")])
        return 1

    def held():
        return set(threading.enumerate()), len(os.listdir("/dev/fd"))

    play(forgetful, "ok", rows=ROWS[:1])  # It starts the event loop, which lasts.
    threads, files = held()
    assert play(agent, "ok", rows=["a"] * count, max_concurrent=count).rewards.sum() == count
    assert held()[0] <= threads and held()[1] <= files


def test_a_loaded_model_asks_for_its_agent_again(tmp_path):
    module(agent=game).export(tmp_path / "export")
    with pytest.warns(UserWarning, match="trained with the agent game"):
        alone = lit_rl.load(tmp_path / "export", reward=tiny.vowels)
    with pytest.raises(UsageError, match="agent=False"):
        alone.rollout(ROWS)
    assert "turns" not in lit_rl.load(tmp_path / "export", reward=tiny.vowels, agent=False).rollout(ROWS).samples[0]
    assert "user: " in lit_rl.load(tmp_path / "export", agent=forgetful).generate(ROWS)[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"agent": lambda: 1}, "first argument is the endpoint"),
        ({"agent": game, "environment": Game}, "its own tools"),
        ({"agent": game, "plain_calls": "threads"}, "do not apply"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(UsageError, match=cause):
        module(**settings)
