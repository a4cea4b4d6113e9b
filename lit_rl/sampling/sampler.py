"""The built-in sampler: a prompt is computed once for its group, and a finished row makes way for another."""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from lit_rl.errors import require, require_at_least
from lit_rl.models.policy import Policy
from lit_rl.sampling.beam import beam_search
from lit_rl.sampling.constraints import Stops
from lit_rl.sampling.decoding import Decoding, start_decoding
from lit_rl.sampling.footprint import LOGITS, PREFILL_TOKENS
from lit_rl.sampling.graphs import replays
from lit_rl.sampling.prepared import PreparedWeights, usual_room
from lit_rl.sampling.responses import Guide, Responses
from lit_rl.sampling.settings import Sampling
from lit_rl.sampling.slot_decoding import SlotDecoding
from lit_rl.sampling.slot_stream import SlotStream
from lit_rl.sampling.slots import takes_slots
from lit_rl.sampling.turn_stream import Stream
from lit_rl.text.codec import Codec
from lit_rl.types import Completions, Rows

# Smaller pieces of a prompt would save no memory to speak of.
LEAST_PREFILL = 16


class Samples(Protocol):
    """What the built-in sampler has in common with one that asks servers."""

    def session(
        self, *, turns: bool = False, states: bool = True, entropy: bool = False
    ) -> AbstractContextManager[None]: ...
    def sample(
        self, prompts: Rows, sampling: Sampling, seeds: Sequence[Sequence[int]], guide: Guide | None = None
    ) -> Completions: ...
    def stream(self, size: int, sampling: Sampling) -> Stream | None: ...


@dataclass
class _Session:
    turns: bool
    states: bool
    entropy: bool = False
    weights: PreparedWeights | None = None
    decoding: SlotDecoding | None = None


