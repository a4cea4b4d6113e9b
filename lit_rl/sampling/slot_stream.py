"""The built-in sampler for episodes. A turn is admitted while others decode, and an episode keeps its slot."""

import gc
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from lit_rl.models.network import align_left
from lit_rl.models.policy import Policy
from lit_rl.sampling.constraints import Stops
from lit_rl.sampling.footprint import LOGITS, PREFILL_TOKENS
from lit_rl.sampling.graphs import replays
from lit_rl.sampling.prepared import PreparedWeights
from lit_rl.sampling.responses import Responses
from lit_rl.sampling.settings import Sampling
from lit_rl.sampling.slot_decoding import SlotDecoding
from lit_rl.sampling.slots import takes_slots
from lit_rl.sampling.turn_stream import Ask, Sampled, Stream, turns_of
from lit_rl.text.codec import Codec
from lit_rl.types import FIRST_PICTURE_ID, Completions, Rows, padded


class Settings(Protocol):
    """What a stream reads of its `Sampler`."""

    policy: Policy
    codec: Codec
    slots: int | None
    cuda_graphs: bool | None
    prefill_tokens: int | None
    prepared_bytes: int | None

    def shrink(self, rows: int) -> bool: ...
    def sample(self, prompts: Rows, sampling: Sampling, seeds: Sequence[Sequence[int]]) -> Completions: ...


@dataclass
class _Seat:
    """What a slot holds. It moves with the slot's contents, and its `number` is its row in `Responses`."""

    number: int
    episode: int | None = None
    ids: list[int] = field(default_factory=list)  # of the latest turn's prompt
    ask: Ask | None = None


class SlotStream(Stream):
    """It starts its turns again with less at once if the device runs out of memory, as `Sampler.sample` does."""

    def __init__(self, sampler: Settings, episodes: int, states: bool, entropy: bool = False) -> None:
        super().__init__()
        self.sampler, self.episodes, self.states, self.entropy = sampler, episodes, states, entropy
        self._batch: _Batch | None = None
        self._installed: ExitStack | None = None

    @property
    def pending(self) -> int:
        return len(self.waiting) + (len(self._batch.asks) if self._batch else 0)

    @torch.no_grad()
    def advance(self) -> list[tuple[Ask, Sampled]]:
        under_way = [*(self._batch.asks if self._batch else ()), *self.waiting]
        try:
            return self._advance()
        except torch.OutOfMemoryError:
            self.close()
            self.waiting = under_way
            # A sharded rank may have failed within a gather, in which the others still wait.
            if self.sampler.policy.sharded or not self.sampler.shrink(self.episodes):
                raise
        gc.collect()  # Only here has the error let go of the failed attempt's tensors.
        torch.cuda.empty_cache()
        warnings.warn(
            "Sampling ran out of memory. It goes on with fewer episodes at once, which is slower.", stacklevel=1
        )
        return []

    def _advance(self) -> list[tuple[Ask, Sampled]]:
        if apart := self._outside_slots():
            return apart
        batch = self._batch = self._batch or _Batch(self.sampler, self.episodes, self.states, self.entropy)
        if self._installed is None:
            self._installed = ExitStack()
            self._installed.enter_context(batch.weights.installed())
        if self.waiting and (room := len(batch.seats) - batch.decoding.count):
            # Episodes that have a slot come first, before it is given to another.
            seated = {seat.episode for seat in batch.seats}
            self.waiting.sort(key=lambda ask: ask.episode not in seated)
            asks, self.waiting = self.waiting[:room], self.waiting[room:]
            batch.admit(asks)
        return batch.decode()

    def _outside_slots(self) -> list[tuple[Ask, Sampled]]:
        """The turns with pictures, if the model takes those in some other way than in slots."""
        policy = self.sampler.policy
        asks = [ask for ask in self.waiting if max(ask.ids) >= FIRST_PICTURE_ID] if policy.sight else []
        if not asks or takes_slots(policy, pictures=True):
            return []
        self.rest()
        asks = [ask for ask in asks if ask.sampling == asks[0].sampling]
        self.waiting = [ask for ask in self.waiting if ask not in asks]
        (ids, mask), limits = padded([ask.ids for ask in asks], "left"), torch.tensor([ask.limit for ask in asks])
        rows = Rows(prompt_ids=ids, prompt_mask=mask, extras={"limits": limits}).to(policy.device)
        return turns_of(asks, self.sampler.sample(rows, asks[0].sampling, [ask.seed for ask in asks]))

    def forget(self, episode: int) -> None:
        for seat in self._batch.seats if self._batch else ():
            seat.episode = None if seat.episode == episode else seat.episode

    def rest(self) -> None:
        if self._installed:
            self._installed.close()
            self._installed = None

    def close(self) -> None:
        self.rest()
        self._batch = None


