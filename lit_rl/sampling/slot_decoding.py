"""Decoding in a cache of fixed shape. A finished row's slot goes to a waiting one, or is kept for its next turn."""

import torch
from torch import Tensor

from lit_rl.models.network import align_left
from lit_rl.models.policy import Policy
from lit_rl.sampling.beginnings import PromptQueue
from lit_rl.sampling.footprint import PREFILL_TOKENS
from lit_rl.sampling.graphs import Graphs
from lit_rl.sampling.slots import Slots
from lit_rl.types import Rows

# Asking an accelerator which rows have finished makes the host wait for it, so ask only this often.
CPU_CHECK_INTERVAL, ACCELERATOR_CHECK_INTERVAL = 1, 8


class SlotDecoding:
    """Decodes at most `size` rows at once, in the first slots of its cache. It has the interface of `Decoding`."""

    hidden: Tensor

    def __init__(self, policy: Policy, size: int, graphs: bool, prefill_tokens: int = PREFILL_TOKENS) -> None:
        self.slots, self.prefill_tokens = Slots(policy, size), prefill_tokens
        self.step = Graphs(self.slots).step if graphs else self.slots.step
        self.interval = CPU_CHECK_INTERVAL if policy.device.type == "cpu" else ACCELERATOR_CHECK_INTERVAL
        self.owners = torch.zeros_like(self.slots.lengths)  # the row in each slot
        self.episodes = torch.full_like(self.owners, -1)  # and its episode
        self.count = self.waiting = self.steps = self.longest = 0
        # Computed prompts: their cache, the state after each, and which of them each of the next rows has.
        self.ready: tuple[Slots, Tensor, list[int]] | None = None

    @property
    def rows(self) -> Tensor:
        return self.owners[: self.count]

    def start(self, prompts: Rows, limit: int) -> None:
        """Begin on `prompts`, whose responses have at most `limit` tokens. Episodes that have a slot go on in it."""
        self.prompts, self.limit, self.steps = prompts, limit, 0
        self.slots.most = prompts.prompt_ids.shape[1] + limit
        if not self._resume():
            self._enqueue(prompts)
            self.waiting, self.count = len(prompts), min(len(prompts), len(self.owners))
            self.episodes.fill_(-1)
            self._admit(torch.arange(self.count, device=self.owners.device))
        self.longest = int(self.slots.lengths[: self.count].max())

    def advance(self, tokens: Tensor, live: Tensor) -> bool:
        """Feed each row that is `live` its next token. Returns whether any row is left."""
        self.steps += 1
        if self.steps % self.interval and self.steps != self.limit:
            self.append(tokens, live)
            return True
        free = (~live).nonzero()[:, 0]
        if len(free) and not self.waiting:
            order = self._bring_forward(live)
            tokens, live, free = tokens[order], live[order], free[:0]
        if len(free) < self.count:
            self.append(tokens, live)
        if len(free):
            self._admit(free[: self.waiting])
        if self.count:
            self.longest = int(self.slots.lengths[: self.count].max())
        return self.count > 0

    def append(self, tokens: Tensor, live: Tensor) -> None:
        """One decode step. It never waits for the device."""
        self.longest += 1
        self.slots.reserve(self.longest)
        # Inference mode saves some bookkeeping in each operation. The weights that FSDP gathers must outlive it.
        with self.slots.attending(), torch.no_grad() if self.slots.model.sharded else torch.inference_mode():
            self.hidden = self.step(tokens)
        self.slots.lengths[: self.count] += live

    def _enqueue(self, prompts: Rows) -> None:
        self.ready = None
        self.queue = PromptQueue(self.slots.model, prompts, len(self.owners), self.prefill_tokens)

    def _admit(self, free: Tensor) -> None:
        """Give the `free` slots to the next rows that wait."""
        first = len(self.prompts) - self.waiting
        rows = torch.arange(first, first + len(free), device=free.device)
        self.owners[free] = rows
        if "episode" in self.prompts.extras:
            self.episodes[free] = self.prompts.extras["episode"][rows]
        states = self._next_prompts(free)
        self.hidden = self.hidden.index_copy(0, free, states) if first else states
        self.waiting -= len(free)

    def _next_prompts(self, free: Tensor) -> Tensor:
        states: list[Tensor] = []
        while (done := sum(map(len, states))) < len(free):
            states.append(self._copy_prompts(free[done:]))
        return torch.cat(states)

    def _copy_prompts(self, free: Tensor) -> Tensor:
        """Fill the first of the `free` slots from one batch of prompts, and return the states of those it filled."""
        source, hidden, places = self.ready or self.queue.pop()
        theirs, rest = free.new_tensor(places[: len(free)]), places[len(free) :]
        self.ready = (source, hidden, rest) if rest else None
        self.slots.copy(free[: len(theirs)], source, theirs)
        return hidden[theirs]

    def _resume(self) -> bool:
        """If every row's episode has a slot, feed each the tokens that its slot lacks."""
        if "episode" not in self.prompts.extras:
            return False
        matches = self.episodes[:, None] == self.prompts.extras["episode"]
        if not (matches.sum(0) == 1).all() or matches.any(1).sum() < len(self.prompts):
            return False
        self.owners.copy_(matches.int().argmax(1))
        self._bring_forward(matches.any(1))
        ids, mask = align_left(self.prompts.prompt_ids[self.rows], self.prompts.prompt_mask[self.rows])
        self.hidden = self.feed_what_is_new(ids, mask)
        return True

    def feed_what_is_new(self, ids: Tensor, mask: Tensor, first: int = 0) -> Tensor:
        """Make the slots from `first` on hold these rows, keeping what matches. Returns the state after each."""
        known = self.slots.rewind(ids, mask.sum(1) - 1, first)
        new = mask & (torch.arange(ids.shape[1], device=ids.device) >= known[:, None])
        return self.slots.feed(*align_left(ids, new), self.prefill_tokens, first)

    def fill(self, prompts: Rows, first: int) -> Tensor:
        """Put new prompts in the slots from `first` on. Returns the state after each."""
        self._enqueue(prompts)
        return self._next_prompts(torch.arange(first, first + len(prompts), device=self.owners.device))

    def _bring_forward(self, wanted: Tensor) -> Tensor:
        """Go on with the `wanted` slots alone, by swapping them to the front. Returns where each one was."""
        self.count = int(wanted.sum())
        holes, strays = (~wanted[: self.count]).nonzero()[:, 0], wanted[self.count :].nonzero()[:, 0] + self.count
        if len(holes):
            here, there = torch.cat([holes, strays]), torch.cat([strays, holes])
            for tensor in (self.owners, self.episodes, *self.slots.contents):
                tensor[here] = tensor[there]
        return torch.arange(self.count, device=wanted.device).index_copy(0, holes, strays)
