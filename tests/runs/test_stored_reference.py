import pytest

from lit_rl import UsageError
from lit_rl.callbacks import SafeCheckpoint
from tests import tiny


@pytest.mark.parametrize("first", [None, 1])
def test_a_resume_with_another_reference_is_refused(first):
    def fit(seed, **options):
        module = tiny.module("REINFORCE", reference=seed and tiny.model("gpt2", seed=seed))
        return tiny.fit(module, callbacks=[SafeCheckpoint()], **options)

    fit(first)
    with pytest.raises(UsageError, match="may not be the one.*Leave it out"):
        fit(2, steps=2, ckpt_path="last")
    assert len(fit(None, steps=2, ckpt_path="last").metrics) == 1
