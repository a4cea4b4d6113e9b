"""One reading of a reply, for rewards, tools and environments alike."""

from typing import Literal

import pytest
from transformers.utils import get_json_schema

from lit_rl import Observation, Sampling
from lit_rl.rewards import FinalAnswer, Length, NgramOverlap, Pattern, Reward
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rollouts.prefixes import score_prefixes
from lit_rl.text.arguments import problem_with
from lit_rl.text.own_templates import CHATML_TOOLS
from lit_rl.text.replies import opens_thought, read_text
from tests.rollouts.games import agent, chat_tokenizer, play

OPENING = CHATML_TOOLS.replace("'<|im_start|>assistant\\n' if", "'<|im_start|>assistant\\n<think>\\n' if")
CALL = '<tool_call>{"name": "weigh", "arguments": {"grams": 2}}</tool_call>'
CHAT = [{"role": "user", "content": "6 times 2? Reason after\n<think> please"}]
THOUGHT = {"open": "<think>", "close": "</think>", "content": "text"}


def weigh(grams: int | list[int], unit: Literal["1", "g"] = "g", note: str | None = None) -> str:
    """Weighs.

    Args:
        grams: How much.
        unit: Of what.
        note: Anything.
    """
    return "heavy " * 60


def tokenizer_with(template, thought=None):
    """With a `response_template`, unless `thought` is None. If that is empty, the template knows of no thoughts."""
    tokenizer = chat_tokenizer(template)
    if thought is not None:
        calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
        fields = {"tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}}}
        fields |= {"content": {"close": "<|im_end|>", "content": "text"}} | ({"thinking": thought} if thought else {})
        tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    return tokenizer


@pytest.mark.parametrize("thought", [None, {}, THOUGHT])
def test_a_thought_that_the_template_opened_is_no_answer_and_makes_no_call(thought):
    settings = {"tokenizer": tokenizer_with(OPENING, thought), "rows": [{"prompt": CHAT, "answer": 12}]}
    settings["reward"] = [Reward(FinalAnswer(), weight=2), Pattern(r"^7\?</think>12$")]
    for tools in (None, [weigh]):
        assert play(["It may be 7, or 12, or…"], tools=tools, **settings).rewards.tolist() == [0]
        assert play(["7?</think>12"], tools=tools, **settings).rewards.tolist() == [3]
    for reply, counts in [
        (f"I could write {CALL} but first…", (0, 0)),
        (f"{CALL}?</think>{CALL}", (1, 0)),
        (f"</think>{CALL} and then…", (1, 0)),
        (f"</think>{CALL.removesuffix('</tool_call>')}…", (1, 1)),
    ]:
        (sample,) = play([reply], tools=[weigh], **settings).samples
        assert (sample["tool_calls"], sample["tool_errors"]) == counts, reply


def test_a_response_template_may_know_other_marks_of_a_thought():
    tokenizer = tokenizer_with(CHATML_TOOLS, THOUGHT | {"open": "[HM]", "close": "[SO]"})
    rows = [{"prompt": CHAT, "answer": 12}]
    scores = [
        play([reply], rows, FinalAnswer(), tokenizer).rewards.item() for reply in ("[HM]12…", "[HM]7[SO]12", "12")
    ]
    assert scores == [0, 1, 1]


@pytest.mark.parametrize(
    ("prompt", "start", "opened"),
    [
        ("Q: 6 times 2? A: <think>", None, True),
        ("Q: 6 times 2?\n<think>\nLet me see.", None, True),
        ("Reason in <think> tags. Q: 6 times 2? A:", None, False),
        ("Q: 1? <think>Hm.</think> 1. Q: 2?", None, False),
        ("User: <think> me\nAssistant:", "", False),
        ("Assistant: <think>\n\n</think>\n\n", "", False),
        ("Assistant: <think>\nWell, ", "Well, ", True),
        ("Assistant: <think>Well", "<think>Well", True),
        ("Assistant: <think>\nHm</think>So", "Hm</think>So", False),
    ],
)
def test_which_prompts_open_a_thought(prompt, start, opened):
    assert opens_thought(prompt, start, finished=False) == opened


@pytest.mark.parametrize(
    ("prompt", "scores"),
    [
        ("Start with the tag: <think>. What is 3*4?", [1, 0, 1, 0]),
        ("Format: <think> reasoning, then the answer.\n3*4=", [1, 0, 1, 0]),
        ("3*4= <think>\n", [0, 0, 1, 0]),
    ],
)
def test_the_reply_shows_whether_a_tag_inside_a_plain_prompt_opened_a_thought(prompt, scores):
    replies, rows = (" 12", " 12…", "7</think>12", "12</think>7"), [{"prompt": prompt, "answer": 12}]
    assert [play([reply], rows, FinalAnswer()).rewards.item() for reply in replies] == scores


def test_a_plain_prompt_opens_a_thought_for_prefixes_and_comparisons_too():
    rollout = play(["12 or 12</think>12 ok"], [{"prompt": "A: <think>", "answer": 12}], FinalAnswer())
    scores = score_prefixes(rollout, WeightedSum(FinalAnswer()), agent().codec, Sampling(), 9)
    assert scores[~scores.isnan()].tolist() == [0, 1]
    rows = [{"prompt": "<think>", "gold": "a b"}]
    assert [play([x], rows, NgramOverlap(against="gold")).rewards.item() for x in ("a b…", "c</think>a b")] == [0, 1]


def test_step_is_not_shown_a_thought_that_never_ended():
    seen = []

    class Listener:
        def step(self, reply):
            seen.append(reply)
            return Observation("go on")

    play(["12, or…", "7</think>12"], [CHAT], tokenizer=tokenizer_with(OPENING), environment=Listener)
    assert seen == ["", "7</think>12"]


def test_length_counts_only_what_the_model_wrote():
    rollout = play([CALL, "ok"], reward=Length(100, allow_shorter=True), tools=[weigh])
    assert rollout.mask.sum() < 100 < 400 < rollout.present.sum()
    assert rollout.rewards.tolist() == [0]


def test_a_call_may_spell_a_tag():
    reply = read_text(CALL.replace("2", '2, "note": "</think> <think>"'), schemas=[get_json_schema(weigh)])
    assert reply.calls[0].arguments == {"grams": 2, "note": "</think> <think>"}


def test_bare_text_gets_the_type_that_the_schema_asks_for():
    schema = get_json_schema(weigh)
    for note, expected in (("7", "7"), ("None", None), ('"a"', '"a"')):
        texts = {"grams": "[20, 35]", "unit": "1", "note": note}
        body = "".join(f"<parameter={key}>\n{text}\n</parameter>" for key, text in texts.items())
        (call,) = read_text(f"<tool_call><function=weigh>{body}</function></tool_call>", schemas=[schema]).calls
        assert call.arguments == {"grams": [20, 35], "unit": "1", "note": expected}
        assert problem_with(schema, call.arguments) is None


@pytest.mark.parametrize(
    "arguments", [{"grams": [1, "2"]}, {"grams": 2.0}, {"grams": True}, {"grams": None}, {"grams": 1, "unit": "kg"}]
)
def test_arguments_are_checked_all_the_way_down(arguments):
    assert f"The argument {list(arguments)[-1]}" in problem_with(get_json_schema(weigh), arguments)


def test_a_check_opens_nothing(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    properties = {"far": {"$ref": (tmp_path / "any.json").as_uri()}, "near": {"$ref": "#/$defs/word"}}
    parameters = {"properties": properties, "$defs": {"word": {"type": "string"}}}
    tool = {"function": {"name": "f", "parameters": parameters}}
    assert "cannot be checked" in problem_with(tool, {"far": 1})
    assert "must be of type string" in problem_with(tool, {"near": 1})
    assert problem_with(tool, {"near": "a"}) is None
