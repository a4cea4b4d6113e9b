"""Settings and chat templates with which episodes cannot work, refused before anything is trained."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

from lit_rl.errors import RewardError, UsageError, require, require_at_least, require_choice, require_positive
from lit_rl.rollouts.episode_rules import AGENT, Factory, PlainCalls, Rules
from lit_rl.rollouts.tools import AnyTool, Tool, Toolbox, ToolSet
from lit_rl.text.codec import Codec
from lit_rl.text.replies import read_reply
from lit_rl.types import Example, Sample

Environments = Factory | Mapping[str, Factory] | None
Agent = Callable[..., Any] | Literal[False] | None


def make_rules(
    environment: Environments,
    environment_factory: Environments,
    tools: Sequence[AnyTool] | AnyTool | None,
    tool_timeout: float | None,
    max_turns: int,
    max_episode_tokens: int | None,
    plain_calls: PlainCalls = "serial",
    max_concurrent: int | None = None,
    max_observation_tokens: int | None = None,
    agent: Agent = None,
) -> Rules:
    """The rules that an online algorithm's arguments come to."""
    require_at_least(1, max_turns=max_turns, max_episode_tokens=max_episode_tokens)
    require_at_least(1, max_concurrent=max_concurrent, max_observation_tokens=max_observation_tokens)
    require_choice("plain_calls", plain_calls, get_args(PlainCalls))
    require(plain_calls != "processes" or hasattr(os, "fork"), "This system cannot fork. Use another `plain_calls`.")
    require_positive(tool_timeout=tool_timeout)
    require(environment is None or environment_factory is None, "Give environment or environment_factory, not both.")
    tools = [tools] if isinstance(tools, Tool | ToolSet) or callable(tools) else tools
    factory = environment_factory if environment is None else environment
    declined = tuple(key for key, given in {"tools": tools, "environment": factory}.items() if given in ([], (), {}))
    declined += (AGENT,) * (agent is False)
    if agent:
        _check_agent(agent, alone=factory in (None, {}) and not tools)
        require(
            plain_calls == "serial" and max_observation_tokens is None,
            "An `agent` runs its own tools, so plain_calls and max_observation_tokens do not apply. Remove them.",
        )
    elif factory in (None, {}) and not tools:
        require(
            max_episode_tokens is None, "max_episode_tokens needs an `environment`, `tools` or an `agent`. Remove it."
        )
        return Rules(declined=declined)
    return Rules(
        factory,
        Toolbox(tools or ()),
        max_turns,
        max_episode_tokens,
        methods_are_tools=environment_factory is not None,
        declined=declined,
        timeout=tool_timeout,
        plain_calls=plain_calls,
        max_concurrent=max_concurrent,
        max_observation=max_observation_tokens,
        agent=agent or None,
    )


def _check_agent(agent: Any, alone: bool) -> None:
    require(alone, "An `agent` brings its own tools and its own world. Remove `tools` and `environment`.")
    try:
        inspect.signature(agent).bind_partial("endpoint")
    except (TypeError, ValueError):
        raise UsageError(
            f"`agent` must be a function whose first argument is the endpoint, as in `def solve(endpoint, prompt)`, "
            f"but is {agent!r:.200}."
        ) from None


def check_agent_worked(samples: Sequence[Sample]) -> None:
    """The scores of the few episodes that are left would pass for the model's."""
    played = [sample for sample in samples if "sequences" in sample]
    failures = [sample["failure"] for sample in played if "failure" in sample]
    if 2 * len(failures) > len(played):
        raise RewardError(f"The agent failed in {len(failures)} of {len(played)} episodes. The first: {failures[0]}")


def check_chat(codec: Codec, schemas: list[dict[str, Any]], steps: bool) -> None:
    """The template must be able to append each kind of observation, and its own tool calls must be readable."""
    columns, stop = {"tools": schemas} if schemas else {}, (codec.stop_ids or [0])[0]
    if steps:
        codec.observation_ids([{"role": "user", "content": "Go on."}], stop, columns)
    if not schemas:
        return
    name = schemas[0]["function"]["name"]
    codec.observation_ids([{"role": "tool", "name": name, "content": "7"}], stop, columns)
    question = [{"role": "user", "content": "Go on."}]
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    prompt, reply = codec.last_exchange(Example([*question, answer], columns=columns))
    calls = read_reply(codec.tokenizer, codec.decode(reply), reply, prompt, "", schemas).calls
    require(
        [(found.name, found.problem) for found in calls] == [(name, None)],
        f"This chat template writes a tool call as {codec.decode(reply)!r:.200}, which lit_rl cannot read. Set the "
        "tokenizer's `response_template`, as trl.chat_template_utils.add_response_schema does for many models, or "
        "use chat_template='chatml_tools'.",
    )
