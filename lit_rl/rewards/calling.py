"""Calls the parts of a reward side by side, tries again where that was asked for, and checks what they return."""

import asyncio
import copy
import inspect
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, cast
from weakref import WeakValueDictionary

import torch

from lit_rl.errors import RewardError, UsageError
from lit_rl.rewards.base import Reward, forwards, text_of
from lit_rl.rewards.extras import CallInfo, Circumstances, Extras
from lit_rl.text.media import holds_images
from lit_rl.user_code import Worker, accepted, is_async, share_device, start

Scores = list[float | None]
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0  # seconds between tries
LARGEST_REWARD = 1e15  # Advantages are computed in fp32, where the squares of larger numbers overflow.
MAX_CONCURRENT = 16
SKIPPED = "skipped_because"  # the figure of a response that `on_error` left unscored
_GATES: WeakValueDictionary[tuple[int, int], asyncio.Semaphore] = WeakValueDictionary()


class TryAgain(Exception):
    """A failure that another try may mend. `pause` is the seconds to wait for it, in place of the usual ones."""

    def __init__(self, message: str, pause: float | None = None) -> None:
        super().__init__(message)
        self.pause = pause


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
    circumstances: Sequence[Circumstances]
    _extras: Extras = field(init=False)  # of the latest try
    _errors: list[Exception] = field(init=False, default_factory=list)  # of the tries before it

    @property
    def waits(self) -> bool:
        """Whether it shows signs of calling a service, so that other work should go on meanwhile."""
        reward = self.reward
        settings = reward.retries, reward.timeout, reward.per_call, reward.max_concurrent
        return is_async(function_of(reward)) or any(settings)

    def pieces(self) -> Iterator["Call"]:
        """One for each group, or for each `per_call` responses, or else one for all."""
        size = self.reward.per_call or len(self.origins)
        keys = [x.group if self.reward.per_group else i // size for i, x in enumerate(self.circumstances)]
        for _, run in groupby(range(len(keys)), keys.__getitem__):
            numbers = list(run)
            piece = slice(numbers[0], numbers[-1] + 1)
            inputs = {key: values[piece] for key, values in self.inputs.items()}
            rows: Any = {name: getattr(self, name)[piece] for name in ("origins", "figures", "circumstances")}
            yield replace(self, inputs=inputs, **rows)

    def here(self) -> Scores:
        """Call it on this thread, where a model or a signal handler expects to be."""
        try:
            result = self._invoke()
            if isinstance(result, Awaitable):
                result = start(result).result()
        except CancelledError:  # The run is stopping.
            raise
        except Exception as error:
            return self._failed(error)
        return self._checked(result)

    async def with_retries(self) -> Scores:
        from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

        reward, worker = self.reward, Worker()
        invoke = self._invoke_on_loop if is_async(function_of(reward)) else self._invoke

        def pause(state: Any) -> float:
            asked = error.pause if isinstance(error := state.outcome.exception(), TryAgain) else None
            return wait_exponential(FIRST_PAUSE, LONGEST_PAUSE)(state) if asked is None else asked

        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, Exception) and not isinstance(error, UsageError)),
            stop=stop_after_attempt(reward.retries + 1),
            wait=pause,
            before_sleep=lambda state: self._errors.append(cast(Any, state.outcome).exception()),
            reraise=True,
        )
        try:
            async with _gate(reward):  # It keeps its place while it pauses, which spares a server that is overloaded.
                result: Any = await retrying(worker.call, invoke, reward.timeout)
        except Exception as error:
            return self._failed(error)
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
        if holds_images(arguments):
            from lit_rl.rewards.images import as_it_sees

            arguments = as_it_sees(self.reward, function_of(self.reward), arguments)
        info = CallInfo(self.circumstances, tuple(self._errors), self.origins)
        self._extras = Extras(len(self.origins), self.progress, info)
        result = self.reward(**self._extras.keywords_for(function_of(self.reward)) | arguments)
        return list(result) if inspect.isgenerator(result) or isinstance(result, map) else result

    @property
    def _rows(self) -> str:
        rows = list(dict.fromkeys(self.origins))
        return "; ".join(rows[:8]) + (f" and {len(rows) - 8} more" if len(rows) > 8 else "")

    def _failed(self, error: Exception) -> Scores:
        cause = f"The reward {self.name} raised {type(error).__name__}: {error}"
        explained = RewardError(f"{cause}\nIt was scoring {self._rows}.{self._hint(error)}")
        explained.__cause__ = error
        return [self._skip(number, explained) for number in range(len(self.origins))]

    def _hint(self, error: Exception) -> str:
        if isinstance(self.inputs["completions"][0], list) and "'list'" in str(error):
            return ' For chats, each completion is a list of messages: its text is completion[0]["content"].'
        if "main thread" in str(error):
            return " It uses signals, so it cannot have max_lag, retries or timeout, which move it to a thread."
        if self._errors:
            hint = f" It was tried {len(self._errors) + 1} times."
            if len(self.origins) > 1 and not self.reward.per_group:
                hint += " If it sends a request for each completion, per_call=1 tries each again by itself."
            return hint + ' To go on without such samples, set on_error="skip".' * (self.reward.on_error != "skip")
        if self.waits and not isinstance(error, UsageError):
            return " To outlast a service's failures, wrap it as Reward(function, retries=5)."
        return ""

    def _skip(self, number: int, error: RewardError) -> Any:
        """Leave one response unscored, if that was asked for."""
        if self.reward.on_error != "skip":
            raise error
        self.figures[number][f"{self.name}/{SKIPPED}"] = str(error)[:1000]
        warnings.warn(  # With the same words each time, so that it is shown once.
            f"The reward {self.name} failed on some samples. They count as unscored, and a figure of theirs that ends "
            f"in `{self.name}/{SKIPPED}` says why.",
            stacklevel=1,
        )

    def _checked(self, result: Any) -> Scores:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(self.origins):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            error = RewardError(
                f"The reward {self.name} returned {got} for {len(self.origins)} completions ({self._rows}). "
                "Return a list with one number, or None, per completion."
            )
            return [self._skip(number, error) for number in range(len(self.origins))]
        scores: Scores = []
        for number, value in enumerate(values):
            try:
                scores.append(self._score(number, value))
            except RewardError as error:
                scores.append(self._skip(number, error))
        return scores

    def _score(self, number: int, value: Any) -> float | None:
        if isinstance(value, Exception):
            cause = f"{type(value).__name__}: {value}"
            raise RewardError(f"The reward {self.name} failed on {self.origins[number]} with {cause}") from value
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


