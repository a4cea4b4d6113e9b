"""Compares a fast path with the plain way, in arithmetic that is exact enough to tell a fault from rounding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from lit_rl.internals import attention_of, using_attention
from lit_rl.models.network import Network


def fault(model: Network, fast: Callable[[], Tensor], plain: Callable[[], Tensor]) -> str | None:
    """Why `fast` cannot stand in for `plain`, or None if it can. Running out of memory is raised."""
    with exact_arithmetic(model):
        expected = plain().float()
        try:
            error = float((fast().float() - expected).norm() / expected.norm().clamp(min=1e-30))
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as refusal:  # However a model refuses a shortcut, the plain way still works.
            reason = str(refusal).strip().partition("\n")[0].rstrip(".")
            foreseen = reason and isinstance(refusal, NotImplementedError)
            return reason if foreseen else f"a trial raised {type(refusal).__name__}: {reason}"
    tolerance = 5e-2 if model.narrow_dtype else 1e-3
    return None if error <= tolerance else f"its results were {error:.1%} away from those of a plain pass"


@contextmanager
def exact_arithmetic(model: Network) -> Iterator[None]:
    """No autocast and no TF32, whose rounding grows with the model until it looks like a fault.

    Flash attention refuses fp32, so the family's own formula stands in for it.
    """
    configs = model.text_config, getattr(model.core.config, "vision_config", None)
    # PyTorch has an older and a newer switch, and refuses to read the older where they disagree.
    newer: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before, older = [backend.fp32_precision for backend in newer], "highest"
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False), ExitStack() as attention:
            for config in configs:
                if "flash" in str(attention_of(config)):
                    attention.enter_context(using_attention(config, "eager"))
            yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(newer, before, strict=True):
            backend.fp32_precision = precision
