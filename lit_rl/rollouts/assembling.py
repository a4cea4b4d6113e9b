"""Lays finished episodes out as the tensors of a `Rollout`."""

import torch
from torch import Tensor

from lit_rl.rewards.calling import Scores, skips_of
from lit_rl.rewards.verdicts import Verdicts, filled, total
from lit_rl.rollouts.episodes import Episode
from lit_rl.sampling.turn_stream import Sampled
from lit_rl.types import ENTROPY, Rollout, padded, pictures_of


def assemble(
    episodes: list[Episode],
    verdicts: list[Verdicts],
    parts: dict[str, Scores],
    group_size: int,
    log_probs: Tensor,
    hidden: Tensor | None,
) -> Rollout:
    """`log_probs` `[M]` are those of all actions, episode by episode. `hidden` is `[M, d]`, or already `[N, T, d]`."""
    device = log_probs.device
    prompt_ids, prompt_mask = padded([episode.prompt_ids for episode in episodes], "left")
    ids, _ = padded([episode.ids for episode in episodes])
    turn_of, present = padded([episode.turn_of for episode in episodes])
    mask = (present & (turn_of >= 0)).to(device)

    def laid_out(values: Tensor) -> Tensor:
        return values.new_zeros(*ids.shape, *values.shape[1:]).index_put_((mask,), values)

    log_probs = laid_out(log_probs)
    verdicts = [row for i in range(0, len(verdicts), group_size) for row in filled(verdicts[i : i + group_size])]
    totals = [total(row) for row in verdicts]
    samples = [episode.describe() for episode in episodes]
    for i, (sample, log_prob) in enumerate(zip(samples, log_probs.sum(1).tolist(), strict=True)):
        sample["reward"], sample["rewards"] = totals[i], {name: part[i] for name, part in parts.items()}
        sample["nll"] = -log_prob / sample["length"]
    scored = torch.tensor([x is not None for x in totals])
    return Rollout(
        prompt_ids=prompt_ids,
        prompt_mask=prompt_mask,
        group_size=group_size,
        pictures=pictures_of(prompt_ids, ids),
        completion_ids=ids,
        mask=mask,
        old_log_probs=log_probs,
        finished=torch.tensor([episode.finished for episode in episodes]),
        hidden=laid_out(hidden) if hidden is not None and hidden.ndim == 2 else hidden,
        rewards=_filled(torch.tensor([x or 0.0 for x in totals]), scored, group_size),
        scored=scored,
        kl=torch.zeros_like(log_probs),
        samples=samples,
        turn_rewards=_turn_rewards(episodes, ids.shape) if episodes[0].world else None,
        verdicts=verdicts,
        marked_prompts=[episode.marked_prompt or episode.prompt for episode in episodes],
    ).to(device)


def entropy_of(turns: list[list[Sampled]], device: torch.device) -> dict[str, Tensor]:
    """For a rollout's `extras`: the mean over each episode's turns, if the sampler has measured all of them."""
    if any(turn.entropy is None for own in turns for turn in own):
        return {}
    sums = torch.tensor([sum((turn.entropy or 0.0) * len(turn.ids) for turn in own) for own in turns])
    return {ENTROPY: (sums / torch.tensor([sum(len(turn.ids) for turn in own) or 1 for own in turns])).to(device)}


def without_partial_totals(rollout: Rollout) -> Rollout:
    """For evaluation, where totals are compared across groups. One that lacks a part which failed would count it as 0.

    In training it still serves, since the rest of its group lacks that part too.
    """
    assert rollout.verdicts is not None
    for row, (sample, verdicts) in enumerate(zip(rollout.samples, rollout.verdicts, strict=True)):
        if any(score is None and skips_of(sample.get("figures", {}), name) for name, score in verdicts.items()):
            sample["reward"], rollout.scored[row] = None, False
    return rollout


def _filled(rewards: Tensor, scored: Tensor, group_size: int) -> Tensor:
    """An episode that nothing scored gets its group's mean."""
    means = rewards.view(-1, group_size).sum(1) / scored.view(-1, group_size).sum(1).clamp(min=1)
    return torch.where(scored, rewards, means.repeat_interleave(group_size))


def _turn_rewards(episodes: list[Episode], shape: torch.Size) -> Tensor:
    rewards = torch.zeros(shape).numpy()
    for row, episode in zip(rewards, episodes, strict=True):
        for turn in () if episode.failure else episode.turns:
            row[turn.end] = turn.outcome.reward or 0.0
    return torch.from_numpy(rewards)
