"""Reading tool calls, making them, and TRL's kind of environment."""

import json
import threading
from pathlib import Path

import pytest

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules import CalculatorDataModule, TextDataModule, calculator, exact_answer
from lit_rl.text.own_templates import CHATML_TOOLS
from tests import tiny
from tests.rollouts.games import agent, chat_tokenizer, marked, play

RELEASE = threading.Event()


def repeat(text: str, times: int = 2) -> str:
    """Repeats.

    Args:
        text: What.
        times: How often.
    """
    if text == "raise":
        raise SystemExit("no")
    if text == "hang":
        RELEASE.wait(20)
    return text * times


async def later(text: str) -> str:
    """Answers.

    Args:
        text: What.
    """
    return text


def call(name="repeat", **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def messages(reply, **settings):
    """What a reward sees of an episode of this reply and "done", and the episode's sample."""
    seen = []
    rollout = play(
        [reply, "done"], reward=lambda completions: seen.extend(completions) or [0], tools=[repeat, later], **settings
    )
    return seen[0], rollout.samples[0]


@pytest.mark.parametrize(
    ("reply", "results"),
    [
        (tagged(call(text="7", times=3)), ["777"]),
        ("So. " + tagged(call(text="a")) + "\n" + tagged(call("later", text="b")), ["aa", "b"]),
        (tagged(f"[{call(text='a')}, {call(text='b')}]"), ["aa", "bb"]),
        ('{"name": "repeat", "parameters": {"text": "a"}}', ["aa"]),
        ('<|python_tag|>{"type": "function", "name": "repeat", "parameters": {"text": "a"}}', ["aa"]),
        (
            tagged(
                "<function=repeat>\n<parameter=text>\n7\n</parameter>\n<parameter=times>\n3\n</parameter>\n</function>"
            ),
            ["777"],
        ),
        (f"<think>{tagged(call(text='a'))}</think>{tagged(call(text='b'))}", ["bb"]),
        (f"<think>{tagged(call(text='a'))}…", []),
        ('{"name": "Ann", "age": 7}', []),
    ],
)
def test_call_formats(reply, results):
    seen, sample = messages(reply)
    assert [message["content"] for message in seen if message["role"] == "tool"] == results
    assert (sample["tool_calls"], sample["tool_errors"]) == (len(results), 0)
    assert len(seen[0].get("tool_calls", ())) == len(results)
    assert sample["finished"] == (not reply.endswith("…"))


def test_an_episode_with_a_tool_is_the_chat_that_the_template_writes():
    reply = tagged(call(text="a"))
    seen, _ = messages(reply)
    function = {"name": "repeat", "arguments": {"text": "a"}}
    assert seen == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "name": "repeat", "content": "aa"},
        {"role": "assistant", "content": "done"},
    ]
    rollout = play([reply, "done"], tools=[repeat])
    whole = chat_tokenizer().apply_chat_template([{"role": "user", "content": "hi"}, *seen], tools=[repeat])
    assert rollout.prompt_lists()[0] + rollout.completion_ids[0].tolist() == whole["input_ids"][:-1]
    assert marked(rollout).startswith(f"⟦{reply}<|im_end|>⟧\n<|im_start|>tool\naa<|im_end|>")


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (tagged("{'name': 'repeat'"), "cannot be read"),
        (tagged("[]"), "cannot be read"),
        (tagged('{"name": "repeat", "arguments": 7}'), "not an object"),
        (tagged("open('made', 'w')"), "cannot be read"),
        ("<tool_call>" + call(text="a") + "…", "no </tool_call>"),
        (tagged(call("open", file="made", mode="w")), "no tool open. The tools are repeat, later"),
        (tagged(call()), "needs the argument text"),
        (tagged(call(text="a", self=1)), "no argument self"),
        (tagged(call(text=7)), "text must be of type string"),
        (tagged(call(text="raise")), "SystemExit"),
        (tagged(call(text="hang")), "no result within 0.5 seconds"),
    ],
)
def test_a_bad_call_becomes_an_observation_and_is_counted(reply, error):
    RELEASE.clear()
    (_, observation, last), sample = messages(reply, tool_timeout=0.5 if "hang" in reply else None)
    RELEASE.set()
    assert error in observation["content"]
    assert error in sample["tool_error"]
    assert (last["content"], sample["tool_calls"], sample["tool_errors"]) == ("done", 1, 1)
    assert not Path("made").exists()


