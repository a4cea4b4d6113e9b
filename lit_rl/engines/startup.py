"""What an engine cannot do, and a server that is not the policy, refused before anything is trained."""

import math
from functools import partial

import torch

from lit_rl.engines.remote_sampler import EngineSampler, check_sampling, completions_of
from lit_rl.errors import require
from lit_rl.models.adapters import is_adapted
from lit_rl.models.policy import Policy
from lit_rl.rollouts.engine import Engine
from lit_rl.sampling import Sampling
from lit_rl.text.codec import Codec
from lit_rl.types import Rows, padded

TEXT = "The 12 cats of Zürich don't sleep.\n  def f(x): return x"
TRIALS, TRIAL_TOKENS, COOL = 4, 8, 0.5


def check_features(engine: Engine, policy: Policy, codec: Codec, **samplings: Sampling) -> None:
    """`samplings` are named as the arguments that gave them."""
    require(not policy.has_encoder, "An engine samples from decoder-only models. Remove `engine`.")
    require(
        policy.whole is None,
        "This model also sees, and a server would not know the names of its language model's weights. "
        "Use a model of text alone, or remove `engine`.",
    )
    require(
        "lora" in engine.features or not is_adapted(policy.model),
        f"{engine} cannot load an adapter. Remove `lora`, or use another engine.",
    )
    for argument, sampling in samplings.items():
        check_sampling(engine, sampling, codec, argument)


def check_tokenizers(sampler: EngineSampler) -> None:
    tokenizer = sampler.codec.tokenizer
    text = TEXT + "".join(list(tokenizer.get_added_vocab())[-8:])
    ours = tokenizer.encode(text, add_special_tokens=False)
    answers = sampler.persist([(server, partial(server.tokenize, text)) for server in sampler.servers])
    for server, theirs in zip(sampler.servers, answers, strict=True):
        require(
            theirs is None or theirs == ours,
            f"{server} has another tokenizer than the policy. {server.mends['tokenizer']}",
        )


@torch.no_grad()
def check_log_probs(sampler: EngineSampler, policy: Policy) -> float:
    """Compare each server's log-probs with the policy's. Returns the largest of their gaps, in nats per token."""
    prompt = sampler.codec.tokenizer.encode(TEXT)[:TRIAL_TOKENS] or [0]
    ids, mask = padded([prompt] * TRIALS, "left")
    prompts = Rows(prompt_ids=ids, prompt_mask=mask).to(policy.device)

    def gaps(server: Engine, temperature: float) -> list[float]:
        """From the policy at that temperature, and from the policy at temperature 1."""
        sampling, seeds = Sampling(temperature=temperature), [(i,) for i in range(TRIALS)]
        replies = sampler.replies([server] * TRIALS, [prompt] * TRIALS, [TRIAL_TOKENS] * TRIALS, sampling, seeds)
        rows = completions_of(prompts, replies)
        require(
            rows.old_log_probs.max() < 1e-3,
            f"{server} returns log-probs above 0, which may be logits. {server.mends['log_probs']}",
        )
        hidden = policy(rows)
        own = (policy.token_stats(rows, hidden, t).log_probs for t in (temperature, 1.0))
        return [float((ours - rows.old_log_probs)[rows.mask].abs().mean()) for ours in own]

    largest = 0.0
    for server in sampler.servers if math.isfinite(sampler.engine.tolerance) else ():
        gap, (tempered, raw) = gaps(server, 1.0)[0], gaps(server, COOL)
        require(
            gap <= sampler.engine.tolerance,
            f"{server} does not serve the policy: its log-probs are {gap:.2f} nats per token away. "
            f"{server.mends['model']} If one side is quantised, raise the engine's `tolerance` instead.",
        )
        require(
            tempered <= raw + 1e-3, f"The log-probs of {server} ignore the temperature. {server.mends['log_probs']}"
        )
        largest = max(largest, gap)
    return largest
