"""What a model that sees shares with its copies: the encodings of pictures, and what trials with a picture showed."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

LOOSE_BYTES = 2**28  # what is kept outside a Trainer, where nothing says that a batch is over


class Features(NamedTuple):
    """What the vision part makes of a picture's k tokens.

    Args:
        values: `[layers, k, d]`. The first replace the tokens' embeddings, and others are added after the first layers.
        kind: The class of the vision part's output.
        listed: Whether that holds lists of tensors, rather than one tensor.
    """

    values: Tensor
    kind: type
    listed: bool


class Encoded(NamedTuple):
    """A picture's k tokens, on the host.

    Args:
        offsets: `[k, axes]`: each token's position on each axis, less the one that text would have in its place.
        steps: `[k]`: what each token adds to the positions of all later ones, beyond its own 1.
        types: The processor's token types, each `[k]`.
        features: None if the vision part trains.
    """

    offsets: Tensor
    steps: Tensor
    types: dict[str, Tensor]
    features: Features | None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.offsets, self.steps, *self.types.values(), *(self.features or ())[:1]))


class Sight:
    """Encodings stay on the host for as long as their batch is under way, so a device holds only those of one pass.

    Attributes:
        verdicts: For each fast path that was tried with a picture, whether it gave the model's own numbers.
        both_ways: The layers in which a picture's tokens see each other: True for sliding ones, False for the others.
    """

    def __init__(self) -> None:
        self.verdicts: dict[str, bool] = {}
        self.both_ways: set[bool] = set()
        self._held: OrderedDict[Hashable, tuple[Encoded, int]] = OrderedDict()  # with the batch that last used each
        self._bytes, self._batch = 0, 0  # Batch 0 is whatever happens outside a Trainer.
        self._lock = threading.Lock()  # An older copy may sample on another thread.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Sight, ()  # A copy of a whole module may be given other weights, so it starts with nothing.

    @property
    def count(self) -> int:
        return len(self._held)

    def get(self, key: Hashable) -> Encoded | None:
        found = self._held.get(key)
        return None if found is None else self.put(key, found[0])

    def put(self, key: Hashable, encoded: Encoded) -> Encoded:
        with self._lock:
            self._drop(key)
            while not self._batch and self._bytes > LOOSE_BYTES:
                self._drop(next(iter(self._held)))
            self._held[key] = encoded, self._batch
            self._bytes += encoded.nbytes
        return encoded

    def next_batch(self, earlier: int = 0) -> None:
        """Let go of all but what was used during so many `earlier` batches."""
        with self._lock:
            self._batch += 1
            for key in [key for key, (_, used) in self._held.items() if used < self._batch - earlier]:
                self._drop(key)

    def clear(self) -> None:
        with self._lock:
            self._held.clear()
            self._bytes = self._batch = 0

    def _drop(self, key: Hashable) -> None:
        if (found := self._held.pop(key, None)) is not None:
            self._bytes -= found[0].nbytes
