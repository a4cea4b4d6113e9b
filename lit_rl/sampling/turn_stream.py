"""Sampling for episodes, whose turns are asked for one by one, and each answered as soon as it is done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lit_rl.sampling.settings import Sampling
from lit_rl.types import ENTROPY, Completions, Prompts, padded

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Ask:
    """A request for one turn.

    Args:
        episode: The episode's row in its rollout. What is cached of its earlier turns is used as far as it matches.
        ids: All that comes before the turn.
        limit: The most tokens in the turn, from 1 to `sampling.max_new_tokens`.
        seed: Of its random numbers.
    """

    episode: int
    ids: list[int]
    limit: int
    sampling: Sampling
    seed: Sequence[int]


@dataclass(frozen=True)
class Sampled:
    """A turn of t tokens, with `log_probs` `[t]`, and perhaps `hidden` `[t, d]` and the tokens' mean `entropy`."""

    ids: list[int]
    finished: bool
    log_probs: Tensor
    hidden: Tensor | None = None
    entropy: float | None = None


class Stream:
    """Takes turns at any time, and works on them a little at each `advance`. One thread calls all of its methods.

    Attributes:
        repeats: Whether the same turns, added together, give the same bits.
        wake: For a stream that waits for others to call, on any thread, when it has work again.
    """

    repeats = True

    def __init__(self) -> None:
        self.waiting: list[Ask] = []
        self.wake: Callable[[], None] = lambda: None

    @property
    def pending(self) -> int:
        """How many turns are not done yet."""
        return len(self.waiting)

    @property
    def has_work(self) -> bool:
        return self.pending > 0

    def add(self, asks: Sequence[Ask]) -> None:
        self.waiting += asks

    def advance(self) -> list[tuple[Ask, Sampled]]:
        """Returns the turns that have been finished, if any."""
        raise NotImplementedError

    def forget(self, episode: int) -> None:
        """Its cache is no longer needed."""

    def rest(self) -> None:
        """Leave the model as others expect it, until the next `advance`."""

    def close(self) -> None:
        """Give up what is under way. It may be called again."""


class BatchStream(Stream):
    """Gives all the turns that wait to a function such as the `sample` hook, and waits until all are done."""

    def __init__(
        self, sample: Callable[[Prompts, Sampling, Sequence[Sequence[int]]], Completions], rows: Prompts
    ) -> None:
        super().__init__()
        self.sample, self.rows, self._begun = sample, rows, False

    def advance(self) -> list[tuple[Ask, Sampled]]:
        sampling, device = self.waiting[0].sampling, self.rows.index.device
        asks = [ask for ask in self.waiting if ask.sampling == sampling]
        self.waiting = [ask for ask in self.waiting if ask.sampling != sampling]
        numbers, (ids, mask) = [ask.episode for ask in asks], padded([ask.ids for ask in asks], "left")
        in_groups, self._begun = not self._begun and numbers == list(range(len(self.rows))), True
        rows = self.rows.select(torch.tensor(numbers, device=device))
        rows = replace(rows, prompt_ids=ids, prompt_mask=mask, group_size=rows.group_size if in_groups else 1)
        rows.extras |= {"episode": torch.tensor(numbers), "limits": torch.tensor([ask.limit for ask in asks])}
        return turns_of(asks, self.sample(rows.to(device), sampling, [ask.seed for ask in asks]).to(device))


def turns_of(asks: Sequence[Ask], done: Completions) -> list[tuple[Ask, Sampled]]:
    sizes = done.mask.sum(1).tolist()
    states = [None] * len(asks) if done.hidden is None else done.hidden[done.mask].split(sizes)
    tokens = (row.tolist() for row in done.completion_ids[done.mask].cpu().split(sizes))
    entropies = done.extras[ENTROPY].tolist() if ENTROPY in done.extras else [None] * len(asks)
    turns = map(Sampled, tokens, done.finished.tolist(), done.old_log_probs[done.mask].split(sizes), states, entropies)
    return list(zip(asks, turns, strict=True))


def only_calls_the_sampler(sample: F) -> F:
    """Declares that a `sample` hook adds nothing, so that episodes may use the sampler's own stream in its place."""
    vars(sample)["only_calls_the_sampler"] = sample  # `functools.wraps` would copy a mere flag to a wrapper.
    return sample


def adds_nothing(hook: Callable[..., Any]) -> bool:
    function = getattr(hook, "__func__", hook)
    return getattr(function, "only_calls_the_sampler", None) is function
