"""Lays finished episodes out as the tensors of a `Rollout`."""

import torch
from torch import Tensor

from lit_rl.rewards.calling import Scores
from lit_rl.rewards.verdicts import Verdicts, filled, total
from lit_rl.rollouts.episodes import Episode
from lit_rl.types import Completions, Rollout, padded


def assemble(
    episodes: list[Episode],
    turns: list[Completions],
    verdicts: list[Verdicts],
    parts: dict[str, Scores],
    group_size: int,
) -> Rollout:
    """`turns` holds what the sampler returned for each turn, with a row for each episode that got so far."""
    device = turns[0].mask.device
    prompt_ids, prompt_mask = padded([episode.prompt_ids for episode in episodes], "left")
    ids, _ = padded([episode.ids for episode in episodes])
    turn_of, present = padded([episode.turn_of for episode in episodes])
    turn_of = turn_of.masked_fill(~present, -1).to(device)

    def laid_out(values: list[Tensor]) -> Tensor:
        if len(turns) == 1 and values[0].shape[:2] == ids.shape and values[0].ndim == 3:
            return values[0]  # Hidden states are too large to copy for nothing.
        result = values[0].new_zeros(*ids.shape, *values[0].shape[2:])
        for number, (turn, value) in enumerate(zip(turns, values, strict=True)):
            result[turn_of == number] = value[turn.mask]
        return result

    log_probs = laid_out([turn.old_log_probs for turn in turns])
    states = [turn.hidden for turn in turns if turn.hidden is not None]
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
        extras=dict(turns[0].extras) if episodes[0].world is None else {},
        completion_ids=ids,
        mask=turn_of >= 0,
        old_log_probs=log_probs,
        finished=torch.tensor([episode.finished for episode in episodes]),
        hidden=laid_out(states) if len(states) == len(turns) else None,
        rewards=_filled(torch.tensor([x or 0.0 for x in totals]), scored, group_size),
        scored=scored,
        kl=torch.zeros_like(log_probs),
        samples=samples,
        turn_rewards=_turn_rewards(episodes, ids.shape) if episodes[0].world else None,
        verdicts=verdicts,
        marked_prompts=[episode.marked_prompt or episode.prompt for episode in episodes],
    ).to(device)


def _filled(rewards: Tensor, scored: Tensor, group_size: int) -> Tensor:
    """An episode that nothing scored gets its group's mean."""
    means = rewards.view(-1, group_size).sum(1) / scored.view(-1, group_size).sum(1).clamp(min=1)
    return torch.where(scored, rewards, means.repeat_interleave(group_size))


def _turn_rewards(episodes: list[Episode], shape: torch.Size) -> Tensor:
    rewards = torch.zeros(shape).numpy()
    for row, episode in zip(rewards, episodes, strict=True):
        for turn in episode.turns:
            row[turn.end] = turn.outcome.reward or 0.0
    return torch.from_numpy(rewards)
