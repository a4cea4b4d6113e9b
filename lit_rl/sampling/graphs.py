"""A decode step as a CUDA graph: one launch in place of the thousand that Python would make."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lit_rl.models.policy import Policy
from lit_rl.sampling.slots import Slots, decoded_in_slots
from lit_rl.types import Sequences

# The memory of a graph that is gone is not used again, so each new graph joins the pool of the one before it.
_latest: dict[torch.device, Any] = {}


class Graphs:
    """`Slots.step`, replayed. A shape runs in the plain way at first, and is captured when it comes again."""

    def __init__(self, slots: Slots) -> None:
        self.slots, self.capacity = slots, 0
        self.tokens = torch.zeros_like(slots.lengths)
        self.captured: dict[tuple[int, int], tuple[Any, Tensor] | None] = {}

    def step(self, tokens: Tensor) -> Tensor:
        if self.capacity != self.slots.capacity:  # The cache has moved.
            self.capacity, self.captured = self.slots.capacity, {}
        # Batches are rounded up to a power of two. The further rows write junk past their ends.
        inputs = self.tokens[: 1 << (len(tokens) - 1).bit_length()]
        inputs[: len(tokens)] = tokens
        shape = len(inputs), self.slots.span
        if shape not in self.captured:
            self.captured[shape] = None
            with _side_stream(inputs.device), _no_waiting():
                hidden = self.slots.step(inputs)
        else:
            graph, hidden = self.captured[shape] = self.captured[shape] or self._capture(inputs)
            graph.replay()
        return hidden[: len(tokens)].clone()

    def _capture(self, inputs: Tensor) -> tuple[Any, Tensor]:
        """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
        graph, before = torch.cuda.CUDAGraph(), _latest.get(inputs.device)
        with _side_stream(inputs.device):
            with torch.inference_mode(False):  # It may make tensors that every later capture in the process writes to.
                graph.capture_begin(pool=before and before.pool(), capture_error_mode="thread_local")
            try:
                hidden = self.slots.step(inputs)
            finally:
                graph.capture_end()
        _latest[inputs.device] = graph
        return graph, hidden


def replays(policy: Policy) -> bool:
    """Whether graphs give this policy's own numbers. They are tried once, and a failure is reported."""
    if policy.device.type != "cuda" or policy.sharded:
        return False

    def replayed(rows: Sequences) -> Tensor:
        slots = Slots(policy, len(rows))
        return decoded_in_slots(slots, rows, Graphs(slots).step)

    return policy.passes("CUDA graphs", replayed)


@cache
def _stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured, and a graph must not hold a cast that autocast will free."""
    main, side = torch.cuda.current_stream(device), _stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side), torch.autocast("cuda", None, torch.is_autocast_enabled("cuda"), False):
            yield
    finally:
        main.wait_stream(side)


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Raise where the host waits for the device. In a capture, that would leave CUDA in a broken state."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
