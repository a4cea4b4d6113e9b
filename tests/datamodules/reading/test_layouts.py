"""From a row to an `Example`."""

import copy
import json

import datasets
import pandas
import pytest

from lit_rl import Example, UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.reading.layouts import parse_row


def said(role, content="", **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def read(source, **options):
    return [example for _, example in TextDataModule(**options).examples("train", source)]


ASK, OWL, START = said("user", "cat"), said("assistant", "owl"), said("assistant", "My pick is the")
ADD = said("assistant", tool_calls=[call("add", {"a": 1})])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"role": "assistant", "tool_calls": [call("add", '{"a": 1}')]}, ADD),
        (said("assistant", None, tool_calls=[{"name": "add", "arguments": {"a": 1, "b": None}}], name=None), ADD),
        (said("assistant", None, function_call={"name": "add", "arguments": '{"a": 1}'}), ADD),
        ({"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'}, ADD),
        (
            said("assistant", tool_calls=[call("f", '{"a": null}') | {"id": "7"}, call("g", "")]),
            said("assistant", tool_calls=[call("f", {"a": None}) | {"id": "7"}, call("g", {})]),
        ),
        (said("assistant", [{"type": "text", "text": "o"}, {"type": "text", "text": "wl"}], tool_calls=[]), OWL),
        (OWL | {"thinking": "hm", "weight": 0}, OWL | {"thinking": "hm", "weight": 0}),
        (said("tool", {"sum": "é"}), said("tool", '{"sum": "é"}')),
        (ASK, ASK),
    ],
)
def test_messages_take_one_form(given, expected):
    row = {"messages": [OWL, ASK, given]}
    before = copy.deepcopy(row)
    assert read([row])[0].turns == [OWL, ASK, expected]
    assert row == before


def test_arrow_adds_no_arguments_or_schema_keys():
    rows = [
        {
            "messages": [ASK, said("assistant", tool_calls=[call("f", {key: 1})])],
            "tools": [{"name": "f", "parameters": {"properties": {key: {"type": "integer"}}}}],
            "chat_template_kwargs": {key: False},
        }
        for key in "ab"
    ]
    spelt = [{name: json.dumps(value) for name, value in row.items()} for row in rows]
    datasets.Dataset.from_list(rows).to_parquet("rows.parquet")
    table = pandas.read_parquet("rows.parquet")
    pandas.DataFrame(rows).to_csv("rows.csv")
    for source in (
        datasets.Dataset.from_list(rows),
        spelt,
        "rows.parquet",
        table,
        table.to_dict("records"),
        "rows.csv",
    ):
        for row, example in zip(rows, read(source), strict=True):
            assert json.dumps(example.columns | {"messages": example.turns}) == json.dumps(row)


def test_each_side_of_a_pair_keeps_its_own_call_and_reasoning():
    other = said("assistant", reasoning_content="hm", tool_calls=[call("sub", {"b": 2})])
    for row in (
        {"prompt": [ASK], "chosen": [ADD], "rejected": [other]},
        {"prompt": "cat", "chosen": [ASK, ADD], "rejected": [ASK, other], "messages": [ASK, ADD]},
        {"messages": [ASK, ADD], "chosen": ADD, "rejected": other},
    ):
        (example,) = read([row])
        assert (example.turns, example.rejected) == ([ASK, ADD], other)


@pytest.mark.parametrize(
    ("more", "reply", "rejected"),
    [({}, [], None), ({"completion": "owl"}, [OWL], None), ({"chosen": [OWL], "rejected": "dog"}, [OWL], "dog")],
)
def test_a_prompt_may_end_with_the_start_of_the_reply(more, reply, rejected):
    (example,) = read([{"prompt": [ASK, START]} | more])
    assert example == Example([ASK, *reply], None, rejected, more, reply_start="My pick is the")
    assert example.prompt == [ASK, START]


