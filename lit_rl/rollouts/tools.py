"""Functions that a model may call, and how they are described to it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from transformers.utils import get_json_schema

from lit_rl.errors import UsageError, require
from lit_rl.text.arguments import fault_in, problem_with
from lit_rl.text.replies import ToolCall


class Tool:
    """A function with a ready JSON schema, as one entry in `tools`.

    Args:
        function: Gets a call's arguments as keywords. It may be async.
        schema: The tool's `name`, `description` and `parameters`, bare or as OpenAI wraps them. `input_schema` or
            `inputSchema` may stand for `parameters`.
    """

    def __init__(self, function: Callable[..., Any], schema: dict[str, Any]) -> None:
        require(callable(function), f"A Tool takes a function and then its schema, not {function!r:.200}.")
        try:
            inner = dict(json.loads(json.dumps(schema.get("function", schema), allow_nan=False)))
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError(f"A Tool's schema must be a dict that JSON can hold, not {schema!r:.200}.") from error
        name = inner.get("name")
        require(name and isinstance(name, str), f"Give the Tool's schema a `name` and `parameters`: {schema!r:.200}.")
        inner = {"parameters" if key in ("input_schema", "inputSchema") else key: part for key, part in inner.items()}
        inner.pop("type", None)  # The Responses API has it beside the name.
        parameters = inner.setdefault("parameters", {"type": "object", "properties": {}})
        self.function = function
        self.schema: dict[str, Any] = {"type": "function", "function": inner}
        fault = fault_in(self.schema) if isinstance(parameters, dict) else "they are not a dict"
        require(not fault, f"The parameters of the tool {name} are not a JSON schema: {fault}.")


class ToolSet(ABC):
    """Several tools as one entry in `tools`."""

    @abstractmethod
    def __iter__(self) -> Iterator[Tool]: ...


AnyTool = Tool | ToolSet | Callable[..., Any]


class Toolbox:
    """The only functions that can be called, with the JSON schemas that describe them to the model."""

    def __init__(self, given: Iterable[AnyTool] = ()) -> None:
        self.entries = [tool for entry in given for tool in (entry if isinstance(entry, ToolSet) else [entry])]
        self.functions: dict[str, Callable[..., Any]] = {}
        self.schemas: list[dict[str, Any]] = []
        for tool in self.entries:
            function, schema = (tool.function, tool.schema) if isinstance(tool, Tool) else (tool, _schema_of(tool))
            name = schema["function"]["name"]
            require(name not in self.functions, f"Two tools are named {name}. Rename one.")
            self.functions[name] = function
            self.schemas.append(schema)

    def __bool__(self) -> bool:
        return bool(self.functions)


def problem_with_call(call: ToolCall, schemas: list[dict[str, Any]]) -> str | None:
    """Why a call cannot be made, if so."""
    named = {schema["function"]["name"]: schema for schema in schemas}
    if not call.problem and call.name not in named:
        return f"There is no tool {call.name}. The tools are {', '.join(named)}."
    return call.problem or problem_with(named[call.name], call.arguments)


def _schema_of(function: Any) -> dict[str, Any]:
    name = getattr(function, "__name__", None)
    require(callable(function) and name, f"A tool must be a named function or method, not {function!r:.200}.")
    try:
        return get_json_schema(function)
    except Exception as error:
        raise UsageError(
            f"The tool {name} cannot be described to the model. Give each argument a type hint, and write a "
            f"docstring with an `Args:` section, or give its schema with lit_rl.Tool. ({error})"
        ) from error
