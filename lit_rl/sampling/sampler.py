"""The built-in sampler: a prompt is computed once for its group, and a finished row makes way for another."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from lit_rl.errors import require
from lit_rl.models.policy import Policy
from lit_rl.sampling.beam import beam_search
from lit_rl.sampling.constraints import Stops
from lit_rl.sampling.decoding import Decoding, start_decoding
from lit_rl.sampling.graphs import replays
from lit_rl.sampling.prepared import PreparedWeights
from lit_rl.sampling.responses import Guide, Responses
from lit_rl.sampling.settings import Sampling
from lit_rl.sampling.slot_decoding import SlotDecoding
from lit_rl.sampling.slots import takes_slots
from lit_rl.text.codec import Codec
from lit_rl.types import Completions, Rows


class Samples(Protocol):
    """What the built-in sampler has in common with one that asks servers."""

    def session(self, *, turns: bool = False, states: bool = True) -> AbstractContextManager[None]: ...
    def sample(
        self, prompts: Rows, sampling: Sampling, seeds: Sequence[Sequence[int]], guide: Guide | None = None
    ) -> Completions: ...


@dataclass
class _Session:
    turns: bool
    states: bool
    weights: PreparedWeights | None = None
    decoding: SlotDecoding | None = None


class Sampler:
    """Token ids in; token ids, log-probs and finish reasons out.

    Args:
        slots: The most rows that are decoded at once; by default all.
        cuda_graphs: Whether to replay each decode step as a CUDA graph, on a GPU; by default it does not.
    """

    def __init__(self, policy: Policy, codec: Codec, slots: int | None = None, cuda_graphs: bool | None = None) -> None:
        self.policy, self.codec, self.slots, self.cuda_graphs = policy, codec, slots, cuda_graphs
        self._session: _Session | None = None

    @contextmanager
    def session(self, *, turns: bool = False, states: bool = True) -> Iterator[None]:
        """A stretch in which the weights do not change, so that they are prepared only once.

        Args:
            turns: Keep the cache between calls, for rows that name their episode in `extras["episode"]`.
            states: Whether completions have their `hidden` states.
        """
        outer, self._session = self._session, _Session(turns, states)
        try:
            yield
        finally:
            self._session = outer

    @torch.no_grad()
    def sample(
        self, prompts: Rows, sampling: Sampling, seeds: Sequence[Sequence[int]], guide: Guide | None = None
    ) -> Completions:
        """One response for each row of `prompts`. Its tokens depend on its own seeds, and on no other row."""
        session, stops = self._session or _Session(turns=False, states=True), Stops(sampling, self.codec)
        if sampling.num_beams > 1:
            require(guide is None, "Beam search cannot be guided. Set num_beams to 1, or guidance to 0.")
            beams = beam_search(self.policy, prompts, sampling, stops)
            return beams if session.states else replace(beams, hidden=None)

        size = min(self.slots or len(prompts), len(prompts))
        in_slots = self._slot_decoding(size, session)
        session.weights = session.weights or PreparedWeights(self.policy)
        responses, head = Responses(prompts, sampling, stops, seeds, guide, session.states), session.weights.head

        def finish(decoding: Decoding | SlotDecoding) -> None:
            going = True
            while going:
                with self.policy.autocast():
                    logits = head(decoding.hidden)
                going = decoding.advance(*responses.extend(decoding.rows, decoding.hidden, logits))

        with session.weights.installed():
            if in_slots:
                in_slots.start(prompts, responses.limit)
                finish(in_slots)
            else:
                for rows in torch.arange(len(prompts), device=self.policy.device).split(size):
                    finish(start_decoding(self.policy, prompts, rows))
        return responses.completions()

    def _slot_decoding(self, size: int, session: _Session) -> SlotDecoding | None:
        """That of the last turn, or a new one. None if the model cannot decode in slots."""
        policy, decoding = self.policy, session.decoding
        if not takes_slots(policy):
            return None
        if decoding is None or len(decoding.owners) < size:
            decoding = SlotDecoding(policy, size, graphs=bool(self.cuda_graphs) and replays(policy))
        session.decoding = decoding if session.turns else None
        return decoding
