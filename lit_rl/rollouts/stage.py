"""The user's objects in one episode. They are called by name, so that they may just as well be in another process."""

import inspect
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lit_rl.rollouts.contents import as_content, as_observation, has_image
from lit_rl.rollouts.episode_rules import Rules
from lit_rl.rollouts.observations import Observation
from lit_rl.rollouts.tools import Toolbox
from lit_rl.user_code import is_async, keywords_of

TOOL = "tool "  # comes before a tool's name, which may also be that of a method
NOT_TOOLS = ("reset", "get_reward", "close")


def _of_reset(result: Any) -> Any:
    is_pair = isinstance(result, tuple) and len(result) == 2
    has_info = is_pair and (isinstance(result[1], dict | None) or not has_image(result))  # or else it is two parts
    return as_observation(result[0] if has_info else result)


def _of_step(result: Any) -> Any:
    if isinstance(result, Observation):
        return replace(result, text=as_observation(result.text)) if has_image(result.text) else result
    return (as_observation(result[0]), *result[1:4], None) if isinstance(result, tuple) and len(result) == 5 else result


# What is read of a method's result. Gymnasium's `reset` and `step` add an `info`, which may hold anything.
READ: dict[str, Callable[[Any], Any]] = {"reset": _of_reset, "step": _of_step, "close": lambda result: None}


@dataclass
class Stock:
    """What an episode's world has to offer.

    Args:
        steps: Whether replies go to the environment's `step`.
        methods: Which of `reset`, `get_reward` and `close` it has.
        reset_takes: The `keywords_of` its `reset`.
        waits: Whether any of its methods is async.
    """

    name: str = ""
    schemas: list[dict[str, Any]] = field(default_factory=list)
    steps: bool = False
    methods: Sequence[str] = ()
    reset_takes: tuple[dict[str, bool], bool] = field(default_factory=lambda: ({}, False))
    waits: bool = False


class Stage:
    def __init__(self, rules: Rules) -> None:
        self.rules, self.tools = rules, rules.tools
        self.environment: Any = None

    def job(self, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Callable[[], Any]:
        """One call, ready to be made. It is async if the user's function is, and leaves out what nobody reads."""
        function, args, then = self._find(name, args)

        async def later(result: Awaitable[Any]) -> Any:
            return then(await result)

        async def waiting() -> Any:
            return await later(function(*args, **keywords))

        def plain() -> Any:
            result = function(*args, **keywords)
            return later(result) if inspect.isawaitable(result) else then(result)

        return waiting if is_async(function) else plain

    def _find(self, name: str, args: Sequence[Any]) -> tuple[Callable[..., Any], Sequence[Any], Callable[[Any], Any]]:
        """The function, its arguments, and what to do with its result."""
        if name.startswith(TOOL):
            return self.tools.functions[name.removeprefix(TOOL)], args, as_content
        if name == "make":
            given = self.rules.environment
            return given[args[0]] if isinstance(given, Mapping) else self.rules.factories[0], (), self._adopt
        if name == "stock":
            return self.stock, (), lambda stock: stock
        method = getattr(self.environment, name, lambda: None)
        return method, args, READ.get(name, lambda result: result)

    def _adopt(self, environment: Any) -> None:
        self.environment, self.tools = environment, self.rules.tools

    def stock(self) -> Stock:
        """An environment has a `step`, or else is of TRL's kind, whose public methods are tools."""
        environment = self.environment
        steps = hasattr(environment, "step") and not self.rules.methods_are_tools
        if not steps:
            names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
            methods = [getattr(environment, n) for n in names if not n.startswith("_") and n not in NOT_TOOLS]
            self.tools = Toolbox([*self.rules.tools.entries, *methods])
        own = {name: getattr(environment, name) for name in (*NOT_TOOLS, "step") if hasattr(environment, name)}
        takes = keywords_of(own.get("reset", lambda: None))
        waits = any(map(is_async, [*own.values(), *self.tools.functions.values()]))
        return Stock(type(environment).__name__, self.tools.schemas, steps, list(own), takes, waits)


class Draws:
    """While it is entered, the global generators of `random` and NumPy are those of one episode."""

    def __init__(self, seed: Sequence[int]) -> None:
        self._numpy: Any = np.random.MT19937(np.random.SeedSequence(seed).spawn(1)[0])
        self._python = random.Random(int(self._numpy.random_raw()) << 32 | int(self._numpy.random_raw())).getstate()

    def swap(self, *_: object) -> None:
        theirs = random.getstate(), np.random.get_bit_generator()  # type: ignore[attr-defined]
        random.setstate(self._python)
        np.random.set_bit_generator(self._numpy)  # type: ignore[attr-defined]
        self._python, self._numpy = theirs

    __enter__ = __exit__ = swap
