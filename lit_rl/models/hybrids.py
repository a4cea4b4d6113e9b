"""Packing for the layers of hybrid models: short convolutions, as in LFM2, and the gated delta rule, as in Qwen3.5.

Their projections work token by token, so only the two functions that mix tokens need to know of the tree. Each is given
its inputs in an arrangement in which the library's own kernel, fast or not, computes the right thing.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from lit_rl.internals import CONVOLUTION, DELTA_RULE, diverted
from lit_rl.models.packing import Packing, size_class

KEYWORD = "lit_rl_mixing"  # A model hands its keyword arguments down to both functions.
CHUNK = 64  # The delta rule pads each stretch to a multiple of this.
SHORTEST_STRETCH = CHUNK  # A shorter shared stretch is scanned again for each branch.
# Many short branches make a scan much larger than its pass. Beyond this factor it is made again in the backward pass,
# so that the memory kept still goes by the pass's tokens.
MOST_KEPT = 1.25


class Stretch(NamedTuple):
    """Tokens that the delta rule scans in one go, from the final state of the stretch with the number `after`."""

    places: Tensor
    after: int | None
    depth: int
    is_leaf: bool


class Mixing:
    """The arrangements for one pass, which all its layers share."""

    def __init__(self, packing: Packing) -> None:
        self.packing, self.tree, self.carrier = packing, packing.tree, packing.carrier
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}
        self._layer: nn.Module | None = None  # The delta rule is not told its layer, but follows its convolution.

    def convolve(self, usual: Callable[..., Tensor], layer: nn.Conv1d, x: Tensor, *rest: Any, **options: Any) -> Tensor:
        """`x` is `[1, channels, tokens]`. In one row, each path's new tokens follow the few that they read."""
        reach, x, self._layer = (layer.kernel_size[0] - 1) * layer.dilation[0], x[0].T, layer
        x = self.carrier.joined((layer, "inputs"), x, reach) if self.carrier else x
        if reach not in self._windows:
            self._windows[reach] = self._row(reach, missing=len(self.tree.ids) - len(x))
        row, wanted = self._windows[reach]
        mixed = usual(layer, F.pad(x, (0, 0, 1, 0)).index_select(0, row).T[None], *rest, **options)
        return mixed[0].T.index_select(0, wanted).T[None]

    def _row(self, reach: int, missing: int) -> tuple[Tensor, Tensor]:
        """The input at each place of that row, counted from 1 since 0 is padding, and where the results are."""
        tree, starts = self.tree, self.packing.borrowed[:, None]
        places, positions = F.pad(tree.places + 1 - missing, (reach, 0)), torch.arange(-reach, tree.places.shape[1])
        read = (positions >= starts - reach) & (positions < tree.lengths[:, None])
        return self.packing.send(places[read]), self.packing.send((positions >= starts)[read].nonzero()[:, 0])

    def scan(self, usual: Callable[..., Any], *inputs: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        """Queries, keys and values are `[1, tokens, heads, d]`. Each stretch starts from its parent's state."""
        calls, order, is_wasteful = self._scans
        # Padding has no decay and writes nothing, so it leaves the state as it is.
        padded = [torch.cat([torch.zeros_like(x[0, :1]), x[0]]) for x in (*inputs, g, beta)]
        count = len(padded)

        def scanned(places: Tensor, goes_on: bool, *tensors: Tensor) -> tuple[Tensor, Tensor]:
            """It takes all its tensors as arguments, so that a layer that is recomputed can let go of them."""
            own, before = tensors[:count], tensors[count:]
            *vectors, decay, rate = (x.index_select(0, places.flatten()).unflatten(0, places.shape) for x in own)
            ends = {"initial_state": torch.stack(before) if before else None, "output_final_state": goes_on}
            return usual(*vectors, g=decay, beta=rate, **options | ends)

        scan = partial(checkpoint, scanned, use_reentrant=False) if is_wasteful and torch.is_grad_enabled() else scanned
        carrier, name, stretches = self.carrier, (self._layer, "state"), self._stretches
        states, outputs = {0: carrier.states[name]} if carrier and carrier.given else {}, []
        for numbers, places in calls:
            before = [states[after] for number in numbers if (after := stretches[number].after) is not None]
            goes_on = not stretches[numbers[0]].is_leaf
            output, final = scan(places, goes_on, *padded, *before)
            outputs.append(output.flatten(0, 1))
            states |= dict(zip(numbers, final, strict=True)) if goes_on else {}
            if carrier and numbers == [0]:
                states[0] = carrier.computed(name, states[0])
        return torch.cat(outputs).index_select(0, order)[None], None

    @cached_property
    def _stretches(self) -> list[Stretch]:
        """A trunk is the first of them."""
        tree, shared, lengths = self.tree, self.tree.shared.tolist(), self.tree.lengths.tolist()
        trunk = self.carrier.length if self.carrier else 0
        found = [Stretch(tree.places[0, :trunk], None, 0, False)] if trunk else []
        waiting = [(0, len(lengths), trunk, 0 if trunk else None)]
        while waiting:
            first, last, start, after = waiting.pop()  # These paths go on from this position, after that stretch.
            end, is_leaf = min(shared[first + 1 : last], default=lengths[first]), first + 1 == last
            if is_leaf or end - start >= SHORTEST_STRETCH:
                depth = 0 if after is None else found[after].depth + 1
                found.append(Stretch(tree.places[first, start:end], after, depth, is_leaf))
                start, after = end, len(found) - 1
            if not is_leaf:
                forks = [first, *(path for path in range(first + 1, last) if shared[path] == end), last]
                waiting += [(*paths, start, after) for paths in pairwise(forks)]
        return found

    @cached_property
    def _scans(self) -> tuple[list[tuple[list[int], Tensor]], Tensor, bool]:
        """Each call's stretches and its inputs counted from 1, where each token's result is, and if much is padding."""
        alike, skipped = defaultdict(list), self.packing.skipped
        for number, stretch in list(enumerate(self._stretches))[bool(skipped) :]:
            alike[stretch.depth, stretch.is_leaf, size_class(len(stretch.places))].append(number)
        calls = [numbers for _, numbers in sorted(alike.items())]
        blocks = [pad_sequence([self._stretches[n].places + 1 - skipped for n in numbers], True) for numbers in calls]
        places = torch.cat([block.flatten() for block in blocks])
        order = places.new_empty(len(self.packing.ids) + 1).scatter_reduce(
            0, places, torch.arange(len(places)), "amin", include_self=False
        )
        scanned = sum(len(block) * math.ceil(block.shape[1] / CHUNK) * CHUNK for block in blocks)
        is_wasteful = scanned > MOST_KEPT * len(self.packing.ids)
        return list(zip(calls, map(self.packing.send, blocks), strict=True)), self.packing.send(order[1:]), is_wasteful


def divert(model: nn.Module) -> set[str]:
    """Let a `Mixing` take over the functions that this model's family has, and return their names."""
    files = {type(layer).__module__ for layer in model.modules()}
    methods: dict[str, Any] = {CONVOLUTION: Mixing.convolve, DELTA_RULE: Mixing.scan}
    return {name for file in files for name, method in methods.items() if diverted(file, name, KEYWORD, method)}
