"""Collects rollouts: episodes between a sampler and an environment, scored. Nothing here needs a Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lit_rl.rollouts.environments import Observation

if TYPE_CHECKING:
    from lit_rl.rollouts.engine import Engine, Reply, Request, Weights

__all__ = ["Engine", "Observation", "Reply", "Request", "Weights"]


def __getattr__(name: str) -> Any:
    """The interface to an engine is imported on first use, since a plain run has none."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("lit_rl.rollouts.engine"), name)
