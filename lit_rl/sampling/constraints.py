"""What may be sampled, and when a response is over."""

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.sampling.settings import Sampling
from lit_rl.text.codec import Codec
from lit_rl.types import Rows


class Stops:
    """The token ids and the strings that end a response."""

    def __init__(self, sampling: Sampling, codec: Codec) -> None:
        self.codec, self.keeps = codec, sampling.keep_stop
        added = codec.tokenizer.get_added_vocab() if sampling.stops else {}
        stops = [added.get(stop, stop) for stop in sampling.stops]
        self.ids = codec.stop_ids + [stop for stop in stops if isinstance(stop, int)]
        self.strings = [stop for stop in stops if isinstance(stop, str)]
        for token in self.ids:
            require(0 <= token < codec.vocabulary, f"The stop id {token} is not in the model's vocabulary.")

    def reached_string(self, ids: Tensor, lengths: Tensor, min_tokens: int) -> Tensor:
        """`[n]`: whether a stop string ends the first `lengths` of `ids`. Only a string needs tokens on the host."""
        if not self.strings:
            return ids.new_zeros(len(ids), dtype=torch.bool)
        reach = max(len(string.encode()) for string in self.strings) + 1
        recent = _last(ids, lengths, reach, min_tokens).tolist()
        tails = [self.codec.decode([token for token in row if token >= 0]) for row in recent]
        return torch.tensor([any(s in tail for s in self.strings) for tail in tails], device=ids.device)

    def text(self, ids: list[int], finished: bool, continues_text: bool, min_tokens: int = 0) -> str:
        """A response without whatever stopped it, unless that is one of `stop` and is to be kept."""
        stopped_by_id = finished and ids[-1] in self.ids
        drops_last = stopped_by_id and (not self.keeps or ids[-1] in self.codec.stop_ids)
        text = self.codec.decode(ids[:-1] if drops_last else ids, continues_text)
        if finished and self.strings and not stopped_by_id:
            # A stop string within the minimum length did not end the response.
            kept = len(self.codec.decode(ids[:min_tokens], continues_text))
            found = [(text.find(string, kept), len(string) * self.keeps) for string in self.strings]
            return text[: min((place + length for place, length in found if place >= 0), default=len(text))]
        return text


def token_limits(prompts: Rows, sampling: Sampling) -> Tensor:
    """`[N]`: the most tokens in each response. Rows may bring their own, in `extras["limits"]`."""
    return prompts.extras.get("limits", sampling.limits(prompts.prompt_mask.sum(1)))


def _last(ids: Tensor, lengths: Tensor, count: int, start: int = 0) -> Tensor:
    """`[n, count]`: the tokens before each row's length, with -1 in the places before `start`."""
    places = lengths[:, None] + torch.arange(-count, 0, device=ids.device)
    return torch.where(places >= start, ids.gather(1, places.clamp(min=0)), -1)


def forbid_repeats(logits: Tensor, ids: Tensor, lengths: Tensor, size: int) -> Tensor:
    """Rule out each token that would complete an n-gram already in the first `lengths` `[n]` of `ids` `[n, t]`."""
    if ids.shape[1] < size:
        return logits
    grams = ids.unfold(1, size, 1)
    within = torch.arange(size, ids.shape[1] + 1, device=ids.device) <= lengths[:, None]
    repeats = within & (grams[..., :-1] == _last(ids, lengths, size - 1)[:, None]).all(2)
    return logits.scatter_add(1, grams[..., -1], torch.where(repeats, -torch.inf, 0.0))


def draw(logits: Tensor, sampling: Sampling, uniform: Tensor) -> Tensor:
    """One token per row of tempered log-probs `[n, V]`, decided by one uniform number `[n]`.

    Inverting the cumulative sum is many times faster than `torch.multinomial`, and lets every sequence
    bring its own random numbers.
    """
    if sampling.temperature == 0:
        return logits.argmax(1)
    candidates = None
    if sampling.top_k or sampling.top_p < 1:
        logits, candidates = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    probs, allowed = logits.softmax(1), None
    if sampling.top_p < 1:
        allowed = probs.cumsum(1) - probs < sampling.top_p
        probs = probs * allowed
    if sampling.exploration:
        allowed = logits.isfinite() if allowed is None else allowed & logits.isfinite()
        even = allowed / allowed.sum(1, keepdim=True)
        probs = torch.lerp(probs / probs.sum(1, keepdim=True), even, sampling.exploration)
    cumulative = probs.cumsum_(1)
    # Staying below the total keeps rounding from ever reaching a token of probability 0.
    point = uniform.clamp(max=1 - 2**-22)[:, None] * cumulative[:, -1:]
    chosen = torch.searchsorted(cumulative, point, right=True).clamp(max=cumulative.shape[1] - 1)
    return (chosen if candidates is None else candidates.gather(1, chosen))[:, 0]
