"""A loss says for itself whether the head may form its gradient early."""

import pytest
from torch.testing import assert_close

from lit_rl import GRPO, sum_over_tokens
from tests import tiny


def weighted(self, batch):
    self.calls += 1
    return batch.token_mean(-batch.ratio.detach() * batch.advantages * batch.log_probs + 0.1 * batch.kl)


def trained(loss):
    module = tiny.module(type("Own", (GRPO,), {"loss": loss, "calls": 0}), group_size=2, optimizer=tiny.sgd())
    tiny.fit(module)
    return module


@pytest.mark.parametrize("loss", [weighted, lambda self, batch: weighted(self, batch).exp() + batch.kl.max()])
def test_the_declaration_changes_no_gradient_even_if_it_is_false(loss):
    plain, declared = trained(loss), trained(sum_over_tokens(lambda self, batch: loss(self, batch)))
    assert (plain.calls, declared.calls) == (1, 2)
    assert_close(tiny.weights(declared), tiny.weights(plain))
