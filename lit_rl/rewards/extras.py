"""What a reward gets besides lists: TRL's state of training and two functions to log with, and our `CallInfo`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from transformers.trainer_callback import TrainerState

from lit_rl.types import Prompt
from lit_rl.user_code import keywords_of

EXTRAS = ("trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Circumstances:
    """How one response came about.

    Args:
        group: The numbers that seeded its group, which no other group of the step has.
        heard: What the model was given before each of its replies: the prompt, and then the observations.
    """

    group: tuple[int, ...]
    heard: Sequence[Prompt] = ()


@dataclass(frozen=True)
class CallInfo:
    """Goes only to a function that names `call_info`: why earlier tries failed, and where each response is from."""

    circumstances: Sequence[Circumstances] = ()
    errors: Sequence[Exception] = ()
    origins: Sequence[str] = ()


class Extras:
    """The extras of one call of a reward, and what it logged through them."""

    def __init__(self, count: int, progress: Mapping[str, Any], info: CallInfo) -> None:
        self.trainer_state = TrainerState(**progress)
        self._count, self._info = count, info
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._columns[column].extend(values)

    def keywords_for(self, function: Callable[..., Any]) -> dict[str, Any]:
        named, takes_all = keywords_of(function)
        return ({"call_info": self._info} if "call_info" in named else {}) | {
            name: getattr(self, name) if name in named else _LikeAColumn(getattr(self, name), self._count)
            for name in EXTRAS
            if takes_all or name in named
        }

    def figures_of(self, response: int) -> dict[str, Any]:
        """A metric counts once for each response of the call, so its mean does not depend on the size of calls."""
        columns = {name: values[response] for name, values in self._columns.items() if response < len(values)}
        return columns | {name: fmean(values) for name, values in self._metrics.items()}


class _LikeAColumn(list):
    """An extra inside **kwargs. It is also a list of None, for rewards that treat every keyword as a column."""

    def __init__(self, extra: Any, count: int) -> None:
        super().__init__([None] * count)
        self._extra = extra

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_extra"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._extra(*args, **kwargs)
