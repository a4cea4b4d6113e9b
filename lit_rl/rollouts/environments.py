"""What a reply goes to: a user's environment, tools, or both. Text comes in, and text or pictures go out."""

import asyncio
import copy
import errno
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lit_rl.errors import RewardError, UsageError, require
from lit_rl.rewards.calling import checked_score
from lit_rl.rollouts.calls import Caller, Lost
from lit_rl.rollouts.contents import BadImage, Content, as_text
from lit_rl.rollouts.episode_rules import Rules
from lit_rl.rollouts.handing import for_environment
from lit_rl.rollouts.observations import Observation, Outcome
from lit_rl.rollouts.stage import TOOL, Stock
from lit_rl.rollouts.tools import problem_with_call
from lit_rl.text.media import pictures_in
from lit_rl.text.messages import Message
from lit_rl.text.replies import ParsedReply, ToolCall
from lit_rl.types import Prompt
from lit_rl.user_code import spelt_for

LONGEST_ERROR = 2000  # characters that are logged


class World:
    """One episode's environment and tools. Its `caller` decides where they run."""

    def __init__(self, rules: Rules, origin: str, caller: Caller) -> None:
        self.rules, self.origin, self.caller = rules, origin, caller
        self.stock = Stock(schemas=rules.tools.schemas)
        self._closing: asyncio.Future[None] | None = None

    async def open(self, prompt: Prompt, columns: dict[str, Any], seed: int) -> Content | list[Message] | None:
        """Make and reset the environment, and return what it adds to the prompt."""
        if not self.rules.factories:
            return None
        kind = self._kind(columns)
        with self._blamed("while it was made"):
            await self.caller.call("make", kind)
        self.stock = await self.caller.take_stock()
        require(
            self.stock.steps or self.stock.schemas or "get_reward" in self.stock.methods,
            f"{self._name} has nothing for a reply to go to. Write a `step(reply)` that returns an Observation.",
        )
        if "reset" not in self.stock.methods:
            return None
        arguments = self._for_reset(prompt, columns, seed)
        with self._blamed("in `reset`"):
            added = await self.caller.call("reset", **arguments)
        if _has_pictures(added):
            return added
        if isinstance(added, list) and all(isinstance(part, dict) and "role" not in part for part in added):
            return as_text(added) if added else None
        return self._observed(added, is_chat=not isinstance(added, str)) if added is not None else None

    async def react(self, parsed: ParsedReply, stopped: bool, is_chat: bool) -> Outcome:
        """Calls are answered by the tools. Any other reply goes to `step`, or without one ends the episode."""
        if parsed.calls:
            return await self._answer(parsed.calls)
        reply = parsed.said  # `step` could not tell a thought that was cut off from an answer.
        if not self.stock.steps:
            return Outcome(over=True, finished=stopped)
        try:
            with self._blamed(f"in `step`, after the reply {reply[:200]!r}", but=Lost):
                result = await self.caller.call("step", reply)
        except Lost as error:
            return Outcome(over=True, failure=f"{self._name} failed in `step`. {error}")
        if isinstance(result, Observation):
            text, reward, ended, cut_short = result.text, result.reward, result.done, False
        elif isinstance(result, tuple) and len(result) == 5:
            text, reward, ended, cut_short, _ = result
        else:
            raise RewardError(
                f"{self._name} returned {result!r:.200} from `step`. Return an Observation, or Gymnasium's "
                "(observation, reward, terminated, truncated, info)."
            )
        earned = checked_score(reward, self._name, self.origin, reply)
        finished = bool(ended and stopped and not cut_short)
        return Outcome(self._observed(text, is_chat), earned, bool(ended or cut_short), finished)

    async def final_reward(self, last_reply: str, last: Outcome) -> float | None:
        """What `get_reward` gives, in an environment that has one. If that is lost, `last` is marked as failed."""
        if "get_reward" not in self.stock.methods or last.failure:
            return None
        try:
            with self._blamed("in `get_reward`", but=Lost):
                reward = await self.caller.call("get_reward")
        except Lost as error:
            last.failure = f"{self._name} failed in `get_reward`. {error}"
            return None
        return checked_score(reward, self._name, self.origin, last_reply)

    def close(self) -> asyncio.Future[None]:
        """Begin to close, unless that has begun. The future ends when it is done."""
        if self._closing is None and self.caller.must_close:
            self._closing = asyncio.ensure_future(self._close())
        elif self._closing is None:
            self.caller.release()
            self._closing = asyncio.get_running_loop().create_future()
            self._closing.set_result(None)
        return self._closing

    async def _close(self) -> None:
        try:
            await self.caller.call("close")
        except Exception as error:  # The episode is whole, and an earlier error would be the one to see.
            warnings.warn(f"{self._name} raised {type(error).__name__} in `close`: {error}", stacklevel=1)
        finally:
            self.caller.release()

    def unread_text(self, columns: dict[str, Any]) -> list[str]:
        """The columns with text that `reset` does not ask for by name."""
        asked = [name.lower() for name in self.stock.reset_takes[0]]
        texts = (name for name, value in columns.items() if isinstance(value, str | list) and value)
        return [name for name in texts if name.lower() not in (*asked, "environment", "system", "tools")]

    async def _answer(self, calls: list[ToolCall]) -> Outcome:
        """Whatever goes wrong in a call is told to the model, unless it may have broken the environment."""
        messages: list[Message] = []
        outcome = Outcome(messages)
        for call in calls:
            content: Content = ""
            problem = outcome.failure or problem_with_call(call, self.stock.schemas)
            try:
                content = "" if problem else await self.caller.call(TOOL + call.name, **call.arguments)
            except Lost as error:
                problem = str(error)
                if self.rules.factories:
                    outcome.over, outcome.failure = True, f"The tool {call.name} failed. {error}"
            except BadImage as error:  # The model may have drawn it, so the run goes on. It is no answer, though.
                problem, outcome.over = str(error), True
                outcome.failure = f"The tool {call.name} returned a bad image for {self.origin}. {error}"
                self.rules.warn_once(BadImage.__name__, f"{outcome.failure} Such episodes go unscored, as `failed`.")
            except RewardError:  # as from an MCP server that is gone
                raise
            except Exception as error:
                if _is_out_of_files(error):  # That is no answer to this call, and must not be trained on.
                    raise RewardError(f"The tool {call.name} raised {error!r}.{_mend(error)}") from error
                problem = f"{type(error).__name__}: {error}"
            if problem:
                content = str({"error": problem})  # in TRL's form, which rewards written for it look for
                outcome.tool_errors.append(as_text(problem[:LONGEST_ERROR]))
            messages.append({"role": "tool", "name": as_text(call.name), "content": content})
        return outcome

    def _kind(self, columns: dict[str, Any]) -> str | None:
        """Which of several environments a row names."""
        given = self.rules.environment
        if not isinstance(given, Mapping):
            return None
        name = columns.get("environment")
        require(
            name in given,
            f"{self.origin} has the `environment` {name!r}. Give each row one of {', '.join(map(repr, given))}.",
        )
        return str(name)

    def _for_reset(self, prompt: Prompt, columns: dict[str, Any], seed: int) -> dict[str, Any]:
        named, offered = self.stock.reset_takes[0], {"prompt": prompt} | columns
        if "seed" in named and offered.get("seed") is None:
            offered["seed"] = seed
        arguments = spelt_for(*self.stock.reset_takes, offered)
        for name in (name for name, required in named.items() if required and name not in arguments):
            raise UsageError(
                f"{self._name} needs `{name}` in `reset`, but {self.origin} has only {', '.join(offered)}. Add that "
                "column. A task passes columns on with Example(columns=...), and `generate` takes rows as dicts."
            )
        return for_environment(copy.deepcopy(arguments))

    def _observed(self, text: Any, is_chat: bool) -> str | list[Message]:
        if isinstance(text, str) or text is None:
            return [{"role": "user", "content": as_text(text or "")}] if is_chat else as_text(text or "")
        text = [{"role": "user", "content": text}] if _has_pictures(text) else text
        require(
            is_chat or not pictures_in(text),
            f"{self._name} gave an image for {self.origin}, whose prompt is plain text, but a model reads an image "
            "inside a chat. Set as_chat=True on the data module, or have `reset` return messages or an image.",
        )
        if not (is_chat and isinstance(text, list) and text and all(map(_is_message, text))):
            raise RewardError(
                f"{self._name} gave the observation {text!r:.200} for {self.origin}. Give a string or, where the "
                "prompt is a chat, an image, a list of texts and images, or a list of messages that each have a "
                "`role` and one of those as their `content`."
            )
        return [m if pictures_in([m]) else m | {"content": as_text(m["content"])} for m in text]

    @property
    def _name(self) -> str:
        return f"The environment {self.stock.name}".strip()

    @contextmanager
    def _blamed(self, where: str, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except but:
            raise
        except Exception as error:
            what = f"failed {where}. " if isinstance(error, Lost) else f"raised {type(error).__name__} {where}: "
            raise RewardError(f"{self._name} {what}{error}\nIt was playing {self.origin}.{_mend(error)}") from error


def _is_out_of_files(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def _mend(error: Exception) -> str:
    if _is_out_of_files(error):
        return " Too many episodes have files open at once. Lower max_concurrent, or raise `ulimit -n`."
    return " If it needs longer, raise tool_timeout." if isinstance(error, Lost) else ""


def _has_pictures(content: Any) -> bool:
    """Whether it is content whose images have been read."""
    return bool(pictures_in([{"content": content}]))


def _is_message(value: Any) -> bool:
    content = value.get("content") if isinstance(value, dict) and "role" in value else None
    return isinstance(content, str) or _has_pictures(content)
