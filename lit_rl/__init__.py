"""PyTorch Lightning modules that tune language models from rewards.

Names are imported on first use, so that `lit-rl --help` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_rl.algorithms import DPO, GRPO, ILQL, KTO, PPO, REINFORCE, RLOO, SFT, Distill, RewardModel
    from lit_rl.check.engine import check_engine
    from lit_rl.engines.vllm import VLLM
    from lit_rl.errors import EngineError, RewardError, UsageError
    from lit_rl.loading import load
    from lit_rl.rollouts import Engine, Observation
    from lit_rl.sampling import Sampling
    from lit_rl.training.losses import sum_over_tokens
    from lit_rl.types import Example, Rollout

__version__ = "0.1.0"
__all__ = [
    "DPO",
    "GRPO",
    "ILQL",
    "KTO",
    "PPO",
    "REINFORCE",
    "RLOO",
    "SFT",
    "VLLM",
    "Distill",
    "Engine",
    "EngineError",
    "Example",
    "Observation",
    "RewardError",
    "RewardModel",
    "Rollout",
    "Sampling",
    "UsageError",
    "check_engine",
    "load",
    "sum_over_tokens",
]

_HOMES = {
    "VLLM": "engines.vllm",
    "Engine": "rollouts",
    "EngineError": "errors",
    "Example": "types",
    "Observation": "rollouts",
    "RewardError": "errors",
    "Rollout": "types",
    "Sampling": "sampling",
    "UsageError": "errors",
    "check_engine": "check.engine",
    "load": "loading",
    "sum_over_tokens": "training.losses",
}


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "datamodules", "rewards"):
        return import_module(f"lit_rl.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'lit_rl' has no attribute {name!r}")
    return getattr(import_module(f"lit_rl.{_HOMES.get(name, 'algorithms')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
