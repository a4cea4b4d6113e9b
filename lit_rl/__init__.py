"""PyTorch Lightning modules that tune language models from rewards.

Names are imported on first use, so that `lit-rl --help` does not wait for PyTorch.
"""

from typing import TYPE_CHECKING

from lit_rl.lazy import on_first_use

if TYPE_CHECKING:
    from lit_rl.algorithms import DPO as DPO
    from lit_rl.algorithms import GRPO as GRPO
    from lit_rl.algorithms import ILQL as ILQL
    from lit_rl.algorithms import KTO as KTO
    from lit_rl.algorithms import PPO as PPO
    from lit_rl.algorithms import REINFORCE as REINFORCE
    from lit_rl.algorithms import RLOO as RLOO
    from lit_rl.algorithms import SFT as SFT
    from lit_rl.algorithms import Distill as Distill
    from lit_rl.algorithms import OnlineDPO as OnlineDPO
    from lit_rl.algorithms import RewardModel as RewardModel
    from lit_rl.check.engine import check_engine as check_engine
    from lit_rl.engines.vllm import VLLM as VLLM
    from lit_rl.errors import EngineError as EngineError
    from lit_rl.errors import RewardError as RewardError
    from lit_rl.errors import UsageError as UsageError
    from lit_rl.loading import load as load
    from lit_rl.rollouts import Engine as Engine
    from lit_rl.rollouts import Observation as Observation
    from lit_rl.rollouts.mcp_tools import MCPTools as MCPTools
    from lit_rl.rollouts.tools import Tool as Tool
    from lit_rl.sampling import Sampling as Sampling
    from lit_rl.training.losses import sum_over_tokens as sum_over_tokens
    from lit_rl.training.losses import zero_without_advantage as zero_without_advantage
    from lit_rl.types import Example as Example
    from lit_rl.types import Rollout as Rollout

__version__ = "0.1.0"
__all__, __getattr__, __dir__ = on_first_use(__name__)
