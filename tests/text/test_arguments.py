"""Ready schemas, which use far more of JSON Schema than type hints do."""

import jsonschema
import pytest

from lit_rl.text.arguments import fault_in, from_text, problem_with

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
TREE = {"type": "object", "properties": {"size": {"type": "integer"}, "parts": {"items": {"$ref": "#/$defs/tree"}}}}
SLOW = "^(a|aa)+$"  # Its time is exponential in the length of a text that almost matches.


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        ({"properties": {"a": {"pattern": "^[a-z]+$"}}}, {"a": "file"}, {"a": "../file"}),
        ({"properties": {"a": {"oneOf": [{"pattern": "^x"}, {"pattern": "y$"}]}}}, {"a": "xz"}, {"a": "xy"}),
        ({"patternProperties": {"^n_": {"type": "integer"}}}, {"n_1": 1}, {"n_1": "1"}),
        ({"patternProperties": {"^n_": {}}, "additionalProperties": False}, {"n_1": 1}, {"m_1": 1}),
        ({"additionalProperties": {"type": "string"}}, {"any": "1"}, {"any": 1}),
        ({"$ref": "#/$defs/tree", "$defs": {"tree": TREE}}, {"parts": [{"size": 1}]}, {"parts": [{"size": "1"}]}),
        ({"properties": {"a": {}, "b": {}}, "dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        (DRAFT_7 | {"properties": {"a": {"items": [{"type": "string"}]}}}, {"a": ["1", 2]}, {"a": [1]}),
        ({"properties": {"a": {"items": {"type": "integer"}}}}, {"a": [1] * 6000}, {"a": [1, None]}),
    ],
)
def test_verdicts_are_those_of_the_library(parameters, good, bad):
    library = jsonschema.validators.validator_for(parameters)(parameters)
    assert library.is_valid(good)
    assert not library.is_valid(bad)
    assert fault_in(tool(parameters)) is None
    assert problem_with(tool(parameters), good) is None
    assert "cannot be checked" not in problem_with(tool(parameters), bad)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"properties": {"a": {"pattern": SLOW}}}, {"a": "a" * 99 + "b"}),
        ({"patternProperties": {SLOW: {}}}, {"a" * 99 + "b": 1}),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {"a" * 99 + "b": 1}),
        (DRAFT_7 | {"properties": {"a": {"$ref": "#"}, "b": {"pattern": SLOW}}}, {"a": {"b": "a" * 99 + "b"}}),
        ({"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}}}, nested(40)),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, {"a": 1}),
    ],
)
def test_a_check_that_would_never_end_refuses_the_call(parameters, arguments):
    assert "cannot be checked" in problem_with(tool(parameters), arguments)


@pytest.mark.timeout(20)
def test_bare_text_stays_text_if_its_check_would_never_end():
    text = f'["{"a" * 99}b"]'
    assert from_text(tool({"properties": {"a": {"items": {"pattern": SLOW}}}}), "a", text) == text


@pytest.mark.parametrize("part", [{"type": "str"}, {"pattern": "("}, {"required": "a"}])
def test_a_faulty_schema_is_found(part):
    assert "properties.a" in fault_in(tool({"properties": {"a": part}}))
