"""What a `loss` can declare about itself. It belongs to that function, so an override does not inherit it."""

from collections.abc import Callable
from typing import Any, TypeVar

from lit_rl.models.head import Loss, TokenStats
from lit_rl.training.step import Step
from lit_rl.types import MicroBatch

F = TypeVar("F", bound=Callable[..., Any])
SUM_OVER_TOKENS, ZERO_WITHOUT_ADVANTAGE = "sums_over_tokens", "is_zero_without_advantage"


def sum_over_tokens(loss: F, when: Callable[[Any], bool] | None = None) -> F:
    """Declares that a `loss` is a sum of one term for each token, and may be called many times for one micro-batch.

    The output head then forms its gradient while it has the logits, and need not compute them again. A false claim
    only costs time, since the head checks it.

    Args:
        loss: The method.
        when: Given the module, says whether that holds with its settings.
    """
    # It names the function too, since `functools.wraps` would copy a mere flag to a wrapper.
    vars(loss)[SUM_OVER_TOKENS] = loss, when or (lambda module: True)
    return loss


def zero_without_advantage(method: F, when: Callable[[Any], bool] | None = None) -> F:
    """Declares that, with a `kl_coef` of 0, a row whose advantages are all 0 adds nothing to a `loss` or its gradient.

    Such rows then take no pass. An override of `clipping` or `forward_pass` could give them a gradient, so it must
    declare this too. Nothing checks the claim, and a false one changes what is learnt.

    Args:
        method: The `loss`, `clipping` or `forward_pass`.
        when: Given the module, says whether that holds with its settings.
    """
    vars(method)[ZERO_WITHOUT_ADVANTAGE] = method, when or (lambda module: True)
    return method


def declares(module: Step, method: Callable[..., Any], claim: str) -> bool:
    """Whether this very method of the module makes the claim, and it holds with the module's settings."""
    declared, when = getattr(method, claim, (None, None))
    return bool(when and declared is getattr(method, "__func__", method) and when(module))


def early_loss(module: Step, batch_of: Callable[[TokenStats], MicroBatch]) -> Loss | None:
    """The module's loss as a function of what the head computes, if the head may call it."""
    holds = declares(module, module.loss, SUM_OVER_TOKENS)
    return (lambda stats: module.loss(batch_of(stats))) if holds else None
