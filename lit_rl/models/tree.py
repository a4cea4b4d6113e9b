"""Sequences as a prefix tree, in which a beginning that several of them have stands once.

A causal model's state at a token depends only on the tokens up to it. So equal beginnings have equal states, whether
they are a system prompt, a group's prompt or the history of an agent that went two ways.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_rl.models.network import align_left
from lit_rl.types import FIRST_PICTURE_ID, Sequences


class Tree:
    """Its tokens are numbered depth first, and that number is a token's place. All tensors are on the host.

    Args:
        sequences: `[n, W]` ids, padded on the right with -1.

    Attributes:
        paths: `[p, W]`: the ids from the root to each leaf, in order. `places` has their places.
        shared: `[p]`: how many tokens each path has in common with the one before it.
        path_of: `[n]`: a path that begins with each sequence.
        origins: `[tokens, 2]`: the first path that each token lies on, and its position there.
        ends: `[tokens]`: the place after a token's last descendant.
    """

    def __init__(self, sequences: Tensor) -> None:
        order = in_order(sequences)
        ids = sequences[order]
        is_leaf = F.pad(shared_lengths(ids)[1:] < (ids[:-1] >= 0).sum(1), (0, 1), value=True)
        self.paths, self.path_of = ids[is_leaf], (is_leaf.cumsum(0) - is_leaf.long())[order.argsort()]
        real = self.paths >= 0
        self.lengths, self.shared = real.sum(1), shared_lengths(self.paths)
        new = real & (torch.arange(real.shape[1]) >= self.shared[:, None])
        self.places = torch.where(new, new.flatten().cumsum(0).view_as(new) - 1, -1).cummax(0).values
        self.ids, self.origins = self.paths[new], new.nonzero()
        after_path = new.sum(1).cumsum(0)[:, None].expand_as(real)
        self.ends = torch.zeros_like(self.ids).scatter_reduce(0, self.places[real], after_path[real], "amax")

    def begins_with(self, ids: Tensor) -> bool:
        """Whether every path does."""
        return self.paths[0, : len(ids)].equal(ids) and bool((self.shared[1:] >= len(ids)).all())


def fed_ids(rows: Sequences) -> Tensor:
    """`[N, W]` on the host, padded with -1: what each row gives the model. Its last action predicts nothing."""
    ids = torch.cat([rows.prompt_ids, rows.completion_ids[:, :-1]], 1).cpu()
    return ragged(ids, torch.cat([rows.prompt_mask, rows.present[:, 1:]], 1).cpu())


def ragged(ids: Tensor, mask: Tensor) -> Tensor:
    """Each row's real ids, and then -1."""
    ids, mask = align_left(ids, mask)
    return ids.masked_fill(~mask, -1)


def in_order(sequences: Tensor) -> Tensor:
    """The order of a dictionary, in which those with the longest common beginning are neighbours."""
    return torch.tensor(sorted(range(len(sequences)), key=sequences.tolist().__getitem__))


def shared_lengths(sequences: Tensor) -> Tensor:
    """`[n]`: how many first tokens each sequence can take from the one before it."""
    before, after = sequences[:-1], sequences[1:]
    lengths = ((before == after) & (after >= 0)).cumprod(1).sum(1)
    return F.pad(torch.minimum(outside_pictures(before, lengths), outside_pictures(after, lengths)), (1, 0))


def outside_pictures(sequences: Tensor, cuts: Tensor) -> Tensor:
    """Moves each cut that falls among picture tokens back to before them, since those may attend both ways."""
    shown = F.pad(sequences >= FIRST_PICTURE_ID, (1, 1))
    if not shown.any():
        return cuts
    places = torch.arange(shown.shape[1] - 1)
    return (places * (~(shown[:, :-1] & shown[:, 1:]) & (places <= cuts[:, None]))).amax(1)
