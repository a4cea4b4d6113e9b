"""Times the phases of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lit_rl.errors import UsageError


class Clock:
    """`with clock("sample")` adds to `time/sample`. Given a `device`, it waits for that device's work to end."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise UsageError(
                f"Out of memory in the {phase} phase. `lit-rl plan`, with the same arguments, says which settings "
                "would fit, such as `activation_checkpointing`, `lora` or shorter rows. A sharded run cannot make its "
                f"pieces smaller by itself: lower its micro_batch_size or micro_batch_tokens. ({error})"
            ) from error
        if self.device is not None and self.device.type != "cpu":
            torch.accelerator.synchronize()
        self.seconds[phase] += time.perf_counter() - start
