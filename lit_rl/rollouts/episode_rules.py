"""The settings of a module's episodes."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lit_rl.errors import UsageError, require
from lit_rl.rollouts.tools import Toolbox

Factory = type | Callable[..., Any]  # A class comes first, or the command line would expect its objects to be callable.
PlainCalls = Literal["serial", "threads", "processes"]
ENVIRONMENT, AGENT = "environment", "agent"  # the names of the reward's parts that these give
NONE = {"tools": "[]", ENVIRONMENT: "{}", AGENT: "False"}  # how a user says that there is to be none


@dataclass(frozen=True)
class Rules:
    """How episodes are played. With no environment, tools or agent, an episode is one response.

    Args:
        environment: Makes one episode's environment. In a dict, the row's `environment` column chooses.
        methods_are_tools: Whether to offer the environment's public methods as tools even if it has a `step`.
        max_tokens: The most tokens after the prompt, those of observations included.
        declined: Which of "tools", "environment" and "agent" the user has set to none on purpose.
        timeout: The seconds that one call of a tool or of an environment's method may take.
        max_observation: The most tokens of one tool's result or one observation.
        agent: Plays an episode through the endpoint, in place of an environment and tools.
        lacking: What a loaded model was trained with and now goes without, as `describe` gave it.
        warned: The kinds of mishap that have been reported.
    """

    environment: Factory | Mapping[str, Factory] | None = None
    tools: Toolbox = field(default_factory=Toolbox)
    max_turns: int = 1
    max_tokens: int | None = None
    methods_are_tools: bool = False
    declined: tuple[str, ...] = ()
    timeout: float | None = None
    plain_calls: PlainCalls = "serial"
    max_concurrent: int | None = None
    max_observation: int | None = None
    agent: Callable[..., Any] | None = None
    lacking: dict[str, Any] = field(default_factory=dict, compare=False)
    warned: set[str] = field(default_factory=set, compare=False, repr=False)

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
        return bool(self.factories or self.tools or self.agent)

    @property
    def author(self) -> str | None:
        """The kind of the user's code, if any, that may write an episode's prompt and give it a reward."""
        return AGENT if self.agent else ENVIRONMENT if self.factories else None

    def describe(self) -> dict[str, Any]:
        """What checkpoints and exports keep of the functions, which they cannot store."""
        functions = [self.agent] if self.agent else self.factories
        names = [getattr(function, "__name__", type(function).__name__) for function in functions]
        own = {"tools": self.tools.schemas, self.author or ENVIRONMENT: names}
        return self.lacking | {key: value for key, value in own.items() if value}

    def warn_if_lacking(self, described: dict[str, Any]) -> None:
        """Such a model can still be exported, and write single replies. `check_whole` keeps it from being scored."""
        for key in NONE:
            if key in described and key not in (*self.describe(), *self.declined):
                self.lacking[key] = described[key]
                warnings.warn(f"{self._lack(key)} Until then it only writes single replies.", stacklevel=1)

    def warn_once(self, kind: str, message: str) -> None:
        """For a message that names its row, which Python would show again for each."""
        if kind not in self.warned:
            self.warned.add(kind)
            warnings.warn(message, stacklevel=1)

    def check_whole(self) -> None:
        """Rewards for the first reply of what should be an episode would pass for the model's own."""
        for key in self.lacking:
            raise UsageError(f"{self._lack(key)} To score or train it without, say so with {key}={NONE[key]}.")

    def _lack(self, key: str) -> str:
        names = [entry["function"]["name"] if key == "tools" else entry for entry in self.lacking[key]]
        return (
            f"This model was trained with the {key} {', '.join(names)}, and functions are not stored. "
            f"Give `{key}` again, as in lit_rl.load(path, {key}=...) or --model.{key}."
        )

    def most_actions(self, per_turn: int) -> int:
        """The most tokens that a model can choose in one episode."""
        return min(self.max_turns * per_turn, self.max_tokens or self.max_turns * per_turn)
