"""Tools that come with their own JSON schema."""

import pytest

from lit_rl import Tool, UsageError
from tests.rollouts.games import agent, marked, play
from tests.rollouts.test_tools import call, repeat, tagged

PARAMETERS = {"type": "object", "properties": {"item-id": {"type": "string", "pattern": "^[a-z]+$"}}}
SCHEMA = {"name": "find", "description": "Finds.", "parameters": PARAMETERS}


def find(**arguments):
    return arguments["item-id"].upper()


async def find_later(**arguments):
    return find(**arguments)


class Shop:
    def count(self) -> int:
        """Counts."""
        return 5


@pytest.mark.parametrize(
    "schema",
    [
        SCHEMA,
        {"type": "function", "function": SCHEMA},
        {"type": "function", **SCHEMA},
        {"name": "find", "description": "Finds.", "input_schema": PARAMETERS},
        {"name": "find", "description": "Finds.", "inputSchema": PARAMETERS},
    ],
)
def test_each_layout_comes_to_what_templates_take(schema):
    assert agent(tools=Tool(find, schema)).source.rules.tools.schemas == [{"type": "function", "function": SCHEMA}]


@pytest.mark.parametrize("function", [find, find_later])
def test_it_is_checked_and_called_beside_other_tools(function):
    calls = [call("find", **{"item-id": "pear"}), call("find", **{"item-id": "../x"}), call(text="a"), call("count")]
    rollout = play(["".join(map(tagged, calls)), "done"], tools=[Tool(function, SCHEMA), repeat], environment=Shop)
    found, refused, repeated, counted = (
        part.partition("<|im_end|>")[0] for part in marked(rollout).split("tool\n")[1:]
    )
    assert (found, repeated, counted) == ("PEAR", "aa", "5")
    assert "does not match" in refused


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (PARAMETERS, "a `name`"),
        ("find.json", "must be a dict"),
        (SCHEMA | {"description": {1}}, "JSON can hold"),
        (SCHEMA | {"parameters": []}, "not a JSON schema"),
        (SCHEMA | {"parameters": {"type": "dict"}}, "not a JSON schema"),
    ],
)
def test_a_faulty_schema_is_refused(schema, message):
    with pytest.raises(UsageError, match=message):
        Tool(find, schema)
