"""Checks a tool call's arguments against the tool's JSON schema. jsonschema is imported only once there are tools.

The arguments are a policy's and the schema may be anyone's, so no check may fetch anything or take long. A `$ref` is
never followed out of its schema. A recursive schema or a pattern can take exponential time, so a check has an allowance
of both, and a value that uses it up is refused. `uniqueItems` and `unevaluatedProperties`, which the library checks
in ways that no allowance reaches, are left to the tool.
"""

import json
import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

Schema = dict[str, Any]  # a tool's, as chat templates take it: {"type": "function", "function": {...}}
KEYWORDS, KEYWORDS_PER_CHARACTER, PATTERN_SECONDS = 5_000, 20, 0.25  # the allowance of one check
# Without one of these, a tool takes only the arguments that it lists, as a Python function does.
OPENINGS = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}


def problem_with(tool: Schema, arguments: dict[str, Any]) -> str | None:
    """What to tell the model about its arguments, or None if they fit."""
    name, parameters = tool["function"]["name"], _parameters(tool)
    for key in parameters.get("required", ()):
        if key not in arguments:
            return f"{name} needs the argument {key}."
    if all(parameters.get(keyword, False) is False for keyword in OPENINGS):
        for key in arguments:
            if key not in parameters.get("properties", {}):
                return f"{name} has no argument {key}."
    try:
        error = _error_in(arguments, parameters)
    except Exception as failure:  # A value may be nested too deeply, and a `$ref` may lead elsewhere.
        return f"The arguments cannot be checked: {type(failure).__name__}."
    if error is None:
        return None
    if not error.absolute_path:
        return f"The arguments do not fit their schema: {error.message:.300}"
    key, *steps = error.absolute_path
    place = key + "".join(f"[{step!r}]" for step in steps)
    if error.validator == "type":
        return f"The argument {place} must be of type {error.validator_value}."
    return f"The argument {place} does not fit its schema: {error.message:.300}"


def from_text(tool: Schema | None, key: str, text: str) -> Any:
    """An argument that was written as bare text. Only the schema says whether 7 is a number or a string."""
    if tool is None or key not in _parameters(tool).get("properties", {}):
        return text
    error_in = partial(_error_in, parameters=_parameters(tool), key=key)
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        is_meant = not isinstance(value, str) and (error_in(value) is None or error_in(text) is not None)
    except Exception:  # It is no JSON, or `problem_with` will say what is wrong.
        return text
    return value if is_meant else text


def fault_in(tool: Schema) -> str | None:
    """What is wrong with a ready schema, with which every call would be refused."""
    import regex
    from jsonschema import FormatChecker, SchemaError

    formats = FormatChecker(())
    formats.checks("regex", regex.error)(lambda pattern: not isinstance(pattern, str) or bool(regex.compile(pattern)))
    try:
        _draft(_parameters(tool)).check_schema(_parameters(tool), format_checker=formats)
    except SchemaError as error:
        return f"{error.message:.300} at {error.json_path}"
    return None


def _parameters(tool: Schema) -> dict[str, Any]:
    return tool["function"].get("parameters") or {}


def _error_in(value: Any, parameters: dict[str, Any], key: str | None = None) -> Any:
    """The most telling error in all the arguments, or in the one named `key`."""
    from jsonschema.exceptions import best_match
    from referencing import Registry

    schema = _prepared(parameters)
    validator = _limited(_draft(parameters))(schema, registry=Registry())
    validator = validator if key is None else validator.evolve(schema=schema["properties"][key])
    _ALLOWANCE.set(_Allowance(KEYWORDS + KEYWORDS_PER_CHARACTER * len(repr(value)), PATTERN_SECONDS))
    return best_match(validator.iter_errors(value))


def _prepared(schema: Any) -> Any:
    """transformers marks an optional type as `nullable`, which JSON Schema does not know. At a `$schema`, the library
    would go back to its own validator, which has no allowance."""
    if isinstance(schema, list):
        return [_prepared(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: _prepared(part) for key, part in schema.items() if not (key == "$schema" and isinstance(part, str))}
    return {"if": {"type": "null"}, "else": inner} if schema.get("nullable") is True else inner


def _draft(parameters: dict[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators

    return validators.validator_for(parameters, default=Draft202012Validator)


@dataclass
class _Allowance:
    keywords: int
    seconds: float


_ALLOWANCE: ContextVar[_Allowance] = ContextVar("allowance")


def _counted(check: Callable[..., Any], *arguments: Any) -> Any:
    left = _ALLOWANCE.get()
    left.keywords -= 1
    if left.keywords < 0:
        raise TimeoutError
    return check(*arguments)


def _matches(pattern: str, text: str) -> bool:
    import regex  # Unlike `re`, it has a time-out.

    left, compiled, begun = _ALLOWANCE.get(), regex.compile(pattern), time.thread_time()
    found = compiled.search(text, timeout=max(left.seconds, 0))
    left.seconds -= time.thread_time() - begun
    return found is not None


@cache
def _limited(draft: Any) -> Any:
    """The draft's validator, within the allowance."""
    from jsonschema import ValidationError, validators

    def pattern(validator: Any, wanted: str, value: Any, schema: Any) -> Any:
        if isinstance(value, str) and not _matches(wanted, value):
            yield ValidationError(f"{value!r:.100} does not match {wanted!r}")

    def pattern_properties(validator: Any, parts: dict[str, Any], value: Any, schema: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            for wanted in (wanted for wanted in parts if _matches(wanted, key)):
                yield from validator.descend(value[key], parts[wanted], path=key)

    def additional_properties(validator: Any, rest: Any, value: Any, schema: Any) -> Any:
        keys, patterns = value if isinstance(value, dict) else (), schema.get("patternProperties", ())
        matched = {key: True for key in keys if any(_matches(wanted, key) for wanted in patterns)}
        known = {"properties": schema.get("properties", {}) | matched}
        return draft.VALIDATORS["additionalProperties"](validator, rest, value, known)

    own = {"pattern": pattern, "patternProperties": pattern_properties, "additionalProperties": additional_properties}
    unchecked = dict.fromkeys(("uniqueItems", "unevaluatedProperties"), lambda *_: None)
    checks = {keyword: partial(_counted, check) for keyword, check in (draft.VALIDATORS | own | unchecked).items()}
    # JSON Schema takes 3.0 for an integer, which a Python function does not, and Python's JSON has NaN.
    types = draft.TYPE_CHECKER.redefine_many(
        {
            "integer": lambda _, value: type(value) is int,
            "number": lambda _, value: type(value) is int or (type(value) is float and math.isfinite(value)),
        }
    )
    return validators.extend(draft, checks, type_checker=types)
