"""The two records that pass between an algorithm and a data module. Neither side writes into the other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from lightning import Trainer

from lit_rl.errors import UsageError, require
from lit_rl.models.scorer import Reader
from lit_rl.rewards.base import Rewards
from lit_rl.rewards.combined import WeightedSum
from lit_rl.sampling import Sampling
from lit_rl.text.codec import Codec
from lit_rl.text.framing import Framing
from lit_rl.types import Batch, Prompt, View


@dataclass(frozen=True, kw_only=True)
class ScorerNeeds:
    """What a reward model needs of its rows: whole texts, as `reader` encodes them."""

    reader: Reader
    view: View = "texts"
    earlier_fits: int = 0


@dataclass(frozen=True, kw_only=True)
class PolicyNeeds:
    """What a policy needs of its rows.

    Args:
        algorithm: Its name, for messages.
        view: What to make of each row.
        codec: The tokenizer, with the framing that the module was last trained with.
        context: The most positions that the model has.
        overflows: Whether a prompt and a completion of these lengths exceed them.
        check_sampling: Refuses a prompt's length and a number of new tokens that the model cannot sample soundly.
        samples_in_validation: Whether validation rows are also prompts to sample from.
        reward: The columns that it asks for must be in the rows that are sampled from.
        episode_tokens: The room that a whole episode needs after its prompt. By default one response's.
        has_environment: Whether an environment may add to each prompt, so that a row need not have one.
        check_prompt: May refuse a row to sample from, given the codec, its prompt, its columns and its room.
        earlier_fits: Added to the seed of the rows' order, so that another `fit` does not repeat the last.
    """

    algorithm: str
    view: View
    codec: Codec
    context: int | None
    overflows: Callable[[int, int], bool] = field(repr=False)
    check_sampling: Callable[[int, int, str], None] = field(repr=False)
    sampling: Sampling
    eval_sampling: Sampling
    samples_in_validation: bool
    reward: WeightedSum
    earlier_fits: int = 0
    episode_tokens: int | None = None
    has_environment: bool = False
    check_prompt: Callable[[Codec, Prompt, Mapping[str, Any], int], object] | None = field(default=None, repr=False)

    def room(self, sampling: Sampling) -> int:
        """The most tokens that can follow a prompt."""
        return self.episode_tokens or sampling.max_new_tokens

    def check_room(self, length: int, sampling: Sampling, origin: str = "The prompt") -> None:
        """Refuse a prompt of this length if what follows it may not fit the model."""
        limit = self.episode_tokens or sampling.max_new_tokens
        if sampling.max_length_ratio and not self.episode_tokens:
            limit = int(sampling.limits(torch.tensor(length)))
        self.check_sampling(length, limit, origin)
        if self.overflows(length, limit):
            setting = "max_episode_tokens" if self.episode_tokens else "max_new_tokens"
            raise UsageError(
                f"{origin} has {length} tokens, and with {limit} new ones it overflows the model's context of "
                f"{self.context}. Lower {setting}, or cut prompts with the data's max_prompt_length."
            )


Needs = PolicyNeeds | ScorerNeeds


class Batches(Protocol):
    """A data module's training batches, other than the one that Lightning hands to a step."""

    batch_size: int

    def batch_at(self, step: int) -> Batch: ...
    def spare_batch(self, step: int, attempt: int) -> Batch: ...
    def resume_from(self, checkpoint: dict[str, Any], may_lengthen: bool) -> tuple[int, int]: ...


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What a data module can tell the algorithm once it has read its rows.

    Args:
        framing: How it framed the prompts.
        max_length: Its limit on a row's tokens.
        kind: What a reward model's rows hold: "pairs", "labels" or "scores".
        reward: The task's own reward, for a module that has none.
        mean_score: Of the rows, if they have scores. For good and bad rows it is the share of good ones.
        labels: Those of a label task, in the order of a batch's `choices`.
        logit_mask: `[V, V]`: which token may follow which, for ILQL.
        longest_prompt: The tokens of the longest prompt that is sampled from, or 0. A stream tells of its first rows.
        longest_row: Likewise, of the rows that a loss is computed on.
        longest_reply: Likewise, of what follows those rows' prompts.
        image_tokens: The most tokens of images in one row.
        largest_image: The tokens, width and height of the image that has the most tokens, if there is any.
        evaluates: Whether there are rows other than those to train on.
        batches: None if the batches come from something other than our data modules.
    """

    framing: Framing | None = None
    max_length: int | None = None
    kind: str | None = None
    reward: Rewards | None = None
    mean_score: float | None = None
    labels: Sequence[str] = ()
    logit_mask: torch.Tensor | None = None
    longest_prompt: int = 0
    longest_row: int = 0
    longest_reply: int = 0
    image_tokens: int = 0
    largest_image: Sequence[int] = ()
    evaluates: bool = False
    batches: Batches | None = None


def findings_of(trainer: Trainer) -> Findings:
    """An algorithm learns of its data in no other way."""
    return getattr(getattr(trainer, "datamodule", None), "findings", Findings())


def batches_of(trainer: Trainer) -> Batches:
    batches = findings_of(trainer).batches
    require(batches, "dynamic_sampling and max_lag need further prompts. Pass a TextDataModule to fit().")
    assert batches is not None
    return batches
