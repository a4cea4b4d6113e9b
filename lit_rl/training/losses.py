"""What a `loss` can declare about itself. It belongs to that function, so an override does not inherit it."""

from collections.abc import Callable
from typing import Any, TypeVar

from lit_rl.models.head import Loss, TokenStats
from lit_rl.training.step import Step
from lit_rl.types import MicroBatch

F = TypeVar("F", bound=Callable[..., Any])


def sum_over_tokens(loss: F, when: Callable[[Any], bool] | None = None) -> F:
    """Declares that a `loss` is a sum of one term for each token, and may be called many times for one micro-batch.

    The output head then forms its gradient while it has the logits, and need not compute them again. A false claim
    only costs time, since the head checks it.

    Args:
        loss: The method.
        when: Given the module, says whether that holds with its settings.
    """
    # It names the function too, since `functools.wraps` would copy a mere flag to a wrapper.
    vars(loss)["sums_over_tokens"] = loss, when or (lambda module: True)
    return loss


def early_loss(module: Step, batch_of: Callable[[TokenStats], MicroBatch]) -> Loss | None:
    """The module's loss as a function of what the head computes, if the head may call it."""
    declared, when = getattr(module.loss, "sums_over_tokens", (None, None))
    holds = when and declared is getattr(module.loss, "__func__", module.loss) and when(module)
    return (lambda stats: module.loss(batch_of(stats))) if holds else None
