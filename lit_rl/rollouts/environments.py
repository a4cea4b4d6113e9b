"""What a reply goes to: a user's environment, tools, or both. Text comes in and text goes out; there are no tokens."""

import asyncio
import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lit_rl.errors import RewardError, UsageError, require
from lit_rl.rewards.calling import checked_score
from lit_rl.rollouts.tools import Toolbox, as_text
from lit_rl.text.messages import Message
from lit_rl.text.replies import ParsedReply
from lit_rl.types import Prompt
from lit_rl.user_code import Pace, Worker, accepted, is_async, keywords_of

Factory = type | Callable[..., Any]  # A class comes first, or the command line would expect its objects to be callable.
NOT_TOOLS = ("reset", "get_reward", "close")


@dataclass(frozen=True)
class Observation:
    """What an environment's `step` returns.

    Args:
        text: What the model reads next. After a plain prompt it is appended as it is. In a chat it is a user
            message, or a list of messages.
        reward: What the turn earned.
        done: Whether the episode is over.
    """

    text: str | list[Message] = ""
    reward: float = 0.0
    done: bool = False


@dataclass(frozen=True)
class Rules:
    """How episodes are played. With no environment and no tools, an episode is one response.

    Args:
        environment: Makes one episode's environment. In a dict, the row's `environment` column chooses.
        methods_are_tools: Whether to offer the environment's public methods as tools even if it has a `step`.
        max_tokens: The most tokens after the prompt, those of observations included.
        declined: Which of "tools" and "environment" the user has set to none on purpose.
        lacking: What a loaded model was trained with and now goes without, as `describe` gave it.
    """

    environment: Factory | Mapping[str, Factory] | None = None
    tools: Toolbox = field(default_factory=Toolbox)
    max_turns: int = 1
    max_tokens: int | None = None
    methods_are_tools: bool = False
    declined: tuple[str, ...] = ()
    pace: Pace = field(default_factory=Pace, compare=False)
    lacking: dict[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for factory in self.factories:
            require(
                callable(factory),
                f"`environment` makes a new environment for each episode, so give the class or a function, such as "
                f"environment={type(factory).__name__}, rather than an object.",
            )

    @property
    def factories(self) -> list[Factory]:
        given = self.environment
        return list(given.values()) if isinstance(given, Mapping) else [] if given is None else [given]

    @property
    def interactive(self) -> bool:
        return bool(self.factories or self.tools)

    def describe(self) -> dict[str, Any]:
        """What checkpoints and exports keep of the functions, which they cannot store."""
        names = [getattr(factory, "__name__", type(factory).__name__) for factory in self.factories]
        own = {"tools": self.tools.schemas, "environment": names}
        return self.lacking | {key: value for key, value in own.items() if value}

    def warn_if_lacking(self, described: dict[str, Any]) -> None:
        """Such a model can still be exported, and write single replies. `check_whole` keeps it from being scored."""
        for key in ("tools", "environment"):
            if key in described and key not in (*self.describe(), *self.declined):
                self.lacking[key] = described[key]
                warnings.warn(f"{self._lack(key)} Until then it only writes single replies.", stacklevel=1)

    def check_whole(self) -> None:
        """Rewards for the first reply of what should be an episode would pass for the model's own."""
        for key in self.lacking:
            none = "[]" if key == "tools" else "{}"
            raise UsageError(f"{self._lack(key)} To score or train it without, say so with {key}={none}.")

    def _lack(self, key: str) -> str:
        names = [entry["function"]["name"] if key == "tools" else entry for entry in self.lacking[key]]
        return (
            f"This model was trained with the {key} {', '.join(names)}, and functions are not stored. "
            f"Give `{key}` again, as in lit_rl.load(path, {key}=...) or --model.{key}."
        )

    def workers(self, episodes: int) -> list[Worker]:
        """One for each episode that needs one. They are all the same one if the last batch's calls were quick."""
        if not self.interactive:
            return []
        if self.pace.were_quick() and not self.tools:
            return [Worker(self.pace)] * episodes
        return [Worker(self.pace) for _ in range(episodes)]

    def most_actions(self, per_turn: int) -> int:
        """The most tokens that a model can choose in one episode."""
        return min(self.max_turns * per_turn, self.max_tokens or self.max_turns * per_turn)


@dataclass
class Outcome:
    """What followed a reply.

    Args:
        observation: Text after a plain prompt, and messages in a chat.
        reward: None if there was nothing to give one.
        over: Whether the episode ends here.
        finished: Whether it has then come to its natural end, rather than to a limit.
        tool_errors: What went wrong in each call that failed.
    """

    observation: str | list[Message] = ""
    reward: float | None = None
    over: bool = False
    finished: bool = False
    tool_errors: list[str] = field(default_factory=list)


class World:
    """One episode's environment and tools. Their plain methods and functions all run on one thread."""

    def __init__(self, rules: Rules, origin: str, worker: Worker) -> None:
        self.rules, self.origin, self.tools = rules, origin, rules.tools
        self.environment: Any = None
        self.steps = False  # whether replies go to the environment's `step`
        self._worker = worker

    async def open(
        self, prompt: Prompt, columns: dict[str, Any], seed: int, one_at_a_time: asyncio.Lock
    ) -> str | list[Message] | None:
        """Make and reset the environment, and return what it adds to the prompt.

        Many environments seed Python's global generator in `reset` and then draw from it. So plain constructors
        and resets hold the lock `one_at_a_time`, which lets them run one at a time and in the order of the rows.
        """
        if not self.rules.factories:
            return None
        factory = self._factory(columns)
        async with one_at_a_time:
            with self._blamed("while it was made"):
                self.environment = await self._worker.call(factory)
            self._take_stock()
            if self.tools:  # A call that may time out needs a thread to itself, however quick the calls have been.
                self.rules.pace.seconds.append(math.inf)
            reset = self._bound_reset(prompt, columns, seed)
            if not is_async(reset):
                return await self._reset(reset)
        return await self._reset(reset)

    async def react(self, parsed: ParsedReply, stopped: bool, is_chat: bool) -> Outcome:
        """Calls are answered by the tools. Any other reply goes to `step`, or without one ends the episode."""
        if parsed.calls:
            answers = [await self.tools.answer(call, self._worker) for call in parsed.calls]
            errors = [problem for _, problem in answers if problem]
            return Outcome([message for message, _ in answers], tool_errors=errors)
        reply = parsed.said  # `step` could not tell a thought that was cut off from an answer.
        if not self.steps:
            return Outcome(over=True, finished=stopped)
        with self._blamed(f"in `step`, after the reply {reply[:200]!r}"):
            result = await self._worker.call(partial(self.environment.step, reply))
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

    async def final_reward(self, last_reply: str) -> float | None:
        """What `get_reward` gives, in an environment that has one."""
        if not hasattr(self.environment, "get_reward"):
            return None
        with self._blamed("in `get_reward`"):
            reward = await self._worker.call(self.environment.get_reward)
        return checked_score(reward, self._name, self.origin, last_reply)

    async def close(self) -> None:
        try:
            if hasattr(self.environment, "close"):
                await self._worker.call(self.environment.close)
        except Exception as error:  # The episode is whole, and an earlier error would be the one to see.
            warnings.warn(f"{self._name} raised {type(error).__name__} in `close`: {error}", stacklevel=1)

    def unread_text(self, columns: dict[str, Any]) -> list[str]:
        """The columns with text that `reset` does not ask for by name."""
        asked = [name.lower() for name in keywords_of(getattr(self.environment, "reset", lambda: None))[0]]
        texts = (name for name, value in columns.items() if isinstance(value, str | list) and value)
        return [name for name in texts if name.lower() not in (*asked, "environment", "system", "tools")]

    def _factory(self, columns: dict[str, Any]) -> Factory:
        given = self.rules.environment
        if not isinstance(given, Mapping):
            return self.rules.factories[0]
        name = columns.get("environment")
        require(
            name in given,
            f"{self.origin} has the `environment` {name!r}. Give each row one of {', '.join(map(repr, given))}.",
        )
        return given[str(name)]

    def _take_stock(self) -> None:
        """An environment has a `step`, or else is of TRL's kind, whose public methods are tools."""
        self.steps = hasattr(self.environment, "step") and not self.rules.methods_are_tools
        if not self.steps:
            names = [name for name, _ in inspect.getmembers(type(self.environment), inspect.isfunction)]
            methods = [getattr(self.environment, n) for n in names if not n.startswith("_") and n not in NOT_TOOLS]
            self.tools = Toolbox([*self.tools.functions.values(), *methods], self.tools.timeout)
            require(
                self.tools or hasattr(self.environment, "get_reward"),
                f"{self._name} has nothing for a reply to go to. Write a `step(reply)` that returns an Observation.",
            )

    def _bound_reset(self, prompt: Prompt, columns: dict[str, Any], seed: int) -> Callable[[], Any]:
        reset = getattr(self.environment, "reset", lambda: None)
        named, _ = keywords_of(reset)
        offered = {"prompt": prompt} | columns
        if "seed" in named and offered.get("seed") is None:
            offered["seed"] = seed
        arguments = accepted(reset, offered)
        for name in (name for name, required in named.items() if required and name not in arguments):
            raise UsageError(
                f"{self._name} needs `{name}` in `reset`, but {self.origin} has only {', '.join(offered)}. Add that "
                "column. A task passes columns on with Example(columns=...), and `generate` takes rows as dicts."
            )
        return partial(reset, **copy.deepcopy(arguments))

    async def _reset(self, reset: Callable[[], Any]) -> str | list[Message] | None:
        with self._blamed("in `reset`"):
            added = await self._worker.call(reset)
        added = added[0] if isinstance(added, tuple) and len(added) == 2 else added  # Gymnasium adds its `info`.
        if isinstance(added, list) and all(isinstance(part, dict) and "role" not in part for part in added):
            return as_text(added) if added else None
        return self._observed(added, is_chat=not isinstance(added, str)) if added is not None else None

    def _observed(self, text: Any, is_chat: bool) -> str | list[Message]:
        if isinstance(text, str) or text is None:
            return [{"role": "user", "content": as_text(text or "")}] if is_chat else as_text(text or "")
        if not (is_chat and isinstance(text, list) and text and all(map(_is_message, text))):
            raise RewardError(
                f"{self._name} gave the observation {text!r:.200} for {self.origin}. Give a string or, where the "
                "prompt is a chat, a list of messages that each have a `role` and text as their `content`."
            )
        return [message | {"content": as_text(message["content"])} for message in text]

    @property
    def _name(self) -> str:
        return "The environment" + ("" if self.environment is None else f" {type(self.environment).__name__}")

    @contextmanager
    def _blamed(self, where: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RewardError(
                f"{self._name} raised {type(error).__name__} {where}: {error}\nIt was playing {self.origin}."
            ) from error


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and isinstance(value.get("content"), str)
