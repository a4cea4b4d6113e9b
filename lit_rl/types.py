"""The records that everything passes around.

Shapes: N sequences (n in a micro-batch), P prompt tokens, T completion tokens, M actions in all, d hidden
units, V vocabulary entries. Prompts are padded on the left and completions on the right. An action is a
completion token that the policy chose, and `mask` marks the actions. Padding is known from masks, never
from a token's id.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_rl.text.example import Example, Prompt
from lit_rl.text.media import FIRST_PICTURE_ID as FIRST_PICTURE_ID
from lit_rl.trunk import Visit

if TYPE_CHECKING:
    from lit_rl.text.pictures import Picture

__all__ = ["Batch", "Example", "MicroBatch", "OnlineBatch", "Prompts", "Rollout", "Rows", "ScoredBatch", "Sequences"]

Sample = dict[str, Any]
ENTROPY = "sampler_entropy"  # in `extras`, if it was asked for: `[N]`, the mean over each sampled row's actions
View = Literal["prompts", "demonstrations", "scored", "labelled", "pairs", "texts"]


def padded(rows: Sequence[Sequence[int]], side: str = "right") -> tuple[Tensor, Tensor]:
    """Ragged ids as a matrix, and the mask of its real entries."""
    lengths = torch.tensor([len(row) for row in rows], dtype=torch.long)
    mask = torch.arange(max(map(len, rows), default=0)) < lengths[:, None]
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.zeros(mask.shape, dtype=torch.long)
    ids[mask] = torch.tensor([token for row in rows for token in row], dtype=torch.long)
    return ids, mask


def pictures_of(*ids: Tensor) -> "list[tuple[Picture, ...]] | None":
    """`Rows.pictures` for the rows of these matrices, which should still be on the CPU."""
    if not any(part.numel() and part.max() >= FIRST_PICTURE_ID for part in ids):
        return None
    from lit_rl.text.pictures import pictures_among

    return [pictures_among(row.unique_consecutive().tolist()) for row in torch.cat(ids, 1)]


@dataclass(kw_only=True)
class Rows:
    """A record whose tensors and lists hold one entry per row.

    Fields named `prompt_*` are padded on the left, and other matrices on the right. Rows that begin alike
    share that computation. `group_size` adjacent rows belong together: the samples of one
    prompt, or the two sides of a pair.

    An id of at least `FIRST_PICTURE_ID` is one token of a picture. `pictures` keeps each row's pictures alive, so
    that those ids can be looked up, and is None where no row has any.

    A micro-batch has a `visit` where it shares a long beginning with those before or after it.
    """

    prompt_ids: Tensor
    prompt_mask: Tensor
    group_size: int = 1
    extras: dict[str, Tensor] = field(default_factory=dict)
    pictures: "list[tuple[Picture, ...]] | None" = None
    visit: Visit | None = None

    def __len__(self) -> int:
        return len(self.prompt_ids)

    @property
    def sizes(self) -> Tensor:
        """`[N]`: how many tokens each row puts through the model."""
        return self.prompt_mask.sum(1)

    @property
    def actions(self) -> int:
        return 0

    def prompt_lists(self) -> list[list[int]]:
        """Each row's prompt without its padding."""
        lengths = self.prompt_mask.sum(1).tolist()
        return [row[len(row) - length :] for row, length in zip(self.prompt_ids.tolist(), lengths, strict=True)]

    def distinct_prompts(self) -> tuple[Tensor, Tensor, Tensor]:
        """The ids and mask of each run of equal prompts, and which of them each row has."""
        ids = self.prompt_ids.masked_fill(~self.prompt_mask, -1)
        ids, owner = ids.unique_consecutive(dim=0, return_inverse=True)
        return ids.clamp(min=0), ids >= 0, owner

    def select(self, index: Tensor | slice) -> Self:
        """The rows at these positions, or where a boolean tensor is true."""
        rows = torch.arange(len(self), device=self.prompt_ids.device)[index]
        positions = rows.tolist()
        return self._map(lambda _, x: x[rows] if isinstance(x, Tensor) else [x[i] for i in positions])

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        return self._map(lambda _, x: x.to(device, non_blocking=non_blocking) if isinstance(x, Tensor) else x)

    def trimmed(self) -> Self:
        """Without the columns that are padding in every row."""
        prompt_lengths = self.prompt_mask.sum(1)
        start = self.prompt_ids.shape[1] - int(prompt_lengths.max())
        end = int((self.sizes - prompt_lengths).max())

        def trim(name: str, x: Any) -> Any:
            if not isinstance(x, Tensor) or x.ndim < 2:
                return x
            return x[:, start:] if name.startswith("prompt_") else x[:, :end]

        return self._map(trim)

    def split(self, size: int | None) -> list[Self]:
        """Consecutive pieces of at most `size` rows."""
        size = size or max(len(self), 1)
        return [self.select(slice(start, start + size)).trimmed() for start in range(0, len(self), size)]

    def join(self, *others: Self) -> Self:
        """These rows followed by the others."""

        def joined(name: str, parts: list[Any]) -> Any:
            if isinstance(parts[0], dict):
                keys = [key for key in parts[0] if all(key in part for part in parts)]
                return {key: joined(key, [part[key] for part in parts]) for key in keys}
            if isinstance(parts[0], list):
                return [item for part in parts for item in part]
            if not all(isinstance(part, Tensor) for part in parts):
                return None if isinstance(parts[0], Tensor) else parts[0]
            if parts[0].ndim < 2:
                return torch.cat(parts)
            side = "left" if name.startswith("prompt_") else "right"
            return pad_sequence([row for part in parts for row in part], batch_first=True, padding_side=side)

        every = [self, *others]
        if any(rows.pictures is not None for rows in every):
            every = [replace(rows, pictures=rows.pictures or [()] * len(rows)) for rows in every]
        names = [f.name for f in fields(self)] if others else []
        return replace(self, **{n: joined(n, [getattr(rows, n) for rows in every]) for n in names})

    def _map(self, change: Callable[[str, Any], Any]) -> Self:
        def visit(name: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: visit(key, item) for key, item in value.items()}
            return change(name, value) if isinstance(value, Tensor | list) else value

        return replace(self, **{f.name: visit(f.name, getattr(self, f.name)) for f in fields(self)})