class _Batch:
    """The turns that are being decoded are in the first slots. Episodes that wait for their worlds are behind them."""

    def __init__(self, sampler: Settings, episodes: int, states: bool, entropy: bool) -> None:
        self.policy, self.codec, self.states, self.entropy = sampler.policy, sampler.codec, states, entropy
        size, graphs = min(sampler.slots or episodes, episodes), bool(sampler.cuda_graphs) and replays(self.policy)
        self.decoding = SlotDecoding(self.policy, size, graphs, sampler.prefill_tokens or PREFILL_TOKENS)
        self.slots, self.seats = self.decoding.slots, [_Seat(number) for number in range(size)]
        self.weights = PreparedWeights(self.policy, sampler.prepared_bytes)
        self.responses: list[Responses] = []  # one for each `Sampling` in use, with a row for each seat

    @property
    def asks(self) -> list[Ask]:
        return [seat.ask for seat in self.seats[: self.decoding.count] if seat.ask]

    def admit(self, asks: Sequence[Ask]) -> None:
        """Give each turn a slot, and compute what that lacks of its prompt. A shared prompt is computed once."""
        decoding, idle, chosen = self.decoding, self.seats[self.decoding.count :], {}
        for ask in asks:
            if own := [seat for seat in idle if seat.episode == ask.episode]:
                chosen[ask] = max(own, key=lambda seat: len(seat.ids) * (seat.ids == ask.ids[: len(seat.ids)]))
                idle.remove(chosen[ask])
        known, new = list(chosen), [ask for ask in asks if ask not in chosen]
        idle.sort(key=lambda seat: seat.episode is not None)
        chosen |= zip(new, idle, strict=False)
        # A member of a group that comes later than the others starts from a copy of one of their slots.
        donors = {tuple(seat.ids): seat for seat in self.seats if seat.ids} if new else {}
        copied = {ask: donor for ask in new if (donor := donors.get(tuple(ask.ids)))}
        new = [ask for ask in new if ask not in copied]
        self._copy([self.seats.index(chosen[ask]) for ask in copied], list(map(self.seats.index, copied.values())))
        known += copied

        first, middle = decoding.count, decoding.count + len(known)
        asked = {chosen[ask].number: ask for ask in known}
        places = _brought_forward([seat.number in asked for seat in self.seats[first:]])
        known = [asked[self.seats[first + place].number] for place in places]
        self._move([chosen[ask] for ask in (*known, *new)], first)
        self.slots.most = max(self.slots.most, *(len(ask.ids) + ask.limit for ask in asks))
        states = [decoding.hidden] if first else []
        states += [self._resume(known, first)] if known else []
        states += [decoding.fill(self._rows(new), middle)] if new else []
        for ask, seat in chosen.items():
            seat.episode, seat.ids, seat.ask = ask.episode, ask.ids, ask
        decoding.hidden, decoding.count = torch.cat(states), first + len(asks)
        decoding.longest = int(self.slots.lengths[: decoding.count].max())
        self._restart(chosen)

    def decode(self) -> list[tuple[Ask, Sampled]]:
        """A few steps, after which the turns that are done leave the batch."""
        decoding, groups = self.decoding, self._groups()
        for step in range(decoding.interval):
            tokens, live = self._choose(groups)
            if step + 1 < decoding.interval:
                decoding.append(tokens, live)
        going, seats = live.tolist(), self.seats[: decoding.count]
        done = self._results([seat for seat, goes in zip(seats, going, strict=True) if not goes])
        if done:
            decoding.count, order = sum(going), _brought_forward(going)
            self._move([seats[place] for place in order], 0)
            tokens, live = tokens[order], live[order]
        if decoding.count:
            decoding.append(tokens, live)
        if done and decoding.count:
            decoding.longest = int(self.slots.lengths[: decoding.count].max())
        return done

    def _rows(self, asks: Sequence[Ask]) -> Rows:
        ids, mask = padded([ask.ids for ask in asks], "left")
        return Rows(prompt_ids=ids, prompt_mask=mask).to(self.policy.device)

    def _tensor(self, numbers: Sequence[int | Sequence[int]]) -> Tensor:
        return self.slots.lengths.new_tensor(numbers)

    def _resume(self, asks: Sequence[Ask], first: int) -> Tensor:
        rows = self._rows(asks)
        return self.decoding.feed_what_is_new(*align_left(rows.prompt_ids, rows.prompt_mask), first)

    def _copy(self, here: Sequence[int], there: Sequence[int]) -> None:
        if here:
            to, source = self._tensor(here), self._tensor(there)
            for tensor in self.slots.contents:
                tensor[to] = tensor[source]

    def _move(self, seats: Sequence[_Seat], first: int) -> None:
        """Swap these seats, with what their slots hold, into the places from `first` on."""
        before = {seat.number: place for place, seat in enumerate(self.seats)}
        now = dict(before)
        for place, seat in enumerate(seats, first):
            other, old = self.seats[place], now[seat.number]
            self.seats[place], self.seats[old], now[other.number], now[seat.number] = seat, other, old, place
        moved = [number for number in now if now[number] != before[number]]
        self._copy([now[number] for number in moved], [before[number] for number in moved])

    def _restart(self, chosen: dict[Ask, _Seat]) -> None:
        samplings = [ask.sampling for ask in self.asks]
        self.responses = [responses for responses in self.responses if responses.sampling in samplings]
        for sampling in samplings:
            if all(responses.sampling != sampling for responses in self.responses):
                blank = self._tensor([[0]] * len(self.seats))
                limits = {"limits": blank[:, 0] + sampling.max_new_tokens}
                rows, seeds = Rows(prompt_ids=blank, prompt_mask=blank == 0, extras=limits), [[0]] * len(blank)
                stops = Stops(sampling, self.codec)
                self.responses.append(Responses(rows, sampling, stops, seeds, None, self.states, self.entropy))
        for responses in self.responses:
            if asks := [ask for ask in chosen if ask.sampling == responses.sampling]:
                numbers = self._tensor([chosen[ask].number for ask in asks])
                responses.restart(numbers, [ask.limit for ask in asks], [ask.seed for ask in asks])

    def _under(self, responses: Responses, seat: _Seat) -> bool:
        return len(self.responses) == 1 or (seat.ask is not None and seat.ask.sampling == responses.sampling)

    def _groups(self) -> list[tuple[Responses, Tensor, Tensor]]:
        """The slots whose tokens are chosen together, with their rows in their `Responses`."""
        at_once, groups = max(1, LOGITS // self.policy.shortcuts.logits), []
        for responses in self.responses:
            seats = enumerate(self.seats[: self.decoding.count])
            if pairs := [(place, seat.number) for place, seat in seats if self._under(responses, seat)]:
                groups += [(responses, part[:, 0], part[:, 1]) for part in self._tensor(pairs).split(at_once)]
        return groups

    def _choose(self, groups: list[tuple[Responses, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        tokens = self.slots.lengths.new_zeros(self.decoding.count)
        live, head = tokens.bool(), self.weights.head
        for responses, places, rows in groups:
            hidden = self.decoding.hidden[places]
            with self.policy.autocast():
                logits = head(hidden)
            tokens[places], live[places] = responses.extend(rows, hidden, logits)
        return tokens, live

    def _results(self, seats: list[_Seat]) -> list[tuple[Ask, Sampled]]:
        done = []
        for responses in self.responses:
            if own := [seat for seat in seats if self._under(responses, seat)]:
                rows, hidden = self._tensor([seat.number for seat in own]), responses.hidden
                lists = (x[rows].tolist() for x in (responses.ids, responses.lengths, responses.finished))
                sums = [None] * len(own) if responses.entropy is None else responses.entropy[rows].tolist()
                for seat, ids, length, finished, summed in zip(own, *lists, sums, strict=True):
                    assert seat.ask
                    log_probs = responses.log_probs[seat.number, :length].clone()
                    states = None if hidden is None else hidden[seat.number, :length].clone()
                    done.append(
                        (seat.ask, Sampled(ids[:length], finished, log_probs, states, summed and summed / length))
                    )
        return done


def _brought_forward(wanted: list[bool]) -> list[int]:
    """The wanted places, in the order that moves the fewest of them to the front."""
    count = sum(wanted)
    strays = (place for place in range(count, len(wanted)) if wanted[place])
    return [place if wanted[place] else next(strays) for place in range(count)]