ALPACA = {"instruction": "name it", "input": "cat", "output": " owl"}
SYSTEM = said("system", "be brief")


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (ALPACA, {}, ["name it\n\ncat", " owl"]),
        (ALPACA, {"columns": {"prompt": "instruction", "completion": "output"}}, ["name it\n\ncat", " owl"]),
        (ALPACA | {"input": "", "history": [["a", "b"]]}, {}, ["a", "b", "name it", " owl"]),
        ({"conversations": [{"from": "human", "value": "cat"}, {"from": "gpt", "value": "owl"}]}, {}, [ASK, OWL]),
        ({"prompt": "cat", "completion": "owl", "System": "be brief"}, {"system_prompt": "no"}, [SYSTEM, ASK, OWL]),
        ({"messages": [ASK], "completion": "owl", "system": "be brief"}, {}, [SYSTEM, ASK, OWL]),
        ({"prompt": [SYSTEM, ASK], "completion": [ASK, OWL]}, {}, [SYSTEM, ASK, OWL]),
        ({"prompt": "cat", "messages": [OWL]}, {}, [ASK, OWL]),
        ({"messages": [OWL, ASK]}, {}, [OWL, ASK]),
        ({"prompt": "cat", "completion": '[{"role": "user"}]'}, {}, ["cat", '[{"role": "user"}]']),
    ],
)
def test_no_part_of_a_row_is_dropped(row, options, expected):
    assert read([row], **options)[0].turns == expected


@pytest.mark.parametrize(
    ("row", "turns", "rejected"),
    [
        ({"messages": [ASK], "chosen": "owl", "rejected": "the dog"}, [ASK, OWL], "the dog"),
        ({"prompt": json.dumps([ASK]), "chosen": json.dumps([OWL]), "rejected": "dog"}, [ASK, OWL], "dog"),
        ({"prompt": "", "messages": [ASK], "chosen": json.dumps(OWL), "rejected": "dog"}, [ASK, OWL], "dog"),
        ({"prompt": [ASK, START], "chosen": [ASK, OWL], "rejected": [ASK, ADD]}, [ASK, OWL], ADD),
        ({"id": "a1", "chosen": "it is an owl", "rejected": "it is a dog"}, ["it is", " an owl"], " a dog"),
    ],
)
def test_the_prompt_of_a_pair(row, turns, rejected):
    (example,) = read([row])
    assert (example.turns, example.rejected) == (turns, rejected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "cat", "chosen": "the owl", "rejected": "the dog"}, "columns={'prompt': 'question'}"),
        ({"frage": "cat", "chosen": "the owl", "rejected": "the dog"}, "columns={'prompt': 'frage'}"),
        ({"query": "cat", "chosen": [OWL], "rejected": [START]}, "columns={'prompt': 'query'}"),
        ({"messages": [said("user", [{"type": "audio", "audio": "a.wav"}])]}, "'audio', but only text"),
        ({"messages": [said("narrator", "cat")]}, "must have a `role`"),
        ({"messages": [{"role": "user", "parts": ["cat"]}]}, "its text in `content`"),
        ({"messages": [ASK, said("assistant", tool_calls=[call("f", "{a")])]}, "Turn 2.*not valid JSON"),
        ({"messages": [ASK, said("assistant", tool_calls=[call("f", '{"a": "\\ud83d"}')])]}, "half of a character"),
        ({"messages": [ASK], "tools": "hammer"}, "`tools` is not valid JSON"),
        ({"messages": [ASK, START], "chosen": "owl", "rejected": "dog"}, "neither `chosen` nor `rejected`"),
        ({"prompt": [ASK, ADD]}, "`tool_calls` cannot be continued"),
    ],
)
def test_a_row_that_could_be_misread_is_refused(row, message):
    with pytest.raises(UsageError, match=f"train row 1: .*{message}"):
        read([row])


def test_text_beside_a_prompt_must_start_with_it():
    assert parse_row({"prompt": "cat", "text": "cat owl"}, False).turns == ["", "cat owl"]
    with pytest.raises(UsageError, match="columns={'completion': 'text'}"):
        parse_row({"prompt": "cat", "text": " owl"}, False)


def test_rows_keep_the_text_by_which_released_checkpoints_know_them():
    assert repr(Example(["a"])) == "Example(turns=['a'], score=None, rejected=None, columns={}, model_prompt=None)"
    assert "'b'" in repr(Example([ASK], reply_start="b"))