@dataclass(kw_only=True)
class Prompts(Rows):
    """Prompts to sample from.

    Args:
        prompts: Each row's own text or messages.
        columns: Each row's other columns.
        origins: Where each row came from, for error messages.
        index: `[N]`: the row's place in the global batch, or in the data set when evaluating. It seeds
            the row's samples.
    """

    prompts: list[Prompt]
    columns: list[dict[str, Any]]
    origins: list[str]
    index: Tensor


@dataclass(kw_only=True)
class Texts(Rows):
    """Whole texts for a scorer, in `prompt_ids`, with the prompts and replies that they were made from."""

    prompts: list[Prompt]
    replies: list[str]
    origins: list[str]


@dataclass(kw_only=True)
class Sequences(Rows):
    """Prompts with what follows them. In a dialogue `mask` is false on the other party's later turns.

    Args:
        sequence: `[N, T]`, where a row may hold several sequences, as an agent's episode does: the number of the one
            that each token belongs to. A token sees only its own, and only sequence 0 follows the prompt.
    """

    completion_ids: Tensor
    mask: Tensor
    sequence: Tensor | None = None

    @property
    def present(self) -> Tensor:
        """`[N, T]`: every token up to the last action. Later ones cannot affect the loss."""
        return self.mask.flip(1).cumsum(1).flip(1) > 0

    @property
    def sizes(self) -> Tensor:
        return self.prompt_mask.sum(1) + self.present.sum(1)

    @property
    def actions(self) -> int:
        return int(self.mask.sum())

    def spread(self, values: Tensor) -> Tensor:
        """One value per action, `[M, ...]`, laid out as `[N, T, ...]` with zeros elsewhere."""
        return values.new_zeros(*self.mask.shape, *values.shape[1:]).index_put((self.mask,), values)


@dataclass(kw_only=True)
class Completions(Sequences):
    """What a sampler returns.

    Args:
        old_log_probs: `[N, T]`, tempered, before top-k or any other restriction.
        finished: `[N]`: whether the response ended by itself, rather than at the length limit.
        hidden: `[N, T, d]`: the state that each action was chosen from.
    """

    old_log_probs: Tensor
    finished: Tensor
    hidden: Tensor | None = None


class Opening(NamedTuple):
    """What a sequence's first `length` tokens were made from: the prompt as it is tokenised, and its columns."""

    prompt: Prompt
    columns: dict[str, Any]
    length: int


