"""On-policy distillation (Agarwal et al. 2023, arXiv:2306.13649): the online objective, with a teacher as reference.

The student samples, and at each of its tokens minimises KL(student ‖ teacher), summed over the vocabulary.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from lit_rl.algorithms.online import OnlineAlgorithm
from lit_rl.errors import require, require_positive
from lit_rl.models.load import Source
from lit_rl.models.policy import Policy
from lit_rl.models.reference import load_reference
from lit_rl.objectives import centre, leave_one_out
from lit_rl.rewards.base import Rewards
from lit_rl.rollouts.teacher_prompt import TeacherPrompt
from lit_rl.runs.stored_reference import has_other_reference
from lit_rl.training.needs import PolicyNeeds
from lit_rl.types import Rollout


class Distill(OnlineAlgorithm):
    """Teaches a student on its own samples.

    Args:
        policy: The student: a hub name, a folder, an earlier export or adapter, or a transformers model.
        teacher: The same kinds of model, with the student's vocabulary.
        reward: Optional. Each sample is compared with the rest of its group or, in groups of one, with its batch.
        teacher_prompt: Text that only the teacher sees. Its fields are `{prompt}` and the row's columns.
        teacher_quantize: "nf4" holds the teacher in 4 bits.
        kl_coef: The price of one nat of KL from the teacher, in units of reward.
        later_kl: Also charge each token for the KL after it, which gives the gradient of the whole response's KL.
    """

    default_lr = 5e-5
    needs_reward = False

    def __init__(
        self,
        policy: Source,
        teacher: Source | None = None,
        reward: Rewards | None = None,
        *,
        teacher_prompt: str | None = None,
        teacher_quantize: str | None = None,
        kl_coef: float = 1.0,
        later_kl: bool = False,
        **kwargs: Any,
    ) -> None:
        require_positive(kl_coef=kl_coef)
        super().__init__(policy, reward, kl_coef=kl_coef, **kwargs)
        require(self.reference is None, "Distill's reference is its teacher. Give the model as `teacher` alone.")
        trusted = self.hparams["trust_remote_code"]
        self.reference = load_reference(teacher, self.policy, self.tokenizer, teacher_quantize, trusted)
        if self.reference is not None:  # A base model does not know that its teacher's end of turn is an end.
            self.codec = self.codec.framed(stop_ids=(*self.codec.stop_ids, *self.reference.stop_ids))
        self.teacher_prompt, self.later_kl = TeacherPrompt(teacher_prompt) if teacher_prompt else None, later_kl

    def needs(self) -> PolicyNeeds:
        check = partial(self.teacher_prompt.ids, self.reference or self.policy) if self.teacher_prompt else None
        return replace(super().needs(), check_prompt=check)

    def on_fit_start(self) -> None:  # By now a checkpoint has brought back its own teacher.
        require(has_other_reference(self), "Distill needs a `teacher`: a hub name, a folder or a model.")
        rewarded = self.reward or self.source.rules.author
        require(
            rewarded or not self.dynamic_sampling, "dynamic_sampling compares rewards. Remove it, or add a `reward`."
        )

    def reference_states(self, reference: Policy, rows: Rollout) -> Tensor:
        prompt = self.teacher_prompt
        return reference(prompt.before(rows, reference, self.codec) if prompt else rows)

    def advantages(self, rollout: Rollout) -> Tensor:
        if rollout.group_size > 1:
            return leave_one_out(rollout.rewards, rollout.scored, rollout.group_size)
        return centre(rollout.rewards, rollout.scored) if rollout.scored.sum() > 1 else rollout.rewards

    def token_advantages(self, advantages: Tensor, rollout: Rollout) -> Tensor:
        return super().token_advantages(advantages, rollout) if self.later_kl else advantages
