"""Functions that a model may call. Whatever goes wrong in a call is told to the model, and training goes on."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from lit_rl.errors import UsageError, require
from lit_rl.text.arguments import problem_with
from lit_rl.text.messages import Message
from lit_rl.text.replies import ToolCall
from lit_rl.user_code import Worker


class Toolbox:
    """The only functions that can be called, with the JSON schemas that describe them to the model."""

    def __init__(self, functions: Iterable[Callable[..., Any]] = (), timeout: float | None = None) -> None:
        self.timeout = timeout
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

    async def answer(self, call: ToolCall, worker: Worker) -> tuple[Message, str | None]:
        """The message that answers a call, and what went wrong if it failed."""
        problem = call.problem or self._problem_with(call)
        if problem is None:
            function = self.functions[call.name]
            try:
                content = as_text(await worker.call(partial(function, **call.arguments), self.timeout))
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
        if problem is not None:
            content = str({"error": problem})  # in TRL's form, which rewards written for it look for
        return {"role": "tool", "name": as_text(call.name), "content": content}, problem and as_text(problem)

    def _problem_with(self, call: ToolCall) -> str | None:
        if call.name not in self.functions:
            return f"There is no tool {call.name}. The tools are {', '.join(self.functions)}."
        return problem_with(self.schemas[list(self.functions).index(call.name)], call.arguments)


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
