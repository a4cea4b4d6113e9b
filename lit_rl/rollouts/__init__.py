"""Collects rollouts: episodes between a sampler and an environment, scored. Nothing here needs a Trainer."""

from lit_rl.rollouts.engine import Engine, Reply, Request, Weights
from lit_rl.rollouts.environments import Observation

__all__ = ["Engine", "Observation", "Reply", "Request", "Weights"]