class Sampler:
    """Token ids in; token ids, log-probs and finish reasons out.

    If the device runs out of memory, it halves `slots`, `prefill_tokens` and `prepared_bytes`, and tries again.

    Args:
        slots: The most rows that are decoded at once; by default all.
        cuda_graphs: Whether to replay each decode step as a CUDA graph, on a GPU; by default it does not.
        prefill_tokens: The most tokens of prompts in one pass through the model; by default 8,192.
        prepared_bytes: The most memory for faster copies of the weights; by default 4 GiB, or a quarter of a GPU.
    """

    def __init__(
        self,
        policy: Policy,
        codec: Codec,
        slots: int | None = None,
        cuda_graphs: bool | None = None,
        prefill_tokens: int | None = None,
        prepared_bytes: int | None = None,
    ) -> None:
        require_at_least(1, prefill_tokens=prefill_tokens)
        self.policy, self.codec, self.slots, self.cuda_graphs = policy, codec, slots, cuda_graphs
        self.prefill_tokens, self.prepared_bytes = prefill_tokens, prepared_bytes
        self._session: _Session | None = None

    @contextmanager
    def session(self, *, turns: bool = False, states: bool = True, entropy: bool = False) -> Iterator[None]:
        """A stretch in which the weights do not change, so that they are prepared only once.

        Args:
            turns: Keep the cache between calls, for rows that name their episode in `extras["episode"]`.
            states: Whether completions have their `hidden` states.
            entropy: Whether their `extras` have each row's mean entropy, before top-k or any other restriction.
        """
        outer, self._session = self._session, _Session(turns, states, entropy)
        try:
            yield
        finally:
            self._session = outer

    @torch.no_grad()
    def sample(
        self, prompts: Rows, sampling: Sampling, seeds: Sequence[Sequence[int]], guide: Guide | None = None
    ) -> Completions:
        """One response for each row of `prompts`. Its tokens depend on its own seeds, and on no other row."""
        session = self._session or _Session(turns=False, states=True)
        before = self.slots, self.prefill_tokens, self.prepared_bytes
        while True:
            try:
                with self.policy.sampling():
                    completions = self._sample(prompts, sampling, seeds, guide, session)
                break
            except torch.OutOfMemoryError:
                session.weights = session.decoding = None
                # A sharded rank may have failed within a gather, in which the others still wait.
                if self.policy.sharded or not self.shrink(len(prompts)):
                    self.slots, self.prefill_tokens, self.prepared_bytes = before
                    raise
            gc.collect()  # Only here has the error let go of the failed attempt's tensors.
            torch.cuda.empty_cache()
        if before != (self.slots, self.prefill_tokens, self.prepared_bytes):
            warnings.warn(
                f"Sampling ran out of memory. It goes on with {self.slots or len(prompts)} rows at once and "
                f"{self.prefill_tokens} prompt tokens in a pass, which is slower but gives the same results.",
                stacklevel=3,
            )
        return completions

    def stream(self, size: int, sampling: Sampling) -> Stream | None:
        """For the turns of `size` episodes, which come and go while others decode. None if that cannot be done."""
        if sampling.num_beams > 1 or not takes_slots(self.policy):
            return None
        session = self._session or _Session(turns=False, states=True)
        return SlotStream(self, size, session.states, session.entropy)

    def shrink(self, rows: int) -> bool:
        """Halve whatever takes memory. Returns whether anything was left to give up."""
        size, tokens = min(self.slots or rows, rows), self.prefill_tokens or PREFILL_TOKENS
        room = usual_room(self.policy.device) if self.prepared_bytes is None else self.prepared_bytes
        least = size == 1 and tokens <= LEAST_PREFILL
        self.slots = size // 2 or self.slots
        self.prefill_tokens = max(tokens // 2, min(tokens, LEAST_PREFILL))
        self.prepared_bytes = 0 if least else room // 2
        return not least or room > 0

    def _sample(
        self, prompts: Rows, sampling: Sampling, seeds: Sequence[Sequence[int]], guide: Guide | None, session: _Session
    ) -> Completions:
        stops, tokens = Stops(sampling, self.codec), self.prefill_tokens or PREFILL_TOKENS
        if sampling.num_beams > 1:
            require(guide is None, "Beam search cannot be guided. Set num_beams to 1, or guidance to 0.")
            beams = beam_search(self.policy, prompts, sampling, stops, tokens)
            return beams if session.states else replace(beams, hidden=None)

        size = min(self.slots or len(prompts), len(prompts))
        fixed = takes_slots(self.policy, self.policy.has_pictures(prompts.prompt_ids))
        in_slots = self._slot_decoding(size, tokens, session) if fixed else None
        session.weights = session.weights or PreparedWeights(self.policy, self.prepared_bytes)
        responses = Responses(prompts, sampling, stops, seeds, guide, session.states, session.entropy)
        head, at_once = session.weights.head, max(1, LOGITS // self.policy.shortcuts.logits)

        def choose(rows: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
            with self.policy.autocast():
                logits = head(hidden)
            return responses.extend(rows, hidden, logits)

        def finish(decoding: Decoding | SlotDecoding) -> None:
            going = True
            while going:
                if len(decoding.rows) <= at_once:
                    going = decoding.advance(*choose(decoding.rows, decoding.hidden))
                else:
                    parts = map(choose, decoding.rows.split(at_once), decoding.hidden.split(at_once))
                    going = decoding.advance(*map(torch.cat, zip(*parts, strict=True)))

        with session.weights.installed():
            if in_slots:
                in_slots.start(prompts, responses.limit)
                finish(in_slots)
            else:
                for rows in torch.arange(len(prompts), device=self.policy.device).split(size):
                    finish(start_decoding(self.policy, prompts, rows, tokens))
        return responses.completions()

    def _slot_decoding(self, size: int, tokens: int, session: _Session) -> SlotDecoding:
        """That of the last turn, or a new one."""
        policy, decoding = self.policy, session.decoding
        if decoding is None or len(decoding.owners) < size:
            decoding = SlotDecoding(policy, size, bool(self.cuda_graphs) and replays(policy), tokens)
        session.decoding = decoding if session.turns else None
        return decoding