def test_the_tokenizers_own_parser_comes_first():
    tokenizer = chat_tokenizer(CHATML_TOOLS.replace("<tool_call>", "[CALL]").replace("</tool_call>", "[END]"))
    with pytest.raises(UsageError, match=r"writes a tool call as '\[CALL\].*response_template"):
        agent(tokenizer=tokenizer, tools=[repeat])
    calls = {"open": "[CALL]", "close": "[END]", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    assert messages(f"[CALL]{call(text='a')}[END]", tokenizer=tokenizer)[0][1]["content"] == "aa"
    assert messages("[CALL]{[END]", tokenizer=tokenizer)[1]["tool_errors"] == 1


class Counter:
    """Written as TRL asks."""

    def reset(self, **kwargs):
        self.count, self.target = 0, kwargs["target"]
        return f" Count to {self.target}."

    def step(self, by: int) -> int:
        """Counts.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return float(self.count == self.target)


def test_an_environment_and_a_reward_written_for_trl():
    def counted(environments, **kwargs):
        return [environment.count / 10 for environment in environments]

    rows = [{"prompt": [{"role": "user", "content": "Go."}], "target": target} for target in (3, 4)]
    rollout = play([tagged(call("step", by=3)), "done"], rows, counted, environment_factory=Counter)
    assert rollout.rewards.tolist() == pytest.approx([1.3, 0.3])
    prompt = chat_tokenizer().decode(rollout.prompt_lists()[0])
    assert '"name":"step"' in prompt
    assert "Go. Count to 3." in prompt
    assert "get_reward" not in prompt
    history = tiny.fit(agent(reward=counted, environment_factory=Counter, group_size=2), rows)
    assert history["reward/counted"] == history["tool_calls"] == history["tool_errors"] == [0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [lambda x: x]}, "type hint"),
        ({"tools": [repeat, repeat]}, "Two tools are named repeat"),
        ({"tools": [repeat], "tokenizer": chat_tokenizer(None)}, "no chat template"),
        ({"tools": [repeat], "tokenizer": chat_tokenizer(tiny.CHAT)}, "chatml_tools"),
    ],
)
def test_tools_that_cannot_work_are_refused_at_once(settings, message):
    with pytest.raises(UsageError, match=message):
        agent(**settings)


def test_plain_prompts_become_chats_that_list_the_tools():
    module = agent(tools=repeat, group_size=2)
    history = tiny.fit(module, TextDataModule(["hi"]))
    assert history.samples[0][0]["prompt"] == [{"role": "user", "content": "hi"}]
    assert history["sampler_gap"][0] < 1e-5
    module.export("export")
    with pytest.warns(UserWarning, match="trained with the tools repeat"):
        assert lit_rl.load("export").as_prompts(["hi"]).prompts == [[{"role": "user", "content": "hi"}]]


def test_a_model_that_lacks_its_tools_is_not_scored_unless_that_is_meant():
    agent(tools=repeat).export("export")
    with pytest.warns(UserWarning, match="only writes single replies"):
        module = lit_rl.load("export", reward=lambda completions: [1] * len(completions))
    with pytest.raises(UsageError, match=r"trained with the tools repeat.*tools=\[\]"):
        module.rollout(["hi"])
    assert module.saved_state()["tools"][0]["function"]["name"] == "repeat"
    module = lit_rl.load("export", reward=lambda completions: [1] * len(completions), tools=[])
    assert module.rollout(["hi"]).rewards.unique().tolist() == [1]


def test_the_calculator_task():
    assert [calculator(x) for x in ("4821 * 377", "1200/16", "7 / 2", "3-5")] == ["1817517", "75", "3.5", "-2"]
    with pytest.raises(ValueError, match="two whole numbers"):
        calculator("__import__('os')")
    assert exact_answer(["It is 12.", "12 or 13", "112", "12.5"], [12] * 4) == [1, 0, 0, 0]
    sources = CalculatorDataModule().sources
    questions = [{row["prompt"][0]["content"] for row in sources[name]} for name in ("train", "validation", "test")]
    assert len(set().union(*questions)) == sum(map(len, questions))