def skips_of(figures: Mapping[str, Any], name: str) -> list[tuple[str, str]]:
    """From one response's figures: this reward, or each one inside it, if it failed on the response, and why."""
    return [
        (key.removesuffix(f"/{SKIPPED}"), cause)
        for key, cause in figures.items()
        if key.startswith(f"{name}/") and key.endswith(f"/{SKIPPED}")
    ]


def _gate(reward: Reward) -> asyncio.Semaphore:
    """All of a reward's calls share one, as a rollout that is collected ahead may be scored during validation."""
    key = id(reward), id(asyncio.get_running_loop())
    return _GATES.setdefault(key, asyncio.Semaphore(reward.max_concurrent or MAX_CONCURRENT))


def score_side_by_side(calls: list[Call]) -> dict[str, Scores]:
    """Each part's scores. Those that wait for a service are started first, and the others run meanwhile."""
    share_device()
    started: dict[str, list[Future[Scores]]] = {
        call.name: [start(piece.with_retries()) for piece in call.pieces()] for call in calls if call.waits
    }
    try:
        scores = {call.name: [x for piece in call.pieces() for x in piece.here()] for call in calls if not call.waits}
        scores |= {name: [x for piece in pieces for x in piece.result()] for name, pieces in started.items()}
    finally:
        for pieces in started.values():
            for piece in pieces:
                piece.cancel()
    return {call.name: scores[call.name] for call in calls}
