"""How much better than expected each response, or each token, turned out."""

import torch
import torch.nn.functional as F
from torch import Tensor


def centre(x: Tensor, mask: Tensor) -> Tensor:
    """`x` minus the mean of its masked-in entries along the last dimension, and 0 where masked out.

    Equal entries give exactly 0, so that dividing by their spread cannot turn rounding into a signal.
    """
    shifted = torch.where(mask, x - x.masked_fill(~mask, -torch.inf).amax(-1, keepdim=True), 0)
    return torch.where(mask, shifted - shifted.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True), 0)


def _standardise(x: Tensor, mask: Tensor) -> Tensor:
    centred = centre(x, mask)
    variance = centred.square().sum(-1, keepdim=True) / (mask.sum(-1, keepdim=True) - 1).clamp(min=1)
    return centred / (variance.sqrt() + 1e-8)


def whiten(x: Tensor, mask: Tensor) -> Tensor:
    """(x − mean) / std over all masked-in entries. A single entry has no spread, and is left alone."""
    return torch.where(mask.sum() > 1, _standardise(x.flatten(), mask.flatten()).view_as(x), x * mask)


def group_advantages(rewards: Tensor, scored: Tensor, group_size: int, scale: bool = True) -> Tensor:
    """(r − group mean) / group std, from GRPO (arXiv:2402.03300). `[N]` → `[N]`.

    Dr. GRPO (arXiv:2503.20783) does not `scale`.
    """
    normalise = _standardise if scale else centre
    return normalise(rewards.view(-1, group_size), scored.view(-1, group_size)).flatten()


def leave_one_out(rewards: Tensor, scored: Tensor, group_size: int) -> Tensor:
    """r − the mean of the group's other rewards, from RLOO (arXiv:2402.14740). `[N]` → `[N]`."""
    scored = scored.view(-1, group_size)
    count = scored.sum(1, keepdim=True)
    return (centre(rewards.view(-1, group_size), scored) * count / (count - 1).clamp(min=1)).flatten()


def prefix_advantages(
    rewards: Tensor, prefix_scores: Tensor, mask: Tensor, group_size: int, stride: int, decay: float
) -> Tensor:
    """Credit for each piece of `stride` tokens, from the scores of the response so far. `[N]`, `[N, T]` → `[N, T]`.

    With S_c the score after piece c, that piece's return is G_c = (1 − decay) S_c + decay G_{c+1}. At a response's last
    piece it is the reward. The first piece's baseline is the mean G_0 of the rest of its group. A later piece's is what
    a straight line through the batch predicts from S_{c−1}, which was known before the piece was written.

    `prefix_scores` holds S_c on the piece's last token, or NaN where there is none.
    """
    pieces = mask[:, ::stride]
    scores = F.pad(prefix_scores, (0, stride), value=torch.nan)[:, stride - 1 :: stride][:, : pieces.shape[1]]
    later, returns = rewards, []
    for score in scores.T.flip(0):
        later = torch.where(score.isnan(), later, score.lerp(later, decay))
        returns.append(later)
    first, rest = torch.stack(returns[::-1], 1).tensor_split([1], 1)
    advantages = leave_one_out(first[:, 0], pieces[:, 0], group_size)[:, None]
    if rest.numel():
        before, counted = scores[:, :-1].flatten(), pieces[:, 1:].flatten()
        x, y = centre(before, counted & ~before.isnan()), centre(rest.flatten(), counted)
        slope = (x * y).sum() / (x * x).sum().clamp(min=1e-12)
        advantages = torch.cat([advantages, (y - slope * x).view_as(rest)], 1)
    return advantages.repeat_interleave(stride, 1)[:, : mask.shape[1]] * mask


def _actions_first(mask: Tensor) -> Tensor:
    """`[N, T]`: the order of positions that closes the gaps between a row's actions."""
    return (~mask).argsort(dim=1, stable=True)


def at_next_action(x: Tensor, mask: Tensor) -> Tensor:
    """For each action, `x` at the next one, across any gap. It is 0 at a row's last action. All `[N, T]`."""
    order = _actions_first(mask)
    following = F.pad(torch.where(mask, x, 0).gather(1, order)[:, 1:], (0, 1))
    return torch.empty_like(following).scatter(1, order, following)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimation (arXiv:1506.02438). All `[N, T]`.

    A_t = Σ_k (γλ)^k δ_{t+k}, where δ_t = r_t + γ V_{t+1} − V_t and V is 0 after the last action. Time counts
    actions alone, so the tokens of an observation between two of them are not discounted.
    """
    order = _actions_first(mask)
    sums = torch.where(mask, rewards + gamma * at_next_action(values, mask) - values, 0).gather(1, order)
    reach = 1  # Each round doubles the number of terms summed, so T tokens need log T rounds.
    while reach < mask.shape[1]:
        sums = sums + (gamma * gae_lambda) ** reach * F.pad(sums[:, reach:], (0, reach))
        reach *= 2
    return torch.empty_like(sums).scatter(1, order, sums)
