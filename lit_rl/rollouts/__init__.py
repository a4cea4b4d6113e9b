"""Collects rollouts: episodes between a sampler and an environment, scored. Nothing here needs a Trainer."""

from typing import TYPE_CHECKING

from lit_rl.lazy import on_first_use

if TYPE_CHECKING:
    from lit_rl.rollouts.agents.endpoint import Endpoint as Endpoint
    from lit_rl.rollouts.engine import Engine as Engine
    from lit_rl.rollouts.engine import Reply as Reply
    from lit_rl.rollouts.engine import Request as Request
    from lit_rl.rollouts.engine import Weights as Weights
    from lit_rl.rollouts.observations import Observation as Observation

__all__, __getattr__, __dir__ = on_first_use(__name__)
