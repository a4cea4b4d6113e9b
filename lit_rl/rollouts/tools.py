"""Functions that a model may call, and how they are described to it."""

from collections.abc import Callable, Iterable
from typing import Any

from transformers.utils import get_json_schema

from lit_rl.errors import UsageError, require
from lit_rl.text.arguments import problem_with
from lit_rl.text.replies import ToolCall


class Toolbox:
    """The only functions that can be called, with the JSON schemas that describe them to the model."""

    def __init__(self, functions: Iterable[Callable[..., Any]] = ()) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        self.schemas: list[dict[str, Any]] = []
        for function in functions:
            schema = _schema_of(function)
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
            f"docstring with an `Args:` section. ({error})"
        ) from error


def as_text(result: Any) -> str:
    """Text that a tokenizer can read, which half of a surrogate pair is not. TRL's tools may return content parts."""
    if isinstance(result, list) and result and all(isinstance(x, dict) and x.get("type") == "text" for x in result):
        result = "".join(part["text"] for part in result)
    return str(result).encode(errors="replace").decode()
