"""Calls the parts of a reward side by side, tries again where that was asked for, and checks what they return."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lit_rl.errors import RewardError
from lit_rl.rewards.base import Reward, forwards, text_of
from lit_rl.rewards.extras import Extras
from lit_rl.user_code import Worker, accepted, is_async, share_device, start

Scores = list[float | None]
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0  # seconds between tries
LARGEST_REWARD = 1e15  # Advantages are computed in fp32, where the squares of larger numbers overflow.


def function_of(reward: Reward) -> Callable[..., Any]:
    """What a call of `reward` comes down to, whose signature says what it takes."""
    target: Any = reward
    while forwards(target):
        target = target.function
    return target.forward if isinstance(target, torch.nn.Module) else target


@dataclass
class Call:
    """One part of a reward, with the responses that it is to score. Each input has one entry per response.

    Args:
        figures: A dict for each response, which receives what the reward has to say besides its score.
        progress: How far training has come, as fields of transformers' `TrainerState`.
    """

    name: str
    reward: Reward
    inputs: dict[str, list[Any]]
    origins: Sequence[str]
    figures: Sequence[dict[str, Any]]
    progress: Mapping[str, Any]
    _extras: Extras = field(init=False)  # of the latest try

    @property
    def waits(self) -> bool:
        """Whether it shows signs of calling a service, so that other work should go on meanwhile."""
        reward = self.reward
        return is_async(function_of(reward)) or bool(reward.retries or reward.timeout or reward.per_call)

    def pieces(self) -> Iterator["Call"]:
        size = self.reward.per_call or len(self.origins)
        for first in range(0, len(self.origins), size):
            piece = slice(first, first + size)
            inputs = {key: values[piece] for key, values in self.inputs.items()}
            yield replace(self, inputs=inputs, origins=self.origins[piece], figures=self.figures[piece])

    def here(self) -> Scores:
        """Call it on this thread, where a model or a signal handler expects to be."""
        with self._explained():
            result = self._invoke()
            if isinstance(result, Awaitable):
                result = start(result).result()
        return self._checked(result)

    async def with_retries(self) -> Scores:
        from tenacity import AsyncRetrying, stop_after_attempt, wait_exponential

        reward, worker = self.reward, Worker()
        invoke = self._invoke_on_loop if is_async(function_of(reward)) else self._invoke
        pauses = wait_exponential(FIRST_PAUSE, LONGEST_PAUSE)
        retrying = AsyncRetrying(stop=stop_after_attempt(reward.retries + 1), wait=pauses, reraise=True)
        try:
            with self._explained():
                result: Any = await retrying(worker.call, invoke, reward.timeout)
        finally:
            worker.stop()
        return self._checked(result)

    async def _invoke_on_loop(self) -> Any:
        return await self._invoke()

    @torch.no_grad()
    def _invoke(self) -> Any:
        # Copies, so that a reward which edits its arguments harms neither the data nor the next reward.
        arguments = {
            key: list(values) if key == "environments" else [copy.deepcopy(value) for value in values]
            for key, values in accepted(function_of(self.reward), self.inputs).items()
        }
        self._extras = Extras(len(self.origins), self.progress)
        result = self.reward(**self._extras.keywords_for(function_of(self.reward)) | arguments)
        return list(result) if inspect.isgenerator(result) or isinstance(result, map) else result

    @property
    def _rows(self) -> str:
        rows = list(dict.fromkeys(self.origins))
        return "; ".join(rows[:8]) + (f" and {len(rows) - 8} more" if len(rows) > 8 else "")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            hint = ""
            if isinstance(self.inputs["completions"][0], list) and "'list'" in str(error):
                hint = ' For chats, each completion is a list of messages: its text is completion[0]["content"].'
            elif "main thread" in str(error):
                hint = " It uses signals, so it cannot have max_lag, retries or timeout, which move it to a thread."
            elif self.reward.retries:
                hint = f" It was tried {self.reward.retries + 1} times."
                if len(self.origins) > 1:
                    hint += " If it sends a request for each completion, per_call=1 tries each again by itself."
            elif self.waits:
                hint = " To outlast a service's failures, wrap it as Reward(function, retries=5)."
            raise RewardError(
                f"The reward {self.name} raised {type(error).__name__}: {error}\nIt was scoring {self._rows}.{hint}"
            ) from error

    def _checked(self, result: Any) -> Scores:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(self.origins):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            raise RewardError(
                f"The reward {self.name} returned {got} for {len(self.origins)} completions ({self._rows}). "
                "Return a list with one number, or None, per completion."
            )
        return [self._score(number, value) for number, value in enumerate(values)]

    def _score(self, number: int, value: Any) -> float | None:
        figures = self._extras.figures_of(number)
        if isinstance(value, Mapping):
            if "score" not in value:
                raise RewardError(
                    f"The reward {self.name} returned {value!r:.200} for {self.origins[number]}. A dict must have the "
                    "reward under `score`."
                )
            figures |= value
            value = figures.pop("score")
        for key, figure in figures.items():
            self.figures[number][f"{self.name}/{key}"] = figure.tolist() if hasattr(figure, "tolist") else figure
        response = text_of(self.inputs["completions"][number])
        return checked_score(value, f"The reward {self.name}", self.origins[number], response)


def checked_score(value: Any, giver: str, origin: str, response: str) -> float | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    value = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
    if value is not None and not (isinstance(value, int | float) and abs(value) <= LARGEST_REWARD):
        raise RewardError(
            f"{giver} returned {value!r:.200} for {origin}, whose response was {response[:200]!r}. Return a finite "
            f"number within ±{LARGEST_REWARD:g}, or None to leave a response unscored."
        )
    return None if value is None else float(value)


def score_side_by_side(calls: list[Call]) -> dict[str, Scores]:
    """Each part's scores. Those that wait for a service are started first, and the others run meanwhile."""
    share_device()
    started: dict[str, list[Future[Scores]]] = {
        call.name: [start(piece.with_retries()) for piece in call.pieces()] for call in calls if call.waits
    }
    try:
        scores = {call.name: call.here() for call in calls if not call.waits}
        scores |= {name: [x for piece in pieces for x in piece.result()] for name, pieces in started.items()}
    finally:
        for pieces in started.values():
            for piece in pieces:
                piece.cancel()
    return {call.name: scores[call.name] for call in calls}