@dataclass(kw_only=True)
class Rollout(Completions):
    """Sampled and scored responses. A group's rows are adjacent.

    In an episode of several turns, `completion_ids` holds all that followed the prompt, and `mask` is false on the
    observations. `hidden` and `ref_hidden` are None unless something needs them and they fit a micro-batch's memory.

    Args:
        rewards: `[N]`, each episode's total. Where a part, or every part, gave None, its group's mean stands in.
        scored: `[N]`: false where every reward returned None. Those responses get no advantage.
        kl: `[N, T]`, from the reference, detached. Zero when `kl_coef` is 0.
        samples: Each response as text, with its prompt and reward parts.
        turn_rewards: `[N, T]`: the part of the total that an environment's steps gave, on each turn's last action.
        verdicts: What each part adds to each total. None where it scored none of the group.
        marked_prompts: Each prompt in the form to tokenise again, in which an environment's text stays text.
        openings: For an agent, those of each row's sequences.
    """

    rewards: Tensor
    scored: Tensor
    kl: Tensor
    samples: list[Sample]
    ref_log_probs: Tensor | None = None
    ref_hidden: Tensor | None = None
    turn_rewards: Tensor | None = None
    verdicts: list[dict[str, float | None]] | None = None
    marked_prompts: list[Prompt] | None = None
    openings: list[list[Opening]] | None = None


@dataclass
class Batch:
    """One rank's share of a global batch, in the forms that the algorithm asked for. It may be empty.

    Args:
        prompts: To sample from.
        rows: To compute a loss on.
        choices: In a label task, each prompt followed by each label.
    """

    prompts: Prompts | None = None
    rows: Rows | None = None
    choices: Sequences | None = None

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        return replace(self, **{k: v.to(device, non_blocking) for k, v in vars(self).items() if v})


@dataclass(kw_only=True)
class UpdatePart:
    """One micro-batch's part in an update.

    Its means divide by the whole update's counts over all ranks, so a loss that is built from them does
    not depend on how the rows were divided.
    """

    rows: Rows
    total_tokens: int
    total_sequences: int
    metrics: dict[str, Tensor] = field(default_factory=dict)

    def token_mean(self, x: Tensor) -> Tensor:
        """Its share of the mean of `x` `[n, T]` over all the update's actions."""
        return torch.where(cast(Sequences, self.rows).mask, x, 0).sum() / max(self.total_tokens, 1)

    def sequence_mean(self, x: Tensor) -> Tensor:
        """Its share of the mean over all the update's sequences. `[n, T]` is first summed over actions."""
        if x.ndim == 2 and x.shape[1] > 1:
            x = torch.where(cast(Sequences, self.rows).mask, x, 0)
        return x.sum() / max(self.total_sequences, 1)

    def pair_mean(self, x: Tensor) -> Tensor:
        """Its share of the mean of `x` `[n / 2]` over all the update's pairs."""
        return 2 * self.sequence_mean(x)

    def log(self, name: str, share: Tensor) -> None:
        """Report one of these means as `train/<name>` or `val/<name>`. The shares are added up for you."""
        self.metrics[name] = share.detach()


@dataclass(kw_only=True)
class ScoredBatch(UpdatePart):
    """What a reward model's `loss` receives: its `scores` `[n]` of `rows`, with gradient."""

    rows: Texts
    scores: Tensor


@dataclass(kw_only=True)
class MicroBatch(UpdatePart):
    """What a policy's `loss` receives.

    Args:
        mask: `[n, T]`, true on actions.
        log_probs: `[n, T]`, of the actions, with gradient.
        hidden: `[M, d]`: the state before each action, for an algorithm's own heads.
    """

    rows: Sequences
    mask: Tensor
    log_probs: Tensor
    hidden: Tensor


@dataclass(kw_only=True)
class OnlineBatch(MicroBatch):
    """The micro-batch of an online algorithm. Its four tensors are `[n, T]`.

    `entropy` and `kl` have gradient.
    """

    rows: Rollout
    old_log_probs: Tensor
    advantages: Tensor
    entropy: Tensor
    kl: Tensor

    @property
    def ratio(self) -> Tensor:
        """Each action's probability now, over its probability when the step began. In the first update it is 1."""
        return torch.where(self.mask, self.log_probs - self.old_log_probs, 0).exp()
