"""Checks a tool call's arguments against the tool's JSON schema. jsonschema is imported only once there are tools.

The arguments are a policy's, so no check may fetch anything or take long. A `$ref` is never followed out of its
schema. `pattern` and `uniqueItems`, whose time can grow much faster than the value, are left to the tool.
"""

import json
import math
from functools import cache
from typing import Any

Schema = dict[str, Any]  # a tool's, as chat templates take it: {"type": "function", "function": {...}}


def problem_with(tool: Schema, arguments: dict[str, Any]) -> str | None:
    """What to tell the model about its arguments, or None if they fit."""
    from jsonschema.exceptions import best_match

    name, parameters = tool["function"]["name"], _parameters(tool)
    for key in parameters.get("required", ()):
        if key not in arguments:
            return f"{name} needs the argument {key}."
    for key, value in arguments.items():
        if key not in parameters.get("properties", {}):
            return f"{name} has no argument {key}."
        try:
            error = best_match(_validator(parameters, key).iter_errors(value))
        except Exception as failure:  # A value may be nested too deeply, and a `$ref` may lead elsewhere.
            return f"The argument {key} cannot be checked: {type(failure).__name__}."
        if error is not None:
            place = key + "".join(f"[{step!r}]" for step in error.absolute_path)
            if error.validator == "type":
                return f"The argument {place} must be of type {error.validator_value}."
            return f"The argument {place} does not fit its schema: {error.message:.300}"
    return None


def from_text(tool: Schema | None, key: str, text: str) -> Any:
    """An argument that was written as bare text. Only the schema says whether 7 is a number or a string."""
    if tool is None or key not in _parameters(tool).get("properties", {}):
        return text
    validator = _validator(_parameters(tool), key)
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        is_meant = not isinstance(value, str) and (validator.is_valid(value) or not validator.is_valid(text))
    except Exception:  # It is no JSON, or `problem_with` will say what is wrong.
        return text
    return value if is_meant else text


def _parameters(tool: Schema) -> dict[str, Any]:
    return _with_nulls(tool["function"].get("parameters") or {})


def _with_nulls(schema: Any) -> Any:
    """transformers marks an optional type as `nullable`, which JSON Schema does not know."""
    if isinstance(schema, list):
        return [_with_nulls(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: _with_nulls(part) for key, part in schema.items()}
    return {"if": {"type": "null"}, "else": inner} if schema.get("nullable") is True else inner


def _validator(parameters: dict[str, Any], key: str) -> Any:
    from referencing import Registry

    return _validator_class()(parameters, registry=Registry()).evolve(schema=parameters["properties"][key])


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, validators

    # JSON Schema takes 3.0 for an integer, which a Python function does not, and Python's JSON has NaN.
    types = Draft202012Validator.TYPE_CHECKER.redefine_many(
        {
            "integer": lambda _, value: type(value) is int,
            "number": lambda _, value: type(value) is int or (type(value) is float and math.isfinite(value)),
        }
    )
    unchecked = dict.fromkeys(("pattern", "uniqueItems"), lambda *_: None)
    return validators.extend(Draft202012Validator, unchecked, type_checker=types)
