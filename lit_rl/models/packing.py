"""A whole batch as one row of tokens: its prefix tree, without padding.

Everything in a transformer layer but attention works token by token, so it never sees the difference. Attention
gathers each sequence's own tokens from the row. A sequence that attends to all of itself needs no mask, so memory
grows with the tokens and not with their square. There is no cache, so a layer can be recomputed.
"""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface

from lit_rl.internals import attention_of, using_attention
from lit_rl.models.tree import Tree, fed_ids
from lit_rl.types import Sequences

if TYPE_CHECKING:  # A run on text does not import it.
    from lit_rl.models.vision import Shown

NAME = "lit_rl_packed"
SHORTEST_BLOCK = 64  # Shorter pieces go together, since another call would cost more than their padding.
MASK_ALIGNMENT = 16  # A GPU would copy a mask of any other width, in every layer.
_current: ContextVar["Packing"] = ContextVar("packing")


class Piece(NamedTuple):
    """Tokens that attend together, as places in the packed row.

    The last `queries` of them attend, and the last `outputs` of those are the results that this piece is for.
    """

    places: Tensor
    queries: int
    outputs: int


class Packing:
    """Where each token of `rows` stands in the packed row. It is worked out on the host, so nothing later waits.

    If the `network` that makes the pass is given, it visits the rows' trunk. The row then lacks the first
    `skipped` places of the tree, where an earlier pass has computed those.
    """

    def __init__(self, rows: Sequences, network: Hashable = None) -> None:
        self.device, self.tree = rows.mask.device, Tree(fed_ids(rows))
        tree, (row, column) = self.tree, rows.mask.cpu().nonzero(as_tuple=True)
        before_actions = tree.places[tree.path_of[row], rows.prompt_mask.sum(1).cpu()[row] - 1 + column]
        self.carrier = None
        if network and (visit := rows.visit) and tree.begins_with(trunk := visit.trunk.ids):
            is_inside = len(trunk) < tree.lengths.min() and (before_actions >= len(trunk)).all()
            self.carrier = visit.take(network) if is_inside else None
        self.skipped = self.carrier.length if self.carrier and self.carrier.given else 0
        self.borrowed = tree.shared.clamp(min=self.skipped)  # how many of a path's first tokens are computed before it
        self.ids, self.positions, self.ends = map(self.send, (tree.ids[self.skipped :], tree.origins[:, 1], tree.ends))
        self.before_actions = self.send(before_actions - self.skipped)
        self.usual = "sdpa"  # the attention that the model was loaded with
        # The path, start and end of each run of picture tokens, and the layers in which it attends both ways.
        self.runs: list[tuple[int, int, int]] = []
        self.both_ways: set[bool] = set()

    def show(self, shown: "Shown") -> dict[str, Any]:
        """Take in the pictures of the tree's paths, and return the inputs that they change."""
        borrowed, self.both_ways = self.borrowed.tolist(), shown.both_ways
        self.runs = [(path, start, end) for path, start, end in shown.runs() if start >= borrowed[path]]
        path, position = self.tree.origins[None, self.skipped :].unbind(2)
        return shown[path, position].inputs(self.positions[self.skipped :], own_masks=False)

    def send(self, x: Tensor) -> Tensor:
        return x.to(self.device, non_blocking=True)

    @contextmanager
    def applied(self, config: Any) -> Iterator[dict[str, Tensor]]:
        """Makes the model with this config attend within sequences, and yields its inputs."""
        self.usual, token = attention_of(config), _current.set(self)
        try:
            with using_attention(config, NAME):
                # Without a mask, transformers would search the positions for packed rows of its own kind.
                ids, positions = self.ids[None], self.positions[None, self.skipped :]
                yield {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
        finally:
            _current.reset(token)

    def pieces(self, window: int | None) -> list[Piece]:
        """Together their outputs are every token once. None has more queries than a sliding `window` is wide."""
        tree, pieces = self.tree, list[Piece]()
        for places, borrowed, length in zip(tree.places, self.borrowed.tolist(), tree.lengths.tolist(), strict=True):
            reach = window or length
            for start in range(borrowed, length, reach):
                end = min(start + reach, length)
                new, seen = end - start, places[max(start - reach + 1, 0) : end]
                if end <= reach and start <= new:
                    # Asking again for a short prompt's outputs costs less than the mask that leaves them out.
                    pieces.append(Piece(seen, end, new))
                elif start == borrowed and pieces and _has_room(last := pieces[-1], len(seen) - new):
                    pieces[-1] = Piece(torch.cat([last.places, seen]).unique(), last.queries + new, last.queries + new)
                else:
                    pieces.append(Piece(seen, new, new))
        return pieces

    def picture_pieces(self, window: int | None) -> list[Piece]:
        """One for each run of picture tokens, if it attends both ways in this kind of layer."""
        return [
            Piece(self.tree.places[path, max(start - window + 1, 0) if window else 0 : end], end - start, end - start)
            for path, start, end in (self.runs if bool(window) in self.both_ways else ())
        ]


def _has_room(piece: Piece, past: int) -> bool:
    """Short branches join a piece with much the same long past, so that it is not copied for each of them."""
    return piece.queries == piece.outputs < past / 2 and piece.queries < len(piece.places) < 2 * past


def size_class(tokens: int) -> int:
    """Lengths of one class are padded to each other, and take one call together."""
    return ((tokens - 1) // SHORTEST_BLOCK).bit_length()


class Block:
    """Pieces of similar size, padded on the right to take one call of attention.

    Attributes:
        queries: `[pieces, height]` places. `keys` is `[pieces, width]`.
        outputs: The place that each query computes, or -1 where its result is thrown away.
    """

    def __init__(self, packing: Packing, pieces: list[Piece], window: int | None, causal: bool = True) -> None:
        self.masked, self.causal = not causal or pieces[0].queries < len(pieces[0].places), causal
        keys = pad_sequence([piece.places for piece in pieces], True, -1)
        keys = F.pad(keys, (0, -keys.shape[1] % MASK_ALIGNMENT * self.masked), value=-1)
        queries = pad_sequence([piece.places[-piece.queries :] for piece in pieces], True, -1)
        unwanted = torch.tensor([[piece.queries - piece.outputs] for piece in pieces])
        self.outputs = queries.masked_fill(torch.arange(queries.shape[1]) < unwanted, -1)
        self.queries, self.keys = (packing.send(x.cummax(1).values) for x in (queries, keys))  # Padding repeats.
        self._real, self._packing, self._window = packing.send(keys >= 0), packing, window
        self._masks: dict[torch.dtype, Tensor] = {}

    def mask(self, dtype: torch.dtype) -> Tensor | None:
        """`[pieces, 1, height, width]`, to be added to the scores. All layers share it."""
        if self.masked and dtype not in self._masks:
            position, ends = self._packing.positions, self._packing.ends
            query, key = self.queries[:, None, :, None], self.keys[:, None, None]
            is_ancestor = (key <= query) & (query < ends[key])
            seen = self._real[:, None, None] & (is_ancestor | (not self.causal))
            if self._window:
                seen &= position[key] > position[query] - self._window
            self._masks[dtype] = torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)
        return self._masks.get(dtype)


class Layout:
    """What the layers of one kind receive in place of a mask."""

    def __init__(self, config: Any, local_size: int | None = None, **_: Any) -> None:
        if getattr(config, "attention_chunk_size", None):
            raise NotImplementedError("its attention works in chunks")
        packing = _current.get()
        alike = defaultdict(list)
        pictures = packing.picture_pieces(local_size)
        for causal, pieces in ((True, packing.pieces(local_size)), (False, pictures)):
            for piece in pieces:
                sizes = map(size_class, (piece.queries, len(piece.places)))
                alike[causal, piece.queries == len(piece.places), *sizes].append(piece)
        self.blocks = [Block(packing, pieces, local_size, bool(kind[0])) for kind, pieces in alike.items()]
        if pictures:  # Their own pieces replace what the causal ones compute, so that those need no mask.
            again = torch.cat([piece.places[-piece.queries :] for piece in pictures])
            for block in (block for block in self.blocks if block.causal):
                block.outputs[torch.isin(block.outputs, again)] = -1
        # Any query will do for a skipped token, whose result is thrown away.
        self.queries = (torch.cat([block.queries.flatten() for block in self.blocks]) - packing.skipped).clamp(min=0)
        self.keys = torch.cat([block.keys.flatten() for block in self.blocks])
        outputs = torch.cat([block.outputs.flatten() for block in self.blocks])
        self.order = packing.send(outputs.argsort()[-len(packing.ids) :])
        self.usual, self.carrier = packing.usual, packing.carrier

    def __getitem__(self, index: tuple[slice, ...]) -> "Layout":
        """Gemma 4 cuts its masks to the positions that need logits, which here are all of them."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("it reads a part of its attention mask")
        return self


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Layout, **options: Any
) -> tuple[Tensor, None]:
    layout, kind = attention_mask, value.device.type
    if options.get("position_bias") is not None:
        raise NotImplementedError("its attention has a bias for each pair of positions")
    if layout.usual not in ("sdpa", "eager") and any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError(f"its {layout.usual} caps scores or has sinks, which PyTorch's kernel cannot do")
    attention = partial(_eager if layout.usual == "eager" else _fused, module, options)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    heights, widths = ([getattr(block, side).numel() for block in layout.blocks] for side in ("queries", "keys"))
    # One gather for all blocks, since the gradient of each gather is as large as the whole row.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(dtype) for x in (query, key, value))
    if layout.carrier:
        key, value = layout.carrier.joined((module, "keys"), key), layout.carrier.joined((module, "values"), value)
    queries = query.index_select(0, layout.queries).split(heights)
    keys, values = (x.index_select(0, layout.keys).split(widths) for x in (key, value))
    outputs = []
    for block, *states in zip(layout.blocks, queries, keys, values, strict=True):
        states = [x.unflatten(0, (len(block.keys), -1)).transpose(1, 2) for x in states]
        outputs.append(attention(*states, block.mask(dtype)).flatten(0, 1))
    return torch.cat(outputs).index_select(0, layout.order)[None], None


def _fused(_: nn.Module, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1 and not q.is_cpu and (mask is not None or q.dtype == torch.float32):
        # On a GPU only the flash kernel shares keys between heads, and the fallback would hold every score.
        k, v, repeats = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1), 1
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=options.get("scaling"), enable_gqa=repeats > 1
    ).transpose(1, 2)


def _eager(module: nn.Module, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """The family's own formula, which may cap its scores or have sinks."""
    if mask is None:
        mask = q.new_full((q.shape[2], k.shape[2]), -torch.inf).triu(1)[None, None]
    return sys.modules[type(module).__module__].eager_attention_forward(module, q, k, v, mask, **options)[0]


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, Layout)
