"""Responses as they grow: from each row's state to its next token."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lit_rl.sampling.constraints import Stops, draw, forbid_repeats, token_limits
from lit_rl.sampling.settings import Sampling
from lit_rl.types import ENTROPY, Completions, Rows

# (logits [n, V], hidden [n, d], previous token [n]) -> the logits to sample from, before temperature.
Guide = Callable[[Tensor, Tensor, Tensor], Tensor]


def uniforms(seeds: Sequence[Sequence[int]], length: int) -> Tensor:
    """`[N, length]` random numbers. Each row depends on its own seeds alone, whatever batch it is in."""
    return torch.from_numpy(np.stack([np.random.default_rng(s).random(length, np.float32) for s in seeds]))


class Responses:
    """One response for each row of `prompts`. Any of the rows can be extended together, whatever their lengths."""

    def __init__(
        self,
        prompts: Rows,
        sampling: Sampling,
        stops: Stops,
        seeds: Sequence[Sequence[int]],
        guide: Guide | None,
        states: bool,
        entropy: bool = False,
    ) -> None:
        self.prompts, self.sampling, self.stops, self.guide, self.states = prompts, sampling, stops, guide, states
        self.limits = token_limits(prompts, sampling)
        self.limit = int(self.limits.max())
        # A row that has ended may stay in the batch for a while, and write zeros past its end.
        self.noise = uniforms(seeds, self.limit + 1).to(self.limits.device)
        self.ids, self.log_probs = torch.zeros_like(self.noise, dtype=torch.long), torch.zeros_like(self.noise)
        self.hidden: Tensor | None = None
        self.entropy = torch.zeros_like(self.noise[:, 0]) if entropy else None  # each row's sum
        self.lengths, self.previous = torch.zeros_like(self.limits), prompts.prompt_ids[:, -1].clone()
        self.finished = torch.zeros_like(self.limits, dtype=torch.bool)
        self.stop_ids = self.ids.new_tensor(stops.ids)

    def restart(self, rows: Tensor, limits: Sequence[int], seeds: Sequence[Sequence[int]]) -> None:
        """Begin new responses in these `rows`, which are not guided. Their limits must be within `limit`."""
        self.limits[rows] = self.limits.new_tensor(limits)
        self.noise[rows] = uniforms(seeds, self.limit + 1).to(rows.device)
        self.lengths[rows], self.finished[rows] = 0, False
        if self.entropy is not None:
            self.entropy[rows] = 0

    def extend(self, rows: Tensor, hidden: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Choose a token for each of `rows` `[n]`. Returns the tokens, and which of the rows go on."""
        sampling, temperature = self.sampling, self.sampling.temperature or 1.0
        lengths, finished, limits = self.lengths[rows], self.finished[rows], self.limits[rows]
        live = ~finished & (lengths < limits)

        tempered = (logits if temperature == 1 else logits / temperature).log_softmax(1)
        allowed = tempered if self.guide is None else self.guide(logits, hidden, self.previous[rows]) / temperature
        if sampling.min_new_tokens:
            early = torch.where(lengths < sampling.min_new_tokens, -torch.inf, 0.0).to(allowed.dtype)
            allowed = allowed.index_add(1, self.stop_ids, early[:, None].expand(-1, len(self.stop_ids)))
        if sampling.no_repeat_ngram_size:
            allowed = forbid_repeats(allowed, self.ids[rows], lengths, sampling.no_repeat_ngram_size)
        tokens = draw(allowed, sampling, self.noise[rows, lengths])

        self.previous[rows], self.ids[rows, lengths] = tokens, tokens * live
        self.log_probs[rows, lengths] = torch.where(live, tempered.gather(1, tokens[:, None])[:, 0], 0)
        if self.entropy is not None:
            terms = tempered.exp().mul_(tempered).nan_to_num_()  # A token that cannot be drawn gives 0 · −inf.
            self.entropy[rows] -= torch.where(live, terms.sum(1), 0)
        if self.states:
            self.hidden = hidden.new_zeros(*self.ids.shape, hidden.shape[1]) if self.hidden is None else self.hidden
            self.hidden[rows, lengths] = torch.where(live[:, None], hidden, 0)
        lengths = lengths + live
        stopped = (tokens[:, None] == self.stop_ids).any(1)
        if self.stops.strings:
            stopped |= self.stops.reached_string(self.ids[rows], lengths, sampling.min_new_tokens)
        self.lengths[rows], self.finished[rows] = lengths, finished | (live & stopped)
        return tokens, live & ~stopped & (lengths < limits)

    def completions(self) -> Completions:
        return Completions(
            prompt_ids=self.prompts.prompt_ids,
            prompt_mask=self.prompts.prompt_mask,
            group_size=self.prompts.group_size,
            completion_ids=self.ids,
            mask=torch.arange(self.limit + 1, device=self.ids.device) < self.lengths[:, None],
            old_log_probs=self.log_probs,
            finished=self.finished,
            hidden=self.hidden,
            extras={} if self.entropy is None else {ENTROPY: self.entropy / self.lengths.clamp(min=1)},
        ).trimmed()
