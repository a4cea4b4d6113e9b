"""The settings of a module's episodes."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lit_rl.errors import UsageError, require
from lit_rl.rollouts.tools import Toolbox

Factory = type | Callable[..., Any]  # A class comes first, or the command line would expect its objects to be callable.
PlainCalls = Literal["serial", "threads", "processes"]
ENVIRONMENT = "environment"  # the name of the reward's part that environments give


@dataclass(frozen=True)
class Rules:
    """How episodes are played. With no environment and no tools, an episode is one response.

    Args:
        environment: Makes one episode's environment. In a dict, the row's `environment` column chooses.
        methods_are_tools: Whether to offer the environment's public methods as tools even if it has a `step`.
        max_tokens: The most tokens after the prompt, those of observations included.
        declined: Which of "tools" and "environment" the user has set to none on purpose.
        timeout: The seconds that one call of a tool or of an environment's method may take.
        max_observation: The most tokens of one tool's result or one observation.
        lacking: What a loaded model was trained with and now goes without, as `describe` gave it.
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

    def most_actions(self, per_turn: int) -> int:
        """The most tokens that a model can choose in one episode."""
        return min(self.max_turns * per_turn, self.max_tokens or self.max_turns * per_turn)
