"""Divides rows into passes for a model that packs them, so that as little as possible is computed twice.

Rows are sorted by their prompts, and cut where neighbours share little. Where rows with a long common beginning need
three passes or more, that beginning becomes a trunk, which is held from one pass to the next.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_rl.models.splitting import one_sequence_per_row
from lit_rl.models.tree import Tree, fed_ids, in_order, outside_pictures, ragged, shared_lengths
from lit_rl.trunk import Trunk, Visit
from lit_rl.types import Rows, Sequences

TOLL = 1 / 8  # what one more pass is taken to cost, as a share of a full one's tokens
LEEWAY = 1 / 4  # A row that is over the limit takes its neighbours along, up to this share of the limit.


class Cut(NamedTuple):
    """The units of one pass, and the tokens that it computes. `trunk` is the length of one that it visits."""

    start: int
    end: int
    tokens: int
    trunk: int = 0
    is_last: bool = False


def divide_packed(
    rows: Rows, unit: int, most: int, tokens: int | None, holds_trunks: Callable[[Rows], bool]
) -> list[Rows]:
    """A piece has at most `most` units, each of `unit` adjacent rows."""
    if len(rows) <= most * unit and (tokens is None or rows.sizes.sum() <= tokens):
        return rows.split(None)
    prompts = ragged(rows.prompt_ids.cpu(), rows.prompt_mask.cpu())
    order = (in_order(prompts[::unit])[:, None] * unit + torch.arange(unit)).flatten()
    sizes, stems = _measured(rows, prompts)
    units = _Units.of(prompts[order], sizes[order], stems[order], unit, most, tokens)
    cuts = units.plain(0, len(units.sizes))
    if len(cuts) == 1:
        return rows.split(None)
    if len(cuts) > 2:
        best = min([cuts, *units.with_trunks()], key=units.cost)
        cuts = best if best is not cuts and holds_trunks(rows) else cuts
    pieces, trunk = [], None
    for cut in cuts:
        own = order[cut.start * unit : cut.end * unit]
        piece = rows.select(own.to(rows.prompt_ids.device)).trimmed()
        if cut.trunk:
            trunk = trunk or Trunk(prompts[own[0], : cut.trunk])
            piece, trunk = replace(piece, visit=Visit(trunk, cut.is_last)), None if cut.is_last else trunk
        pieces.append(piece)
    return pieces


def _measured(rows: Rows, prompts: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's tokens, and how many of its first ones a trunk may have: none from which an action is predicted."""
    sizes, stems = rows.sizes.cpu(), (prompts >= 0).sum(1) - 1
    if isinstance(rows, Sequences) and rows.sequence is not None:
        for row in (rows.sequence.any(1) & rows.mask.any(1)).nonzero()[:, 0].tolist():
            apart = one_sequence_per_row(rows.select(slice(row, row + 1)))[0]
            tree = Tree(fed_ids(apart))
            with_prompt = torch.nn.utils.rnn.pad_sequence([prompts[row], *tree.paths], True, -1)
            sizes[row] = len(tree.ids) + len(apart)
            stems[row] = min(int(shared_lengths(with_prompt)[1:].min()), int(apart.prompt_mask.sum(1).min()) - 1)
    return sizes, outside_pictures(prompts, stems)


@dataclass
class _Units:
    """What may not be parted, in order: the tokens of each, those that it shares with the one before, and its stem."""

    sizes: np.ndarray
    shared: np.ndarray
    stems: np.ndarray
    most: int
    limit: float
    toll: float

    @classmethod
    def of(cls, prompts: Tensor, sizes: Tensor, stems: Tensor, unit: int, most: int, tokens: int | None) -> "_Units":
        shared = torch.minimum(shared_lengths(prompts), torch.minimum(sizes, sizes.roll(1))).view(-1, unit)
        own = sizes.view(-1, unit).sum(1) - shared[:, 1:].sum(1)
        stems = torch.cat([stems.view(-1, unit), shared[:, 1:]], 1).amin(1)
        limit = tokens or math.inf
        toll = TOLL * min(limit, most * float(own.float().mean()))
        return cls(own.numpy(), shared[:, 0].numpy(), stems.numpy(), most, limit, toll)

    def cost(self, cuts: list[Cut]) -> float:
        return sum(cut.tokens + self.toll for cut in cuts)

    def next_cut(self, start: int, stop: int, given: int = 0) -> Cut:
        """The pass from `start` that wastes least for each token, if the first `given` need not be computed."""
        ahead = slice(start, min(start + self.most, stop))
        tokens = (self.sizes[ahead] - self.shared[ahead]).cumsum() + self.shared[start] - given
        fitting = tokens <= self.limit
        if not fitting[0]:
            related = np.minimum.accumulate(np.append(self.limit, self.shared[ahead][1:])) >= self.toll
            fitting = related & (tokens <= tokens[0] + LEEWAY * self.limit)
        count = max(int(fitting.sum()), 1)
        if start + count < stop:
            again = self.shared[start + 1 : start + count + 1] - given
            count -= int(((again + self.toll) / tokens[:count])[::-1].argmin())
        return Cut(start, start + count, int(tokens[count - 1]))

    def plain(self, start: int, stop: int) -> list[Cut]:
        """Passes of equal numbers of units have a lower peak, so they win unless they cost more."""
        cuts = list(self._greedy(start, stop))
        even = list(replace(self, most=math.ceil((stop - start) / len(cuts)))._greedy(start, stop)) if cuts else []
        return min(even, cuts, key=self.cost)

    def _greedy(self, start: int, stop: int) -> Iterator[Cut]:
        while start < stop:
            yield (cut := self.next_cut(start, stop))
            start = cut.end

    def with_trunks(self) -> Iterator[list[Cut]]:
        """A division for each depth of the tree: a trunk may be a system prompt, a document or a whole prompt."""
        least = self.toll
        while (deep := self.shared[self.shared >= least]).size:
            cuts, done = list[Cut](), 0
            for start, stop in pairwise([*np.flatnonzero(self.shared < least).tolist(), len(self.sizes)]):
                if stop - start > 2 and (held := self._on_trunk(start, stop)):
                    cuts, done = [*cuts, *self.plain(done, start), *held], stop
            yield cuts + self.plain(done, len(self.sizes))
            least = 1.25 * deep.min()

    def _on_trunk(self, start: int, stop: int) -> list[Cut]:
        """The first and the last pass compute the trunk. Without a pass between them it is of no use."""
        length = int(min(self.shared[start + 1 : stop].min(), self.stems[start:stop].min()))
        cuts = [self.next_cut(start, stop)]
        while (start := cuts[-1].end) < stop:
            last = self.next_cut(start, stop)
            cuts.append(last if last.end == stop else self.next_cut(start, stop - 1, length))
        is_useful = len(cuts) > 2 and length >= self.toll
        return [cut._replace(trunk=length, is_last=cut.end == stop) for cut in cuts] if is_useful else []
