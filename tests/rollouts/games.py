"""A game for tiny random models, and a collector whose replies are written beforehand."""

import functools

import torch

from lit_rl import Observation, Sampling
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rollouts.collector import Collector
from lit_rl.rollouts.player import Player
from lit_rl.rollouts.prompts import tokenise
from lit_rl.rollouts.refusals import make_rules
from lit_rl.text.codec import Codec
from lit_rl.text.own_templates import CHATML_TOOLS
from lit_rl.types import Completions, padded
from tests import tiny


class Ragged:
    """Its observations, its rewards and its end all depend on the replies."""

    def reset(self, seed):
        self.luck = seed % 3
        return "?" * self.luck

    def step(self, reply):
        number = sum(map(ord, reply)) + self.luck
        return Observation("no." * (number % 3), number % 5 / 5, done=number % 4 == 0)


EPISODES = {"environment": Ragged, "max_turns": 3, "sampling": Sampling(4, temperature=0.7, stop=list(range(4, 14)))}
TAGS = ["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"]


def chat_tokenizer(template=CHATML_TOOLS):
    """A token for each ASCII character, with the special tokens of ChatML."""
    tokenizer = tiny.tokenizer(symbols=[*tiny.SYMBOLS[:4], *map(chr, range(10, 127))], chat=template)
    tokenizer.add_special_tokens({"additional_special_tokens": TAGS, "eos_token": "<|im_end|>"})
    return tokenizer


def chat_model(tokenizer, **changes):
    return tiny.model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048, **changes)


def agent(algorithm="GRPO", tokenizer=None, layers=2, **settings):
    tokenizer = tokenizer or chat_tokenizer()
    source = chat_model(tokenizer, num_hidden_layers=layers)
    return tiny.module(algorithm, source=source, tokenizer=tokenizer, **settings)


@functools.cache
def usual_codec():
    tokenizer = chat_tokenizer()
    return Codec(tokenizer, agent(tokenizer=tokenizer).policy)


def play(replies, rows=("hi",), reward=None, tokenizer=None, count=1, context=None, codec=None, **rules):
    """The rollout in which every episode gives these replies, with no model and no Trainer.

    A reply that ends with "…" is cut off, and the others end with the stop token.
    """
    codec = codec or (Codec(tokenizer, agent(tokenizer=tokenizer).policy) if tokenizer else usual_codec())

    def sample(prompts, sampling, seeds):
        texts = [
            replies[seed[3] if len(seed) > 3 else 0] for seed in seeds
        ]  # A later turn's seed ends with its number.
        whole = [codec.encode(text.rstrip("…")) + codec.stop_ids[: not text.endswith("…")] for text in texts]
        limits = prompts.extras.get("limits", torch.full([len(prompts)], 500)).tolist()
        ids, mask = padded([reply[:limit] for reply, limit in zip(whole, limits, strict=True)])
        return Completions(
            prompt_ids=prompts.prompt_ids, prompt_mask=prompts.prompt_mask, completion_ids=ids, mask=mask,
            old_log_probs=-mask.float(), finished=(ids == codec.stop_ids[0]).any(1),
        )  # fmt: skip

    defaults = dict.fromkeys(("environment", "environment_factory", "tools", "tool_timeout", "max_episode_tokens"))
    rules = make_rules(**defaults | {"max_turns": len(replies)} | rules)
    codec = codec.framed(tools=rules.tools.schemas)
    common = codec, sample, WeightedSum(reward)
    collector = Player(*common, rules=rules, context=context) if rules.interactive else Collector(*common)
    return collector.collect(tokenise(codec, list(rows), True), Sampling(500), count, (0,))


def marked(rollout, tokenizer=None):
    """The first episode as text, with its actions in brackets."""
    decode, kept = (tokenizer or usual_codec().tokenizer).decode, rollout.present[0]
    tokens = torch.stack([rollout.completion_ids[0], rollout.mask[0]], 1)[kept].tolist()
    return "".join(f"⟦{decode(token)}⟧" if action else decode(token) for token, action in tokens).replace("⟧⟦", "")
