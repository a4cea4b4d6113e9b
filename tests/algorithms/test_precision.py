"""What mixed precision must not change."""

import math
from functools import partial

import pytest
import torch

from tests import tiny


@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 2}}, {"lora": {"r": 2}, "dtype": "bf16"}])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_dpo_starts_at_ln_2(family, settings):
    history = tiny.fit(tiny.module("DPO", family, **settings), precision="bf16-mixed")
    assert history["loss"] == pytest.approx([math.log(2)], abs=1e-6)


@pytest.mark.parametrize("estimator", ["exact", "k1", "k3"])
def test_kl_has_no_gradient_at_the_start(estimator):
    module = tiny.module("GRPO", "llama", reward=lambda prompts: [0.0] * len(prompts), kl_estimator=estimator)
    history = tiny.fit(module, precision="bf16-mixed", batch_size=1)
    assert history["grad_norm"][0] < 1e-6 and abs(history["kl"][0]) < 0.02


def test_a_user_s_fused_optimiser_is_clipped():
    module = tiny.module("SFT", optimizer=partial(torch.optim.AdamW, betas=(0.5, 0.9), fused=True))
    assert tiny.fit(module, precision="bf16-mixed", gradient_clip_val=0.01)["grad_norm"][0] > 0.1
    moments = [state["exp_avg"] for state in module.trainer.optimizers[0].state.values()]
    assert float(torch.nn.utils.get_total_norm(moments)) == pytest.approx(0.5 * 0.01, rel=1e-3)
