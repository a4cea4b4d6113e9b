"""The algorithms, each a LightningModule, and the classes to build another on."""

from typing import TYPE_CHECKING

from lit_rl.lazy import on_first_use

if TYPE_CHECKING:
    from lit_rl.algorithms.base import Algorithm as Algorithm
    from lit_rl.algorithms.distill import Distill as Distill
    from lit_rl.algorithms.dpo import DPO as DPO
    from lit_rl.algorithms.generative import GenerativeAlgorithm as GenerativeAlgorithm
    from lit_rl.algorithms.grpo import GRPO as GRPO
    from lit_rl.algorithms.ilql import ILQL as ILQL
    from lit_rl.algorithms.kto import KTO as KTO
    from lit_rl.algorithms.online import OnlineAlgorithm as OnlineAlgorithm
    from lit_rl.algorithms.online_dpo import OnlineDPO as OnlineDPO
    from lit_rl.algorithms.ppo import PPO as PPO
    from lit_rl.algorithms.reinforce import REINFORCE as REINFORCE
    from lit_rl.algorithms.reward_model import RewardModel as RewardModel
    from lit_rl.algorithms.rloo import RLOO as RLOO
    from lit_rl.algorithms.sft import SFT as SFT

__all__, __getattr__, __dir__ = on_first_use(__name__)
